//! Writes the node's devices, maps, hooks and routes from its network plan.

mod attach;
mod own_devices;
mod prerouting;
mod probe_program;
pub mod probes;
mod routes;
mod writer;

pub use attach::XdpMode;
pub(crate) use own_devices::ensure_loopback;
pub use writer::{Applied, Network};
