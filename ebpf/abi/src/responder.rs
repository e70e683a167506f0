//! The load-balancer addresses for which this node answers ARP and neighbour discovery.

use bytemuck::{Pod, Zeroable};

use crate::newtype::{flags, sizes};
use crate::{Address, IfIndex, Mac};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct ResponderKey {
    pub device: IfIndex,
    pub address: Address,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Responder {
    /// Added to the answer to a request that has one.
    pub tag: NodeTag,
    /// The device's.
    pub mac: Mac,
    /// Set by the programs when another MAC announces the address. They then answer no more.
    pub is_replaced: u16,
}

/// Says which node sent a frame. It follows an ARP message as padding, and is an option of an
/// experimental type (RFC 4727) in neighbour discovery, so other hosts ignore it. Nodes must agree
/// on it, also while they run different releases: never change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct NodeTag {
    pub magic: u32,
    pub flags: NodeTagFlags,
    /// The start of the SHA-256 of the node's name.
    pub node: [u8; 8],
}

impl NodeTag {
    /// Starts with the option's type, and its length in units of eight bytes.
    pub const MAGIC: u32 = u32::from_ne_bytes([253, 2, b'F', b'L']);
}

flags! {
    /// Little-endian, as every machine that runs the programs is.
    NodeTagFlags(u32) {
        /// The sender is no longer eligible, and answers only until another node claims.
        INELIGIBLE = 0,
        /// The sender takes the address from a holder that still answers.
        TAKEOVER = 1,
    }
}

sizes!(ResponderKey = 20, Responder = 24, NodeTag = 16);
