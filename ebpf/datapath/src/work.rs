//! The per-CPU memory in which a packet is worked on. Any bits are valid for all of it, and a
//! field means something only once this packet's run has written it.

use bytemuck::Zeroable;
use fairlead_abi::{
    Affinity, AffinityKey, Backend, Choice, DropReason, Flow, FlowKey, Fragment, Frontend,
    FrontendKey, Generation, MemberKey, ParkedFragment, ParkedKey, RangeKey, Settings,
    SourceRangeKey, Tick, V4, V6, flags,
};

use crate::answer::Answer;
use crate::packet::{NextHop, RouteQuery};
use crate::wire::{Extension, Icmp, Ipv4, Ipv6, Sctp, Tcp, Udp};

/// What became of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It goes on as it was going, perhaps translated.
    Pass,
    /// It goes where `Packet::redirect` said; for XDP, back out of the same device.
    Redirected,
    /// It is a fragment that waits, or that was queued again with those that waited for it.
    Held,
    Drop(DropReason),
}

/// `Err` ends the packet's run.
pub type Step = Result<(), Outcome>;

#[inline(always)]
pub fn ensure(holds: bool, otherwise: DropReason) -> Step {
    if holds {
        Ok(())
    } else {
        Err(Outcome::Drop(otherwise))
    }
}

flags! {
    /// What parsing found out, whatever the protocol.
    Traits(u16) {
        /// It asks for a connection: a SYN or an INIT.
        OPENS = 0,
        /// A SYN-ACK.
        ACCEPTS = 1,
        FINISHES = 2,
        ABORTS = 3,
        FIRST_FRAGMENT = 4,
        LATER_FRAGMENT = 5,
        ICMP_ERROR = 6,
        /// Neighbour discovery and its kin.
        LINK_CONTROL = 7,
        ECHO_REQUEST = 8,
        ECHO_REPLY = 9,
    }
}

/// A parsed packet, or the one that an ICMP error quotes.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Headers<const N: usize> {
    pub key: FlowKey<N>,
    pub traits: Traits,
    pub transport_offset: u32,
    /// The length of the IP packet by its own header.
    pub length: u32,
    pub fragment_id: u32,
    pub ipv4: Ipv4,
    pub ipv6: Ipv6,
    pub extension: Extension,
    pub tcp: Tcp,
    pub udp: Udp,
    pub sctp: Sctp,
    pub icmp: Icmp,
}

impl<const N: usize> Headers<N> {
    #[inline(always)]
    pub fn hop_limit(&self) -> u8 {
        if N == V4 {
            self.ipv4.hop_limit
        } else {
            self.ipv6.hop_limit
        }
    }
}

flags! {
    /// Where a half was found.
    Place(u32) {
        CONFIRMED = 0,
        PENDING = 1,
    }
}

/// A copy of one entry of the flow table.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Half<const N: usize> {
    pub key: FlowKey<N>,
    pub flow: Flow<N>,
    pub place: Place,
}

flags! {
    Notes(u32) {
        /// This packet opened its flow.
        OPENED = 0,
        /// The frontend or masquerade wants the source translated.
        SNAT = 1,
        /// `route` holds a fresh lookup: send through the neighbour table.
        ROUTED = 2,
        /// The reverse key is ours.
        CLAIMED = 3,
        /// That lookup found the MACs and the MTU too.
        NEIGHBOUR_KNOWN = 4,
    }
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Keys {
    pub frontend: FrontendKey,
    pub range: RangeKey,
    pub source_range: SourceRangeKey,
    pub parked: ParkedKey,
    pub member: MemberKey,
    pub affinity: AffinityKey,
}

/// How many next hops XDP remembers having shown to the neighbour table.
pub const NUDGE_SLOTS: usize = 256;

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Work<const N: usize> {
    pub(crate) packet: Headers<N>,
    pub(crate) now: Tick,
    pub(crate) generation: Generation,
    pub(crate) notes: Notes,
    pub(crate) own: Half<N>,
    pub(crate) twin: Half<N>,
    /// Whatever else holds a key that we want.
    pub(crate) rival: Half<N>,
    pub(crate) settings: Settings,
    pub(crate) keys: Keys,
    pub(crate) frontend: Frontend,
    pub(crate) choice: Choice,
    pub(crate) backend: Backend,
    pub(crate) affinity: Affinity,
    pub(crate) route: RouteQuery,
    pub(crate) next_hop: NextHop,
    pub(crate) quoted: Headers<N>,
    pub(crate) quote_change: crate::checksum::Total,
    pub(crate) fragment: Fragment,
    pub(crate) crc: crate::sctp::Product,
    pub(crate) answer: Answer,
    /// The one field that outlives a packet.
    pub(crate) nudged: [Tick; NUDGE_SLOTS],
    pub(crate) parking: ParkedFragment,
}

impl<const N: usize> Work<N> {
    /// The packet as it arrived.
    #[inline(always)]
    pub fn key(&self) -> &FlowKey<N> {
        &self.packet.key
    }

    /// The flow that this packet opened, if it did.
    #[inline(always)]
    pub fn opened(&self) -> Option<&Flow<N>> {
        self.notes.has(Notes::OPENED).then_some(&self.own.flow)
    }

    #[inline(always)]
    pub(crate) fn note(&mut self, note: Notes) {
        self.notes = self.notes | note;
    }
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Scratch {
    pub(crate) v4: Work<V4>,
    pub(crate) v6: Work<V6>,
}
