//! Direct server return. The node that receives a client's packet encapsulates it untranslated, and
//! addresses it to the backend itself, so that the cluster's routes find the backend's node. That
//! node decapsulates it, and translates it as if the client had sent it there.

use fairlead_abi::{Backend, ChoiceFlags, DropReason, Port, Protocol, RangeFlags, SettingsFlags};

use crate::addresses::{self, IN_CLUSTER};
use crate::outcome::{Step, ensure};
use crate::packet::Packet;
use crate::tables::{LOCALS, Tables};
use crate::work::{Work, WorkFlags};
use crate::{parse, vxlan};

/// Whether a new flow can use it, given the range flags of its backend. A node or a pod as the
/// client cannot, since it may be on the backend's own node.
#[inline(never)]
pub fn applies<const N: usize, T: Tables>(
    tables: &mut T,
    work: &mut Work<N>,
    backend: RangeFlags,
) -> bool {
    work.service.choice.flags.has(ChoiceFlags::DIRECT_RETURN)
        && backend.has(IN_CLUSTER)
        && !backend.has(RangeFlags::NO_DIRECT_RETURN)
        && work.settings.tunnel_port != Port::NONE
        && !work.settings.node.get::<N>().is_unspecified()
        && !work.source_range(tables).has(IN_CLUSTER)
}

/// If another node encapsulated this packet for a backend here, replaces it with the inner one.
#[inline(never)]
pub fn decapsulate<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    let Some(port) = work.vxlan.backend_port(packet, &work.headers) else {
        return Ok(());
    };
    let outer = &work.headers.key.tuple;
    work.service.dsr_backend = Backend {
        address: outer.destination.widen(),
        port,
        reserved: 0,
    };
    let sender = addresses::range_flags(tables, &mut work.keys.range, &outer.source);
    let receiver = addresses::range_flags(tables, &mut work.keys.range, &outer.destination);
    let is_from_node = sender.has(RangeFlags::NODE) && receiver.has(IN_CLUSTER);
    ensure(is_from_node, DropReason::TunnelSource)?;
    let backend = tables.get(LOCALS, &work.service.dsr_backend.address);
    ensure(backend.is_some(), DropReason::NoSuchBackend)?;
    let is_shrunk = packet.shrink(vxlan::overhead::<N>());
    ensure(is_shrunk, DropReason::RewriteFailed)?;
    work.set(WorkFlags::DSR_DECAPSULATED, true);
    parse::packet(packet, &mut work.headers)?;
    // No node encapsulates a pod's packet, and the outer one may have come unencrypted.
    let inner = &work.headers.key.tuple.source;
    let is_forged = work.settings.flags.has(SettingsFlags::ONLY_ENCRYPTED)
        && addresses::range_flags(tables, &mut work.keys.range, inner).has(RangeFlags::PODS);
    ensure(!is_forged, DropReason::Unencrypted)
}

/// Whether a decapsulated packet replaces the flow that it found. It does if that flow would send
/// it to another node again, or if UDP has been given another backend. A connection keeps its
/// backend here, even if the encapsulating node has lost its flow and selected again.
#[inline(always)]
pub fn replaces_flow<const N: usize>(work: &Work<N>) -> bool {
    let (flow, wanted) = (&work.entry.flow, &work.service.dsr_backend);
    work.has(WorkFlags::DSR_DECAPSULATED)
        && (flow.exit.leaves_node()
            || (work.entry.key.protocol == Protocol::UDP
                && (flow.translated.destination.widen() != wanted.address
                    || flow.translated.destination_port != wanted.port)))
}
