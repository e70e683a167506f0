//! [`Packet`] for TC. Headers in the first buffer are accessed directly, since a helper call costs
//! as much as the flow lookup. Helpers do the rest: scattered buffers and checksum offload.

use core::marker::PhantomData;
use core::mem::offset_of;
use core::ptr;

use aya_ebpf::bindings::{
    __sk_buff, BPF_F_ADJ_ROOM_ENCAP_L2_ETH, BPF_F_ADJ_ROOM_ENCAP_L3_IPV4,
    BPF_F_ADJ_ROOM_ENCAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO,
    BPF_F_INGRESS, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM, bpf_adj_room_mode,
};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::TcContext;
use bytemuck::Pod;
use fairlead_abi::{HANDLED_MARK, IfIndex, MASQUERADE_MARK, Mac, Protocol, Tuple, V4};
use fairlead_datapath::{
    ChecksumChange, Hook, Neighbour, Packet, PacketType, Redirect, Requeued, RouteQuery, Routed,
    Scratch, Sum, Tables, Window, dns,
};

use crate::ETHERNET;
use crate::window::Direct;

/// Values of `tc_index`, which a packet keeps when it is queued again and the stack does not read.
const PROBE_INDEX: u32 = 0xfa1d;
const COPY_INDEX: u32 = 0xfa1e;

const PACKET_HOST: u32 = 0;
const PACKET_OTHERHOST: u32 = 3;

pub trait TcHook {
    const HOOK: Hook;
    const LINK_BYTES: u32;
}

/// Holds the context of the running program, so the pointer is valid in every method.
pub struct Skb<H>(*mut __sk_buff, PhantomData<H>);

/// Reads a field of the context. It is volatile because the verifier takes only whole fields.
macro_rules! field {
    ($skb:expr, $field:ident) => {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*$skb.0).$field).read_volatile() }
    };
}

/// Calls a helper on the context, and says if it worked.
macro_rules! helper {
    ($name:ident($skb:expr $(, $argument:expr)*)) => {
        // SAFETY: the verifier checks each pointer against its length, and refuses any use of an
        // older pointer into the packet.
        (unsafe { helpers::$name($skb.0.cast() $(, $argument)*) } == 0)
    };
}

/// Limits a length to `1..=size_of::<T>()` in a form that the verifier can follow.
#[inline(always)]
fn bounded<T>(length: u32) -> u32 {
    let mut length = u64::from(length);
    // SAFETY: touches one register.
    unsafe {
        core::arch::asm!(
            "if {length} >= 1 goto +1",
            "{length} = 1",
            "if {length} <= {max} goto +1",
            "{length} = {max}",
            length = inout(reg) length,
            max = const size_of::<T>(),
            options(nomem, nostack),
        );
    }
    length as u32
}

impl<H: TcHook> Skb<H> {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        let skb = Self(context.skb.skb, PhantomData);
        if H::LINK_BYTES == 0 {
            let bytes = crate::link_header::length(skb.0);
            // SAFETY: the context is valid while the program runs, and `cb` is ours meanwhile.
            unsafe { (&raw mut (*skb.0).cb[0]).write_volatile(bytes) };
        }
        skb
    }

    /// The length of a link header that is not Ethernet's. Callers' offsets leave it out.
    #[inline(always)]
    fn hidden(&self) -> u32 {
        match H::LINK_BYTES {
            // SAFETY: the context is valid while the program runs.
            0 => unsafe { (&raw const (*self.0).cb[0]).read_volatile() },
            _ => 0,
        }
    }

    /// Where a `T` lies, if it is near the start and within the first buffer. The machines that
    /// run BPF take unaligned accesses, which the verifier checks.
    #[inline(always)]
    fn direct<T>(&self, offset: u32) -> Option<*mut T> {
        let at: *mut T;
        // SAFETY: only reads the context. The check is spelled out so that the compiler cannot
        // rearrange it into a form that the verifier does not follow.
        unsafe {
            core::arch::asm!(
                "if {offset} > 255 goto +7",
                "{at} = *(u32 *)({context} + {data})",
                "{at} += {offset}",
                "{offset} = {at}",
                "{offset} += {size}",
                "{end} = *(u32 *)({context} + {data_end})",
                "if {offset} > {end} goto +1",
                "goto +1",
                "{at} = 0",
                context = in(reg) self.0,
                offset = inout(reg) u64::from(offset) => _,
                at = out(reg) at,
                end = out(reg) _,
                size = const size_of::<T>(),
                data = const offset_of!(__sk_buff, data),
                data_end = const offset_of!(__sk_buff, data_end),
                options(readonly, nostack),
            );
        }
        (!at.is_null()).then_some(at)
    }

    #[inline(always)]
    fn adjust_room(&mut self, change: i32, flags: u64) -> bool {
        let flags = flags | u64::from(BPF_F_ADJ_ROOM_FIXED_GSO);
        helper!(bpf_skb_adjust_room(
            self,
            change,
            bpf_adj_room_mode::BPF_ADJ_ROOM_MAC,
            flags
        ))
    }

    #[inline(always)]
    fn set_mark(&mut self, mark: u32) {
        // SAFETY: the context is valid while the program runs, and TC may write the mark.
        unsafe { (&raw mut (*self.0).mark).write_volatile(mark) }
    }
}

