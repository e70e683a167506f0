//! The node itself: loading the data path, watching the kernel, probing peers and cleaning up.

mod cleanup;
pub(crate) mod config;
pub(crate) mod datapath;
pub(crate) mod families;
pub(crate) mod monitors;
pub(crate) mod prober;
pub(crate) mod status;
pub(crate) mod sweeps;

pub use cleanup::cleanup;
