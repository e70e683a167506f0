//! Policy by domain name: the names, the trusted resolvers, and what each pod has been told.

use bytemuck::{Pod, Zeroable};

use crate::newtype::{flags, number, sizes};
use crate::{Addr, Address, Port, Tick};

pub const DNS_PORT: Port = Port::new(53);
/// A longer TTL counts as this.
pub const MAX_TTL: u32 = 24 * 3600;

number! {
    /// Stands for an entry of `domainNames`. Flows and pods' tables hold it, so it outlives the agent.
    NameId(u16) {
        NONE = 0,
    }
}

impl NameId {
    /// A set of names is a set of these addresses of the discard prefix, in the peers trie.
    #[inline(always)]
    pub const fn address(self) -> Address {
        Addr([0x0100_0000_u32.to_be(), 0, 0, (self.0 as u32).to_be()])
    }
}

/// A lower-case name as DNS messages have it, with zeros after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct WireName(pub [u8; 256]);

impl WireName {
    pub fn labels(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.0[..];
        core::iter::from_fn(move || {
            let length = rest.split_off_first().filter(|&&length| length != 0)?;
            rest.split_off(..usize::from(*length))
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct NameIds {
    /// For the name itself.
    pub exact: NameId,
    /// For the names below it.
    pub wildcard: NameId,
}

flags! {
    ResolverFlags(u32) {
        /// A ClusterIP. Any other address is trusted only untranslated, or a Service could capture it.
        SERVICE = 0,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct DnsSettings {
    /// Added to each TTL, in seconds.
    pub grace: u32,
    /// The last id that was given out.
    pub last_name: NameId,
    pub reserved: u16,
}

number! {
    /// The value of a hash of maps, as user space reads it.
    MapId(u32) {}
}

number! {
    DnsKind(u8) {
        /// The value is a [`Learned`]. The other kinds hold an answer that spans packets.
        ADDRESS = 0,
        STREAM = 1,
        DATAGRAM = 2,
        /// A part of the parser's memory between two packets.
        SAVED = 3,
        /// Addresses that wait for the end of their message.
        PENDING = 4,
    }
}

/// A key of a pod's own table. All that the pod's questions leave behind is there, so that it can
/// push out only its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct DnsKey {
    pub address: Address,
    pub id: u32,
    pub index: u16,
    pub part: u8,
    pub kind: DnsKind,
}

impl DnsKey {
    #[inline(always)]
    pub const fn of(address: Address) -> Self {
        Self {
            address,
            id: 0,
            index: 0,
            part: 0,
            kind: DnsKind::ADDRESS,
        }
    }
}

/// A value of a pod's own table, of any kind.
pub type DnsValue = [u64; 8];

/// The names for which an address was the answer. Slots are filled in order, and never emptied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Learned(pub [LearnedName; Learned::SLOTS]);

impl Learned {
    pub const SLOTS: usize = 8;
}

/// A name and its expiry, in one word so that they change together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct LearnedName(pub u64);

impl LearnedName {
    #[inline(always)]
    pub const fn new(name: NameId, until: Tick) -> Self {
        Self((until.0 as u64) << 32 | name.0 as u64)
    }

    #[inline(always)]
    pub const fn name(self) -> NameId {
        NameId(self.0 as u16)
    }

    /// The last second in which it admits new connections.
    #[inline(always)]
    pub const fn until(self) -> Tick {
        Tick((self.0 >> 32) as u32)
    }
}

sizes!(
    WireName = 256,
    NameIds = 4,
    DnsSettings = 8,
    DnsKey = 24,
    Learned = size_of::<DnsValue>()
);
