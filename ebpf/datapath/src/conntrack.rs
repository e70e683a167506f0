//! Connection tracking: whether a packet still belongs to the flow that it has found.

use fairlead_abi::{
    Counter, Direction, DropReason, Exit, FlowFlags, FlowState, NameId, NextHopId, Protocol,
    RangeFlags, Side, StatusFlags, V4,
};

use crate::entry::View;
use crate::headers::PacketFlags;
use crate::outcome::{Outcome, Step, ensure};
use crate::packet::{Hook, Packet};
use crate::tables::Tables;
use crate::words::words_of;
use crate::work::{Work, WorkFlags};
use crate::{addresses, answers, backend, detour, dsr, flow_state, flows, generation, host_stack};

/// A server that has answered no SYN for this long may be gone.
const UNANSWERED_SECONDS: u32 = 2;

/// A pod can use only its own flows. This replaces a source address check on every packet.
#[inline(always)]
pub fn is_on_own_veth<const N: usize, P: Packet>(packet: &P, flow: &View<N>) -> bool {
    match P::HOOK {
        Hook::FromPod => flow.reverse_device == packet.device(),
        Hook::ToPod => flow.exit != Exit::PASS || flow.next_hop.device == packet.device(),
        _ => true,
    }
}

/// Checks that the flow is still valid. If it is not, it is removed, and the packet opens another.
#[inline(never)]
pub fn revalidate<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    let is_on_own_veth = is_on_own_veth(packet, &work.entry.flow);
    // A new pod that has an old pod's address replaces the flow. A spoofed or misrouted packet
    // must leave it alone.
    if !is_on_own_veth && P::HOOK == Hook::ToPod {
        let is_new_pod = work.pod_owns_destination(packet, tables);
        ensure(is_new_pod, DropReason::NoSuchPod)?;
    } else if !is_on_own_veth {
        let is_new_pod = work.pod_owns_source(packet, tables);
        ensure(is_new_pod, DropReason::ForgedSource)?;
    }
    let is_stale = work.entry.flow.generation != work.generation && is_concerned(tables, work);
    work.set(WorkFlags::STALE, is_stale);
    work.entry.flow.generation = work.generation;

    let mut is_over = !is_on_own_veth || work.is_expired() || dsr::replaces_flow(work);
    T::barrier(work);
    if !is_over && (work.has(WorkFlags::STALE) || is_syn_on_established(work)) {
        is_over = !check_again(packet, tables, work)?;
    }
    if is_over || is_new_connection(work) {
        flows::remove(tables, work);
    }
    Ok(())
}

#[inline(never)]
fn is_concerned<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    let word = |index| words_of(&work.record.flow)[index];
    generation::concerns::<N, T>(tables, word, work.entry.flow.generation, work.generation)
}

#[inline(always)]
fn is_syn_on_established<const N: usize>(work: &Work<N>) -> bool {
    work.headers.flags.has(PacketFlags::SYN) && work.record.flow.status.state.is_established()
}

#[inline(never)]
fn is_new_connection<const N: usize>(work: &mut Work<N>) -> bool {
    let (flow, direction) = (&work.record.flow, work.record.direction);
    let is_new = flow_state::is_new_connection(flow, direction, &work.headers);
    let met_time_wait = is_new && flow_state::is_same_syn(flow, &work.headers);
    work.set(WorkFlags::MET_TIME_WAIT, met_time_wait);
    is_new
}

/// Evaluates an open flow against the node's present state, and returns whether it goes on.
#[inline(always)]
fn check_again<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Result<bool, Outcome> {
    // The change may have been to a route.
    work.entry.flow.next_hop_id = NextHopId::NONE;
    let evades_ipsec = evades_ipsec(tables, work);
    // Without the flow, a backend's packets would reach this client untranslated and in clear. So
    // it stays, and drops them.
    let is_blocked = evades_ipsec && has_ipsec_client(tables, work);
    if (evades_ipsec && !is_blocked)
        || !has_its_pods(packet, tables, work)
        || !has_valid_nat(packet, tables, work)
    {
        return Ok(false);
    }
    // A denied flow stays too, even through a SYN. Otherwise its server's packets would open it
    // again from their end.
    if work.record.flow.status.state == FlowState::CLOSED && is_new_connection(work) {
        return Ok(false);
    }
    ensure(!is_blocked, DropReason::NoFlow)?;
    detour::check_open_flow(packet, tables, work)?;
    if is_syn_on_established(work) && work.record.direction == Direction::REPLY {
        // The server is opening a connection of its own, so policy takes it for the client. The
        // flow itself is left to be checked by its next packet.
        let from_node = !P::HOOK.is_ingress() && work.headers.is_from_node(packet);
        let view = &mut work.entry.flow;
        view.flags = FlowFlags::NONE.with(FlowFlags::FROM_NODE, from_node);
        view.generation = work.record.flow.reply().generation;
        view.name = NameId::NONE;
    }
    work.enforce_policy(tables)?;
    let is_reply = work.record.direction == Direction::REPLY;
    work.entry.flow.flags = work.record.flow.flags.with(FlowFlags::REPLY, is_reply);
    Ok(P::HOOK != Hook::FromPod || !misses_answers(tables, work))
}

