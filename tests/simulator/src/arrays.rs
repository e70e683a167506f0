//! Array maps in ordinary memory, with any kind of atomic word.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use fairlead_abi::flow_table::{BUCKET_ENTRIES, counts};
use fairlead_abi::{Flow, FlowTableHeader};
use fairlead_datapath::Words;
use fairlead_datapath::flow_table::FlowArrays;

pub trait Word: Default {
    fn get(&self) -> u32;
    /// Stores what `change` makes of the word, if anything, and returns the value from before.
    fn change(&self, change: impl Fn(u32) -> Option<u32>) -> u32;
}

impl Word for AtomicU32 {
    fn get(&self) -> u32 {
        self.load(SeqCst)
    }

    fn change(&self, change: impl Fn(u32) -> Option<u32>) -> u32 {
        (self.fetch_update(SeqCst, SeqCst, change)).unwrap_or_else(|found| found)
    }
}

/// The rest of one element. An access beyond it panics, as the verifier would refuse it.
pub struct Element<W> {
    words: Arc<[W]>,
    range: std::ops::Range<usize>,
}

impl<W: Word> Element<W> {
    fn word(&self, word: usize) -> &W {
        &self.words[self.range.clone()][word]
    }
}

impl<W: Word> Words for Element<W> {
    fn load(&self, word: usize) -> u32 {
        self.word(word).get()
    }

    fn store(&self, word: usize, value: u32) {
        self.word(word).change(|_| Some(value));
    }

    fn compare_exchange(&self, word: usize, old: u32, new: u32) -> bool {
        self.word(word)
            .change(|found| (found == old).then_some(new))
            == old
    }

    fn add(&self, word: usize, amount: u32) -> u32 {
        (self.word(word)).change(|found| Some(found.wrapping_add(amount)))
    }

    fn skip(&self, words: usize) -> Self {
        Self {
            words: self.words.clone(),
            range: self.range.start + words..self.range.end,
        }
    }

    fn after(&self, _: u32) -> Self {
        self.skip(0)
    }
}

pub struct Array<W> {
    words: Arc<[W]>,
    element_words: usize,
}

impl<W: Word> Array<W> {
    pub fn new(elements: u32, element_bytes: usize) -> Self {
        let element_words = element_bytes / 4;
        let words = (0..elements as usize * element_words).map(|_| W::default());
        Self {
            words: words.collect(),
            element_words,
        }
    }

    pub fn element(&self, index: u32) -> Option<Element<W>> {
        let start = index as usize * self.element_words;
        (start < self.words.len()).then(|| Element {
            words: self.words.clone(),
            range: start..start + self.element_words,
        })
    }

    pub fn contents(&self) -> Vec<u32> {
        self.words.iter().map(Word::get).collect()
    }
}

pub struct Parts<W> {
    header: FlowTableHeader,
    pub slots: Array<W>,
    pub index: Array<W>,
    pub counts: Array<W>,
    random: AtomicU32,
}

/// A flow table. Clones share it.
pub struct Arrays<W>(pub Arc<Parts<W>>);

impl<W> Clone for Arrays<W> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<W: Word> Arrays<W> {
    /// Far smaller than a real one, so that flows meet. Its hash and its random numbers are the
    /// same in every run.
    pub fn new<const N: usize>(max_flows: u32, slots: u32, buckets: u32) -> Self {
        let hash_key =
            std::array::from_fn(|at| 0xd6e8_feb8_6659_fd93_u64.wrapping_pow(at as u32 + 1));
        Self(Arc::new(Parts {
            header: FlowTableHeader {
                slots,
                buckets,
                ..FlowTableHeader::new(max_flows, hash_key)
            },
            slots: Array::new(slots, size_of::<Flow<N>>()),
            index: Array::new(buckets, 4 * BUCKET_ENTRIES),
            counts: Array::new(counts::CLIENTS + SHARED_COUNTS, 4),
            random: AtomicU32::new(0),
        }))
    }
}

/// The groups of counts are folded into this many, to be quick to make.
const SHARED_COUNTS: u32 = 3 * 64;

impl<W: Word> FlowArrays for Arrays<W> {
    type Words = Element<W>;

    fn header(&self) -> Option<&FlowTableHeader> {
        Some(&self.0.header)
    }

    fn slot(&self, slot: u32) -> Option<Element<W>> {
        self.0.slots.element(slot)
    }

    fn bucket(&self, bucket: u32) -> Option<Element<W>> {
        self.0.index.element(bucket)
    }

    fn count(&self, index: u32) -> Option<Element<W>> {
        let folded = index.checked_sub(counts::CLIENTS).map(|in_groups| {
            let (group, each) = (in_groups / counts::GROUP, SHARED_COUNTS / 3);
            counts::CLIENTS + group * each + in_groups % each
        });
        self.0.counts.element(folded.unwrap_or(index))
    }

    fn random(&self) -> u32 {
        self.0.random.fetch_add(0x9e37_79b9, SeqCst)
    }

    fn repeat(&self, times: u32, mut step: impl FnMut(&Self, u32) -> bool) {
        (0..times).all(|turn| step(self, turn));
    }
}
