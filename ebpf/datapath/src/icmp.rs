//! Translates ICMP errors. An error travels like a reply of the flow that it quotes, and does not
//! change that flow's state.

use fairlead_abi::{DropReason, Exit, NextHopId, Protocol, Tuple, V4};

use crate::checksum::Csum;
use crate::headers::PacketFlags;
use crate::outcome::{Step, ensure, without_flow};
use crate::packet::{Hook, Packet, Sum};
use crate::tables::Tables;
use crate::wire::{self, Icmp, Ports, Tcp, Udp};
use crate::work::Work;
use crate::{conntrack, flows, next_hop, parse, rewrite};

/// Finds the flow, translates the error and its quote, and resolves the next hop.
#[inline(always)]
pub fn translate<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    if !find_flow(packet, tables, work) {
        return Err(without_flow(packet, DropReason::NoFlow));
    }
    if P::HOOK == Hook::FromPod {
        ensure(
            work.pod_owns_source(packet, tables)
                && conntrack::is_on_own_veth(packet, &work.entry.flow),
            DropReason::ForgedSource,
        )?;
    } else {
        ensure(
            conntrack::is_on_own_veth(packet, &work.entry.flow),
            DropReason::NoFlow,
        )?;
    }
    if work.entry.flow.generation != work.generation {
        work.entry.flow.next_hop_id = NextHopId::NONE;
        work.enforce_policy(tables)?;
    }
    next_hop::refresh(packet, tables, work)?;
    if work.entry.flow.translated == work.entry.key.tuple || work.entry.flow.exit == Exit::TUNNEL {
        return Ok(());
    }
    work.icmp.quote_to = work.entry.flow.translated.reversed();
    ensure(
        rewrite_quote(packet, work) && rewrite_error(packet, work),
        DropReason::RewriteFailed,
    )
}

#[inline(never)]
fn find_flow<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    let quote = work.headers.transport_offset.wrapping_add(Icmp::BYTES);
    if work.headers.flags.has(PacketFlags::FIRST_FRAGMENT)
        || parse::quoted(packet, &mut work.icmp.quoted, quote).is_err()
        || work.icmp.quoted.key.tuple.source != work.headers.key.tuple.destination
    {
        return false;
    }
    work.entry.key = work.headers.key;
    work.entry.key.tuple = work.icmp.quoted.key.tuple.reversed();
    work.entry.key.protocol = work.icmp.quoted.key.protocol;
    flows::find(tables, work) && !work.is_expired()
}

/// Gives the quote the addresses and ports that its sender used.
#[inline(never)]
fn rewrite_quote<const N: usize, P: Packet>(packet: &mut P, work: &mut Work<N>) -> bool {
    let (quoted, to) = (&mut work.icmp.quoted, &work.icmp.quote_to);
    let addresses = Csum::of_addresses(&quoted.key.tuple, to);
    let ports = Csum::of_ports(&quoted.key.tuple, to);
    work.icmp.quote_change = if N == V4 { ports } else { ports.and(addresses) };

    let at = quoted.transport_offset;
    let new_ports = Ports {
        source: to.source_port,
        destination: to.destination_port,
    };
    let stored = match quoted.key.protocol {
        Protocol::TCP | Protocol::UDP | Protocol::SCTP => {
            packet.store(at, &new_ports, Sum::Changed)
        }
        _ if quoted
            .flags
            .has(PacketFlags::ECHO_REQUEST | PacketFlags::ECHO_REPLY) =>
        {
            packet.store(
                at.wrapping_add(Icmp::ECHO_ID_AT),
                &rewrite::echo_id(quoted, to),
                Sum::Changed,
            )
        }
        _ => true,
    };
    let checksum_at = at.wrapping_add(match quoted.key.protocol {
        Protocol::TCP => Tcp::CHECKSUM_AT,
        Protocol::UDP => Udp::CHECKSUM_AT,
        protocol if protocol == wire::icmp_protocol::<N>() => Icmp::CHECKSUM_AT,
        _ => u32::from(u16::MAX),
    });
    // The quote may end before its checksum.
    let mut old = 0;
    if checksum_at < P::LINK_BYTES.wrapping_add(work.headers.length)
        && packet.load(checksum_at, &mut old)
    {
        let new = rewrite::change::<N>(quoted.key.protocol, addresses, ports).applied_to(old);
        work.icmp.quote_change = work.icmp.quote_change.replace_half(old, new);
        if !packet.store(checksum_at, &new, Sum::Changed) {
            return false;
        }
    }
    let quote = work.headers.transport_offset.wrapping_add(Icmp::BYTES);
    stored && rewrite::network(packet, quoted, quote, to, 0)
}

#[inline(never)]
fn rewrite_error<const N: usize, P: Packet>(packet: &mut P, work: &mut Work<N>) -> bool {
    let (flow, arrived) = (&work.entry.flow, &work.headers.key.tuple);
    // As in netfilter, the error's source is translated only if the flow's is.
    let keeps_source = flow.translated.source == work.entry.key.tuple.source;
    work.icmp.error_to = Tuple {
        source: if keeps_source {
            arrived.source
        } else {
            flow.translated.source
        },
        destination: flow.translated.destination,
        ..*arrived
    };
    let to = &work.icmp.error_to;
    let mut change = work.icmp.quote_change;
    if N != V4 {
        change = change.and(Csum::of_addresses(arrived, to));
    }
    let checksum = change.applied_to(work.headers.icmp.checksum);
    let checksum_at = work
        .headers
        .transport_offset
        .wrapping_add(Icmp::CHECKSUM_AT);
    packet.store(checksum_at, &checksum, Sum::Changed)
        && rewrite::network(packet, &mut work.headers, P::LINK_BYTES, to, 0)
}