/// Whether this is a question on a socket from before its pod had a rule with names. A TCP stream
/// cannot be joined midway.
#[inline(always)]
fn misses_answers<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    work.entry.key.protocol == Protocol::UDP
        && !work.entry.flow.flags.has(FlowFlags::REPLY | FlowFlags::DNS)
        && answers::is_question(tables, work)
}

/// Whether this is a SYN from a client that has given up the flow's connection, as far as anyone
/// can tell. Even so the flow ends only if its backend has left the Service.
#[inline(always)]
fn may_be_abandoned<const N: usize>(work: &Work<N>) -> bool {
    let flow = &work.record.flow;
    let is_unanswered = flow.status.flags.has(StatusFlags::EXTRA_SYN)
        && work.now.since(flow.last_seen) >= UNANSWERED_SECONDS;
    let has_closed = flow.status.flags.has(StatusFlags::CLIENT_FIN)
        && !flow.status.flags.has(StatusFlags::EXTRA_SYN);
    is_syn_on_established(work) && flow.protocol == Protocol::TCP && (is_unanswered || has_closed)
}

/// Whether the local pods at the flow's ends still own its addresses.
#[inline(always)]
fn has_its_pods<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    if P::HOOK == Hook::FromPod && !work.pod_owns_source(packet, tables) {
        return false;
    }
    let flow = &work.entry.flow;
    let (address, device) = (&flow.translated.destination, flow.next_hop.device);
    flow.reverse_side != Side::POD
        || (work.pod_route).leads_to(packet, tables, &work.settings, address, device)
}

/// Whether an IPsec policy now covers a flow that bypasses it, or whose NAT hides the covered address.
#[inline(never)]
fn evades_ipsec<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    let (key, flow) = (&work.entry.key, &work.entry.flow);
    let to = &flow.translated;
    let is_passed = matches!(flow.exit, Exit::PASS | Exit::DIVERTED);
    let hides_receiver = flow.exit.leaves_node()
        || (is_passed && flow.reverse_side == Side::NETWORK && to.source != key.tuple.source);
    let hides_sender =
        key.side == Side::NETWORK && (!is_passed || to.destination != key.tuple.destination);
    (hides_receiver && host_stack::is_ipsec_destination(tables, work))
        || (hides_sender && host_stack::is_ipsec_source(tables, work))
}

/// Whether this is a Service's flow whose client an IPsec policy covers.
#[inline(never)]
fn has_ipsec_client<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    let flags = work.entry.flow.flags;
    flags.has(FlowFlags::SERVICE)
        && if flags.has(FlowFlags::REPLY) {
            host_stack::is_ipsec_destination(tables, work)
        } else {
            work.entry.key.side == Side::NETWORK && host_stack::is_ipsec_source(tables, work)
        }
}

/// Whether the SNAT address is still the node's and, for UDP or an abandoned connection, the
/// translation is still wanted.
#[inline(never)]
fn has_valid_nat<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    let (key, flow) = (&work.entry.key, &work.entry.flow);
    let is_request = !flow.flags.has(FlowFlags::REPLY);
    let is_udp_request = is_request && key.protocol == Protocol::UDP;
    if is_request && flow.translated.source != key.tuple.source && flow.exit != Exit::HOST {
        let is_masqueraded =
            is_udp_request && key.side == Side::POD && !flow.flags.has(FlowFlags::SERVICE);
        if (is_masqueraded && (work.destination_range(tables)).has(RangeFlags::NO_MASQUERADE))
            || !addresses::is_own(tables, &work.entry.flow.translated.source)
        {
            return false;
        }
    }
    // With direct server return, the encapsulating node has checked the backend.
    let checks_backend = (is_udp_request || (is_request && may_be_abandoned(work)))
        && !work.has(WorkFlags::DSR_DECAPSULATED);
    work.set(WorkFlags::CHECKED_BACKEND, checks_backend);
    if !checks_backend || !backend::is_stale(packet, tables, work) {
        return true;
    }
    if work.entry.key.protocol == Protocol::UDP {
        tables.count(if N == V4 {
            Counter::StaleFlowsV4
        } else {
            Counter::StaleFlowsV6
        });
    }
    false
}
