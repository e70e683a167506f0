//! Chooses the source port of a new flow whose source is translated, or whose own port is taken.

use core::ops::RangeInclusive;

use fairlead_abi::flow_table::{HIGH_PORTS, LOW_PORTS};
use fairlead_abi::{
    Addr, Direction, FlowFlags, FlowState, FrontendKey, Port, Protocol, RangeFlags, Scope, Side,
};

use crate::headers::PacketFlags;
use crate::packet::Packet;
use crate::tables::{FRONTENDS, Tables};
use crate::work::{Work, WorkFlags};
use crate::{addresses, flow_state};

/// The attempts from which a flow may take the port of a closed flow, whose server may be in
/// TIME-WAIT, then one of the low ports, and then the port of any flow that is not assured.
const FIRST_FOR_CLOSED: u32 = 4;
const FIRST_FOR_LOW: u32 = 48;
const FIRST_FOR_UNASSURED: u32 = 96;
pub const ATTEMPTS: u32 = 128;
/// Meeting this many flows that are still opening means a flood, and the next one makes way.
const FLOOD_HANDSHAKES: u32 = 8;
/// As long as a resolver waits for an answer.
const DNS_SECONDS: u32 = 5;

/// Linux's two classes of privileged ports, which servers such as NFS's tell apart.
const LOWEST_CLASS: RangeInclusive<u16> = 1..=511;
const PRIVILEGED_CLASS: RangeInclusive<u16> = 600..=1023;

#[inline(always)]
fn has_port<const N: usize>(work: &Work<N>) -> bool {
    matches!(
        work.entry.key.protocol,
        Protocol::TCP | Protocol::UDP | Protocol::SCTP
    )
}

/// A connection that is already open may be kube-proxy's or the node's own, and must keep its port.
#[inline(always)]
pub fn may_change<const N: usize>(work: &Work<N>) -> bool {
    (has_port(work) || work.headers.flags.has(PacketFlags::ECHO_REQUEST))
        && (work.record.flow.has_snat() || !work.headers.is_mid_stream())
}

/// The port for this attempt.
#[inline(always)]
pub fn choose<const N: usize, T: Tables>(tables: &mut T, work: &Work<N>) -> Port {
    let (own, attempt) = (work.entry.key.tuple.source_port, work.ports.attempt);
    let is_masqueraded = work.has(WorkFlags::MASQUERADED);
    let keeps_own = !work.record.flow.has_snat()
        || (is_masqueraded && own != Port::NONE && !work.has(WorkFlags::MET_TIME_WAIT));
    if !work.has(WorkFlags::MAY_CHANGE_PORT) || (attempt == 0 && keeps_own) {
        return own;
    }
    let range = match own.number() {
        ..512 if is_masqueraded && has_port(work) => LOWEST_CLASS,
        ..1024 if is_masqueraded && has_port(work) => PRIVILEGED_CLASS,
        _ if (FIRST_FOR_LOW..FIRST_FOR_UNASSURED).contains(&attempt) => LOW_PORTS,
        _ => HIGH_PORTS,
    };
    // A socket whose own port is the node's then still shows one port to all its peers.
    let draw = if attempt == 1 && is_masqueraded && work.entry.key.protocol == Protocol::UDP {
        (work.entry.key.tuple.source.0[N - 1] ^ u32::from(own.number())).wrapping_mul(0x9e37_79b1)
    } else {
        tables.random()
    };
    let count = u32::from(range.end() - range.start()) + 1;
    Port::new(
        range
            .start()
            .wrapping_add((((draw >> 16) * count) >> 16) as u16),
    )
}

/// Whether the flow in `work.other`, which has the key that the new flow wants, makes way for it.
#[inline(never)]
pub fn may_replace<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    let (held, search) = (&work.other.flow, &mut work.ports);
    if held.is_idle(&work.settings.timeouts, work.now) {
        return true;
    }
    if held.status.state == FlowState::CLOSED {
        return search.attempt >= FIRST_FOR_CLOSED || !work.flags.has(WorkFlags::MAY_CHANGE_PORT);
    }
    // The ports of the node's own sockets are not ours to give away.
    if !held.has_snat() || work.other.direction != Direction::REPLY {
        return false;
    }
    if !held.is_assured() {
        search.handshakes_met += u32::from(!held.status.state.is_established());
        let is_flood =
            search.handshakes_met > FLOOD_HANDSHAKES && !held.status.state.is_established();
        let is_done =
            flow_state::is_translated_dns(held) && work.now.since(held.last_seen) >= DNS_SECONDS;
        if is_flood || is_done || search.attempt >= FIRST_FOR_UNASSURED {
            return true;
        }
    }
    is_from_deleted_pod(tables, work)
}

#[inline(always)]
fn is_from_deleted_pod<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    let held = &work.other.flow;
    let (client, side) = (&held.original().tuple.source, held.original().path.side);
    if side == Side::NETWORK
        || held
            .flags
            .has(FlowFlags::THROUGH_POD | FlowFlags::FROM_NODE)
    {
        return false;
    }
    match addresses::local(tables, &mut work.keys.local, client) {
        Some(pod) => side == Side::POD && pod.device != held.reply().device,
        None => {
            addresses::range_flags(tables, &mut work.keys.range, client).has(RangeFlags::LOCAL_PODS)
        }
    }
}

/// Whether the node has a use of its own for the port that the new flow's replies would come to.
#[inline(never)]
pub fn is_reserved<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    let (reply, protocol) = (&work.record.flow.reply().tuple, work.entry.key.protocol);
    let is_own_port = reply.destination_port == work.entry.key.tuple.source_port;
    if !has_port(work) || (is_own_port && !work.record.flow.has_snat()) {
        return false;
    }
    if reply.destination_port == work.settings.tunnel_port {
        return true;
    }
    let key = &mut work.keys.other_frontend;
    *key = FrontendKey {
        address: Addr::<N>::UNSPECIFIED.widen(),
        port: reply.destination_port,
        protocol,
        scope: Scope::NODE_PORT,
    };
    for scope in [
        Scope::NODE_PORT,
        Scope::HOST_PORT,
        Scope::ADDRESS,
        Scope::EXTERNAL_IP,
    ] {
        key.scope = scope;
        if scope == Scope::ADDRESS {
            key.address = reply.destination.widen();
        }
        if tables.get(FRONTENDS, key).is_some() {
            return true;
        }
    }
    // The kernel has no lookup for SCTP.
    matches!(protocol, Protocol::TCP | Protocol::UDP) && packet.has_listener(reply, protocol)
}