impl<H: TcHook> Packet for Skb<H> {
    const HOOK: Hook = H::HOOK;
    const LINK_BYTES: u32 = H::LINK_BYTES;

    #[inline(always)]
    fn ether_type(&self) -> u16 {
        // A tag of VLAN 0 only gives a priority, and no VLAN device will see the frame.
        if field!(self, vlan_present) != 0 && field!(self, vlan_tci) & 0xfff != 0 {
            return 0;
        }
        u16::from_be(field!(self, protocol) as u16)
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        field!(self, len).wrapping_sub(self.hidden())
    }

    #[inline(always)]
    fn segment_size(&self) -> u32 {
        field!(self, gso_size)
    }

    #[inline(always)]
    fn device(&self) -> IfIndex {
        IfIndex(field!(self, ifindex))
    }

    #[inline(always)]
    fn is_from_node(&self) -> bool {
        field!(self, ingress_ifindex) == 0
    }

    #[inline(always)]
    fn has_socket(&self) -> bool {
        // SAFETY: the context is valid while the program runs, and the pointer is not followed.
        !unsafe { (&raw const (*self.0).__bindgen_anon_2.sk).read_volatile() }.is_null()
    }

    #[inline(always)]
    fn leaves_by_input_device(&self) -> bool {
        field!(self, ingress_ifindex) == field!(self, ifindex)
    }

    #[inline(always)]
    fn packet_type(&self) -> PacketType {
        match field!(self, pkt_type) {
            PACKET_HOST => PacketType::Host,
            PACKET_OTHERHOST => PacketType::OtherHost,
            _ => PacketType::Multicast,
        }
    }

    #[inline(always)]
    fn set_type_host(&mut self) {
        let _ = helper!(bpf_skb_change_type(self, PACKET_HOST));
    }

    #[inline(always)]
    fn has_bound_socket<const N: usize>(&self, tuple: &Tuple<N>, protocol: Protocol) -> bool {
        const CURRENT_NAMESPACE: u64 = u64::MAX;
        let (key, size) = (
            ptr::from_ref(tuple).cast_mut().cast(),
            size_of_val(tuple) as u32,
        );
        // SAFETY: `Tuple` is laid out as `struct bpf_sock_tuple`, which the helpers only read. The
        // socket is read field by field, as the verifier demands, and then released.
        unsafe {
            let socket = match protocol {
                Protocol::TCP => {
                    helpers::bpf_sk_lookup_tcp(self.0.cast(), key, size, CURRENT_NAMESPACE, 0)
                }
                Protocol::UDP => {
                    helpers::bpf_sk_lookup_udp(self.0.cast(), key, size, CURRENT_NAMESPACE, 0)
                }
                _ => return false,
            };
            if socket.is_null() {
                return false;
            }
            // One that takes this destination is bound either to it or to any address.
            let bound = if N == V4 {
                (&raw const (*socket).src_ip4).read_volatile()
            } else {
                (&raw const (*socket).src_ip6[0]).read_volatile()
            };
            helpers::bpf_sk_release(socket.cast());
            bound != 0
        }
    }

    #[inline(always)]
    fn has_listener<const N: usize>(&self, tuple: &Tuple<N>, protocol: Protocol) -> bool {
        crate::sockets::any_takes(self.0.cast(), tuple, protocol)
    }

    #[inline(always)]
    fn set_masquerade_mark(&mut self, on: bool) {
        let others = field!(self, mark) & !MASQUERADE_MARK;
        self.set_mark(if on { others | MASQUERADE_MARK } else { others });
    }

    #[inline(always)]
    fn set_priority(&mut self, priority: u32) {
        // SAFETY: the context is valid while the program runs, and TC may write the priority.
        unsafe { (&raw mut (*self.0).priority).write_volatile(priority) }
    }

