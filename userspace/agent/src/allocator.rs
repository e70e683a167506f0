//! Has glibc's allocator give large blocks back to the kernel.
//!
//! By default it stops doing so once it has freed one, which the loader does at every start. Each
//! hash table that grew would then leave its old block behind, resident.

#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub fn release_large_blocks() {
    use nix::libc::{M_MMAP_THRESHOLD, mallopt};
    // SAFETY: it takes no pointers, and the agent has no other thread yet.
    unsafe { mallopt(M_MMAP_THRESHOLD, 128 << 10) };
}

#[cfg(not(target_env = "gnu"))]
pub fn release_large_blocks() {}
