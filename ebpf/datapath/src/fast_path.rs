//! The fast path: a packet that changes nothing about its flow is looked up, rewritten and sent on.
//!
//! It uses no scratch memory and calls as little as it can. Whatever it cannot finish it leaves
//! untouched, for the slow path.

use core::mem::offset_of;

use bytemuck::cast;
use fairlead_abi::{
    DeviceFlags, Direction, DropReason, Exit, FlowFlags, FlowState, FlowStatus, Generation,
    IfIndex, NextHopId, Path, Protocol, ProtocolState, StatusFlags, Tick, V4, V6,
};

use crate::checksum::Csum;
use crate::flow_table::FlowArrays;
use crate::flow_table::index::{self, Bucket};
use crate::flow_table::slot::{self, HalfWords};
use crate::outcome::Outcome;
use crate::packet::{Hook, Packet, PacketType, Window};
use crate::tables::{self, DROPS, NEXT_HOPS, SETTINGS, Tables};
use crate::wire::{self, Be16, ETHER_IPV4, ETHER_IPV6, Ipv4, Ipv6, Tcp, Udp};
use crate::words::Words;
use crate::{addresses, answers, forward, generation, next_hop_table, rewrite};

/// Protocols that have no ports and no checksum to change: IPIP, 6in4, GRE and ESP.
const TUNNELS: [Protocol; 4] = [Protocol(4), Protocol(41), Protocol(47), Protocol(50)];

/// An established flow with one of these has something to learn from its next packet.
const UNSETTLED: StatusFlags =
    StatusFlags(StatusFlags::CLIENT_SYN.0 | StatusFlags::SERVER_SYN.0 | StatusFlags::EXTRA_SYN.0);

/// None if the packet must take the slow path.
#[inline(always)]
pub fn forward<P: Packet, T: Tables>(packet: &mut P, tables: &mut T) -> Option<Outcome> {
    if !P::HOOK.is_ingress() && packet.take_handled() {
        return Some(Outcome::Pass);
    }
    if P::HOOK.precedes_prerouting() && packet.is_requeued() {
        return None;
    }
    // One of our programs may have redirected such a packet here.
    if P::HOOK == Hook::FromNetwork
        && (P::LINK_BYTES == 0 || packet.packet_type() != PacketType::Host)
    {
        require(!packet.is_handled())?;
        let device = packet.device();
        require(
            P::LINK_BYTES == 0 || addresses::device_has(tables, &device, DeviceFlags::BRIDGE_PORT),
        )?;
    }
    match packet.ether_type() {
        ETHER_IPV4 => run::<V4, P, T>(packet, tables),
        ETHER_IPV6 => run_for_ipv6(packet, tables),
        _ => None,
    }
}

/// IPv6 addresses spill, and inlined they would take stack from every call of the slow path.
#[inline(never)]
fn run_for_ipv6<P: Packet, T: Tables>(packet: &mut P, tables: &mut T) -> Option<Outcome> {
    run::<V6, P, T>(packet, tables)
}

#[inline(always)]
fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

/// Where a packet without IP options has its fields.
struct Offsets<const N: usize, P>(P);

impl<const N: usize, P: Packet> Offsets<N, P> {
    const IP: u32 = P::LINK_BYTES;
    const TRANSPORT: u32 = Self::IP + wire::ip_bytes::<N>();
    /// Both families have the addresses just before the ports, as a `Tuple` does.
    const TUPLE: u32 = Self::TRANSPORT - 8 * N as u32;
    const LENGTH: u32 = Self::either(offset_of!(Ipv4, length), offset_of!(Ipv6, payload_length));
    const PROTOCOL: u32 = Self::either(offset_of!(Ipv4, protocol), offset_of!(Ipv6, next_header));
    const HOP_LIMIT: u32 = Self::either(offset_of!(Ipv4, hop_limit), offset_of!(Ipv6, hop_limit));
    const FRAGMENT: u32 = Self::IP + offset_of!(Ipv4, fragment) as u32;
    const IP_CHECKSUM: u32 = Self::IP + offset_of!(Ipv4, checksum) as u32;
    /// The upper half of TCP's acknowledgement number.
    const ACKNOWLEDGED: u32 = Self::TRANSPORT + offset_of!(Tcp, acknowledged) as u32;
    const TCP_WORDS: u32 = Self::TRANSPORT + offset_of!(Tcp, words) as u32;
    const TCP_FLAGS: u32 = Self::TRANSPORT + offset_of!(Tcp, flags) as u32;
    const TCP_CHECKSUM: u32 = Self::TRANSPORT + Tcp::CHECKSUM_AT;
    const UDP_CHECKSUM: u32 = Self::TRANSPORT + Udp::CHECKSUM_AT;
    const UDP_END: u32 = Self::TRANSPORT + Udp::BYTES;
    const TCP_END: u32 = Self::TRANSPORT + Tcp::BYTES;

