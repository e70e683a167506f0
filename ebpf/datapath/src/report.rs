//! Tells the agent of each new flow and each drop: as a count, and as an event while it listens.

use fairlead_abi::{Counter, EventFlags, Side, Tuple, V6};

use crate::packet::Packet;
use crate::tables::{LISTENER, Tables};
use crate::work::{Report, Work, WorkFlags};

/// This comes after the run, so that the verifier follows it once and not for every way that a
/// packet can end.
#[inline(always)]
pub fn send<T: Tables>(tables: &mut T, report: &mut Report) {
    report.history.count(tables, &report.event, report.now);
    let is_listening = (tables.get(LISTENER, &0)).is_some_and(|until| *until > report.now);
    if is_listening && !tables.publish(&report.event) {
        tables.count(Counter::EventsLost);
    }
}

#[inline(never)]
pub fn prepare<const N: usize, P: Packet>(packet: &mut P, work: &mut Work<N>, drop_reason: u8) {
    (work.report.is_due, work.report.now) = (1, work.now);
    let (event, key, flow) = (&mut work.report.event, &work.headers.key, &work.entry.flow);
    // Without branches, which the verifier would follow one by one for each caller.
    let copy = |from: WorkFlags, to: EventFlags| {
        let bit = work.flags.0 >> from.0.trailing_zeros() & 1;
        EventFlags((bit as u8) << to.0.trailing_zeros())
    };
    event.flags = copy(WorkFlags::HAS_FRONTEND, EventFlags::FRONTEND)
        | copy(WorkFlags::HAS_CHOICE, EventFlags::CHOICE)
        | copy(WorkFlags::HAS_FLOW, EventFlags::FLOW)
        | copy(WorkFlags::CREATED_FLOW, EventFlags::OPENED)
        | copy(WorkFlags::DSR_DECAPSULATED, EventFlags::DSR_DECAPSULATED);
    if event.flags.has(EventFlags::FLOW) && flow.reverse_side == Side::POD {
        event.flags = event.flags | EventFlags::TO_POD;
    }
    event.service_port = work.service.frontend.service_port;
    widen(&key.tuple, &mut event.arrived);
    widen(&flow.translated, &mut event.translated);
    event.frontend = work.service.frontend_key;
    event.choice = work.service.choice;
    event.egress = work.policy.egress;
    event.ingress = work.policy.ingress;
    event.device = packet.device();
    event.exit_device = flow.next_hop.device;
    event.protocol = key.protocol;
    event.side = P::HOOK.side();
    event.exit = flow.exit;
    event.flow_flags = flow.flags;
    event.client = work.service.client;
    event.drop_reason = drop_reason;
}

#[inline(always)]
fn widen<const N: usize>(tuple: &Tuple<N>, into: &mut Tuple<V6>) {
    into.source = tuple.source.widen();
    into.destination = tuple.destination.widen();
    into.source_port = tuple.source_port;
    into.destination_port = tuple.destination_port;
}
