//! Answers the debug commands. All of it runs on the socket's thread, and asks the driver only for
//! small batches of names and state.

pub mod causes;
mod conntrack;
mod debugger;
mod domains;
mod explain;
mod labels;
mod monitor;
mod names;
mod other_nodes;
mod resolve;
pub(crate) mod services;
mod subscribers;
mod tracer;
mod workloads;

pub(crate) use debugger::Debugger;
pub use labels::{label, protocol_label};
pub(crate) use monitor::verdict_of;
pub(crate) use names::{Nodes, candidate_frontends};
