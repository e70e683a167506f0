//! What the programs remember of fragmented datagrams.

use bytemuck::{Pod, Zeroable};

use crate::newtype::sizes;
use crate::{Address, Port, Protocol, Side, Tick};

/// Identifies a fragmented datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct FragmentKey {
    pub source: Address,
    pub destination: Address,
    pub id: u32,
    /// IPv4 only: an IPv6 datagram is named without it.
    pub protocol: Protocol,
    pub side: Side,
    /// 1 for the copies of its fragments that wait for prerouting's verdict.
    pub copies: u16,
}

/// What a datagram's first fragment said, or how many fragments wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Fragment {
    pub source_port: Port,
    pub destination_port: Port,
    pub protocol: Protocol,
    /// Non-zero once the first fragment has come.
    pub known: u8,
    pub parked: u16,
    pub seen: Tick,
    /// The first fragment's, which is as long as any.
    pub length: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct ParkedKey {
    pub datagram: FragmentKey,
    pub index: u32,
}

/// The longest frame that can wait for its first fragment: a jumbo frame.
pub const PARKED_BYTES: usize = 9216;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ParkedFragment {
    pub length: u64,
    pub frame: [u8; PARKED_BYTES],
}

sizes!(FragmentKey = 40, Fragment = 16, ParkedKey = 44);
