//! Memory that several CPUs change at once.

/// Consecutive 32-bit words in an array map. Each access is atomic. `compare_exchange` and `add`
/// are also full barriers, but arm64 may reorder loads and stores.
pub trait Words: Sized {
    fn load(&self, word: usize) -> u32;
    fn store(&self, word: usize, value: u32);
    fn compare_exchange(&self, word: usize, old: u32, new: u32) -> bool;
    /// Returns the value from before.
    fn add(&self, word: usize, amount: u32) -> u32;
    /// The words from this one on.
    #[must_use]
    fn skip(&self, words: usize) -> Self;
    /// The same words, at an address that depends on `loaded`. No CPU accesses them before the
    /// loads that gave that value, and unlike a barrier this costs next to nothing.
    #[must_use]
    fn after(&self, loaded: u32) -> Self;
    /// As [`Tables::barrier`](crate::Tables::barrier). Without it the compiler keeps copied words in
    /// registers, and spills them to the stack.
    #[inline(always)]
    fn barrier<V>(_: &mut V) {}
}

#[inline(always)]
pub fn words_of<T: bytemuck::Pod>(value: &T) -> &[u32] {
    bytemuck::must_cast_slice(core::slice::from_ref(value))
}

#[inline(always)]
pub fn words_of_mut<T: bytemuck::Pod>(value: &mut T) -> &mut [u32] {
    bytemuck::must_cast_slice_mut(core::slice::from_mut(value))
}
