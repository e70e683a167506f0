//! Counts assured flows, and shares out room and source ports by those counts.

use bytemuck::cast;
use fairlead_abi::flow_table::{self, counts};
use fairlead_abi::{Flow, FlowStatus, FlowTableHeader, StatusFlags};

use super::eviction::random_slot;
use super::index::{hash, hash_key};
use super::{Cursor, FlowArrays, slot};
use crate::words::{Words, words_of};

/// How many flows are looked at for one whose client has too many. A client with a tenth of the
/// table is missed one time in fourteen, and then the flow tries again later.
const SAMPLES: u32 = 32;

#[inline(always)]
fn in_group(first: u32, hash: u64) -> u32 {
    first + (hash >> 32) as u32 % counts::GROUP
}

#[inline(always)]
fn client_hash<const N: usize>(header: &FlowTableHeader, flow: &Flow<N>) -> u64 {
    let words = match flow.status.flags.has(StatusFlags::BY_PREFIX) {
        // Sources that no reply has proved are all one client.
        _ if flow.is_one_way() => 0,
        true => 2,
        false => N,
    };
    let client = &flow.original().tuple.source.0;
    hash(header, N.div_ceil(2), |index| {
        client
            .get(index)
            .map_or(0, |word| word * u32::from(index < words))
    })
}

/// Flows with the same hash draw on the same source ports.
#[inline(always)]
fn server_hash<const N: usize>(header: &FlowTableHeader, flow: &Flow<N>) -> u64 {
    let reply = flow.reply();
    let without_own_port = |index| match index < 2 * N {
        true => words_of(&reply.tuple)[index],
        false => reply.tuple.source_port.word().into(),
    };
    hash_key::<N>(header, without_own_port, flow.protocol, reply.path.side)
}

#[inline(always)]
fn load(arrays: &impl FlowArrays, index: u32) -> u32 {
    // One CPU may take a flow off before another has added it.
    (arrays.count(index)).map_or(0, |count| {
        count.load(0).cast_signed().max(0).cast_unsigned()
    })
}

/// Counts a flow that has gained or lost `ASSURED`.
#[inline(never)]
pub fn add<const N: usize, A: FlowArrays>(arrays: &A, flow: &Flow<N>, amount: i32) {
    let Some(header) = arrays.header() else {
        return;
    };
    let add = |index| {
        arrays
            .count(index)
            .map(|it| it.add(0, amount.cast_unsigned()))
    };
    let client = client_hash(header, flow);
    add(counts::ASSURED);
    add(in_group(counts::CLIENTS, client));
    if flow.has_snat() {
        let server = server_hash(header, flow);
        add(in_group(counts::SERVERS, server));
        add(in_group(counts::PAIRS, client ^ server));
    }
}

#[inline(always)]
pub fn may_take_port<const N: usize>(arrays: &impl FlowArrays, flow: &Flow<N>) -> bool {
    let Some(header) = arrays.header().filter(|_| flow.has_snat()) else {
        return true;
    };
    let server = server_hash(header, flow);
    let all = load(arrays, in_group(counts::SERVERS, server));
    flow_table::may_take_port(all, all) || {
        let pair = in_group(counts::PAIRS, client_hash(header, flow) ^ server);
        flow_table::may_take_port(load(arrays, pair), all)
    }
}

/// Whether `cursor.flow` can be assured. In a full table it takes the place of a flow that has
/// expired, or whose client has over twice as many. That flow lives on, but can be evicted.
#[inline(always)]
pub fn make_room<const N: usize, A: FlowArrays>(arrays: &A, cursor: &mut Cursor<N>) -> bool {
    let max_flows = arrays.header().map_or(0, |header| header.max_flows);
    load(arrays, counts::ASSURED) < max_flows || displace(arrays, cursor)
}

#[inline(always)]
fn held_by_client<const N: usize>(arrays: &impl FlowArrays, flow: &Flow<N>) -> u32 {
    let client = arrays
        .header()
        .map_or(0, |header| client_hash(header, flow));
    load(arrays, in_group(counts::CLIENTS, client))
}

#[inline(never)]
fn displace<const N: usize, A: FlowArrays>(arrays: &A, cursor: &mut Cursor<N>) -> bool {
    cursor.search.start();
    arrays.repeat(SAMPLES, |arrays, _| {
        let (slot, other) = (random_slot(arrays), &mut cursor.other);
        if slot::read(arrays, slot, other) && other.is_assured() {
            let score = match other.is_idle(&cursor.timeouts, cursor.now) {
                true => u32::MAX,
                false => held_by_client(arrays, other),
            };
            cursor.search.consider(slot, other.status, score);
        }
        true
    });
    let (search, other) = (&cursor.search, &mut cursor.other);
    if search.score / 2 <= held_by_client(arrays, &cursor.flow).saturating_add(1)
        || !slot::read(arrays, search.slot, other)
        || other.status != search.status
    {
        return false;
    }
    let demoted = FlowStatus {
        flags: other.status.flags.with(StatusFlags::ASSURED, false),
        ..other.status
    };
    let is_demoted = (arrays.slot(search.slot))
        .is_some_and(|it| it.compare_exchange(slot::STATUS, cast(other.status), cast(demoted)));
    if is_demoted {
        add(arrays, other, -1);
    }
    is_demoted
}
