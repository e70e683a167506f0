//! The words of a slot, and which of them may be written without owning it.

use core::mem::offset_of;

use bytemuck::cast;
use fairlead_abi::{Direction, Flow, FlowStatus, Generation, Half, NextHopId, Path, Tick, V4};

use super::FlowArrays;
use crate::words::{Words, words_of, words_of_mut};

pub const STATUS: usize = offset_of!(Flow<V4>, status) / 4;
/// The protocol, the flags and the name.
pub const KIND: usize = offset_of!(Flow<V4>, protocol) / 4;
pub const LAST_SEEN: usize = offset_of!(Flow<V4>, last_seen) / 4;
pub const PROTOCOL_STATE: usize = offset_of!(Flow<V4>, protocol_state) / 4;

/// The words of a half, from its start.
pub struct HalfWords<const N: usize>;

impl<const N: usize> HalfWords<N> {
    pub const SOURCE: usize = 0;
    pub const DESTINATION: usize = N;
    pub const PORTS: usize = 2 * N;
    pub const PATH: usize = offset_of!(Half<N>, path) / 4;
    pub const DEVICE: usize = offset_of!(Half<N>, device) / 4;
    pub const GENERATION: usize = offset_of!(Half<N>, generation) / 4;
}

/// A flow looks up its own routes once in this time. A shared next hop stays for twice as long.
pub const ROUTE_SECONDS: u32 = 32;

#[inline(always)]
pub const fn half_start<const N: usize>(direction: Direction) -> usize {
    offset_of!(Flow<N>, halves) / 4 + direction.index() * (size_of::<Half<N>>() / 4)
}

#[inline(always)]
pub fn half<const N: usize, W: Words>(slot: &W, direction: Direction) -> W {
    slot.skip(half_start::<N>(direction))
}

/// Whether a flow's next hops still hold. Flows take turns by their slots.
#[inline(always)]
pub const fn keeps_next_hops(slot: u32, last_seen: Tick, now: Tick) -> bool {
    last_seen.0.wrapping_add(slot) ^ now.0.wrapping_add(slot) < ROUTE_SECONDS
}

/// Whether the slot still has the flow that had `status`. `loaded` must depend on every word that
/// was read from it since.
#[inline(always)]
pub fn is_intact(slot: &impl Words, status: FlowStatus, loaded: u32) -> bool {
    cast::<_, FlowStatus>(slot.after(loaded).load(STATUS)).version == status.version
}

/// Copies a slot, and returns whether it held one flow throughout.
#[inline(always)]
pub fn read<const N: usize, A: FlowArrays>(arrays: &A, slot: u32, into: &mut Flow<N>) -> bool {
    let Some(slot) = arrays.slot(slot) else {
        return false;
    };
    let status = slot.load(STATUS);
    into.status = cast(status);
    let (rest, mut loaded) = (slot.after(status), 0);
    for index in 1..size_of::<Flow<N>>() / 4 {
        let word = rest.load(index);
        loaded |= word;
        words_of_mut(into)[index] = word;
        A::Words::barrier(into);
    }
    is_intact(&slot, cast(status), loaded)
}

/// Fills a slot that this CPU has taken, but for its status.
#[inline(always)]
pub fn write<const N: usize>(slot: &impl Words, flow: &Flow<N>) {
    for (index, word) in words_of(flow).iter().enumerate().skip(1) {
        slot.store(index, *word);
    }
}

#[inline(always)]
pub fn set_next_hop<const N: usize>(slot: &impl Words, direction: Direction, next_hop: NextHopId) {
    let half = half::<N, _>(slot, direction);
    let old: Path = cast(half.load(HalfWords::<N>::PATH));
    if old.next_hop != next_hop {
        let new = Path { next_hop, ..old };
        half.compare_exchange(HalfWords::<N>::PATH, cast(old), cast(new));
    }
}

#[inline(always)]
pub fn set_generation<const N: usize>(slot: &impl Words, direction: Direction, new: Generation) {
    let half = half::<N, _>(slot, direction);
    if half.load(HalfWords::<N>::GENERATION) != new.0 {
        half.store(HalfWords::<N>::GENERATION, new.0);
    }
}

/// For a flow that a name has come to admit, or another name than before.
#[inline(always)]
pub fn set_name<const N: usize>(slot: &impl Words, flow: &Flow<N>) {
    let (old, new) = (slot.load(KIND), words_of(flow)[KIND]);
    let [[old_kind, _], [new_kind, name]] = cast::<_, [[u16; 2]; 2]>([old, new]);
    if old != new && old_kind == new_kind && name != 0 {
        slot.compare_exchange(KIND, old, new);
    }
}

/// Call it after the functions above. If the slot has gone to another flow meanwhile, that flow
/// may have our values, so it is made to work its own out again.
#[inline(always)]
pub fn undo_if_reused<const N: usize>(
    slot: &impl Words,
    direction: Direction,
    status: FlowStatus,
) -> bool {
    let is_intact = is_intact(slot, status, 0);
    if !is_intact {
        set_next_hop::<N>(slot, direction, NextHopId::NONE);
        half::<N, _>(slot, direction).add(HalfWords::<N>::GENERATION, Generation::LONG_AGO);
    }
    is_intact
}
