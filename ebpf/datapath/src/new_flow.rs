//! Decides on a flow's first packet: its translation, and where both directions go.
//!
//! A flow either bypasses the kernel's stack in both directions or traverses it in both, so that
//! netfilter never sees only one.

use bytemuck::Zeroable;
use fairlead_abi::{
    DeviceFlags, DropReason, Exit, FlowFlags, LOOPBACK_SOURCE, LocalFlags, RangeFlags,
    SettingsFlags, Side,
};

use crate::entry::View;
use crate::headers::{Headers, PacketFlags, has_handshake};
use crate::outcome::{Outcome, Step, drops_unknown, ensure, without_flow};
use crate::packet::{Hook, Packet};
use crate::tables::{DEVICES, Tables};
use crate::work::{Work, WorkFlags};
use crate::{
    addresses, backend, detour, dsr, filter, frontend, host_stack, next_hop, node_local, snat, wire,
};

/// Fills in `work.entry`, with its next hop.
#[inline(always)]
pub fn decide<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    let needs_stack = SettingsFlags::HOST_STACK | SettingsFlags::PREROUTING;
    if P::HOOK == Hook::Xdp && work.settings.flags.has(needs_stack) {
        return Err(Outcome::Pass);
    }
    filter::martians(packet, tables, work)?;
    initialize(packet, work);

    let is_dsr = P::HOOK == Hook::FromNetwork && work.has(WorkFlags::DSR_DECAPSULATED);
    let is_for_frontend = !is_dsr
        && may_balance(packet, work)
        && frontend::is_served_here(packet, tables, work)
        && frontend::find(packet, tables, work)
        && !node_local::takes_connection(packet, tables, work);
    let has_frontend = is_for_frontend && !is_ipsec_client::<N, P, T>(tables, work);
    let is_service = is_dsr || has_frontend;
    work.set(WorkFlags::HAS_FRONTEND, has_frontend);
    work.set(WorkFlags::HAS_FLOW, true);
    if cannot_open_flow(&work.headers) {
        let reason = DropReason::NoFlow;
        return Err(if is_service {
            Outcome::Drop(reason)
        } else {
            without_flow(packet, reason)
        });
    }
    if is_dsr {
        // The replies would leave in clear.
        let needs_ipsec = host_stack::is_ipsec_source(tables, work);
        ensure(!needs_ipsec, DropReason::NoFlow)?;
        backend::dnat(&mut work.entry.flow, &work.service.dsr_backend);
    } else if is_service {
        backend::select(packet, tables, work)?;
    }
    match P::HOOK {
        Hook::Xdp if !is_service => return Err(Outcome::Pass),
        Hook::FromHost if !is_service => {
            return Err(without_flow(packet, DropReason::NoSuchService));
        }
        Hook::ToPod | Hook::ToNetwork if !is_service => host_stack::leave(packet, tables, work)?,
        Hook::FromNetwork if is_for_frontend && !is_service => {
            work.entry.flow.exit = Exit::DIVERTED;
        }
        _ => {
            let traverses = P::HOOK.is_ingress() && host_stack::must_traverse(packet, tables, work);
            work.set(WorkFlags::TRAVERSES_STACK, traverses);
            choose_exit(packet, tables, work)?;
        }
    }
    filter::tunnel_injection(packet, tables, work)?;
    work.enforce_policy(tables)?;
    next_hop::refresh(packet, tables, work).or_else(|outcome| match outcome {
        // XDP leaves this packet to TC, which must find the flow with its backend.
        Outcome::Pass => Ok(()),
        dropped => Err(dropped),
    })
}

/// A reply or a reset cannot open a flow. A later fragment can, since it may be reordered ahead of
/// the first, but only in protocols whose ports say all that matters.
#[inline(always)]
fn cannot_open_flow<const N: usize>(headers: &Headers<N>) -> bool {
    let protocol = headers.key.protocol;
    if headers.flags.has(PacketFlags::LATER_FRAGMENT) {
        return has_handshake(protocol) || protocol == wire::icmp_protocol::<N>();
    }
    (headers.flags).has(PacketFlags::SYN_ACK | PacketFlags::RST | PacketFlags::ECHO_REPLY)
}

