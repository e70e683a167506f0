//! A flow: one connection, with both of its directions.

use bytemuck::{Pod, Zeroable};

use crate::newtype::{family_pod, flags, number, sizes};
use crate::{Addr, FlowEpoch, Generation, IfIndex, NameId, NextHopId, Port, Protocol, V4, V6};

number! {
    /// Whole seconds of `CLOCK_MONOTONIC`.
    Tick(u32) {}
}

impl Tick {
    #[inline(always)]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self((nanos / 1_000_000_000) as u32)
    }

    /// Seconds from `earlier`, which another CPU may have stamped a moment later.
    #[inline(always)]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.saturating_sub(earlier.0)
    }
}

/// Addresses and ports. An ICMP echo's identifier serves as the client's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Tuple<const N: usize> {
    pub source: Addr<N>,
    pub destination: Addr<N>,
    pub source_port: Port,
    pub destination_port: Port,
}
family_pod!(Tuple, |n| 8 * n + 4);

impl<const N: usize> Tuple<N> {
    pub const fn widen(&self) -> Tuple<V6> {
        Tuple {
            source: self.source.widen(),
            destination: self.destination.widen(),
            source_port: self.source_port,
            destination_port: self.destination_port,
        }
    }

    #[inline(always)]
    #[must_use]
    pub const fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
        }
    }
}

