//! Selects a frontend's backend for a new connection, and checks that a UDP flow's still serves.

use fairlead_abi::{
    Action, Addr, Affinity, AffinityKey, Backend, BackendKey, Choice, ChoiceFlags, Client,
    DeviceFlags, DropReason, FlowEpoch, FlowFlags, FrontendFlags, Member, MemberFlags, MemberKey,
    Port, Protocol, ProtocolState, RangeFlags, Side, SourceRangeKey,
};

use crate::entry::View;
use crate::outcome::{Outcome, Step, ensure};
use crate::packet::{Hook, Packet};
use crate::tables::{AFFINITY, BACKENDS, Insert, MEMBERS, SOURCE_RANGES, Tables};
use crate::work::{Work, WorkFlags};
use crate::{addresses, detour, frontend, hash};

/// Applies `work.service.frontend` to a new connection: gives it a backend, or drops it.
#[inline(never)]
pub fn select<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    if (work.service.frontend.flags).has(FrontendFlags::SOURCE_RANGES) {
        work.keys.source_range = SourceRangeKey {
            prefix_bits: 64 + 128,
            service_port: work.service.frontend.service_port.0.to_ne_bytes(),
            address: work.entry.key.tuple.source.widen(),
        };
        let is_allowed = tables.get(SOURCE_RANGES, &work.keys.source_range).is_some();
        ensure(is_allowed, DropReason::SourceRange)?;
    }
    let client = classify_client(packet, tables, work);
    work.service.choice = work.service.frontend.choice(client);
    work.service.client = client as u8;
    work.set(WorkFlags::HAS_CHOICE, true);
    match work.service.choice.action {
        Action::FORWARD => {}
        Action::REJECT if work.service.frontend_key.port == Port::NONE => {
            return Err(Outcome::Drop(DropReason::NoSuchPort));
        }
        Action::REJECT => return Err(Outcome::Drop(DropReason::NoEndpoints)),
        _ => return Err(Outcome::Drop(DropReason::NoLocalEndpoints)),
    }

    let has_affinity = work.service.frontend.affinity_seconds != 0;
    if !(has_affinity && use_affinity(tables, work)) {
        let service = &mut work.service;
        let Choice { set, count, .. } = service.choice;
        if service.choice.flags.has(ChoiceFlags::HASHED) {
            let flow_hash = hash::of_flow(&work.entry.key);
            let found = (service.rendezvous).select(tables, &service.choice, flow_hash);
            ensure(found, DropReason::MissingBackend)?;
            service.backend = service.rendezvous.best;
        } else {
            let slot = ((u64::from(tables.random()) * u64::from(count)) >> 32) as u32;
            let backend = tables.get(BACKENDS, &BackendKey { set, slot });
            service.backend = *backend.ok_or(Outcome::Drop(DropReason::MissingBackend))?;
        }
    }
    if has_affinity || work.entry.key.protocol == Protocol::UDP {
        record_epoch(tables, work);
    }

    dnat(&mut work.entry.flow, &work.service.backend);
    detour::check::<N, P, T>(tables, work)?;
    if needs_snat::<N, P, T>(tables, work) {
        work.set(WorkFlags::NEEDS_SNAT, true);
    }
    Ok(())
}

#[inline(never)]
fn needs_snat<const N: usize, P: Packet, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    let to = &work.entry.flow.translated;
    // Hairpin: the pod would answer itself directly, without the reverse translation.
    if to.destination == to.source {
        return true;
    }
    work.service.choice.flags.has(ChoiceFlags::SNAT)
        && !(P::HOOK.side() != Side::NETWORK
            && frontend::keeps_pod_source(tables, work)
            && work.destination_range(tables).has(RangeFlags::PODS))
}

#[inline(always)]
pub fn dnat<const N: usize>(flow: &mut View<N>, backend: &Backend) {
    flow.translated.destination = Addr::narrow(&backend.address);
    flow.translated.destination_port = backend.port;
    flow.flags = flow.flags | FlowFlags::SERVICE;
}