/// An IPsec policy names the frontend's address, so the stack must see this client's packets
/// untranslated, in both directions. They are balanced when they reach the host device.
#[inline(always)]
fn is_ipsec_client<const N: usize, P: Packet, T: Tables>(
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    P::HOOK.side() == Side::NETWORK && host_stack::is_ipsec_source(tables, work)
}

/// Makes `work.entry` a flow that is not translated and not redirected.
#[inline(never)]
pub fn initialize<const N: usize, P: Packet>(packet: &mut P, work: &mut Work<N>) {
    let from_node = !P::HOOK.is_ingress() && work.headers.is_from_node(packet);
    let flow = &mut work.entry.flow;
    *flow = View {
        translated: work.entry.key.tuple,
        generation: work.generation,
        flags: FlowFlags::NONE.with(FlowFlags::FROM_NODE, from_node),
        exit: Exit::PASS,
        reverse_exit: Exit::PASS,
        reverse_side: Side::STACK,
        ..View::zeroed()
    };
    // Replies return by this device: a socket of the node may be bound to it.
    if matches!(P::HOOK, Hook::FromPod | Hook::ToNetwork) {
        flow.reverse_device = packet.device();
    }
}

/// A mid-stream packet without a flow is balanced like a new connection, so that a backend resets
/// it. But in proxy mode it may be kube-proxy's, and on `lo` it may be for a socket of the node.
#[inline(always)]
fn may_balance<const N: usize, P: Packet>(packet: &P, work: &Work<N>) -> bool {
    let takes_mid_stream = match P::HOOK {
        Hook::FromHost => drops_unknown(packet),
        _ => !work.settings.flags.has(SettingsFlags::PROXY_MODE),
    };
    takes_mid_stream || !work.headers.is_mid_stream()
}

/// Chooses how packets reach the translated destination, and applies SNAT if that needs it.
#[inline(never)]
fn choose_exit<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    let destination = &work.entry.flow.translated.destination;
    let local = addresses::local(tables, &mut work.keys.local, destination)
        .map(|local| (local.flags, local.device));
    let from_node = work.entry.flow.flags.has(FlowFlags::FROM_NODE);
    match local {
        Some((flags, _)) if flags.has(LocalFlags::POD) && work.has(WorkFlags::TRAVERSES_STACK) => {
            host_stack::enter(work, false)
        }
        Some((flags, _)) if flags.has(LocalFlags::SHAPED) && P::HOOK.is_ingress() => {
            host_stack::enter(work, false)
        }
        Some((flags, _)) if flags.has(LocalFlags::SHAPED) && from_node => {
            reenter_stack::<N, P>(work, false)
        }
        Some((flags, veth)) if flags.has(LocalFlags::POD) => {
            set_exits::<N, P>(work, Exit::POD, Side::POD);
            work.entry.flow.next_hop.device = veth;
            if work.has(WorkFlags::NEEDS_SNAT) || from_node {
                return snat::to_address(work, work.settings.gateway.get());
            }
            Ok(())
        }
        // The node's own address.
        Some(_) if P::HOOK.is_ingress() => Ok(()),
        Some(_) => {
            set_exits::<N, P>(work, Exit::HOST, Side::STACK);
            snat::to_address(work, LOOPBACK_SOURCE.get())
        }
        None if P::HOOK.is_ingress() && work.settings.flags.has(SettingsFlags::PROXY_MODE) => {
            let is_ipsec = host_stack::is_ipsec_destination(tables, work);
            host_stack::enter(work, is_ipsec)
        }
        None => choose_remote_exit(packet, tables, work),
    }
}