    const fn either(ipv4: usize, ipv6: usize) -> u32 {
        Self::IP + if N == V4 { ipv4 } else { ipv6 } as u32
    }
}

/// Returns the protocol, and the length of the IP packet or of each one that it is to be cut into.
#[inline(always)]
fn parse<const N: usize, P: Packet>(
    window: &impl Window,
    frame: u32,
    segment: u32,
) -> Option<(Protocol, u32)> {
    let version: u8 = window.read(Offsets::<N, P>::IP);
    if N == V4 {
        let fragment = Be16::new(Ipv4::MORE_FRAGMENTS | Ipv4::FRAGMENT_OFFSET);
        require(version == Ipv4::PLAIN)?;
        require(window.read::<u16>(Offsets::<N, P>::FRAGMENT) & cast::<_, u16>(fragment) == 0)?;
    } else {
        require(version >> 4 == 6)?;
    }
    require(window.read::<u8>(Offsets::<N, P>::HOP_LIMIT) > 1)?;
    let protocol = Protocol(window.read(Offsets::<N, P>::PROTOCOL));
    let mut header_bytes = Udp::BYTES;
    if protocol == Protocol::TCP {
        require(window.has(Offsets::<N, P>::TCP_END))?;
        header_bytes = u32::from(window.read::<u8>(Offsets::<N, P>::TCP_WORDS) >> 4) * 4;
        let flags: u8 = window.read(Offsets::<N, P>::TCP_FLAGS);
        require(flags & (Tcp::SYN | Tcp::FIN | Tcp::RST | Tcp::ACK) == Tcp::ACK)?;
        require(header_bytes >= Tcp::BYTES)?;
    } else if protocol != Protocol::UDP {
        let is_tunnel = TUNNELS.into_iter().any(|it| it == protocol);
        require(P::HOOK != Hook::Xdp && segment == 0 && is_tunnel)?;
    }
    let (headers, available) = (
        wire::ip_bytes::<N>() + header_bytes,
        frame.wrapping_sub(P::LINK_BYTES),
    );
    if segment != 0 {
        // Beyond 64 kB the header's own length is 0.
        require(headers <= available)?;
        return Some((protocol, available.min(headers.wrapping_add(segment))));
    }
    let uncounted = if N == V4 { 0 } else { wire::ip_bytes::<N>() };
    let length = u32::from(window.read::<Be16>(Offsets::<N, P>::LENGTH).get()) + uncounted;
    require(headers <= length && length <= available)?;
    Some((protocol, length))
}

#[inline(always)]
fn has_ports<P: Packet>(protocol: Protocol) -> bool {
    P::HOOK == Hook::Xdp || matches!(protocol, Protocol::TCP | Protocol::UDP)
}

/// One word of the packet's tuple.
#[inline(always)]
fn tuple_word<const N: usize, P: Packet>(
    window: &impl Window,
    protocol: Protocol,
    index: usize,
) -> u32 {
    match index < 2 * N || has_ports::<P>(protocol) {
        true => window.read(Offsets::<N, P>::TUPLE + 4 * index as u32),
        false => 0,
    }
}

/// Whether a packet without SYN, FIN or RST leaves the flow in its state.
#[inline(always)]
fn keeps_state(status: FlowStatus, flags: FlowFlags, direction: Direction) -> bool {
    if status.state.is_established() {
        return !status.flags.has(UNSETTLED);
    }
    let waiting = match direction {
        Direction::ORIGINAL => FlowState::OPENING,
        _ => FlowState::ANSWERED,
    };
    status.state == waiting && !flags.has(FlowFlags::UNTRANSLATED)
}

