//! The arguments and output that `fairlead` and `kubectl fairlead` share. It reaches no agent
//! itself, and builds for any operating system.

pub mod archive;
pub mod doctor;
pub mod encryption;
pub mod explain;
pub mod flows;
pub mod history;
pub mod load_balancers;
pub mod output;
pub mod service;
pub mod status;
pub mod table;
pub mod targets;
pub mod workloads;
