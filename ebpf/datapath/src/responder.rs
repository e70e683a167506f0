//! Answers ARP requests and neighbour solicitations for the load-balancer addresses that this node
//! holds, and stops when another MAC announces one. Neither needs the agent.
//!
//! Both steps end the packet's run, so the verifier checks each once, and their stack frames are
//! in no other step's call chain.

use bytemuck::{Pod, Zeroable};
use fairlead_abi::{Addr, Address, Mac, NodeTag, Protocol, Responder, ResponderKey, V4};

use crate::checksum::Csum;
use crate::outcome::Outcome;
use crate::packet::{Hook, Packet, PacketType, Redirect, Sum};
use crate::tables::{RESPONDER, Tables};
use crate::wire::{Be16, Ipv6};

const ETHERNET: u32 = 14;

/// The hardware and protocol types of Ethernet and IPv4, and the lengths of their addresses.
const ARP_FORMAT: [u16; 3] = [1_u16.to_be(), 0x0800_u16.to_be(), 0x0604_u16.to_be()];
const ARP_REQUEST: u16 = 1;
const ARP_REPLY: u16 = 2;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u32 = (1_u32 << 30).to_be();
const OVERRIDE: u32 = (1_u32 << 29).to_be();
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];
/// Shows that no router has forwarded the packet.
const ON_LINK: u8 = 255;
const ALL_NODES: Address = Addr([0xff02_0000_u32.to_be(), 0, 0, 1_u32.to_be()]);
const ALL_NODES_MAC: Mac = Mac([0x33, 0x33, 0, 0, 0, 1]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arp {
    format: [u16; 3],
    operation: Be16,
    sender_mac: Mac,
    sender: [u16; 2],
    target_mac: Mac,
    target: [u16; 2],
}

/// A solicitation or an advertisement, up to its options.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Discovery {
    kind: u8,
    code: u8,
    checksum: u16,
    flags: u32,
    target: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MacOption {
    header: [u8; 2],
    mac: Mac,
}

const ARP_END: u32 = ETHERNET + size_of::<Arp>() as u32;
const DISCOVERY_AT: u32 = ETHERNET + size_of::<Ipv6>() as u32;
const OPTION_AT: u32 = DISCOVERY_AT + size_of::<Discovery>() as u32;
const OPTION_END: u32 = OPTION_AT + size_of::<MacOption>() as u32;
const TAG_BYTES: u32 = size_of::<NodeTag>() as u32;

/// The responder's part of the scratch memory.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(8))]
pub struct Exchange {
    key: ResponderKey,
    entry: Responder,
    /// The request's.
    tag: NodeTag,
    /// The destination, then the source.
    macs: [Mac; 2],
    arp: Arp,
    ip: Ipv6,
    discovery: Discovery,
    option: MacOption,
}

#[inline(always)]
pub const fn runs_on<P: Packet>() -> bool {
    matches!(P::HOOK, Hook::FromNetwork) && P::LINK_BYTES == ETHERNET
}

#[inline(never)]
pub fn arp<P: Packet, T: Tables>(packet: &mut P, tables: &mut T, work: &mut Exchange) -> Outcome {
    if !packet.load(ETHERNET, &mut work.arp) || differ(&work.arp.format, &ARP_FORMAT) {
        return Outcome::Pass;
    }
    let [sender, target]: [u32; 2] = [work.arp.sender, work.arp.target].map(bytemuck::cast);
    work.key.address = Addr::<V4>([target]).widen();
    if !look_up(packet, tables, work) {
        return Outcome::Pass;
    }
    if sender == target {
        work.macs[1] = work.arp.sender_mac;
        return hear_announcement(tables, work);
    }
    if work.arp.operation.get() != ARP_REQUEST {
        return Outcome::Pass;
    }
    let arp = &mut work.arp;
    arp.operation = Be16::new(ARP_REPLY);
    core::mem::swap(&mut arp.sender, &mut arp.target);
    arp.target_mac = arp.sender_mac;
    arp.sender_mac = work.entry.mac;
    work.macs[0] = work.macs[1];
    let is_written = packet.store(ETHERNET, &work.arp, Sum::Kept)
        && (!has_tag(packet, work, ARP_END) || packet.store(ARP_END, &work.entry.tag, Sum::Kept));
    send(packet, work, is_written)
}

/// Whether an IPv6 packet is a neighbour solicitation or advertisement.
#[inline(never)]
pub fn is_discovery<P: Packet>(packet: &mut P, work: &mut Exchange) -> bool {
    packet.load(ETHERNET, &mut work.ip)
        && work.ip.next_header == Protocol::ICMPV6
        && work.ip.hop_limit == ON_LINK
        && packet.load(DISCOVERY_AT, &mut work.discovery)
        && matches!(work.discovery.kind, SOLICITATION | ADVERTISEMENT)
}

/// For a packet that [`is_discovery`] has read.
#[inline(never)]
pub fn discovery<P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Exchange,
) -> Outcome {
    work.key.address = work.discovery.target;
    if work.discovery.code != 0 || work.key.address.is_ipv4() || !look_up(packet, tables, work) {
        return Outcome::Pass;
    }
    if work.discovery.kind == ADVERTISEMENT {
        if packet.load(OPTION_AT, &mut work.option)
            && u16::from_ne_bytes(work.option.header) == u16::from_ne_bytes(TARGET_MAC_OPTION)
        {
            work.macs[1] = work.option.mac;
        }
        return match work.discovery.flags & SOLICITED {
            0 => hear_announcement(tables, work),
            _ => Outcome::Pass,
        };
    }
    let mut end = OPTION_END + TAG_BYTES;
    if !has_tag(packet, work, OPTION_END) {
        // Zeros add nothing to the checksum.
        (work.entry.tag, end) = (NodeTag::zeroed(), OPTION_END);
    }
    work.ip.payload_length = Be16::new((end - DISCOVERY_AT) as u16);
    make_advertisement(work);
    let is_written = packet.resize(end) && store_advertisement(packet, work);
    send(packet, work, is_written)
}

