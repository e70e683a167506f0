//! The next hops that flows share.

use bytemuck::{Pod, Zeroable};

use crate::newtype::{number, sizes};
use crate::{IfIndex, Mac, Tick};

pub const NEXT_HOP_SLOTS: u32 = 1 << 14;

number! {
    /// An index into the `next_hops` map.
    NextHopId(u16) {
        /// The flow's next packet takes the slow path.
        NONE = 0,
        /// The packets are not redirected, and need no next hop.
        PASS = 1,
    }
}

/// Only `resolved_at` ever changes. A neighbour with a new MAC is another next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct NextHop {
    /// It is used only in this second. The next packet looks up its own route, and renews it if
    /// that still leads here.
    pub resolved_at: Tick,
    pub device: IfIndex,
    pub destination_mac: Mac,
    pub source_mac: Mac,
    pub mtu: u32,
    /// The neighbour's address, folded. Neighbours may share a MAC for a time.
    pub neighbour: [u32; 2],
}

sizes!(NextHop = 32);
