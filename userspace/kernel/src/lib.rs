//! The only crate that touches the kernel: maps, programs, hooks, links, routes and sysctls.

mod bpf;
pub mod cleanup;
mod datapath;
mod dns_tables;
mod error;
pub mod events;
pub mod flows;
mod generation;
mod growth;
pub mod hooks;
pub mod inventory;
mod loader;
mod locals;
mod maps;
pub mod netfilter;
pub mod netlink;
pub mod network;
pub mod objects;
mod pins;
pub mod pod;
pub mod policy;
pub mod preflight;
mod program_log;
mod program_pins;
mod programs;
pub mod services;
mod sysctl;
mod table;
#[cfg(test)]
mod test_maps;
pub mod test_run;
pub mod tracer;
mod walk;
pub mod writer;
pub mod xdp;

pub use datapath::{Datapath, DatapathOptions};
pub use dns_tables::{DnsTable, DnsTables};
pub use error::{Error, Result};
pub use flows::{FlowSizes, FlowTable};
pub use generation::GenerationHandle;
pub use maps::{MapFill, Maps};
pub use pins::{DirectoryLock, Pins};
pub use program_log::ProgramLog;
pub use programs::Programs;
pub use sysctl::Sysctls;
pub use table::{Counting, Entries, Table};
