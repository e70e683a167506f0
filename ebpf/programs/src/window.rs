//! [`Window`] by direct access. The machines that run BPF take unaligned accesses.

use bytemuck::Pod;
use fairlead_datapath::Window;

/// The start and end of a frame's first buffer. The verifier refuses an access that `has` has not
/// vouched for.
pub struct Direct(*mut u8, *mut u8);

impl Direct {
    #[inline(always)]
    pub fn new(start: *mut u8, end: *mut u8, bytes: u32) -> Option<Self> {
        Some(Self(start, end)).filter(|window| window.has(bytes))
    }
}

impl Window for Direct {
    #[inline(always)]
    fn has(&self, bytes: u32) -> bool {
        self.0.wrapping_add(bytes as usize) <= self.1
    }

    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> T {
        // SAFETY: see the type. Any bytes are a valid `T`.
        unsafe { self.0.add(offset as usize).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    fn write<T: Pod>(&mut self, offset: u32, value: T) {
        // SAFETY: see the type. The empty statement keeps the compiler from sharing this store with
        // one to a map, which the verifier refuses.
        unsafe {
            self.0
                .add(offset as usize)
                .cast::<T>()
                .write_volatile(value);
            core::arch::asm!("", options(nomem, nostack));
        }
    }
}
