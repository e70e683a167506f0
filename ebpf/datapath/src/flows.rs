//! Finds, creates, saves and removes the packet's flow.

use fairlead_abi::{
    Counter, Direction, DropReason, FlowFlags, NameId, NextHopId, Protocol, StatusFlags, V6,
};

use crate::addresses::IN_CLUSTER;
use crate::flow_table::{FlowStore, Inserted};
use crate::headers::PacketFlags;
use crate::outcome::{Outcome, Step, ensure, without_flow};
use crate::packet::{Hook, Packet};
use crate::tables::Tables;
use crate::work::{Work, WorkFlags};
use crate::{answers, flow_state, source_port};

/// Another CPU gets in between only when packets of both directions change the state at once.
const SAVE_TRIES: u32 = 3;

/// Looks `work.entry.key` up, into `work.record` and `work.entry`.
#[inline(always)]
pub fn find<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    work.record.key = work.entry.key;
    let found = tables.flows().find(&mut work.record);
    if found {
        work.entry.load(&work.record, work.now);
    }
    found
}

#[inline(always)]
pub fn remove<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) {
    tables.flows().remove(&mut work.record);
}

/// Inserts the flow that `work.entry` describes. No reply may belong to two flows, so if the key
/// for its replies is taken, it gets another source port.
#[inline(always)]
pub fn create<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    if P::HOOK == Hook::FromPod && answers::is_question(tables, work) {
        work.entry.flow.flags = work.entry.flow.flags | FlowFlags::DNS;
    }
    describe(work);
    tables.repeat(source_port::ATTEMPTS, |tables, attempt| {
        work.ports.attempt = attempt;
        !try_port(packet, tables, work)
    });
    if work.has(WorkFlags::CREATED_FLOW) {
        tables.count(Counter::FlowsCreated);
        return Ok(());
    }
    if work.has(WorkFlags::LOST_RACE) {
        work.set(WorkFlags::ROUTED, false);
        return ensure(find(tables, work), DropReason::FlowTableFull);
    }
    let reason = match work.has(WorkFlags::TABLE_FULL) {
        true => DropReason::FlowTableFull,
        false => DropReason::NoSourcePort,
    };
    Err(match work.entry.flow.translated == work.entry.key.tuple {
        true => without_flow(packet, reason),
        false => Outcome::Drop(reason),
    })
}

#[inline(never)]
fn describe<const N: usize>(work: &mut Work<N>) {
    let (is_through_pod, view) = (work.pod_route.gateway_pod().is_some(), &mut work.entry.flow);
    view.flags = view.flags.with(FlowFlags::THROUGH_POD, is_through_pod);
    view.name = work.policy.egress.name;
    let record = &mut work.record;
    work.entry.store(record);
    flow_state::open(&mut record.flow, &work.headers);
    record.flow.last_seen = work.now;
    work.ports.handshakes_met = 0;
    work.set(WorkFlags::MAY_CHANGE_PORT, source_port::may_change(work));
}

/// Returns whether the search is over.
#[inline(always)]
fn try_port<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    if !work.record.flow.is_one_way() {
        let port = source_port::choose(tables, work);
        work.entry.flow.translated.source_port = port;
        work.record
            .flow
            .half_mut(Direction::REPLY)
            .tuple
            .destination_port = port;
        if !clear_reply_key(packet, tables, work) {
            return work.has(WorkFlags::LOST_RACE) || !work.has(WorkFlags::MAY_CHANGE_PORT);
        }
    }
    let inserted = tables.flows().insert(&mut work.record);
    match inserted {
        Inserted::Yes => work.set(WorkFlags::CREATED_FLOW, true),
        Inserted::OverShare => {}
        Inserted::Full => work.set(WorkFlags::TABLE_FULL, true),
        Inserted::Taken => {
            work.other.key = work.entry.key;
            let exists = tables.flows().find(&mut work.other);
            work.set(WorkFlags::LOST_RACE, exists);
            return exists;
        }
    }
    true
}

