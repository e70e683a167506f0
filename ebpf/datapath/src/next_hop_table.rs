//! The next hops that flows share. A flow holds an index, so one packet a second renews a next hop
//! for all of its flows.

use core::mem::offset_of;

use fairlead_abi::{NEXT_HOP_SLOTS, NextHop, NextHopId, Tick};

use crate::flow_table::slot::ROUTE_SECONDS;
use crate::tables::{NEXT_HOPS, Tables};
use crate::words::{Words, words_of, words_of_mut};

pub const RESOLVED_AT: usize = offset_of!(NextHop, resolved_at) / 4;
pub const DEVICE: usize = offset_of!(NextHop, device) / 4;
const MACS: usize = offset_of!(NextHop, destination_mac) / 4;
pub const MTU: usize = offset_of!(NextHop, mtu) / 4;

/// In `resolved_at` while one CPU fills the slot.
const FILLING: u32 = u32::MAX;
/// After this long without a renewal, no flow has the slot's index.
const UNUSED_SECONDS: u32 = 2 * ROUTE_SECONDS;
const PROBES: u32 = 4;

#[inline(always)]
pub fn macs(hop: &impl Words) -> [u32; 3] {
    [hop.load(MACS), hop.load(MACS + 1), hop.load(MACS + 2)]
}

/// Copies a next hop, if it has been renewed in this second.
#[inline(always)]
pub fn read<T: Tables>(tables: &mut T, id: NextHopId, now: Tick, into: &mut NextHop) -> bool {
    let hop = tables.words(NEXT_HOPS, id.0.into());
    let Some(hop) = hop.filter(|hop| id > NextHopId::PASS && hop.load(RESOLVED_AT) == now.0) else {
        return false;
    };
    for (index, word) in words_of_mut(into).iter_mut().enumerate().skip(1) {
        *word = hop.load(index);
    }
    into.resolved_at = now;
    true
}

/// Finds, renews or adds a next hop that has just been resolved, and returns whether it was current
/// already. Without room, `id` is `NONE`.
#[inline(never)]
pub fn share<T: Tables>(tables: &mut T, wanted: &NextHop, id: &mut NextHopId) -> bool {
    let (words, now) = (words_of(wanted), wanted.resolved_at);
    let mix = |hash: u32, word: &u32| (hash.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b1);
    let first = (words.iter().skip(1).fold(0, mix) >> 16) % NEXT_HOP_SLOTS;
    for probe in 0..PROBES {
        *id = NextHopId(
            first
                .wrapping_add(probe)
                .max(u32::from(NextHopId::PASS.0) + 1) as u16,
        );
        let Some(hop) = tables.words(NEXT_HOPS, id.0.into()) else {
            continue;
        };
        let resolved_at = hop.load(RESOLVED_AT);
        let (rest, mut difference) = (hop.after(resolved_at), 0);
        for (index, word) in words.iter().enumerate().skip(1) {
            difference |= rest.load(index) ^ word;
        }
        if difference == 0 && resolved_at != FILLING {
            // Once it is renewed, no other CPU can take it for unused.
            if resolved_at >= now.0 || hop.compare_exchange(RESOLVED_AT, resolved_at, now.0) {
                return resolved_at >= now.0;
            }
        } else if (resolved_at == 0 || now.since(Tick(resolved_at)) >= UNUSED_SECONDS)
            && hop.compare_exchange(RESOLVED_AT, resolved_at, FILLING)
        {
            for (index, word) in words.iter().enumerate().skip(1) {
                hop.store(index, *word);
            }
            hop.compare_exchange(RESOLVED_AT, FILLING, now.0);
            return false;
        }
    }
    *id = NextHopId::NONE;
    false
}