#[inline(always)]
fn run<const N: usize, P: Packet, T: Tables>(packet: &mut P, tables: &mut T) -> Option<Outcome> {
    let arrays = tables.flow_arrays::<N>()?;
    let (frame, segment, device) = (packet.length(), packet.segment_size(), packet.device());
    let mut window = packet.window(Offsets::<N, P>::UDP_END)?;
    let (protocol, length) = parse::<N, P>(&window, frame, segment)?;
    let bucket = Bucket::of(&arrays, |header| {
        let tuple = |index| tuple_word::<N, P>(&window, protocol, index);
        index::hash_key::<N>(header, tuple, protocol, P::HOOK.side())
    })?;
    // These do not depend on the flow, so the CPU does them while it waits for the bucket.
    let (now, current) = (tables.now(), generation::current(tables)?);
    let link = bucket.first_link()?;
    let (words, direction) = (arrays.slot(link.slot())?, link.direction());
    let status: FlowStatus = cast(words.load(slot::STATUS));
    let words = words.after(cast(status));

    let this = slot::half::<N, _>(&words, direction);
    let (kind, path) = (words.load(slot::KIND), this.load(HalfWords::<N>::PATH));
    let (
        flags,
        Path {
            side,
            exit,
            next_hop,
        },
    ) = (FlowFlags(kind.to_ne_bytes()[1]), cast(path));
    let mut difference = u32::from(kind.to_ne_bytes()[0] ^ protocol.0 | side.0 ^ P::HOOK.side().0);
    for index in 0..2 * N + 1 {
        difference |= this.load(index) ^ tuple_word::<N, P>(&window, protocol, index);
    }
    require(difference == 0)?;
    if P::HOOK == Hook::Xdp && exit != Exit::NETWORK {
        return (exit != Exit::TUNNEL).then_some(Outcome::Pass);
    }
    require(keeps_state(status, flags, direction) && exit != Exit::TUNNEL)?;
    require(!answers::is_answer::<P>(flags | FlowFlags::REPLY) || direction != Direction::REPLY)?;
    // A pod can use only its own flows. This replaces a check of each packet's source address.
    if P::HOOK == Hook::FromPod {
        let other = slot::half::<N, _>(&words, direction.opposite());
        require(other.load(HalfWords::<N>::DEVICE) == device.0)?;
    } else if P::HOOK == Hook::ToPod && exit == Exit::PASS {
        require(this.load(HalfWords::<N>::DEVICE) == device.0)?;
    }

    let checked = Generation(this.load(HalfWords::<N>::GENERATION));
    if checked != current {
        require(!generation::concerns::<N, T>(
            tables,
            |at| words.load(at),
            checked,
            current,
        ))?;
        slot::set_generation::<N>(&words, direction, current);
        require(slot::undo_if_reused::<N>(&words, direction, status))?;
    }
    let last_seen = Tick(words.load(slot::LAST_SEEN));
    if last_seen != now {
        require(slot::keeps_next_hops(link.slot(), last_seen, now))?;
        let timeout = (tables.get(SETTINGS, &0)?.timeouts).of(protocol, status.state);
        require(now.since(last_seen) <= timeout)?;
        words.store(slot::LAST_SEEN, now.0);
    }
    if protocol == Protocol::TCP && status.state.is_established() {
        require(window.has(Offsets::<N, P>::TCP_END))?;
        let acknowledged: Be16 = window.read(Offsets::<N, P>::ACKNOWLEDGED);
        let old = ProtocolState(words.load(slot::PROTOCOL_STATE));
        if old.sequence(direction.opposite()) != acknowledged.get() {
            let new = old.with_sequence(direction.opposite(), acknowledged.get());
            words.compare_exchange(slot::PROTOCOL_STATE, old.0, new.0);
        }
    }

    // The next hop `NONE` is never current.
    let hop = tables.words(NEXT_HOPS, next_hop.0.into())?;
    if P::HOOK == Hook::Xdp || next_hop != NextHopId::PASS {
        require(hop.load(next_hop_table::RESOLVED_AT) == now.0)?;
        require(length <= hop.load(next_hop_table::MTU) || !forward::checks_mtu::<P>(exit))?;
    }
    if P::HOOK == Hook::Xdp {
        // XDP can only send a frame back, and must not take one that is for another MAC.
        require(hop.load(next_hop_table::DEVICE) == device.0)?;
        let [_, _, _, own @ ..]: [u16; 6] = cast(next_hop_table::macs(&hop));
        require(
            (0..3).fold(0, |bits, at| {
                bits | own[at] ^ window.read::<u16>(2 * at as u32)
            }) == 0,
        )?;
    }

    if P::LINK_BYTES != 0 && (P::HOOK == Hook::Xdp || next_hop != NextHopId::PASS) {
        let macs = next_hop_table::macs(&hop);
        (0..3).for_each(|at| window.write(4 * at as u32, macs[at]));
    }
    let other = slot::half::<N, _>(&words, direction.opposite());
    let change = translate::<N, P>(&mut window, protocol, &other, forward::hops::<P>(exit));
    drop(window);
    let loaded = change.addresses.and(change.ports).low_word() | difference;
    let outcome = if !slot::is_intact(&words, status, loaded) {
        // It may have been given another flow's addresses.
        Outcome::Drop(DropReason::NoFlow)
    } else if P::HOOK != Hook::Xdp && !change.finish::<N, P>(packet, protocol) {
        Outcome::Drop(DropReason::RewriteFailed)
    } else {
        let flags = flags.with(FlowFlags::REPLY, direction == Direction::REPLY);
        let device = IfIndex(hop.load(next_hop_table::DEVICE));
        forward::redirect(packet, exit, flags, device, |packet| {
            P::LINK_BYTES != 0 || packet.set_macs(&cast(next_hop_table::macs(&hop)))
        })
    };
    match outcome {
        Outcome::Drop(reason) => tables::increment(tables, DROPS, reason as u8),
        _ => forward::count::<P, T>(tables, exit, outcome),
    }
    Some(outcome)
}

