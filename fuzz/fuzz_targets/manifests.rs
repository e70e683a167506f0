//! The reader is private to the agent, so its modules are compiled again here.

#![no_main]
#![allow(dead_code)]

#[path = "../../userspace/agent/src/source/files"]
mod files {
    mod manifest;
    pub mod properties;
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    files::properties::check(input);
});
