//! The memory in which a run works on its packet.
//!
//! The hooks run with softirqs off, and none of our programs starts inside another, so one value for
//! each CPU is usually enough. On recent `PREEMPT_RT` kernels a run stays on its CPU but may be
//! preempted by another. There each CPU has several values, and a run takes a free one.

use aya_ebpf::Global;
use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;
use fairlead_abi::Counter;
use fairlead_abi::maps::PREEMPTIBLE_SCRATCH_SLOTS;
use fairlead_datapath::Scratch;

use crate::maps;

#[repr(C)]
pub struct Slot {
    taken: u64,
    pub scratch: Scratch,
}

/// The loader sets its size.
#[btf_map(name = "scratch")]
static SLOTS: PerCpuArray<[u64; size_of::<Slot>() / 8], 1> = PerCpuArray::new();

// SAFETY: nothing else has the name, by which the loader sets it.
#[unsafe(export_name = "PREEMPTIBLE")]
static IS_PREEMPTIBLE: Global<u8> = Global::new(0);

/// A slot that no other run uses until [`release`]. None if there is no such slot.
#[inline(always)]
pub fn take() -> Option<&'static mut Slot> {
    let slot = match IS_PREEMPTIBLE.load() {
        0 => slot_at(0),
        _ => take_free_slot(),
    };
    // SAFETY: any bits are a valid `Slot`, and this one is ours: see the top of the file.
    unsafe { slot.as_mut() }
}

#[inline(always)]
pub fn release(slot: &'static mut Slot) {
    if IS_PREEMPTIBLE.load() != 0 {
        swap_taken(slot, 0);
    }
}

/// A part of a `Scratch`, for a global function. That cannot be given a pointer, since Linux 6.1
/// takes no map key from an argument's memory.
///
/// # Safety
/// The running program must have taken that slot, and a `T` that nothing else refers to must be there.
#[inline(always)]
pub unsafe fn part<T>(index: u32, offset: usize) -> Option<&'static mut T> {
    let slot = slot_at(index);
    if slot.is_null() || offset > size_of::<Scratch>() - size_of::<T>() {
        return None;
    }
    // SAFETY: the caller's promise.
    Some(unsafe { &mut *(&raw mut (*slot).scratch).byte_add(offset).cast() })
}

#[inline(always)]
fn slot_at(index: u32) -> *mut Slot {
    SLOTS.get_ptr_mut(index).unwrap_or_default().cast()
}

#[inline(never)]
fn take_free_slot() -> *mut Slot {
    for index in 0..PREEMPTIBLE_SCRATCH_SLOTS {
        let slot = slot_at(index);
        if slot.is_null() {
            return slot;
        }
        if swap_taken(slot, 1) == 0 {
            // SAFETY: it is ours now.
            unsafe { (*slot).scratch.set_index(index) };
            return slot;
        }
    }
    maps::count(Counter::ScratchExhausted);
    core::ptr::null_mut()
}

#[inline(always)]
fn swap_taken(slot: *mut Slot, mut value: u64) -> u64 {
    // SAFETY: the verifier checks the access. This target has no atomic types that could do it.
    unsafe {
        core::arch::asm!(
            "{value} = xchg_64({slot} + {taken}, {value})",
            slot = in(reg) slot,
            taken = const core::mem::offset_of!(Slot, taken),
            value = inout(reg) value,
            options(nostack),
        );
    }
    value
}
