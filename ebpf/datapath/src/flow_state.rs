//! A flow's state, and what each packet makes of it.
//!
//! An established TCP flow follows the upper half of each end's sequence numbers. That is enough to
//! tell a reset or a FIN that its receiver will ignore, and changes only once in 64 kB.

use fairlead_abi::{
    Direction, Flow, FlowFlags, FlowState, FlowStatus, Port, Protocol, ProtocolState, Side,
    StatusFlags,
};

use crate::headers::{Headers, PacketFlags};
use crate::wire::Tcp;

/// How far past what its receiver expects a sequence number may be, in units of 64 kB. A reset must
/// match exactly, and a FIN may follow a whole window of data.
const EXACT_WINDOW: u16 = 2;
const DATA_WINDOW: u16 = 512;

const BOTH_FINS: StatusFlags = StatusFlags(StatusFlags::CLIENT_FIN.0 | StatusFlags::SERVER_FIN.0);
const DNS: Port = Port::new(53);

#[inline(always)]
const fn upper_half(sequence: u32) -> u16 {
    (sequence >> 16) as u16
}

#[inline(always)]
fn is_within<const N: usize>(
    flow: &Flow<N>,
    direction: Direction,
    number: u32,
    window: u16,
) -> bool {
    let expected = flow.protocol_state.sequence(direction);
    // A reordered ACK may have set it back by one.
    upper_half(number).wrapping_sub(expected).wrapping_add(1) <= window + 1
}

/// Whether the receiver may accept this packet's reset or FIN, for all that the flow knows.
#[inline(always)]
fn may_be_accepted<const N: usize>(
    flow: &Flow<N>,
    direction: Direction,
    headers: &Headers<N>,
    window: u16,
) -> bool {
    flow.protocol != Protocol::TCP
        || !flow.status.state.is_established()
        || flow.status.flags.has(StatusFlags::syn(direction))
        || is_within(flow, direction, headers.sequence(), window)
}

#[inline(always)]
fn set<const N: usize>(flow: &mut Flow<N>, flag: StatusFlags, on: bool) {
    flow.status.flags = flow.status.flags.with(flag, on);
}

#[inline(always)]
fn expect<const N: usize>(flow: &mut Flow<N>, direction: Direction, sequence: u16) {
    flow.protocol_state = flow.protocol_state.with_sequence(direction, sequence);
}

/// Gives a new flow the state of its first packet.
#[inline(always)]
pub fn open<const N: usize>(flow: &mut Flow<N>, headers: &Headers<N>) {
    flow.status = FlowStatus {
        state: FlowState::OPENING,
        flags: StatusFlags::NONE,
        version: 0,
    };
    if headers.flags.has(PacketFlags::SYN) {
        flow.status.flags = StatusFlags::CLIENT_SYN;
        flow.protocol_state = ProtocolState(ProtocolState::hash_of_syn(headers.sequence()).into());
    }
}

/// Whether a client's SYN is the one that opened this flow, which is not established.
#[inline(always)]
pub fn is_same_syn<const N: usize>(flow: &Flow<N>, headers: &Headers<N>) -> bool {
    let hash = ProtocolState::hash_of_syn(headers.sequence());
    flow.status.flags.has(StatusFlags::CLIENT_SYN)
        && !flow.status.flags.has(StatusFlags::CONFIRMED)
        && flow.protocol_state.sequence(Direction::ORIGINAL) == hash
}

