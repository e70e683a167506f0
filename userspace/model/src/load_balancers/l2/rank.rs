//! The order in which nodes claim an address.

use std::net::IpAddr;

use sha2::{Digest, Sha256};

/// The lowest comes first. It is MetalLB's order, so most addresses stay put in a move from it.
pub fn rank(node: &str, address: IpAddr) -> [u8; 32] {
    Sha256::digest(format!("{node}#{address}")).into()
}
