//! The decision on a flow's first packet: its translation, and where both directions go.
//!
//! A flow either bypasses the kernel's stack in both directions or crosses it in both, so that
//! netfilter never sees half of one. A flow that crosses is two flows here: the one on the way in
//! translates the destination, the one on the way out the source.

use bytemuck::Zeroable;
use fairlead_abi::{
    Addr, Device, DropReason, Exit, Flow, FlowFlags, FlowState, IfIndex, LOOPBACK_SOURCE,
    LocalFlags, RangeFlags, SettingsFlags, Side,
};

use crate::dispatch::{must_vouch, without_flow};
use crate::tables::{DEVICES, LOCALS};
use crate::work::{Headers, Notes, Place, Step, Traits, ensure};
use crate::{
    Hook, Outcome, Packet, Tables, Work, flows, guard, policy, route, service, track, tunnel, wire,
};

/// Whether a packet only makes sense within a flow. A later fragment that has its ports may still
/// get here before the first, and stands in for it unless the header says more than the ports.
#[inline(always)]
fn is_never_first<const N: usize>(headers: &Headers<N>) -> bool {
    let protocol = headers.key.protocol;
    if headers.traits.has(Traits::LATER_FRAGMENT) {
        return track::has_handshake(protocol) || protocol == wire::icmp_protocol::<N>();
    }
    (headers.traits).has(Traits::ACCEPTS | Traits::ABORTS | Traits::ECHO_REPLY)
}

/// Fills in `work.own`, with the way out resolved.
#[inline(always)]
pub fn decide<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    guard::addresses(packet, tables, work)?;
    begin(packet, work);

    let carried = P::HOOK == Hook::FromNetwork && work.notes.has(Notes::CARRIED);
    let has_frontend = !carried
        && may_balance(packet, work)
        && service::serves(packet, tables, work)
        && service::find(tables, work);
    let is_service = carried || has_frontend;
    work.notes = work.notes.with(Notes::FRONTEND, has_frontend) | Notes::FLOW;
    if is_never_first(&work.packet) {
        let reason = DropReason::NoFlow;
        return Err(if is_service {
            Outcome::Drop(reason)
        } else {
            without_flow(packet, reason)
        });
    }
    if carried {
        service::aim(&mut work.own.flow, &work.carried);
    } else if is_service {
        service::balance(packet, tables, work)?;
    }
    match P::HOOK {
        Hook::Xdp if !is_service => return Err(Outcome::Pass),
        Hook::FromHost if !is_service => {
            return Err(without_flow(packet, DropReason::NoSuchService));
        }
        Hook::ToPod | Hook::ToNetwork if !is_service => leave_stack(packet, tables, work)?,
        _ => steer(packet, tables, work)?,
    }
    guard::not_into_tunnel::<N, P, T>(tables, work)?;
    policy::judge(tables, work)?;
    route::refresh(packet, tables, work).or_else(|outcome| match outcome {
        // XDP leaves this packet to TC, which must find the backend already chosen.
        Outcome::Pass => Ok(()),
        dropped => Err(dropped),
    })
}

/// Starts from a flow that is untranslated and crosses the stack.
#[inline(never)]
fn begin<const N: usize, P: Packet>(packet: &mut P, work: &mut Work<N>) {
    let flow = &mut work.own.flow;
    *flow = Flow {
        translated: work.own.key.tuple,
        last_seen: work.now,
        generation: work.generation,
        state: FlowState::OPENING,
        flags: FlowFlags::NONE
            .with(
                FlowFlags::FROM_NODE,
                !P::HOOK.is_ingress() && guard::is_from_node(packet, &work.packet),
            )
            .with(
                FlowFlags::SYNCHRONIZED,
                work.packet.traits.has(Traits::OPENS),
            ),
        sequence: track::initial_sequence(&work.packet),
        exit: Exit::PASS,
        twin_exit: Exit::PASS,
        twin_side: Side::STACK,
        ..Flow::zeroed()
    };
    if P::HOOK == Hook::FromPod {
        flow.twin_device = packet.device();
    }
}

/// A connection that is under way and unknown to us is balanced afresh, so that a backend resets
/// it. But beside another CNI it may be kube-proxy's, and on `lo` it is the node's own business.
#[inline(always)]
fn may_balance<const N: usize, P: Packet>(packet: &P, work: &Work<N>) -> bool {
    let takes_over = match P::HOOK {
        Hook::FromHost => must_vouch(packet),
        _ => !work.settings.flags.has(SettingsFlags::PROXY_MODE),
    };
    takes_over || !track::is_mid_stream(&work.packet)
}

/// A flow on its way out of the stack: the node's own, or the second half of one that crosses.
#[inline(never)]
fn leave_stack<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    if P::HOOK == Hook::ToPod {
        let receiver = route::pod_at(tables, &work.own.key.tuple.destination);
        ensure(receiver == packet.device(), DropReason::NoSuchPod)?;
        work.own.flow.twin_side = Side::POD;
        work.own.flow.hop.device = receiver;
        return Ok(());
    }
    work.own.flow.twin_side = Side::NETWORK;
    if guard::is_from_node(packet, &work.packet) {
        return Ok(());
    }
    work.rival.key = work.own.key;
    work.rival.key.tuple = work.own.key.tuple.reversed();
    work.rival.place = Place::NONE;
    if flows::find(tables, &mut work.rival)
        && work.rival.flow.flags.has(FlowFlags::SNAT_ON_EXIT)
        && work.rival.flow.flags.has(FlowFlags::REPLY)
    {
        return snat_to_device(packet, tables, work, packet.device());
    }
    Ok(())
}