/// Whether the packet starts another connection with the same addresses and ports.
///
/// A SYN does not end an established flow, since anyone may have sent it. If the client has lost
/// the connection, the server's answer makes it send a reset, and its next SYN starts afresh.
#[inline(always)]
pub fn is_new_connection<const N: usize>(
    flow: &Flow<N>,
    direction: Direction,
    headers: &Headers<N>,
) -> bool {
    let (FlowStatus { state, flags, .. }, is_reply) = (flow.status, direction == Direction::REPLY);
    if state.is_established() {
        // The client has accepted a connection from the server, so the two have changed places.
        // From the network both packets may be forged, so there a translation is kept.
        return headers.flags.has(PacketFlags::SYN_ACK)
            && !is_reply
            && flags.has(StatusFlags::EXTRA_SYN)
            && (flow.original().path.side != Side::NETWORK
                || !(flow.flags.has(FlowFlags::SERVICE) || flow.has_snat()));
    }
    if !headers.flags.has(PacketFlags::SYN) {
        return false;
    }
    let is_closed = state == FlowState::CLOSED;
    if is_reply {
        // A simultaneous open is one connection.
        return is_closed || !flags.has(StatusFlags::CLIENT_SYN);
    }
    // A SYN that met TIME-WAIT comes again after the client's reset, which has freed that port at
    // most servers. If it has not, the third SYN gets another.
    !is_same_syn(flow, headers)
        || (is_closed && (flow.protocol != Protocol::TCP || flags.has(StatusFlags::EXTRA_SYN)))
}

/// A resolver takes a new port for each query, so such a flow is over within seconds.
#[inline(always)]
pub fn is_translated_dns<const N: usize>(flow: &Flow<N>) -> bool {
    flow.protocol == Protocol::UDP && flow.reply().tuple.source_port == DNS && flow.has_snat()
}

/// Moves a flow to the state that this packet implies.
#[inline(always)]
pub fn advance<const N: usize>(flow: &mut Flow<N>, direction: Direction, headers: &Headers<N>) {
    if headers.flags.has(PacketFlags::LATER_FRAGMENT) {
        return;
    }
    let is_reply = direction == Direction::REPLY;
    if headers.flags.has(PacketFlags::RST) {
        if may_be_accepted(flow, direction, headers, EXACT_WINDOW) {
            flow.status.state = FlowState::CLOSED;
        }
    } else if headers.flags.has(PacketFlags::SYN)
        || (is_reply && headers.flags.has(PacketFlags::SYN_ACK))
    {
        take_syn(flow, direction, headers);
    } else {
        take_data(flow, direction, headers);
    }

    let is_unproved = flow.is_one_way() && flow.status.flags.has(StatusFlags::SERVER_SYN);
    let is_assured = flow.status.state.is_established()
        && (flow.is_assured() || !(is_unproved || is_translated_dns(flow)));
    set(flow, StatusFlags::ASSURED, is_assured);
}

#[inline(always)]
fn take_syn<const N: usize>(flow: &mut Flow<N>, direction: Direction, headers: &Headers<N>) {
    let (FlowStatus { state, flags, .. }, sequence) = (flow.status, headers.sequence());
    let is_syn = headers.flags.has(PacketFlags::SYN);
    if state.is_established() || flags.has(StatusFlags::CONFIRMED) {
        if is_syn {
            set(flow, StatusFlags::EXTRA_SYN, flow.protocol == Protocol::TCP);
        } else if flags.has(StatusFlags::EXTRA_SYN) {
            // The server had lost the connection too, and has accepted another.
            flow.status.state = FlowState::CONFIRMED;
            set(flow, BOTH_FINS | StatusFlags::EXTRA_SYN, false);
            expect(flow, Direction::REPLY, upper_half(sequence));
            expect(
                flow,
                Direction::ORIGINAL,
                upper_half(headers.tcp.acknowledged.get()),
            );
        }
        return;
    }
    set(flow, StatusFlags::syn(direction), true);
    if direction == Direction::REPLY {
        flow.status.state = FlowState::ANSWERED;
        expect(flow, direction, upper_half(sequence.wrapping_add(1)));
    } else if state == FlowState::CLOSED {
        flow.status.state = FlowState::OPENING;
        set(flow, BOTH_FINS | StatusFlags::SERVER_SYN, false);
        set(flow, StatusFlags::EXTRA_SYN, true);
    }
}

