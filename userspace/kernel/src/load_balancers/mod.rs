//! What announcing load-balancer addresses needs of the kernel.

mod frames;
mod md5;
mod responders;
mod socket;

pub use md5::{MAX_KEY_BYTES, set_md5_key};
pub use responders::Responders;
pub(crate) use responders::is_solicited_node_group;
pub use socket::NeighbourSocket;
