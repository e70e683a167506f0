//! Service behaviour as data, run against Fairlead and against the real kube-proxy alike.
//! `docs/lab.md` describes the files.

mod cluster;
mod compare;
mod foretell;
mod format;
mod generate;
mod observe;

pub use cluster::{Cluster, Deployed};
pub use compare::{differences, run};
pub use format::{File, Scenario};
pub use generate::generate;
pub use observe::{Observation, Probe, Seen};