number! {
    /// Where a packet comes from when it reaches a program. It is part of a flow's key, so that a
    /// packet from the network cannot use a pod's flow.
    Side(u8) {
        /// The replies do not come through this node.
        NOWHERE = 0,
        /// Arriving from one of our pods.
        POD = 1,
        /// Arriving on any other device.
        NETWORK = 2,
        /// Leaving the kernel's stack, on any device.
        STACK = 3,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct FlowKey<const N: usize> {
    pub tuple: Tuple<N>,
    pub protocol: Protocol,
    pub side: Side,
    pub reserved: u16,
}
family_pod!(FlowKey, |n| 8 * n + 8);

number! {
    /// Where a packet goes once it is translated.
    Exit(u8) {
        /// It is not redirected.
        PASS = 0,
        /// Straight into one of our pods.
        POD = 1,
        /// Straight out of a device, by the node's routes.
        NETWORK = 2,
        /// Into the node's stack, as if a device had received it.
        HOST = 3,
        /// Untranslated and encapsulated, to a backend that answers the client directly.
        TUNNEL = 4,
        /// Untranslated through the stack, to be balanced at the host device.
        DIVERTED = 5,
    }
}

impl Exit {
    #[inline(always)]
    pub const fn leaves_node(self) -> bool {
        matches!(self, Self::NETWORK | Self::TUNNEL)
    }
}

number! {
    FlowState(u8) {
        /// The slot holds no flow.
        FREE = 0,
        /// One CPU owns the slot, and is filling it or emptying it.
        INSERTING = 1,
        REMOVING = 2,
        /// Only the client has sent packets.
        OPENING = 3,
        /// The server has answered.
        ANSWERED = 4,
        /// The client has acknowledged that answer.
        CONFIRMED = 5,
        /// One side has sent a FIN.
        HALF_CLOSED = 6,
        CLOSED = 7,
    }
}

impl FlowState {
    /// Whether the slot holds a flow that packets may use.
    #[inline(always)]
    pub const fn is_live(self) -> bool {
        self.0 >= Self::OPENING.0
    }

    #[inline(always)]
    pub const fn is_established(self) -> bool {
        matches!(self, Self::CONFIRMED | Self::HALF_CLOSED)
    }
}

flags! {
    /// What is decided when a flow opens.
    FlowFlags(u8) {
        /// The packet is the server's. Only events and the programs' working copy have this.
        REPLY = 0,
        /// The destination is a frontend.
        SERVICE = 1,
        /// The flow traverses the host stack, and its source is translated as it leaves.
        SNAT_ON_EXIT = 2,
        /// The client is the node itself.
        FROM_NODE = 3,
        /// One end is an address that the node routes through a pod.
        THROUGH_POD = 4,
        /// Its replies are a trusted resolver's answers to a pod that has a rule with names.
        DNS = 5,
        /// Its packets have [`MASQUERADE_MARK`](crate::MASQUERADE_MARK) while in the stack.
        MARKED = 6,
        /// The destination is a frontend, but prerouting has not let the connection through to it.
        UNTRANSLATED = 7,
    }
}

flags! {
    /// What changes along with a flow's state.
    StatusFlags(u8) {
        CLIENT_FIN = 0,
        SERVER_FIN = 1,
        /// In the handshake, this end has sent its SYN. After it, this end's sequence numbers are
        /// not known yet.
        CLIENT_SYN = 2,
        SERVER_SYN = 3,
        /// The last packet was a SYN that the flow's state did not call for.
        EXTRA_SYN = 4,
        /// The flow has been established. It may have closed since.
        CONFIRMED = 5,
        /// The flow is never evicted, and counts against `--max-flows`, as conntrack's flag says.
        ASSURED = 6,
        /// The client is outside the cluster and has IPv6, so its whole /64 counts as one client.
        BY_PREFIX = 7,
    }
}

impl StatusFlags {
    #[inline(always)]
    pub const fn fin(direction: Direction) -> Self {
        Self(Self::CLIENT_FIN.0 << direction.index())
    }

    #[inline(always)]
    pub const fn syn(direction: Direction) -> Self {
        Self(Self::CLIENT_SYN.0 << direction.index())
    }
}

/// The part of a flow that changes by compare-and-swap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(4))]
pub struct FlowStatus {
    pub state: FlowState,
    pub flags: StatusFlags,
    /// Changes whenever the slot loses its flow, so that a reader can tell.
    pub version: u16,
}

/// What a flow keeps for its protocol, like conntrack's `nf_conntrack_proto`.
///
/// For TCP it is, for each direction, the upper half of the sequence number that the receiver
/// expects. Until the handshake ends, the client's is instead a hash of its SYN's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct ProtocolState(pub u32);

impl ProtocolState {
    #[inline(always)]
    pub const fn sequence(self, direction: Direction) -> u16 {
        (self.0 >> (16 * direction.index())) as u16
    }

    #[inline(always)]
    #[must_use]
    pub const fn with_sequence(self, direction: Direction, sequence: u16) -> Self {
        let change = (self.sequence(direction) ^ sequence) as u32;
        Self(self.0 ^ change << (16 * direction.index()))
    }

    #[inline(always)]
    pub const fn hash_of_syn(sequence: u32) -> u16 {
        (sequence ^ sequence >> 16) as u16
    }

    #[inline(always)]
    pub const fn udp(epoch: FlowEpoch) -> Self {
        Self(epoch.0)
    }

    #[inline(always)]
    pub const fn epoch(self) -> FlowEpoch {
        FlowEpoch(self.0)
    }
}

number! {
    Direction(u32) {
        /// From the client.
        ORIGINAL = 0,
        REPLY = 1,
    }
}

impl Direction {
    #[inline(always)]
    pub const fn index(self) -> usize {
        self.0 as usize & 1
    }

    #[inline(always)]
    #[must_use]
    pub const fn opposite(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// Where one direction's packets come from, and where they go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(4))]
pub struct Path {
    pub side: Side,
    pub exit: Exit,
    pub next_hop: NextHopId,
}

/// One direction of a flow. Its packets are translated to the reverse of the other's tuple.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Half<const N: usize> {
    /// As its packets arrive.
    pub tuple: Tuple<N>,
    pub path: Path,
    /// The veth of the pod that they go to, which identifies that pod. For the node itself, the
    /// device that its socket may be bound to.
    pub device: IfIndex,
    /// The last one under which this direction was known to be valid.
    pub generation: Generation,
}
family_pod!(Half, |n| 8 * n + 16);

impl<const N: usize> Half<N> {
    #[inline(always)]
    pub fn has_same_key(&self, other: &Self) -> bool {
        self.tuple == other.tuple && self.path.side == other.path.side
    }
}

/// A slot of the flow table. For IPv4 it is one cache line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Flow<const N: usize> {
    pub status: FlowStatus,
    pub protocol: Protocol,
    pub flags: FlowFlags,
    /// The domain name that admitted it, and goes on doing so after the address has expired.
    pub name: NameId,
    /// In either direction.
    pub last_seen: Tick,
    pub protocol_state: ProtocolState,
    pub halves: [Half<N>; 2],
}
family_pod!(Flow, |n| 16 * n + 48);

impl<const N: usize> Flow<N> {
    #[inline(always)]
    pub const fn half(&self, direction: Direction) -> &Half<N> {
        &self.halves[direction.index()]
    }

    #[inline(always)]
    pub const fn half_mut(&mut self, direction: Direction) -> &mut Half<N> {
        &mut self.halves[direction.index()]
    }

    #[inline(always)]
    pub const fn original(&self) -> &Half<N> {
        self.half(Direction::ORIGINAL)
    }

    #[inline(always)]
    pub const fn reply(&self) -> &Half<N> {
        self.half(Direction::REPLY)
    }

    #[inline(always)]
    pub const fn key(&self, direction: Direction) -> FlowKey<N> {
        FlowKey {
            tuple: self.half(direction).tuple,
            protocol: self.protocol,
            side: self.half(direction).path.side,
            reserved: 0,
        }
    }

    #[inline(always)]
    pub fn has_key(&self, direction: Direction, key: &FlowKey<N>) -> bool {
        let half = self.half(direction);
        half.tuple == key.tuple && half.path.side == key.side && self.protocol == key.protocol
    }

    /// Whether this direction's packets are translated to `tuple`.
    #[inline(always)]
    pub fn translates(&self, direction: Direction, tuple: &Tuple<N>) -> bool {
        self.half(direction.opposite()).tuple.reversed() == *tuple
    }

    #[inline(always)]
    pub const fn is_assured(&self) -> bool {
        self.status.flags.has(StatusFlags::ASSURED)
    }

    #[inline(always)]
    pub fn has_snat(&self) -> bool {
        self.original().tuple.source != self.reply().tuple.destination
    }

    /// With direct server return, the first node sees no replies.
    #[inline(always)]
    pub const fn is_one_way(&self) -> bool {
        matches!(self.reply().path.side, Side::NOWHERE)
    }

    /// Whether the flow has timed out.
    #[inline(always)]
    pub const fn is_idle(&self, timeouts: &Timeouts, now: Tick) -> bool {
        now.since(self.last_seen) > timeouts.of(self.protocol, self.status.state)
    }
}

/// Seconds of silence after which a flow is forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Timeouts {
    /// TCP and SCTP, before the handshake completes and after the close.
    pub transient: u32,
    pub established: u32,
    pub half_closed: u32,
    /// UDP and the rest, until confirmed.
    pub datagram: u32,
    pub datagram_stream: u32,
}

impl Timeouts {
    /// Those of conntrack as kube-proxy sets it up.
    pub const DEFAULT: Self = Self {
        transient: 120,
        established: 24 * 3600,
        half_closed: 3600,
        datagram: 30,
        datagram_stream: 120,
    };

    #[inline(always)]
    pub const fn of(&self, protocol: Protocol, state: FlowState) -> u32 {
        match (protocol, state) {
            (Protocol::TCP | Protocol::SCTP, FlowState::CONFIRMED) => self.established,
            (Protocol::TCP | Protocol::SCTP, FlowState::HALF_CLOSED) => self.half_closed,
            (Protocol::TCP | Protocol::SCTP, _) => self.transient,
            (_, FlowState::CONFIRMED) => self.datagram_stream,
            _ => self.datagram,
        }
    }
}

sizes!(Flow<V4> = 64, Flow<V6> = 112);
