//! [`Packet`] for XDP, by direct access. XDP only reads, rewrites, encapsulates and sends back, so
//! the methods that it never reaches just fail.

use aya_ebpf::bindings::xdp_md;
use aya_ebpf::helpers::generated::bpf_xdp_adjust_head;
use aya_ebpf::programs::XdpContext;
use bytemuck::Pod;
use fairlead_abi::{IfIndex, Mac, Protocol, Tuple};
use fairlead_datapath::{
    ChecksumChange, Hook, Neighbour, Packet, Redirect, RouteQuery, Routed, Sum, Window,
};

use crate::window::Direct;

/// Holds the context of the running program, so the pointer is valid in every method.
pub struct Frame(*mut xdp_md);

impl Frame {
    #[inline(always)]
    pub fn new(context: &XdpContext) -> Self {
        Self(context.ctx)
    }

    /// The start and end of the frame's first buffer.
    #[inline(always)]
    fn bounds(&self) -> (usize, usize) {
        let (start, end): (usize, usize);
        // SAFETY: reads the first two fields of a valid context. The verifier turns them into
        // pointers, which the compiler would treat as 32-bit numbers if it saw the loads.
        unsafe {
            core::arch::asm!(
                "{start} = *(u32 *)({context} + 0)",
                "{end} = *(u32 *)({context} + 4)",
                context = in(reg) self.0,
                start = out(reg) start,
                end = out(reg) end,
                options(readonly, nostack),
            );
        }
        (start, end)
    }

    /// The machines that run XDP take unaligned accesses, which the verifier checks.
    #[inline(always)]
    fn at<T>(&self, offset: u32) -> Option<*mut T> {
        let (start, end) = self.bounds();
        let at = start + offset as usize;
        (at + size_of::<T>() <= end).then_some(at as *mut T)
    }
}

impl Packet for Frame {
    const HOOK: Hook = Hook::Xdp;
    const LINK_BYTES: u32 = crate::ETHERNET;

    #[inline(always)]
    fn ether_type(&self) -> u16 {
        let mut ether_type = 0;
        self.load(12, &mut ether_type);
        u16::from_be(ether_type)
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        let (start, end) = self.bounds();
        (end - start) as u32
    }

    #[inline(always)]
    fn segment_size(&self) -> u32 {
        0
    }

    #[inline(always)]
    fn device(&self) -> IfIndex {
        // SAFETY: the context is valid while the program runs.
        IfIndex(unsafe { (&raw const (*self.0).ingress_ifindex).read_volatile() })
    }

    #[inline(always)]
    fn is_from_node(&self) -> bool {
        false
    }

    #[inline(always)]
    fn window(&mut self, bytes: u32) -> Option<impl Window> {
        let (start, end) = self.bounds();
        Direct::new(start as *mut u8, end as *mut u8, bytes)
    }

    #[inline(always)]
    fn load<T: Pod>(&self, offset: u32, into: &mut T) -> bool {
        let Some(from) = self.at::<T>(offset) else {
            return false;
        };
        // SAFETY: `at` has checked the bounds, and any bytes are a valid `T`.
        *into = unsafe { from.read() };
        true
    }

    #[inline(always)]
    fn store<T: Pod>(&mut self, offset: u32, value: &T, _: Sum) -> bool {
        // SAFETY: `at` has checked the bounds.
        self.at::<T>(offset)
            .map(|to| unsafe { to.write(*value) })
            .is_some()
    }

    #[inline(always)]
    fn patch_checksum(&mut self, offset: u32, change: ChecksumChange) -> bool {
        // SAFETY: `at` has checked the bounds.
        self.at::<u16>(offset)
            .map(|field| unsafe { *field = change.applied_to(*field) })
            .is_some()
    }

    #[inline(always)]
    fn set_macs(&mut self, macs: &[Mac; 2]) -> bool {
        self.store(0, macs, Sum::Kept)
    }

    #[inline(always)]
    fn has_listener<const N: usize>(&self, tuple: &Tuple<N>, protocol: Protocol) -> bool {
        crate::sockets::any_takes(self.0.cast(), tuple, protocol)
    }

    #[inline(always)]
    fn route(&mut self, query: &mut RouteQuery) -> Routed {
        crate::fib::look_up(self.0.cast(), query)
    }

    #[inline(always)]
    fn grow_for_vxlan(&mut self, bytes: u32, _: bool) -> bool {
        let ether_type = self.ether_type().to_be();
        // SAFETY: the context is valid, and no pointer into the frame is held.
        let moved = unsafe { bpf_xdp_adjust_head(self.0, bytes.cast_signed().wrapping_neg()) };
        moved == 0 && self.store(12, &ether_type, Sum::Kept)
    }

    fn shrink(&mut self, _: u32) -> bool {
        false
    }

    fn load_part<T: Pod>(&self, _: u32, _: &mut T, _: u32) -> bool {
        false
    }

    fn store_part<T: Pod>(&mut self, _: u32, _: &T, _: u32) -> bool {
        false
    }

    fn resize(&mut self, _: u32) -> bool {
        false
    }

    fn reset(&mut self, _: u32, _: u32) -> bool {
        false
    }

    fn requeue_copy(&mut self) -> bool {
        false
    }

    fn take_handled(&mut self) -> bool {
        false
    }

    // XDP_TX meets no egress hook and needs no target.
    fn mark_handled(&mut self) {}
    fn redirect(&mut self, _: IfIndex, _: Redirect) {}
    fn redirect_to_neighbour(&mut self, _: IfIndex, _: Option<&mut Neighbour>) {}
}