/// Whether the new flow can have the key for its replies. A flow that has it may be removed.
#[inline(always)]
fn clear_reply_key<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    let (reply, key) = (work.record.flow.reply(), &mut work.other.key);
    // A flow to its own address and port could not tell its two directions apart.
    if reply.tuple == work.entry.flow.translated {
        return false;
    }
    key.tuple = reply.tuple;
    (key.protocol, key.side, key.reserved) = (work.entry.key.protocol, reply.path.side, 0);
    if tables.flows().find(&mut work.other) {
        let (held, direction) = (&work.other.flow, work.other.direction);
        if held.has_key(direction.opposite(), &work.entry.key) {
            work.set(WorkFlags::LOST_RACE, true);
            return false;
        }
        if !source_port::may_replace(tables, work) {
            return false;
        }
    }
    if source_port::is_reserved(packet, tables, work) {
        return false;
    }
    if work.other.is_stored() {
        tables.flows().remove(&mut work.other);
    }
    true
}

/// Moves the flow to the state that this packet implies, and writes it back.
#[inline(always)]
pub fn save<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) {
    tables.repeat(SAVE_TRIES, |tables, _| !try_to_save(tables, work));
}

/// Returns whether that is the end of it.
#[inline(always)]
fn try_to_save<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    apply_packet(work);
    let (before, flow) = (work.record.stored_status.flags, &work.record.flow);
    let is_confirmed =
        !before.has(StatusFlags::CONFIRMED) && flow.status.flags.has(StatusFlags::CONFIRMED);
    let wants_room = !before.has(StatusFlags::ASSURED) && flow.is_assured();
    work.set(WorkFlags::CONFIRMS_FLOW, is_confirmed);
    work.set(WorkFlags::WANTS_ROOM, wants_room);
    if N == V6 && is_confirmed && !work.entry.flow.flags.has(FlowFlags::FROM_NODE) {
        let is_outside = !work.source_range(tables).has(IN_CLUSTER);
        let flags = &mut work.record.flow.status.flags;
        *flags = flags.with(StatusFlags::BY_PREFIX, is_outside);
    }
    if !tables.flows().update(&mut work.record) {
        let record = &mut work.record;
        let is_same_flow = tables.flows().find(record)
            && (record.flow).translates(record.direction, &work.entry.flow.translated);
        return !is_same_flow;
    }
    if work.has(WorkFlags::WANTS_ROOM) && !work.record.flow.is_assured() {
        tables.count(Counter::ConfirmFailed);
    } else if work.has(WorkFlags::CONFIRMS_FLOW) {
        tables.count(Counter::FlowsConfirmed);
    }
    true
}

#[inline(never)]
fn apply_packet<const N: usize>(work: &mut Work<N>) {
    let (flow, direction, view) = (
        &mut work.record.flow,
        work.record.direction,
        &work.entry.flow,
    );
    // While a client repeats a SYN, the idle time tells how long the server has been silent.
    let repeats_syn = work.headers.flags.has(PacketFlags::SYN)
        && flow.status.state.is_established()
        && flow.status.flags.has(StatusFlags::EXTRA_SYN);
    if !repeats_syn || work.flags.has(WorkFlags::CHECKED_BACKEND) {
        flow.last_seen = work.now;
    }
    if flow.protocol == Protocol::UDP && direction == Direction::ORIGINAL {
        flow.protocol_state = view.protocol_state;
    }
    // The rules of a server that sends a SYN are not those of the flow's client.
    if work.policy.egress.name != NameId::NONE && !work.headers.flags.has(PacketFlags::SYN) {
        flow.name = work.policy.egress.name;
    }
    let half = flow.half_mut(direction);
    (half.path.next_hop, half.generation) = (view.next_hop_id, view.generation);
    flow_state::advance(flow, direction, &work.headers);
}

/// Makes the next packet in this direction take the slow path.
#[inline(always)]
pub fn forget_next_hop<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) {
    let record = &mut work.record;
    if record.is_stored() {
        record.flow.half_mut(record.direction).path.next_hop = NextHopId::NONE;
        tables.flows().update(record);
    }
}
