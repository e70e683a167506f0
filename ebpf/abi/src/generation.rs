//! How the agent tells open flows of a change.
//!
//! The `generation` map has the current generation, and the last one that concerned each subject.
//! A flow is evaluated again only if one of its subjects is newer than the flow's own generation.

use crate::newtype::number;
use crate::{Addr, Port, Protocol};

number! {
    /// Counts changes that may invalidate open flows.
    Generation(u32) {}
}

impl Generation {
    /// Added to a flow's generation, it makes every change so far look new.
    pub const LONG_AGO: u32 = (1_u32 << 24).wrapping_neg();

    /// Whether this is later than `checked`. It may be one ahead of `current`, which the agent
    /// writes last.
    #[inline(always)]
    pub const fn follows(self, checked: Self, current: Self) -> bool {
        self.0.wrapping_sub(checked.0).wrapping_sub(1) <= current.0.wrapping_sub(checked.0)
    }
}

number! {
    /// What a change concerns: an index into the `generation` map. Subjects that share an index
    /// only cost each other's flows a check.
    Subject(u32) {
        /// Not a subject: the current generation.
        CURRENT = 0,
        ALL_FLOWS = 1,
    }
}

impl Subject {
    const HASH_BITS: u32 = 13;
    pub const COUNT: u32 = 2 + (1 << Self::HASH_BITS);

    /// The flows whose client or server has this address.
    #[inline(always)]
    pub fn address<const N: usize>(address: &Addr<N>) -> Self {
        Self::hashed(address.0.iter().fold(0, |all, word| all ^ word))
    }

    /// The flows that were opened to this port.
    #[inline(always)]
    pub const fn port(protocol: Protocol, port: Port) -> Self {
        Self::hashed((protocol.0 as u32) << 16 | port.word() as u32)
    }

    #[inline(always)]
    const fn hashed(word: u32) -> Self {
        let product = (word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(2 + (product >> (64 - Self::HASH_BITS)) as u32)
    }
}

impl From<core::net::IpAddr> for Subject {
    fn from(ip: core::net::IpAddr) -> Self {
        match ip {
            core::net::IpAddr::V4(ip) => Self::address(&Addr::from_ipv4(ip)),
            ip => Self::address(&crate::Address::new(ip)),
        }
    }
}