#[inline(never)]
fn make_advertisement(work: &mut Exchange) {
    // A host that checks whether the address is free has no address yet to be answered at.
    if work.ip.source.is_unspecified() {
        (work.ip.destination, work.macs[0]) = (ALL_NODES, ALL_NODES_MAC);
        work.discovery.flags = OVERRIDE;
    } else {
        (work.ip.destination, work.macs[0]) = (work.ip.source, work.macs[1]);
        work.discovery.flags = SOLICITED | OVERRIDE;
    }
    work.ip.source = work.discovery.target;
    (work.discovery.kind, work.discovery.checksum) = (ADVERTISEMENT, 0);
    (work.option.header, work.option.mac) = (TARGET_MAC_OPTION, work.entry.mac);
    work.discovery.checksum = Csum::default()
        .add_all(&work.ip.source.0)
        .add_all(&work.ip.destination.0)
        .add(u32::from(work.ip.payload_length.get()).to_be())
        .add(u32::from(Protocol::ICMPV6.0).to_be())
        .add_all::<6>(bytemuck::must_cast_ref(&work.discovery))
        .add_all::<2>(&bytemuck::must_cast(work.option))
        .add_all::<4>(bytemuck::must_cast_ref(&work.entry.tag))
        .checksum();
}

#[inline(never)]
fn store_advertisement<P: Packet>(packet: &mut P, work: &Exchange) -> bool {
    packet.store(ETHERNET, &work.ip, Sum::Kept)
        && packet.store(DISCOVERY_AT, &work.discovery, Sum::Kept)
        && packet.store(OPTION_AT, &work.option, Sum::Kept)
        && (work.entry.tag.magic == 0 || packet.store(OPTION_END, &work.entry.tag, Sum::Kept))
}

/// Whether this node answers for `work.key.address` on the packet's device.
#[inline(never)]
fn look_up<P: Packet, T: Tables>(packet: &mut P, tables: &mut T, work: &mut Exchange) -> bool {
    work.key.device = packet.device();
    packet.packet_type() != PacketType::OtherHost
        && tables.read(RESPONDER, &work.key, &mut work.entry)
        && work.entry.is_replaced == 0
        && packet.load(0, &mut work.macs)
}

/// The frame goes on to the stack, where the agent hears it too.
#[inline(never)]
fn hear_announcement<T: Tables>(tables: &mut T, work: &Exchange) -> Outcome {
    // A switch or a proxy may send the node's own announcement back.
    let [source, own] = [&work.macs[1], &work.entry.mac].map(bytemuck::must_cast_ref);
    if differ(source, own)
        && let Some(entry) = tables.get(RESPONDER, &work.key)
    {
        entry.is_replaced = 1;
    }
    Outcome::Pass
}

#[inline(always)]
fn has_tag<P: Packet>(packet: &P, work: &mut Exchange, at: u32) -> bool {
    packet.load(at, &mut work.tag) && work.tag.magic == NodeTag::MAGIC
}

#[inline(always)]
fn send<P: Packet>(packet: &mut P, work: &mut Exchange, is_written: bool) -> Outcome {
    work.macs[1] = work.entry.mac;
    if !(is_written && packet.set_macs(&work.macs)) {
        return Outcome::Consumed;
    }
    packet.mark_handled();
    packet.redirect(packet.device(), Redirect::Egress);
    Outcome::Redirected
}

/// `!=` would call `bcmp`, a byte loop in BPF.
#[inline(always)]
fn differ(one: &[u16; 3], other: &[u16; 3]) -> bool {
    (one[0] ^ other[0]) | (one[1] ^ other[1]) | (one[2] ^ other[2]) != 0
}
