//! Only a datagram's first fragment has its ports. It leaves them for the others, and those that
//! overtake it wait.

use fairlead_abi::{Counter, DropReason, Fragment, FragmentKey, PARKED_BYTES, Port, Protocol, V4};

use crate::dispatch::without_flow;
use crate::tables::{FRAGMENTS, Insert, PARKED};
use crate::work::{Step, Traits};
use crate::{Outcome, Packet, Tables, Work};

/// As long as the kernel waits for a datagram's fragments.
const LIFETIME_SECONDS: u32 = 30;
/// Enough for 64 kB at IPv6's smallest MTU.
const MAX_WAITING: u16 = 56;

/// Gives a later fragment its ports, or records those of a first one.
#[inline(never)]
pub fn identify<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    let key = &mut work.packet.key;
    work.keys.parked.datagram = FragmentKey {
        source: key.tuple.source.widen(),
        destination: key.tuple.destination.widen(),
        id: work.packet.fragment_id,
        protocol: if N == V4 { key.protocol } else { Protocol::ANY },
        side: key.side,
        reserved: 0,
    };
    work.fragment = match tables.get(FRAGMENTS, &work.keys.parked.datagram) {
        Some(fragment) if work.now.since(fragment.seen) <= LIFETIME_SECONDS => *fragment,
        _ => Fragment {
            source_port: Port::NONE,
            destination_port: Port::NONE,
            protocol: Protocol::ANY,
            known: 0,
            parked: 0,
            seen: work.now,
        },
    };
    let is_later = work.packet.traits.has(Traits::LATER_FRAGMENT);
    if is_later && work.fragment.known != 0 {
        key.tuple.source_port = work.fragment.source_port;
        key.tuple.destination_port = work.fragment.destination_port;
        key.protocol = work.fragment.protocol;
        return Ok(());
    }
    if P::HOOK == crate::Hook::FromPod {
        // Or a pod could plant ports and fragments for its neighbour's datagrams.
        let sender = crate::route::pod_at(tables, &key.tuple.source);
        crate::work::ensure(sender == packet.device(), DropReason::ForgedSource)?;
    }
    if is_later {
        // The stack sends its fragments in order.
        let waits = P::HOOK.is_ingress() && park(packet, tables, work);
        return Err(if waits {
            Outcome::Held
        } else {
            without_flow(packet, DropReason::OrphanFragment)
        });
    }

    let waiting = work.fragment.parked;
    work.fragment = Fragment {
        source_port: key.tuple.source_port,
        destination_port: key.tuple.destination_port,
        protocol: key.protocol,
        known: 1,
        parked: 0,
        seen: work.now,
    };
    tables.insert(
        FRAGMENTS,
        &work.keys.parked.datagram,
        &work.fragment,
        Insert::OrReplace,
    );
    if P::HOOK.is_ingress() && waiting != 0 && packet.requeue_copy() {
        // The copy comes back first and opens the flow. This one is the vehicle for the rest.
        tables.repeat(waiting.min(MAX_WAITING).into(), |tables, index| {
            release(packet, tables, work, index);
            true
        });
        return Err(Outcome::Held);
    }
    Ok(())
}

#[inline(never)]
fn park<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    let length = packet.length();
    if work.fragment.parked >= MAX_WAITING
        || length as usize > PARKED_BYTES
        || !packet.load_part(0, &mut work.parking.frame, length)
    {
        return false;
    }
    work.parking.length = length.into();
    work.keys.parked.index = work.fragment.parked.into();
    work.fragment.parked += 1;
    tables.count(Counter::FragmentsParked);
    tables.insert(PARKED, &work.keys.parked, &work.parking, Insert::OrReplace)
        && tables.insert(
            FRAGMENTS,
            &work.keys.parked.datagram,
            &work.fragment,
            Insert::OrReplace,
        )
}

#[inline(never)]
fn release<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
    index: u32,
) {
    work.keys.parked.index = index;
    let Some(parked) = tables.get(PARKED, &work.keys.parked) else {
        return;
    };
    let length = parked.length as u32;
    if packet.resize(length) && packet.store_part(0, &parked.frame, length) {
        packet.requeue_copy();
    }
    tables.remove(PARKED, &work.keys.parked);
}
