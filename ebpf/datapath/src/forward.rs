//! Translates a packet and sends it to its flow's next hop.

use fairlead_abi::prerouting::DIVERTED_PRIORITY;
use fairlead_abi::{Counter, DropReason, Exit, FlowFlags, IfIndex, Protocol, Side, Tuple, V4};

use crate::checksum::Csum;
use crate::entry::View;
use crate::headers::{Headers, PacketFlags};
use crate::outcome::Outcome;
use crate::packet::{Hook, Neighbour, Packet, Redirect};
use crate::tables::Tables;
use crate::wire::{Be16, Ipv4, Udp};
use crate::work::{Work, WorkFlags};
use crate::{filter, rewrite};

const REWRITE_FAILED: Outcome = Outcome::Drop(DropReason::RewriteFailed);

/// What to take off the hop limit: 1 where a redirect replaces the kernel's forwarding.
#[inline(always)]
pub fn hops<P: Packet>(exit: Exit) -> u8 {
    u8::from(
        P::HOOK == Hook::Xdp || (P::HOOK.is_ingress() && matches!(exit, Exit::POD | Exit::NETWORK)),
    )
}

/// Whether we must check the MTU. The stack checks for itself, and `bpf_redirect_peer` has no limit.
#[inline(always)]
pub fn checks_mtu<P: Packet>(exit: Exit) -> bool {
    P::HOOK == Hook::Xdp || exit.leaves_node() || (exit == Exit::POD && !P::HOOK.is_ingress())
}

#[inline(always)]
fn is_too_big<const N: usize, P: Packet>(packet: &P, headers: &Headers<N>, flow: &View<N>) -> bool {
    if headers.length <= flow.next_hop.mtu || !checks_mtu::<P>(flow.exit) {
        return false;
    }
    let segment = packet.segment_size();
    let transport = match headers.key.protocol {
        _ if segment == 0 => return true,
        Protocol::TCP => headers.tcp.header_bytes(),
        Protocol::UDP => Udp::BYTES,
        _ => return false,
    };
    let network = headers.transport_offset.wrapping_sub(P::LINK_BYTES);
    network.wrapping_add(transport).wrapping_add(segment) > flow.next_hop.mtu
}

/// Whether XDP can send this packet back out.
#[inline(always)]
fn suits_xdp<const N: usize, P: Packet>(packet: &P, work: &Work<N>) -> bool {
    let flow = &work.entry.flow;
    flow.exit.leaves_node()
        && flow.next_hop.resolved_at == work.now
        && work.headers.hop_limit() > 1
        && !is_too_big(packet, &work.headers, flow)
        && flow.next_hop.device == packet.device()
        && filter::is_addressed_to(packet, &flow.next_hop.source_mac)
}

#[inline(always)]
fn to_next_hop<const N: usize, P: Packet>(packet: &mut P, flow: &View<N>) -> Outcome {
    let hop = &flow.next_hop;
    redirect(packet, flow.exit, flow.flags, hop.device, |packet| {
        packet.set_macs(&[hop.destination_mac, hop.source_mac])
    })
}

/// Sends a translated packet to `device`, or lets it pass if its exit says so.
#[inline(always)]
pub fn redirect<P: Packet>(
    packet: &mut P,
    exit: Exit,
    flags: FlowFlags,
    device: IfIndex,
    set_macs: impl FnOnce(&mut P) -> bool,
) -> Outcome {
    let how = match exit {
        _ if P::HOOK == Hook::Xdp => Redirect::Egress,
        Exit::POD if P::HOOK.is_ingress() => Redirect::Peer,
        Exit::POD | Exit::NETWORK | Exit::TUNNEL => Redirect::Egress,
        Exit::HOST => {
            if !flags.has(FlowFlags::REPLY) {
                packet.set_masquerade_mark(flags.has(FlowFlags::MARKED));
            } else if flags.has(FlowFlags::FROM_NODE) && device != IfIndex::LOOPBACK {
                // It enters by a device that has our ingress hook.
                packet.mark_handled();
            }
            Redirect::Ingress
        }
        _ => {
            if flags.has(FlowFlags::MARKED) {
                packet.set_masquerade_mark(P::HOOK.is_ingress());
            } else if P::HOOK == Hook::FromNetwork && exit == Exit::DIVERTED {
                packet.set_priority(DIVERTED_PRIORITY);
            }
            return Outcome::Pass;
        }
    };
    if !set_macs(packet) {
        return REWRITE_FAILED;
    }
    if how == Redirect::Egress {
        packet.mark_handled();
    }
    packet.redirect(device, how);
    Outcome::Redirected
}

#[inline(always)]
pub fn count<P: Packet, T: Tables>(tables: &mut T, exit: Exit, outcome: Outcome) {
    match (P::HOOK, outcome) {
        (Hook::Xdp, Outcome::Redirected) => tables.count(Counter::XdpForwarded),
        (Hook::FromNetwork, Outcome::Redirected) if exit.leaves_node() => {
            tables.count(Counter::TcForwarded);
        }
        _ => {}
    }
}

