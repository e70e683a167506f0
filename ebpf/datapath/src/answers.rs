//! Finds a trusted resolver's answers, and has them read before they reach the pod that asked.

use fairlead_abi::{
    Counter, DNS_PORT, DnsKey, DnsKind, DropReason, FlowFlags, Protocol, ResolverFlags, V4,
};

use crate::dns::Payload;
use crate::headers::PacketFlags;
use crate::outcome::{Step, ensure};
use crate::packet::{Hook, Packet};
use crate::tables::{RESOLVERS, Tables};
use crate::wire::{Extension, Ipv4, Tcp, Udp};
use crate::work::Work;

/// Whether the flow carries questions to a trusted resolver, from a pod that has a rule with names.
/// It goes by what the pod dialled, and needs the result of policy.
#[inline(always)]
pub fn is_question<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    work.policy.client_has_names() && goes_to_resolver(tables, work)
}

#[inline(never)]
fn goes_to_resolver<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) -> bool {
    let key = &work.entry.key;
    work.keys.local = key.tuple.destination.widen();
    key.tuple.destination_port == DNS_PORT
        && matches!(key.protocol, Protocol::TCP | Protocol::UDP)
        && is_trusted(tables, work)
}

/// The address is in `work.keys.local`.
#[inline(always)]
fn is_trusted<const N: usize, T: Tables>(tables: &mut T, work: &Work<N>) -> bool {
    let is_translated = work.entry.flow.flags.has(FlowFlags::SERVICE);
    (tables.get(RESOLVERS, &work.keys.local))
        .is_some_and(|flags| flags.has(ResolverFlags::SERVICE) || !is_translated)
}

#[inline(always)]
pub const fn is_answer<P: Packet>(flags: FlowFlags) -> bool {
    matches!(P::HOOK, Hook::FromNetwork | Hook::FromPod | Hook::ToPod)
        && flags.has(FlowFlags::DNS)
        && flags.has(FlowFlags::REPLY)
}

/// The packet is never changed. It is dropped only if it is a TCP segment that has come early.
#[inline(always)]
pub fn learn<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    let is_delivered = !describe::<N, P, T>(packet, tables, work)
        || packet.read_answer::<N>(tables, &mut work.dns);
    ensure(is_delivered, DropReason::DnsOutOfOrder)
}

/// Tells the reader where the payload is. Returns whether there is any to read.
#[inline(never)]
fn describe<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    // The resolver may have lost our trust since the flow opened.
    work.keys.local = work.entry.flow.translated.source.widen();
    if !is_trusted(tables, work) {
        return false;
    }
    let (headers, reader) = (&work.headers, &mut work.dns);
    reader.pod = work.record.flow.reply().device;
    reader.now = work.now;
    // A stream's progress belongs to one flow. Another with the same ports may begin mid-message.
    reader.key = DnsKey {
        id: work.record.slot,
        index: work.record.flow.status.version,
        kind: DnsKind::STREAM,
        ..DnsKey::of(headers.key.tuple.source.widen())
    };
    reader.end = P::LINK_BYTES.wrapping_add(headers.length);
    if headers.key.protocol == Protocol::TCP {
        let is_syn = headers.flags.has(PacketFlags::SYN_ACK);
        reader.offset = (headers.transport_offset).wrapping_add(headers.tcp.header_bytes());
        reader.position = (headers.tcp.sequence.get()).wrapping_add(is_syn.into());
        reader.payload = match headers.tcp.flags & (Tcp::FIN | Tcp::RST) {
            _ if headers.is_fragment() => Payload::ABORT,
            _ if is_syn => Payload::FIRST,
            0 => Payload::NEXT,
            Tcp::FIN => Payload::LAST,
            _ => Payload::ABORT,
        };
        return true;
    }
    (reader.key.kind, reader.key.id) = (DnsKind::DATAGRAM, headers.fragment_id);
    if headers.flags.has(PacketFlags::LATER_FRAGMENT) {
        let (position, has_more) = if N == V4 {
            let field = headers.ipv4.fragment.get();
            (
                (field & Ipv4::FRAGMENT_OFFSET) << 3,
                field & Ipv4::MORE_FRAGMENTS,
            )
        } else {
            let field = headers.extension.detail.get();
            (
                field & Extension::FRAGMENT_OFFSET,
                field & Extension::MORE_FRAGMENTS,
            )
        };
        (reader.offset, reader.position) = (headers.transport_offset, position.into());
        reader.datagram_bytes = 0;
        reader.payload = if has_more != 0 {
            Payload::NEXT
        } else {
            Payload::LAST
        };
        return true;
    }
    reader.offset = headers.transport_offset.wrapping_add(Udp::BYTES);
    (reader.position, reader.payload) = (Udp::BYTES, Payload::WHOLE);
    reader.datagram_bytes = packet.segment_size();
    if reader.datagram_bytes != 0 {
        return true;
    }
    reader.datagram_bytes = u32::from(headers.udp.length.get()).saturating_sub(Udp::BYTES);
    let end = reader.offset.wrapping_add(reader.datagram_bytes);
    if headers.flags.has(PacketFlags::FIRST_FRAGMENT) {
        reader.payload = Payload::FIRST;
    } else if end > reader.end {
        tables.count(Counter::DnsMalformed);
        return false;
    }
    reader.end = reader.end.min(end);
    true
}