/// What a rewrite did to the sums of a packet's parts.
struct Change {
    addresses: Csum,
    ports: Csum,
    hops: u8,
    is_translated: bool,
    /// It is UDP without a checksum.
    is_unsummed: bool,
}

/// Gives the packet the reverse of `other`'s tuple. In XDP that includes every checksum.
#[inline(always)]
fn translate<const N: usize, P: Packet>(
    window: &mut impl Window,
    protocol: Protocol,
    other: &impl Words,
    hops: u8,
) -> Change {
    let mut changes = 0;
    let mut replace = |sum: Csum, index: usize, new: u32| {
        let at = Offsets::<N, P>::TUPLE + 4 * index as u32;
        let old: u32 = window.read(at);
        window.write(at, new);
        changes |= old ^ new;
        sum.replace(old, new)
    };
    let (mut addresses, mut ports) = (Csum::default(), Csum::default());
    for index in 0..2 * N {
        addresses = replace(addresses, index, other.load((index + N) % (2 * N)));
    }
    if has_ports::<P>(protocol) {
        ports = replace(
            ports,
            2 * N,
            other.load(HalfWords::<N>::PORTS).rotate_left(16),
        );
    }
    let hop_limit: u8 = window.read(Offsets::<N, P>::HOP_LIMIT);
    window.write(Offsets::<N, P>::HOP_LIMIT, hop_limit.wrapping_sub(hops));
    if N == V4 && (changes != 0 || hops != 0) {
        let header = addresses.add((!u16::from_ne_bytes([hops, 0])).into());
        let checksum = header.applied_to(window.read(Offsets::<N, P>::IP_CHECKSUM));
        window.write(Offsets::<N, P>::IP_CHECKSUM, checksum);
    }
    let (tcp, udp) = (Offsets::<N, P>::TCP_CHECKSUM, Offsets::<N, P>::UDP_CHECKSUM);
    let is_unsummed = protocol == Protocol::UDP && window.read::<u16>(udp) == 0;
    if P::HOOK == Hook::Xdp && protocol == Protocol::TCP && window.has(Offsets::<N, P>::TCP_END) {
        window.write(tcp, addresses.and(ports).applied_to(window.read(tcp)));
    } else if P::HOOK == Hook::Xdp && !is_unsummed {
        let checksum = addresses.and(ports).applied_to(window.read(udp));
        window.write(udp, if checksum == 0 { u16::MAX } else { checksum });
    }
    Change {
        addresses,
        ports,
        hops,
        is_translated: changes != 0,
        is_unsummed,
    }
}

impl Change {
    /// In TC a checksum may be left to the NIC or come from it, so the kernel must make the change.
    #[inline(always)]
    fn finish<const N: usize, P: Packet>(&self, packet: &mut P, protocol: Protocol) -> bool {
        // No checksum in the packet makes up for a change to IPv6's header, or to unsummed ports.
        if N != V4 && (self.is_translated || self.hops != 0) {
            let fewer_hops = !u16::from_ne_bytes([0, self.hops]);
            packet.add_to_sum(self.addresses.add(fewer_hops.into()).fold());
        }
        if !self.is_translated {
            return true;
        }
        let change = rewrite::change::<N>(protocol, self.addresses, self.ports);
        match protocol {
            Protocol::TCP => packet.patch_checksum(Offsets::<N, P>::TCP_CHECKSUM, change),
            Protocol::UDP if self.is_unsummed => {
                packet.add_to_sum(change.header);
                true
            }
            Protocol::UDP => packet.patch_checksum(Offsets::<N, P>::UDP_CHECKSUM, change),
            _ => true,
        }
    }
}