/// Forwards any packet of `work.entry`, also one that is too big, SCTP or for direct server return.
#[inline(never)]
pub fn slow<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Outcome {
    let flow = &work.entry.flow;
    if P::HOOK == Hook::Xdp {
        if !suits_xdp(packet, work) {
            return Outcome::Pass;
        }
        if flow.exit == Exit::TUNNEL {
            return send(packet, work);
        }
        return match rewrite::translate(packet, &mut work.headers, &flow.translated, 1) {
            true => to_next_hop(packet, flow),
            false => REWRITE_FAILED,
        };
    }

    if hops::<P>(flow.exit) != 0 && work.headers.hop_limit() <= 1 {
        return Outcome::Drop(DropReason::HopLimit);
    }
    // All fragments go the same way, or netfilter would wait for ever for the short one.
    let first_is_too_big = work.headers.flags.has(PacketFlags::LATER_FRAGMENT)
        && checks_mtu::<P>(flow.exit)
        && work.fragments.record.length > flow.next_hop.mtu;
    let too_big = first_is_too_big || is_too_big(packet, &work.headers, flow);
    // The far end of the tunnel reassembles nothing.
    let is_dsr = flow.exit == Exit::TUNNEL;
    if too_big && (is_dsr || !(keeps_ignore_df(packet, work) || allow_fragmenting(work))) {
        return Outcome::Drop(DropReason::TooBig);
    }
    if is_dsr {
        return send(packet, work);
    }
    work.set(WorkFlags::TOO_BIG, too_big);
    let to = &work.entry.flow.translated;
    if work.headers.key.protocol == Protocol::SCTP
        && !work.sctp.apply(packet, tables, &work.headers, to)
    {
        return REWRITE_FAILED;
    }
    let hops = match work.has(WorkFlags::TOO_BIG) {
        true => 0,
        false => hops::<P>(work.entry.flow.exit),
    };
    if !translate(packet, &mut work.headers, &work.entry.flow.translated, hops) {
        return REWRITE_FAILED;
    }
    T::barrier(work);
    if work.has(WorkFlags::TOO_BIG) {
        // Only the stack can fragment it. The mark makes our egress hook pass the fragments.
        packet.mark_handled();
        if keeps_ignore_df(packet, work) {
            // Without its local route, `lo` hands it to the stack to be forwarded.
            return if packet.set_tunnel_id(0) {
                Outcome::Pass
            } else {
                REWRITE_FAILED
            };
        }
        if !packet.set_macs(&[work.settings.host_mac; 2]) {
            return REWRITE_FAILED;
        }
        packet.redirect(work.settings.host_device, Redirect::Ingress);
        return Outcome::Redirected;
    }
    send(packet, work)
}

#[inline(never)]
fn translate<const N: usize, P: Packet>(
    packet: &mut P,
    headers: &mut Headers<N>,
    to: &Tuple<N>,
    hops: u8,
) -> bool {
    rewrite::translate(packet, headers, to, hops)
}

/// Whether this is a whole IPv6 datagram of the node's on `lo`. The stack fragments a forwarded
/// one only while it has its socket's `ignore_df`, which a redirect clears and `lo` does not.
#[inline(always)]
fn keeps_ignore_df<const N: usize, P: Packet>(packet: &P, work: &Work<N>) -> bool {
    N != V4
        && P::HOOK == Hook::FromHost
        && packet.device() == IfIndex::LOOPBACK
        && work.headers.key.protocol == Protocol::UDP
        && work.headers.flags == PacketFlags::NONE
}

/// Whether the packet may be fragmented. The node's own datagrams may, and lose their DF bit: the
/// stack sized them for the route to the frontend, and would have fragmented them for the real one.
#[inline(always)]
fn allow_fragmenting<const N: usize>(work: &mut Work<N>) -> bool {
    let ip = &mut work.headers.ipv4;
    if N != V4 || ip.fragment.get() & Ipv4::DONT_FRAGMENT == 0 {
        return N == V4;
    }
    let flags = work.entry.flow.flags;
    if ip.protocol != Protocol::UDP
        || !flags.has(FlowFlags::FROM_NODE)
        || flags.has(FlowFlags::REPLY)
    {
        return false;
    }
    let cleared = Be16::new(ip.fragment.get() & !Ipv4::DONT_FRAGMENT);
    ip.checksum = Csum::default()
        .replace_half(bytemuck::cast(ip.fragment), bytemuck::cast(cleared))
        .applied_to(ip.checksum);
    ip.fragment = cleared;
    true
}

/// Sends a packet that needs no more translation.
#[inline(never)]
pub fn send<const N: usize, P: Packet>(packet: &mut P, work: &mut Work<N>) -> Outcome {
    if P::HOOK.side() == Side::NETWORK
        && work.entry.flow.exit == Exit::TUNNEL
        && !(work.vxlan).encapsulate(packet, &work.headers, &work.entry, &work.settings)
    {
        return REWRITE_FAILED;
    }
    let flow = &work.entry.flow;
    if P::HOOK == Hook::Xdp || !flow.exit.leaves_node() || !work.has(WorkFlags::ROUTED) {
        return to_next_hop(packet, flow);
    }
    // The neighbour table replaces the Ethernet header, but there must be one.
    if P::LINK_BYTES == 0 && !packet.set_macs(&[work.settings.host_mac; 2]) {
        return REWRITE_FAILED;
    }
    work.routes.neighbour = Neighbour {
        family: work.routes.flow.family.into(),
        address: work.routes.flow.destination,
    };
    packet.mark_handled();
    // A packet from the stack still carries its old route. If it has to wait for the neighbour,
    // the kernel would send it to that route's next hop instead.
    let needs_route = work.has(WorkFlags::MULTIPOINT)
        || !(P::HOOK.is_ingress() || work.has(WorkFlags::NEIGHBOUR_KNOWN));
    if !needs_route {
        packet.redirect_to_neighbour(work.routes.flow.device, Some(&mut work.routes.neighbour));
    } else {
        packet.redirect_to_neighbour(work.routes.flow.device, None);
    }
    Outcome::Redirected
}
