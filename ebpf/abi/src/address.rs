//! Addresses and ports, kept in network byte order.

use core::fmt;
use core::hash::{Hash, Hasher};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

use crate::newtype::{family_pod, number};

/// The 32-bit words in an IPv4 address. Code that serves both families is generic over this.
pub const V4: usize = 1;
/// The 32-bit words in an IPv6 address.
pub const V6: usize = 4;

/// An address of one family, as it is on the wire.
#[derive(Clone, Copy, Eq)]
#[repr(transparent)]
pub struct Addr<const N: usize>(pub [u32; N]);
family_pod!(Addr, |n| 4 * n);

/// An address of either family. IPv4 takes the form `::ffff:a.b.c.d`.
pub type Address = Addr<V6>;

const V4_MAPPED: u32 = 0xffff_u32.to_be();

impl<const N: usize> Addr<N> {
    pub const UNSPECIFIED: Self = Self([0; N]);

    #[inline(always)]
    pub const fn widen(&self) -> Address {
        if N == V4 {
            return Addr([0, 0, V4_MAPPED, self.0[0]]);
        }
        Addr([self.0[0], self.0[1 % N], self.0[2 % N], self.0[3 % N]])
    }

    /// The inverse of [`Self::widen`].
    #[inline(always)]
    pub fn narrow(wide: &Address) -> Self {
        Self(core::array::from_fn(|word| wide.0[V6 - N + word]))
    }

    #[inline(always)]
    pub fn is_unspecified(&self) -> bool {
        *self == Self::UNSPECIFIED
    }

    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(self.widen())).to_canonical()
    }
}

impl Address {
    #[inline(always)]
    pub const fn is_ipv4(&self) -> bool {
        self.0[0] | self.0[1] | (self.0[2] ^ V4_MAPPED) == 0
    }

    pub const fn new(ip: IpAddr) -> Self {
        let bits = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        Self([
            ((bits >> 96) as u32).to_be(),
            ((bits >> 64) as u32).to_be(),
            ((bits >> 32) as u32).to_be(),
            (bits as u32).to_be(),
        ])
    }
}

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        Self::new(ip)
    }
}

impl Addr<V4> {
    pub const fn from_ipv4(ip: Ipv4Addr) -> Self {
        Self([ip.to_bits().to_be()])
    }
}

// The derived comparison calls `bcmp`, a byte loop in BPF.
impl<const N: usize> PartialEq for Addr<N> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        (0..N).fold(0, |bits, word| bits | (self.0[word] ^ other.0[word])) == 0
    }
}

impl<const N: usize> Hash for Addr<N> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<const N: usize> fmt::Debug for Addr<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

/// A port, as it is on the wire.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Port(u16);

impl Port {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub const fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    #[inline(always)]
    pub const fn number(self) -> u16 {
        u16::from_be(self.0)
    }

    /// The bytes on the wire as one word, for checksums.
    #[inline(always)]
    pub const fn word(self) -> u16 {
        self.0
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

number! {
    /// An IP protocol number.
    Protocol(u8) {
        ANY = 0,
        ICMP = 1,
        TCP = 6,
        UDP = 17,
        ICMPV6 = 58,
        SCTP = 132,
    }
}

/// An Ethernet address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C, align(2))]
pub struct Mac(pub [u8; 6]);
