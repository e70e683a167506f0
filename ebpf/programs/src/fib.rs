//! The kernel's route lookup, which TC and XDP share.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, bpf_fib_lookup};
use fairlead_datapath::{RouteQuery, Routed};

const _: () = assert!(size_of::<RouteQuery>() == size_of::<bpf_fib_lookup>());

#[inline(always)]
pub fn look_up(context: *mut c_void, query: &mut RouteQuery) -> Routed {
    let (query, size) = (
        core::ptr::from_mut(query).cast(),
        size_of::<RouteQuery>() as i32,
    );
    // SAFETY: `RouteQuery` is laid out as the helper's parameters; the verifier checks the context.
    match unsafe { aya_ebpf::helpers::generated::bpf_fib_lookup(context, query, size, 0) } as u32 {
        BPF_FIB_LKUP_RET_SUCCESS => Routed::Resolved,
        BPF_FIB_LKUP_RET_NO_NEIGH => Routed::NoNeighbour,
        _ => Routed::NoRoute,
    }
}
