#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fairlead_model::load_balancers::bgp::properties::check(input);
});