/// The same for a destination that is not on this node.
#[inline(always)]
fn choose_remote_exit<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    let range = work.destination_range(tables);
    if !work.settings.flags.has(SettingsFlags::PROXY_MODE) {
        ensure(!range.has(RangeFlags::LOCAL_PODS), DropReason::NoSuchPod)?;
        ensure(!range.has(RangeFlags::SERVICES), DropReason::NoSuchService)?;
    }
    if P::HOOK == Hook::FromPod && range.has(RangeFlags::UNKNOWN_PORTS) {
        detour::check_untranslated(tables, work)?;
    }
    if P::HOOK == Hook::FromPod && work.pod_route.gateway_pod().is_none() {
        if work.settings.flags.has(SettingsFlags::MASQUERADE)
            && !range.has(RangeFlags::NO_MASQUERADE)
        {
            let is_service = work.entry.flow.flags.has(FlowFlags::SERVICE);
            work.set(WorkFlags::NEEDS_SNAT, true);
            work.set(WorkFlags::MASQUERADED, !is_service);
        }
    } else if work.entry.flow.flags.has(FlowFlags::SERVICE) {
        // Nothing else would bring the replies back through this node.
        work.set(WorkFlags::NEEDS_SNAT, true);
    } else {
        return Ok(());
    }

    let is_ipsec = range.has(RangeFlags::IPSEC);
    if is_ipsec && !P::HOOK.is_ingress() {
        // The stack masquerades it on this second pass, and then finds the IPsec policy.
        return reenter_stack::<N, P>(work, true);
    }
    // Direct server return never traverses the host stack here, where conntrack would see one
    // direction.
    let is_dsr = P::HOOK.side() == Side::NETWORK
        && !is_ipsec
        && !host_stack::has_other_link_header(packet, tables)
        && dsr::applies(tables, work, range);
    work.set(WorkFlags::DSR, is_dsr);
    if work.has(WorkFlags::TRAVERSES_STACK) && !is_dsr {
        return host_stack::enter(work, is_ipsec || P::HOOK.side() == Side::NETWORK);
    }
    // Replies must meet our programs, so we redirect only to a device that has them.
    let device = match next_hop::look_up(packet, work) {
        true => (tables.get(DEVICES, &work.routes.flow.device)).map(|it| it.flags),
        false => None,
    };
    let is_dsr = work.has(WorkFlags::DSR);
    if device.is_none_or(|flags| flags.has(DeviceFlags::OTHER_HEADER) && !is_dsr) {
        work.set(WorkFlags::ROUTED, false);
        if P::HOOK.is_ingress() {
            return host_stack::enter(work, device.is_some() && P::HOOK.side() == Side::NETWORK);
        }
        ensure(device.is_some(), DropReason::NoRoute)?;
        return reenter_stack::<N, P>(work, false);
    }
    if is_dsr {
        set_exits::<N, P>(work, Exit::TUNNEL, Side::NOWHERE);
        return Ok(());
    }
    set_exits::<N, P>(work, Exit::NETWORK, Side::NETWORK);
    if work.has(WorkFlags::NEEDS_SNAT) {
        return snat::to_device(packet, tables, work, work.routes.flow.device);
    }
    Ok(())
}

/// Hands a flow that has left the stack back to it, to be forwarded and masqueraded.
#[inline(always)]
fn reenter_stack<const N: usize, P: Packet>(work: &mut Work<N>, needs_mark: bool) -> Step {
    set_exits::<N, P>(work, Exit::HOST, Side::STACK);
    work.set(WorkFlags::NEEDS_SNAT, true);
    host_stack::enter(work, needs_mark)?;
    snat::to_address(work, LOOPBACK_SOURCE.get())
}

/// Redirects requests to `exit`, and replies back to where the requests come from.
#[inline(always)]
fn set_exits<const N: usize, P: Packet>(work: &mut Work<N>, exit: Exit, replies_arrive: Side) {
    let flow = &mut work.entry.flow;
    flow.exit = exit;
    flow.reverse_side = replies_arrive;
    flow.reverse_exit = match P::HOOK.side() {
        Side::POD => Exit::POD,
        Side::NETWORK => Exit::NETWORK,
        _ => Exit::HOST,
    };
}