    #[inline(always)]
    fn set_requeued(&mut self, why: Option<Requeued>) -> bool {
        let index = match why {
            Some(Requeued::Probe) => PROBE_INDEX,
            Some(Requeued::Copy) => COPY_INDEX,
            None => 0,
        };
        // SAFETY: the context is valid while the program runs, and TC may write the index.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(index) };
        // A kernel without CONFIG_NET_SCHED forgets it, and the packet would come round for ever.
        field!(self, tc_index) == index
    }

    #[inline(always)]
    fn take_requeued(&mut self) -> Option<Requeued> {
        let why = match field!(self, tc_index) {
            PROBE_INDEX => Requeued::Probe,
            COPY_INDEX => Requeued::Copy,
            _ => return None,
        };
        self.set_requeued(None);
        Some(why)
    }

    #[inline(always)]
    fn set_tunnel_id(&mut self, id: u32) -> bool {
        // The shortest form of `struct bpf_tunnel_key` that the helper takes.
        let mut key = [id, 0];
        helper!(bpf_skb_set_tunnel_key(
            self,
            (&raw mut key).cast(),
            size_of_val(&key) as u32,
            0
        ))
    }

    #[inline(always)]
    fn is_requeued(&self) -> bool {
        matches!(field!(self, tc_index), PROBE_INDEX | COPY_INDEX)
    }

    #[inline(always)]
    fn window(&mut self, bytes: u32) -> Option<impl Window> {
        let (start, end): (*mut u8, *mut u8);
        // SAFETY: only reads the context. The verifier turns both fields into pointers, which the
        // compiler would treat as 32-bit numbers if it saw the loads.
        unsafe {
            core::arch::asm!(
                "{start} = *(u32 *)({context} + {data})",
                "{end} = *(u32 *)({context} + {data_end})",
                context = in(reg) self.0,
                start = out(reg) start,
                end = out(reg) end,
                data = const offset_of!(__sk_buff, data),
                data_end = const offset_of!(__sk_buff, data_end),
                options(readonly, nostack),
            );
        }
        Direct::new(start, end, bytes).filter(|_| self.hidden() == 0)
    }

    #[inline(always)]
    fn add_to_sum(&mut self, difference: u16) {
        // It fails if the NIC supplied none.
        let _ = helper!(bpf_csum_update(self, difference.into()));
    }

    #[inline(always)]
    fn load<T: Pod>(&self, offset: u32, into: &mut T) -> bool {
        let offset = offset.wrapping_add(self.hidden());
        if let Some(from) = self.direct::<T>(offset) {
            // SAFETY: `direct` has checked the bounds, and any bytes are a valid `T`.
            *into = unsafe { from.read() };
            return true;
        }
        helper!(bpf_skb_load_bytes(
            self,
            offset,
            ptr::from_mut(into).cast(),
            size_of::<T>() as u32
        ))
    }

    #[inline(always)]
    fn store<T: Pod>(&mut self, offset: u32, value: &T, sum: Sum) -> bool {
        let offset = offset.wrapping_add(self.hidden());
        if sum == Sum::Kept
            && let Some(to) = self.direct::<T>(offset)
        {
            // SAFETY: `direct` has checked the bounds.
            unsafe { to.write(*value) };
            return true;
        }
        let flags = if sum == Sum::Changed {
            BPF_F_RECOMPUTE_CSUM.into()
        } else {
            0
        };
        helper!(bpf_skb_store_bytes(
            self,
            offset,
            ptr::from_ref(value).cast(),
            size_of::<T>() as u32,
            flags
        ))
    }

    #[inline(always)]
    fn load_part<T: Pod>(&self, offset: u32, into: &mut T, length: u32) -> bool {
        // Only rejections and parked fragments are copied, and both need a redirect.
        if self.hidden() != 0 {
            return false;
        }
        let length = bounded::<T>(length);
        helper!(bpf_skb_load_bytes(
            self,
            offset,
            ptr::from_mut(into).cast(),
            length
        ))
    }

    #[inline(always)]
    fn read_answer<const N: usize>(&self, _: &mut impl Tables, reader: &mut dns::Reader) -> bool {
        reader.offset = reader.offset.wrapping_add(self.hidden());
        reader.end = reader.end.wrapping_add(self.hidden());
        crate::answers::read_answer(self.0, reader.scratch, Scratch::reader_offset::<N>()) != 0
    }

    #[inline(always)]
    fn store_part<T: Pod>(&mut self, offset: u32, value: &T, length: u32) -> bool {
        let offset = offset.wrapping_add(self.hidden());
        let length = bounded::<T>(length);
        helper!(bpf_skb_store_bytes(
            self,
            offset,
            ptr::from_ref(value).cast(),
            length,
            0
        ))
    }

