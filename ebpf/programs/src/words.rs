//! [`Words`] in a map's value. This target has no atomic types, so the instructions are spelled out.

use core::arch::asm;

use fairlead_datapath::{Tables, Words};

use crate::maps::Maps;

/// A pointer into a map's value. The verifier checks every access through it, and refuses the
/// program if one could be out of bounds.
pub struct MapWords(*mut u32);

impl MapWords {
    #[inline(always)]
    pub fn new<T>(value: *mut T) -> Option<Self> {
        (!value.is_null()).then_some(Self(value.cast()))
    }
}

impl Words for MapWords {
    #[inline(always)]
    fn load(&self, word: usize) -> u32 {
        // SAFETY: see the type.
        unsafe { self.0.add(word).read_volatile() }
    }

    #[inline(always)]
    fn store(&self, word: usize, value: u32) {
        // SAFETY: see the type.
        unsafe { self.0.add(word).write_volatile(value) }
    }

    #[inline(always)]
    fn compare_exchange(&self, word: usize, old: u32, new: u32) -> bool {
        let found: u64;
        // SAFETY: see the type.
        unsafe {
            asm!(
                "w0 = cmpxchg32_32({at} + 0, w0, w2)",
                at = in(reg) self.0.add(word),
                inout("r0") u64::from(old) => found,
                in("r2") u64::from(new),
                options(nostack),
            );
        }
        found as u32 == old
    }

    #[inline(always)]
    fn add(&self, word: usize, amount: u32) -> u32 {
        let before: u64;
        // SAFETY: see the type.
        unsafe {
            asm!(
                "w2 = atomic_fetch_add((u32 *)({at} + 0), w2)",
                at = in(reg) self.0.add(word),
                inout("r2") u64::from(amount) => before,
                options(nostack),
            );
        }
        before as u32
    }

    #[inline(always)]
    fn skip(&self, words: usize) -> Self {
        Self(self.0.wrapping_add(words))
    }

    #[inline(always)]
    fn after(&self, loaded: u32) -> Self {
        let mut nothing = loaded as usize;
        // SAFETY: touches one register. The verifier knows the result, but the compiler does not.
        unsafe { asm!("{0} &= 0", inout(reg) nothing, options(pure, nomem, nostack)) };
        Self(self.0.wrapping_byte_add(nothing))
    }

    #[inline(always)]
    fn barrier<V>(value: &mut V) {
        Maps::barrier(value);
    }
}

#[inline(always)]
pub fn compare_exchange_64(word: &mut u64, old: u64, new: u64) -> bool {
    let found: u64;
    // SAFETY: it is a reference, and the verifier checks the access.
    unsafe {
        asm!(
            "r0 = cmpxchg_64({at} + 0, r0, r2)",
            at = in(reg) core::ptr::from_mut(word),
            inout("r0") old => found,
            in("r2") new,
            options(nostack),
        );
    }
    found == old
}
