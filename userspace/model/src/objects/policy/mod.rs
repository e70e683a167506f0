//! Policies of every kind, in one form.
//!
//! Any policy that has a name can be read. A part that makes no sense is replaced by whatever
//! allows the least, and described in `faults`.

mod cluster;
mod decode;
mod display;
mod domain_name;
mod network;
mod types;
mod wire;

pub use domain_name::DomainName;
pub use types::{
    Block, Direction, Fault, PodSelector, Policy, PolicyAction, PolicyId, PolicyPeer, PolicyPort,
    PolicyRule, PortName, PortRange, Tier,
};