    #[inline(always)]
    fn patch_checksum(&mut self, offset: u32, change: ChecksumChange) -> bool {
        let offset = offset.wrapping_add(self.hidden());
        // An offloaded checksum holds the pseudo header alone, so the two go in separately.
        let flags = if change.optional {
            BPF_F_MARK_MANGLED_0.into()
        } else {
            0
        };
        let pseudo = flags | u64::from(BPF_F_PSEUDO_HDR);
        helper!(bpf_l4_csum_replace(
            self,
            offset,
            0,
            change.pseudo_header.into(),
            pseudo
        )) && (matches!(change.header, 0 | u16::MAX)
            || helper!(bpf_l4_csum_replace(
                self,
                offset,
                0,
                change.header.into(),
                flags
            )))
    }

    #[inline(always)]
    fn set_macs(&mut self, macs: &[Mac; 2]) -> bool {
        if self.hidden() != 0 {
            return false;
        }
        if H::LINK_BYTES == 0 {
            let ether_type = field!(self, protocol) as u16;
            if !(helper!(bpf_skb_change_head(self, ETHERNET, 0))
                && self.store(12, &ether_type, Sum::Kept))
            {
                return false;
            }
        }
        self.store(0, macs, Sum::Kept)
    }

    #[inline(always)]
    fn grow_for_vxlan(&mut self, bytes: u32, ipv6: bool) -> bool {
        // These let the kernel cut the packet into segments later, each with its own outer headers.
        let outer = if ipv6 {
            BPF_F_ADJ_ROOM_ENCAP_L3_IPV6
        } else {
            BPF_F_ADJ_ROOM_ENCAP_L3_IPV4
        };
        let layers = outer | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH;
        self.adjust_room(
            bytes.cast_signed(),
            u64::from(layers) | aya_ebpf::bpf_f_adj_room_encap_l2(ETHERNET.into()),
        )
    }

    #[inline(always)]
    fn shrink(&mut self, bytes: u32) -> bool {
        self.adjust_room(bytes.cast_signed().wrapping_neg(), 0)
    }

    #[inline(always)]
    fn resize(&mut self, length: u32) -> bool {
        self.hidden() == 0 && helper!(bpf_skb_change_tail(self, length, 0))
    }

    #[inline(always)]
    fn reset(&mut self, length: u32, transport: u32) -> bool {
        // The kernel forgets a checksum left for the device only once the place where it starts
        // has been cut away. Otherwise the device would write it into the middle of our reply.
        let cut = transport.wrapping_add(2) & !1;

        self.resize(length.wrapping_add(cut)) && self.shrink(cut)
    }

    #[inline(always)]
    fn mark_handled(&mut self) {
        self.set_mark(HANDLED_MARK);
    }

    #[inline(always)]
    fn is_handled(&self) -> bool {
        field!(self, mark) == HANDLED_MARK
    }

    #[inline(always)]
    fn take_handled(&mut self) -> bool {
        let handled = self.is_handled();
        if handled {
            self.set_mark(0);
        }
        handled
    }

    #[inline(always)]
    fn route(&mut self, query: &mut RouteQuery) -> Routed {
        crate::fib::look_up(self.0.cast(), query)
    }

    #[inline(always)]
    fn redirect(&mut self, device: IfIndex, how: Redirect) {
        // SAFETY: these only note the target for when the program has ended.
        unsafe {
            match how {
                Redirect::Egress => helpers::bpf_redirect(device.0, 0),
                Redirect::Ingress => helpers::bpf_redirect(device.0, BPF_F_INGRESS.into()),
                Redirect::Peer => helpers::bpf_redirect_peer(device.0, 0),
            };
        }
    }

    #[inline(always)]
    fn redirect_to_neighbour(&mut self, device: IfIndex, next_hop: Option<&mut Neighbour>) {
        let (next_hop, size) = next_hop.map_or((ptr::null_mut(), 0), |hop| {
            (ptr::from_mut(hop), size_of::<Neighbour>() as i32)
        });
        // SAFETY: `Neighbour` is laid out as the helper's parameters.
        unsafe { helpers::bpf_redirect_neigh(device.0, next_hop.cast(), size, 0) };
    }

    #[inline(always)]
    fn requeue_copy(&mut self) -> bool {
        let device = self.device();
        self.hidden() == 0 && helper!(bpf_clone_redirect(self, device.0, BPF_F_INGRESS.into()))
    }
}
