//! The index: a hash table from a key to the slot and direction that have it.
//!
//! An entry never moves, so a lookup cannot miss a flow that is there all the while.

use fairlead_abi::flow_table::BUCKET_ENTRIES;
use fairlead_abi::{Direction, Flow, FlowKey, FlowTableHeader, Protocol, Side};

use super::FlowArrays;
use crate::words::{Words, words_of};

/// Thorup's pair-multiply-shift, which is strongly universal, and then a fixed mix so that
/// consecutive ports do not fall in a pattern. It takes up to five pairs of words.
#[inline(always)]
pub fn hash(header: &FlowTableHeader, pairs: usize, word: impl Fn(usize) -> u32) -> u64 {
    let [keys @ .., last] = &header.hash_key;
    let factor = |index: usize| keys[index].wrapping_add(word(index).into());
    let sum = (0..pairs).fold(*last, |sum, pair| {
        sum.wrapping_add(factor(2 * pair).wrapping_mul(factor(2 * pair + 1)))
    });
    (sum ^ sum >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The hash of a key, whose tuple has these words.
#[inline(always)]
pub fn hash_key<const N: usize>(
    header: &FlowTableHeader,
    tuple: impl Fn(usize) -> u32,
    protocol: Protocol,
    side: Side,
) -> u64 {
    hash(header, N + 1, |index| match index <= 2 * N {
        true => tuple(index),
        false => u32::from(protocol.0) | u32::from(side.0) << 8,
    })
}

/// A slot and a direction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Link(u32);

impl Link {
    /// Entries count from here, so that none is 0.
    const FIRST: u32 = 2;

    #[inline(always)]
    pub const fn new(slot: u32, direction: Direction) -> Self {
        Self(slot << 1 | direction.index() as u32)
    }

    #[inline(always)]
    pub const fn slot(self) -> u32 {
        self.0 >> 1
    }

    #[inline(always)]
    pub const fn direction(self) -> Direction {
        Direction(self.0 & 1)
    }
}

/// A bucket, as one key sees it.
pub struct Bucket<W> {
    words: W,
    /// The key's hash. Its upper bits are the tag, and its lowest say where to look first.
    hash: u32,
    slot_mask: u32,
}

impl<W: Words> Bucket<W> {
    #[inline(always)]
    pub fn of_key<const N: usize, A: FlowArrays<Words = W>>(
        arrays: &A,
        key: &FlowKey<N>,
    ) -> Option<Self> {
        let tuple = |index| words_of(&key.tuple)[index];
        Self::of(arrays, |header| {
            hash_key::<N>(header, tuple, key.protocol, key.side)
        })
    }

    #[inline(always)]
    pub fn of_flow<const N: usize, A: FlowArrays<Words = W>>(
        arrays: &A,
        flow: &Flow<N>,
        direction: Direction,
    ) -> Option<Self> {
        let half = flow.half(direction);
        let tuple = |index| words_of(&half.tuple)[index];
        Self::of(arrays, |header| {
            hash_key::<N>(header, tuple, flow.protocol, half.path.side)
        })
    }

    #[inline(always)]
    pub fn of<A: FlowArrays<Words = W>>(
        arrays: &A,
        hash: impl FnOnce(&FlowTableHeader) -> u64,
    ) -> Option<Self> {
        let header = arrays.header()?;
        let hash = hash(header);
        let bucket = ((hash >> 32) * u64::from(header.buckets)) >> 32;
        Some(Self {
            hash: hash as u32,
            slot_mask: header.slot_mask,
            words: arrays.bucket(bucket as u32)?,
        })
    }

    #[inline(always)]
    fn place(&self, step: u32) -> W {
        (self.words).skip(self.hash.wrapping_add(step) as usize % BUCKET_ENTRIES)
    }

    #[inline(always)]
    fn entry(&self, link: Link) -> u32 {
        self.hash & !self.slot_mask | link.0.wrapping_add(Link::FIRST)
    }

    /// The entries that have the key's tag. Few are another key's.
    #[inline(always)]
    pub fn links(&self) -> Links<'_, W> {
        Links(self, 0)
    }

    /// Most entries are in the first place, and the loop for the others stays out of the way.
    #[inline(always)]
    pub fn first_link(&self) -> Option<Link> {
        self.link_at(0).or_else(|| {
            core::hint::cold_path();
            let mut step = 1;
            W::barrier(&mut step);
            Links(self, step).next()
        })
    }

    #[inline(always)]
    fn link_at(&self, step: u32) -> Option<Link> {
        let entry = self.place(step).load(0);
        // An empty entry, or one with another tag, gives more than any link.
        let link = (entry ^ self.hash & !self.slot_mask).wrapping_sub(Link::FIRST);
        (link <= self.slot_mask.wrapping_sub(Link::FIRST)).then_some(Link(link))
    }

    /// The slot of any key's entry.
    #[inline(always)]
    pub fn slot_at(&self, step: u32) -> u32 {
        Link((self.place(step).load(0) & self.slot_mask).wrapping_sub(Link::FIRST)).slot()
    }

    #[inline(always)]
    pub fn add(&self, link: Link) -> bool {
        let entry = self.entry(link);
        for step in 0..BUCKET_ENTRIES as u32 {
            let place = self.place(step);
            if place.load(0) == 0 && place.compare_exchange(0, 0, entry) {
                return true;
            }
        }
        false
    }

    /// Only the slot's owner calls it, so the entry cannot change between the two steps.
    #[inline(always)]
    pub fn remove(&self, link: Link) {
        let entry = self.entry(link);
        // Unrolled, the loop takes too much stack.
        let mut first = 0;
        W::barrier(&mut first);
        let mut places = (first..BUCKET_ENTRIES as u32).map(|step| self.place(step));
        if let Some(place) = places.find(|it| it.load(0) == entry) {
            place.compare_exchange(0, entry, 0);
        }
    }
}

pub struct Links<'a, W>(&'a Bucket<W>, u32);

impl<W: Words> Iterator for Links<'_, W> {
    type Item = Link;

    #[inline(always)]
    fn next(&mut self) -> Option<Link> {
        let Self(bucket, step) = self;
        while *step < BUCKET_ENTRIES as u32 {
            *step += 1;
            if let Some(link) = bucket.link_at(*step - 1) {
                return Some(link);
            }
        }
        None
    }
}