#[inline(always)]
fn take_data<const N: usize>(flow: &mut Flow<N>, direction: Direction, headers: &Headers<N>) {
    let was_confirmed = flow.status.flags.has(StatusFlags::CONFIRMED);
    if flow.status.state == FlowState::CLOSED {
        if has_finished(flow) {
            return;
        }
        // The receiver of a reset may have ignored it. If it accepted it, it now sends its own.
        flow.status.state = match was_confirmed {
            true => FlowState::CONFIRMED,
            false => FlowState::OPENING,
        };
    }
    if headers.flags.has(PacketFlags::FIN) && may_be_accepted(flow, direction, headers, DATA_WINDOW)
    {
        set(flow, StatusFlags::fin(direction), true);
    }
    let (FlowStatus { state, flags, .. }, is_reply) = (flow.status, direction == Direction::REPLY);
    flow.status.state = match state {
        FlowState::OPENING if is_reply => FlowState::ANSWERED,
        FlowState::OPENING if flow.is_one_way() && flags.has(StatusFlags::CLIENT_SYN) => {
            FlowState::CONFIRMED
        }
        FlowState::ANSWERED if !is_reply && completes_handshake(flow, headers) => {
            FlowState::CONFIRMED
        }
        state => state,
    };
    if flow.status.state.is_established() {
        set(flow, StatusFlags::CONFIRMED, true);
        set(flow, StatusFlags::EXTRA_SYN, false);
        if flow.protocol == Protocol::TCP {
            follow_sequences(flow, direction, headers, was_confirmed);
        }
        if flags.has(BOTH_FINS) {
            flow.status.state = FlowState::HALF_CLOSED;
        }
    }
    if has_finished(flow) {
        flow.status.state = FlowState::CLOSED;
    }
}

#[inline(always)]
fn has_finished<const N: usize>(flow: &Flow<N>) -> bool {
    let flags = flow.status.flags;
    flags.has(StatusFlags::CLIENT_FIN) && (flow.is_one_way() || flags.has(StatusFlags::SERVER_FIN))
}

/// A client that forges its address never sees the SYN-ACK, so its flows are never assured. A blind
/// guess is right once in 16,384 times.
#[inline(always)]
fn completes_handshake<const N: usize>(flow: &Flow<N>, headers: &Headers<N>) -> bool {
    let acknowledged = headers.tcp.acknowledged.get();
    flow.protocol != Protocol::TCP
        || !flow.status.flags.has(StatusFlags::SERVER_SYN)
        || (headers.tcp.flags & Tcp::ACK != 0
            && is_within(flow, Direction::REPLY, acknowledged, EXACT_WINDOW))
}

#[inline(always)]
fn follow_sequences<const N: usize>(
    flow: &mut Flow<N>,
    direction: Direction,
    headers: &Headers<N>,
    was_confirmed: bool,
) {
    let (sequence, acknowledged) = (headers.sequence(), headers.tcp.acknowledged.get());
    let is_one_way = flow.is_one_way();
    if !was_confirmed || (is_one_way && may_be_accepted(flow, direction, headers, DATA_WINDOW)) {
        expect(flow, direction, upper_half(sequence));
        set(flow, StatusFlags::CLIENT_SYN, false);
    }
    if is_one_way {
        // The only sign of the server is that the client acknowledges more than it did at first.
        let hash = ProtocolState::hash_of_syn(acknowledged);
        if !was_confirmed {
            expect(flow, Direction::REPLY, hash);
            set(flow, StatusFlags::SERVER_SYN, true);
        } else if hash != flow.protocol_state.sequence(Direction::REPLY) {
            set(flow, StatusFlags::SERVER_SYN, false);
        }
    } else if headers.tcp.flags & Tcp::ACK != 0 {
        expect(flow, direction.opposite(), upper_half(acknowledged));
        set(flow, StatusFlags::syn(direction.opposite()), false);
    }
}
