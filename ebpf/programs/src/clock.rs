//! The time. Reading the clock costs as much as a flow lookup, so it is done once in each jiffy.

use aya_ebpf::helpers::generated::{bpf_jiffies64, bpf_ktime_get_coarse_ns};
use fairlead_abi::Tick;

/// A jiffy in the upper half, and the time that was read in it in the lower.
static mut LAST_READ: u64 = 0;

#[inline(always)]
pub fn now() -> Tick {
    // SAFETY: the helpers have no preconditions, and the verifier turns the first into a load.
    // Each access to `LAST_READ` is one instruction, and any CPU's value is as good as another's.
    unsafe {
        let jiffy = bpf_jiffies64() as u32;
        let last = (&raw const LAST_READ).read_volatile();
        if (last >> 32) as u32 == jiffy {
            return Tick(last as u32);
        }
        core::hint::cold_path();
        let now = Tick::from_nanos(bpf_ktime_get_coarse_ns());
        (&raw mut LAST_READ).write_volatile(u64::from(jiffy) << 32 | u64::from(now.0));
        now
    }
}
