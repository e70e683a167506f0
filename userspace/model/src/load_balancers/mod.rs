//! Load balancers on bare metal: who gets which address, and who announces it.

pub mod allocation;
pub mod bgp;
pub mod l2;
mod pool;
mod view;

pub use pool::{Announce, Config, Pool, Range};
pub use view::{Announced, Eligible, PoolUsage, Reserved, View};