#[inline(always)]
fn classify_client<const N: usize, P: Packet, T: Tables>(
    packet: &P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Client {
    if P::HOOK == Hook::FromPod {
        return Client::Pod;
    }
    if work.entry.flow.flags.has(FlowFlags::FROM_NODE) {
        return Client::Node;
    }
    let by_device = addresses::device_has(tables, &packet.device(), DeviceFlags::PODS);
    let range = work.source_range(tables);
    if by_device || (range.has(RangeFlags::PODS) && !range.has(RangeFlags::OUTSIDE_CLIENTS)) {
        Client::Pod
    } else {
        Client::Outside
    }
}

/// Takes the client's earlier backend, unless its affinity has timed out or the backend has been
/// out of this connection's list since.
#[inline(never)]
fn use_affinity<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    work.keys.affinity = AffinityKey {
        service_port: work.service.frontend.service_port,
        client: work.entry.key.tuple.source.widen(),
    };
    let Some(affinity) = tables.get(AFFINITY, &work.keys.affinity) else {
        return false;
    };
    let Affinity {
        backend,
        backend_epoch,
        last_connection,
    } = *affinity;
    work.service.backend = backend;
    let list = if work.service.choice.flags.has(ChoiceFlags::LOCAL_LIST) {
        MemberFlags::LOCAL_LIST
    } else {
        MemberFlags::CLUSTER_LIST
    };
    work.now.since(last_connection) <= work.service.frontend.affinity_seconds
        && member(tables, work)
            .is_some_and(|member| member.flags.has(list) && member.backend_epoch == backend_epoch)
}

/// Records the selected backend's epoch, in a UDP flow and in the client's affinity.
#[inline(never)]
fn record_epoch<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) {
    let Some(&mut member) = member(tables, work) else {
        return;
    };
    let service = &mut work.service;
    if work.entry.key.protocol == Protocol::UDP {
        let epoch = FlowEpoch::of(&member, service.frontend.service_port);
        work.entry.flow.protocol_state = ProtocolState::udp(epoch);
    }
    if service.frontend.affinity_seconds == 0 {
        return;
    }
    service.affinity = Affinity {
        backend: service.backend,
        backend_epoch: member.backend_epoch,
        last_connection: work.now,
    };
    let (key, value) = (&work.keys.affinity, &service.affinity);
    tables.insert(AFFINITY, key, value, Insert::OrReplace);
}

#[inline(always)]
fn member<'t, const N: usize, T: Tables>(
    tables: &'t mut T,
    work: &mut Work<N>,
) -> Option<&'t mut Member> {
    work.keys.member = MemberKey {
        service_port: work.service.frontend.service_port,
        backend: work.service.backend,
        reserved: 0,
    };
    tables.get(MEMBERS, &work.keys.member)
}

/// Whether a flow must be balanced again. That is when its backend has stopped serving, for UDP even
/// if it is back, when its frontend is gone, or when it began before its frontend existed.
#[inline(never)]
pub fn is_stale<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    let found =
        frontend::is_served_here(packet, tables, work) && frontend::find(packet, tables, work);
    let is_service = work.entry.flow.flags.has(FlowFlags::SERVICE);
    if !found || !is_service {
        return found != is_service;
    }
    work.service.backend = work.entry.flow.backend();
    if work.entry.key.protocol != Protocol::UDP
        || work.service.frontend.flags.has(FrontendFlags::HOST_PORT)
    {
        return !is_listed(packet, tables, work);
    }
    let Some(member) = member(tables, work) else {
        return true;
    };
    let recorded = work.entry.flow.protocol_state.epoch();
    let current = FlowEpoch::of(member, work.service.frontend.service_port);
    // The flow may have no epoch yet, or one from the frontend's former Service port.
    work.entry.flow.protocol_state = ProtocolState::udp(current);
    recorded.has_ended(current)
}

/// Whether a new connection from this client could get `work.service.backend`.
#[inline(never)]
fn is_listed<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    let client = classify_client(packet, tables, work);
    work.service.choice = work.service.frontend.choice(client);
    tables.repeat(work.service.choice.count, |tables, slot| {
        let set = work.service.choice.set;
        let backend = tables.get(BACKENDS, &BackendKey { set, slot });
        let is_it = backend.is_some_and(|it| *it == work.service.backend);
        work.set(WorkFlags::BACKEND_LISTED, is_it);
        !is_it
    });
    work.has(WorkFlags::BACKEND_LISTED)
}
