//! [`Window`] by direct access. The machines that run BPF take unaligned accesses.

use bytemuck::Pod;
use fairlead_datapath::Window;

/// The start of a frame. The verifier checks every access against the bounds check before it.
pub struct Direct(pub *mut u8);

impl Window for Direct {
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
            self.0.add(offset as usize).cast::<T>().write_volatile(value);
            core::arch::asm!("", options(nomem, nostack));
        }
    }
}