/// Chooses the way to the translated destination.
#[inline(never)]
fn steer<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    work.keys.range.address = work.own.flow.translated.destination.widen();
    let local = tables
        .get(LOCALS, &work.keys.range.address)
        .map(|local| (local.flags, local.device));
    match local {
        Some((flags, pod)) if flags.has(LocalFlags::POD) => {
            bypass::<N, P>(work, Exit::POD, Side::POD);
            work.own.flow.hop.device = pod;
            if work.notes.has(Notes::SNAT) || !P::HOOK.is_ingress() {
                return snat(work, work.settings.gateway.get());
            }
            Ok(())
        }
        Some(_) if P::HOOK.is_ingress() => Ok(()),
        Some(_) => {
            bypass::<N, P>(work, Exit::HOST, Side::STACK);
            snat(work, LOOPBACK_SOURCE.get())
        }
        None if P::HOOK.is_ingress() && work.settings.flags.has(SettingsFlags::PROXY_MODE) => {
            cross(work)
        }
        None => steer_away(packet, tables, work),
    }
}

#[inline(always)]
fn steer_away<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    let range = route::range_of(
        tables,
        &mut work.keys.range,
        &work.own.flow.translated.destination,
    );
    if !work.settings.flags.has(SettingsFlags::PROXY_MODE) {
        ensure(!range.has(RangeFlags::LOCAL_PODS), DropReason::NoSuchPod)?;
        ensure(!range.has(RangeFlags::SERVICES), DropReason::NoSuchService)?;
    }
    if P::HOOK == Hook::FromPod {
        if work.settings.flags.has(SettingsFlags::MASQUERADE)
            && !range.has(RangeFlags::NO_MASQUERADE)
        {
            work.note(Notes::SNAT);
        }
    } else if work.own.flow.flags.has(FlowFlags::SERVICE) {
        // Nothing else would bring the replies back through this node.
        work.note(Notes::SNAT);
    } else {
        return Ok(());
    }

    // Replies must meet our programs, so only a device that we are on can be bypassed to.
    if !route::look_up(packet, work) || tables.get(DEVICES, &work.route.device).is_none() {
        work.notes = work.notes.with(Notes::ROUTED, false);
        ensure(P::HOOK.is_ingress(), DropReason::NoRoute)?;
        return cross(work);
    }
    if P::HOOK.side() == Side::NETWORK && tunnel::applies(tables, work, range) {
        bypass::<N, P>(work, Exit::TUNNEL, Side::NOWHERE);
        return Ok(());
    }
    bypass::<N, P>(work, Exit::NETWORK, Side::NETWORK);
    if work.notes.has(Notes::SNAT) {
        return snat_to_device(packet, tables, work, work.route.device);
    }
    Ok(())
}

#[inline(always)]
fn bypass<const N: usize, P: Packet>(work: &mut Work<N>, exit: Exit, replies_arrive: Side) {
    let flow = &mut work.own.flow;
    flow.exit = exit;
    flow.twin_side = replies_arrive;
    flow.twin_exit = match P::HOOK.side() {
        Side::POD => Exit::POD,
        Side::NETWORK => Exit::NETWORK,
        _ => Exit::HOST,
    };
}

/// The stack would drop a packet that arrives with one of the node's addresses as its source.
#[inline(always)]
fn cross<const N: usize>(work: &mut Work<N>) -> Step {
    let flags = &mut work.own.flow.flags;
    *flags = flags.with(FlowFlags::SNAT_ON_EXIT, work.notes.has(Notes::SNAT));
    Ok(())
}

#[inline(never)]
fn snat_to_device<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
    device: IfIndex,
) -> Step {
    let has_outward = |device: &mut Device| !device.outward.get::<N>().is_unspecified();
    let leaves =
        tables.get(DEVICES, &device).is_some_and(has_outward) && leaves_site(packet, tables, work);
    let own = tables.get(DEVICES, &device).map(|device| {
        if leaves {
            &device.outward
        } else {
            &device.source
        }
        .get()
    });
    match own {
        Some(source) if !source.is_unspecified() => snat(work, source),
        _ => snat(work, work.settings.node.get()),
    }
}

/// Whether the kernel would give this flow the source of its default route.
#[inline(always)]
fn leaves_site<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    let destination = &work.own.flow.translated.destination;
    !wire::is_unique_local(destination)
        && !route::range_of(tables, &mut work.keys.range, destination).has(route::IN_CLUSTER)
        && (work.notes.has(Notes::ROUTED) || route::look_up(packet, work))
        && route::is_indirect(work)
}

#[inline(always)]
fn snat<const N: usize>(work: &mut Work<N>, source: Addr<N>) -> Step {
    work.own.flow.translated.source = source;
    ensure(!source.is_unspecified(), DropReason::NoSourceAddress)
}
