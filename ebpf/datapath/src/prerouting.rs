//! Shows a new connection to the node's prerouting rules before it is translated, as they would
//! see it under kube-proxy.
//!
//! No hook of ours follows prerouting, so the opening packet is queued to arrive twice more:
//!
//! 1. The probe goes on untranslated. If no rule drops it or changes its destination, our chain at
//!    the end of prerouting sends it to a route that records it in [`ACCEPTED`] and drops it.
//!    Conntrack never confirms it.
//! 2. The copy comes behind it, and is balanced only if that record is there.
//!
//! Meanwhile the connection has a flow with [`FlowFlags::UNTRANSLATED`]. If a rule redirects the
//! connection, that flow stays and carries it.

use fairlead_abi::prerouting::{
    LATER_FRAGMENT_PRIORITY, PROBE_HASH_MASK, PROBE_PRIORITY, ProbeKey,
};
use fairlead_abi::{DropReason, Exit, FlowFlags, SettingsFlags};

use crate::headers::PacketFlags;
use crate::outcome::{Outcome, Step};
use crate::packet::{Packet, Requeued};
use crate::tables::{ACCEPTED, Tables};
use crate::work::{Work, WorkFlags};
use crate::{conntrack, flows, fragment, hash, host_stack, new_flow};

/// Records whether this packet is a probe or a copy.
#[inline(always)]
pub fn read_tag<const N: usize, P: Packet>(packet: &mut P, work: &mut Work<N>) {
    let requeued = packet.take_requeued();
    work.flags = (work.flags)
        .with(
            WorkFlags::PREROUTING_PROBE,
            requeued == Some(Requeued::Probe),
        )
        .with(WorkFlags::PREROUTING_COPY, requeued == Some(Requeued::Copy));
}

/// Whether a packet needs [`check_verdict`].
#[inline(always)]
pub fn awaits_verdict<const N: usize>(work: &Work<N>) -> bool {
    if work.record.is_stored() {
        work.entry.is_untranslated()
    } else {
        work.has(WorkFlags::PREROUTING_COPY)
    }
}

/// Runs after the flow lookup. Discards a copy whose probe was not accepted, and removes an
/// untranslated flow that is to be decided again.
#[inline(never)]
pub fn check_verdict<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    let has_flow = work.record.is_stored();
    if has_flow && !conntrack::is_on_own_veth(packet, &work.entry.flow) {
        return Ok(());
    }
    if work.has(WorkFlags::PREROUTING_COPY) {
        build_probe_key(work);
        let is_accepted = tables.get(ACCEPTED, &work.keys.accepted).is_some();
        if work.headers.is_fragment() {
            await_reassembly(packet, tables, work, is_accepted)?;
        }
        if !is_accepted {
            return Err(Outcome::Consumed);
        }
        tables.remove(ACCEPTED, &work.keys.accepted);
        work.set(WorkFlags::PREROUTING_ACCEPTED, true);
    } else if !work.probes_prerouting() || work.entry.flow.generation == work.generation {
        return Ok(());
    }
    if has_flow {
        flows::remove(tables, work);
    }
    Ok(())
}

/// Conntrack keeps a probe's fragments until it has them all, so their copies wait as long.
#[inline(always)]
fn await_reassembly<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
    is_accepted: bool,
) -> Step {
    work.fragments.key.datagram.copies = 1;
    if is_accepted && !fragment::has_parked(tables, work) {
        return Ok(());
    }
    fragment::park(packet, tables, work);
    if is_accepted && packet.set_requeued(Some(Requeued::Copy)) {
        fragment::release_parked(packet, tables, work);
    }
    Err(Outcome::Consumed)
}

/// Returns `decided`, the decision on a new flow, unless prerouting must see the connection first.
/// In that case it puts an untranslated flow in `work.entry` instead.
#[inline(always)]
pub fn defer<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
    decided: Step,
) -> Step {
    let flags = work.settings.flags;
    if !P::HOOK.precedes_prerouting()
        || !flags.has(SettingsFlags::PROBES_PREROUTING)
        || !work.has(WorkFlags::HAS_FRONTEND)
        || work.has(WorkFlags::PREROUTING_ACCEPTED)
        // Such a packet cannot be queued again.
        || host_stack::has_other_link_header(packet, tables)
    {
        return decided;
    }
    let sees_frontends = flags.has(SettingsFlags::PREROUTING);
    let lacks_backend = match decided {
        // Direct server return never traverses the host stack on this node.
        Ok(()) if sees_frontends || work.entry.flow.exit == Exit::TUNNEL => false,
        Err(Outcome::Drop(
            DropReason::NoEndpoints | DropReason::NoLocalEndpoints | DropReason::NoSuchPort,
        )) if sees_frontends => true,
        _ => return decided,
    };
    new_flow::initialize(packet, work);
    work.entry.flow.flags = work.entry.flow.flags | FlowFlags::UNTRANSLATED;
    // Policy has not been enforced yet, and a redirect rule must not get round it.
    if lacks_backend && work.enforce_policy(tables).is_err() {
        return decided;
    }
    Ok(())
}

/// Requeues the packet as a probe. When it returns as that probe, requeues the copy and lets it on.
#[inline(never)]
pub fn send_probe<const N: usize, P: Packet>(packet: &mut P, work: &mut Work<N>) -> Outcome {
    let is_probe = work.has(WorkFlags::PREROUTING_PROBE);
    // The connection is reported when its copy opens it.
    work.clear();
    // The original cannot be the probe: on a bridge, br_netfilter has run prerouting for it
    // already, and would not again.
    let next = if is_probe {
        Requeued::Copy
    } else {
        Requeued::Probe
    };
    if !(packet.set_requeued(Some(next)) && packet.requeue_copy()) {
        return Outcome::Drop(DropReason::RewriteFailed);
    }
    if !is_probe {
        return Outcome::Consumed;
    }
    packet.set_requeued(None);
    build_probe_key(work);
    packet.set_priority(if work.headers.flags.has(PacketFlags::LATER_FRAGMENT) {
        LATER_FRAGMENT_PRIORITY
    } else {
        work.keys.accepted.priority
    });
    Outcome::Received
}

#[inline(never)]
fn build_probe_key<const N: usize>(work: &mut Work<N>) {
    work.keys.accepted = ProbeKey {
        priority: PROBE_PRIORITY | hash::of_flow(&work.entry.key) & PROBE_HASH_MASK,
        source: work.entry.key.tuple.source.widen(),
    };
}
