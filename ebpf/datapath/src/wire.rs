//! Headers as they are on the wire.

use bytemuck::{Pod, Zeroable};
use fairlead_abi::{Addr, Port, Protocol, V4, V6};

pub const ETHER_IPV4: u16 = 0x0800;
pub const ETHER_ARP: u16 = 0x0806;
pub const ETHER_IPV6: u16 = 0x86dd;

/// The length of the fixed IP header.
#[inline(always)]
pub const fn ip_bytes<const N: usize>() -> u32 {
    if N == V4 { 20 } else { 40 }
}

#[inline(always)]
pub const fn icmp_protocol<const N: usize>() -> Protocol {
    if N == V4 {
        Protocol::ICMP
    } else {
        Protocol::ICMPV6
    }
}

macro_rules! big_endian {
    ($name:ident($int:ty)) => {
        #[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name($int);

        impl $name {
            #[inline(always)]
            pub const fn new(value: $int) -> Self {
                Self(value.to_be())
            }

            #[inline(always)]
            pub const fn get(self) -> $int {
                <$int>::from_be(self.0)
            }
        }
    };
}
big_endian!(Be16(u16));
big_endian!(Be32(u32));

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Ipv4 {
    pub version_and_words: u8,
    pub class: u8,
    pub length: Be16,
    pub id: Be16,
    pub fragment: Be16,
    pub hop_limit: u8,
    pub protocol: Protocol,
    pub checksum: u16,
    pub source: Addr<V4>,
    pub destination: Addr<V4>,
}

impl Ipv4 {
    pub const PLAIN: u8 = 0x45;
    pub const DONT_FRAGMENT: u16 = 0x4000;
    pub const MORE_FRAGMENTS: u16 = 0x2000;
    pub const FRAGMENT_OFFSET: u16 = 0x1fff;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Ipv6 {
    pub version_and_class: u8,
    pub class_and_label: [u8; 3],
    pub payload_length: Be16,
    pub next_header: Protocol,
    pub hop_limit: u8,
    pub source: Addr<V6>,
    pub destination: Addr<V6>,
}

/// The first eight bytes of any IPv6 extension header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Extension {
    pub next_header: Protocol,
    /// Further units of eight bytes.
    pub units: u8,
    /// A fragment's offset and flags, or a routing header's type and segments left.
    pub detail: Be16,
    pub fragment_id: u32,
}

impl Extension {
    pub const HOP_BY_HOP: Protocol = Protocol(0);
    pub const ROUTING: Protocol = Protocol(43);
    pub const FRAGMENT: Protocol = Protocol(44);
    pub const DESTINATION: Protocol = Protocol(60);
    pub const MORE_FRAGMENTS: u16 = 0x0001;
    pub const FRAGMENT_OFFSET: u16 = 0xfff8;
    pub const SEGMENTS_LEFT: u16 = 0x00ff;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(4))]
pub struct Ports {
    pub source: Port,
    pub destination: Port,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tcp {
    pub ports: Ports,
    pub sequence: Be32,
    pub acknowledged: Be32,
    pub words: u8,
    pub flags: u8,
    pub window: Be16,
    pub checksum: u16,
    pub urgent: Be16,
}

impl Tcp {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
    pub const BYTES: u32 = 20;
    pub const CHECKSUM_AT: u32 = 16;

    #[inline(always)]
    pub const fn header_bytes(&self) -> u32 {
        (self.words >> 4) as u32 * 4
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Udp {
    pub ports: Ports,
    pub length: Be16,
    pub checksum: u16,
}

impl Udp {
    pub const BYTES: u32 = 8;
    pub const CHECKSUM_AT: u32 = 6;
}

/// The common header and the start of the first chunk.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sctp {
    pub ports: Ports,
    pub tag: Be32,
    /// Least significant byte first.
    pub crc: u32,
    pub chunk_type: u8,
    pub chunk_flags: u8,
    pub chunk_length: Be16,
}

impl Sctp {
    pub const INIT: u8 = 1;
    pub const ABORT: u8 = 6;
    pub const SHUTDOWN_COMPLETE: u8 = 14;
    pub const CRC_AT: u32 = 8;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(4))]
pub struct Icmp {
    pub kind: u8,
    pub code: u8,
    pub checksum: u16,
    pub echo_id: Port,
    /// An echo's sequence number, or the MTU of a "too big" error.
    pub detail: Be16,
}

impl Icmp {
    pub const BYTES: u32 = 8;
    pub const CHECKSUM_AT: u32 = 2;
    pub const ECHO_ID_AT: u32 = 4;
}

pub mod icmp4 {
    pub const ECHO_REPLY: u8 = 0;
    pub const UNREACHABLE: u8 = 3;
    pub const REDIRECT: u8 = 5;
    pub const ECHO: u8 = 8;
    pub const TIME_EXCEEDED: u8 = 11;
    pub const PARAMETER_PROBLEM: u8 = 12;

    pub const HOST: u8 = 1;
    pub const PORT: u8 = 3;
    pub const FRAGMENTATION_NEEDED: u8 = 4;
}

pub mod icmp6 {
    pub const UNREACHABLE: u8 = 1;
    pub const TOO_BIG: u8 = 2;
    pub const TIME_EXCEEDED: u8 = 3;
    pub const PARAMETER_PROBLEM: u8 = 4;
    pub const ECHO: u8 = 128;
    pub const ECHO_REPLY: u8 = 129;
    pub const LISTENER_QUERY: u8 = 130;
    pub const ROUTER_ADVERTISEMENT: u8 = 134;
    pub const REDIRECT: u8 = 137;
    pub const LISTENER_REPORT_V2: u8 = 143;

    pub const ADDRESS: u8 = 3;
    pub const PORT: u8 = 4;
}

/// Whether an address can be the end of a routed, one-to-one flow.
#[inline(always)]
pub fn is_unicast<const N: usize>(address: &Addr<N>) -> bool {
    let first = u32::from_be(address.0[0]);
    if N == V4 {
        // Reserved 240/4 serves some clusters as ordinary addresses.
        first != 0 && first != u32::MAX && first >> 28 != 0xe
    } else {
        first >> 24 != 0xff && first >> 22 != 0xfe80 >> 6 && !address.is_unspecified()
    }
}

#[inline(always)]
pub fn is_loopback<const N: usize>(address: &Addr<N>) -> bool {
    if N == V4 {
        u32::from_be(address.0[0]) >> 24 == 127
    } else {
        address.widen() == Addr([0, 0, 0, 1_u32.to_be()])
    }
}

#[inline(always)]
pub fn is_unique_local<const N: usize>(address: &Addr<N>) -> bool {
    N == V6 && u32::from_be(address.0[0]) >> 25 == 0xfc >> 1
}

/// An IPv6 address that would read as a widened IPv4 one. It is never valid on the wire.
#[inline(always)]
pub fn is_v4_mapped(address: &Addr<V6>) -> bool {
    address.0[0] | address.0[1] | (address.0[2] ^ 0xffff_u32.to_be()) == 0
}
