//! One's complement sums. They do not depend on byte order, so words are added without swapping.

use fairlead_abi::{Addr, Tuple};

use crate::packet::ChecksumChange;

/// A running sum, or the difference that a rewrite makes to one.
#[derive(Clone, Copy, Default, bytemuck::Zeroable)]
pub struct Csum(u64);

impl Csum {
    #[inline(always)]
    pub fn add(self, word: u32) -> Self {
        Self(self.0 + u64::from(word))
    }

    #[inline(always)]
    pub fn and(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    #[inline(always)]
    pub fn add_all<const WORDS: usize>(self, words: &[u32; WORDS]) -> Self {
        words.iter().fold(self, |total, word| total.add(*word))
    }

    #[inline(always)]
    pub fn replace(self, old: u32, new: u32) -> Self {
        self.add(!old).add(new)
    }

    #[inline(always)]
    pub fn replace_half(self, old: u16, new: u16) -> Self {
        self.add(u32::from(!old)).add(u32::from(new))
    }

    #[inline(always)]
    pub fn replace_address<const N: usize>(self, old: &Addr<N>, new: &Addr<N>) -> Self {
        (0..N).fold(self, |total, word| total.replace(old.0[word], new.0[word]))
    }

    #[inline(always)]
    pub fn of_addresses<const N: usize>(old: &Tuple<N>, new: &Tuple<N>) -> Self {
        Self(0)
            .replace_address(&old.source, &new.source)
            .replace_address(&old.destination, &new.destination)
    }

    #[inline(always)]
    pub fn of_ports<const N: usize>(old: &Tuple<N>, new: &Tuple<N>) -> Self {
        Self(0)
            .replace_half(old.source_port.word(), new.source_port.word())
            .replace_half(old.destination_port.word(), new.destination_port.word())
    }

    #[inline(always)]
    pub fn low_word(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    pub fn fold(self) -> u16 {
        // No sum has 2^15 words.
        let sum = ((self.0 >> 16) as u32).wrapping_add(u32::from(self.0 as u16));
        // This adds the halves in the upper one, with the lower one's carry.
        (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
    }

    /// The checksum of bytes with this sum.
    #[inline(always)]
    pub fn checksum(self) -> u16 {
        !self.fold()
    }

    /// `checksum` once its bytes have changed by this difference (RFC 1624).
    #[inline(always)]
    pub fn applied_to(self, checksum: u16) -> u16 {
        self.add(u32::from(!checksum)).checksum()
    }
}

impl ChecksumChange {
    /// For hooks where the field always holds a finished checksum.
    #[inline(always)]
    pub fn applied_to(self, checksum: u16) -> u16 {
        if self.optional && checksum == 0 {
            return 0;
        }
        let change = Csum(u64::from(self.pseudo_header) + u64::from(self.header));
        match change.applied_to(checksum) {
            0 if self.optional => 0xffff,
            changed => changed,
        }
    }
}
