//! The kernel's socket lookup, for TC and XDP.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::bindings::{BPF_F_CURRENT_NETNS, TC_ACT_OK, TC_ACT_SHOT};
use aya_ebpf::helpers::generated::{
    bpf_sk_lookup_tcp, bpf_sk_lookup_udp, bpf_sk_release, bpf_skb_load_bytes,
};
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use bytemuck::Zeroable;
use fairlead_abi::{Addr, Protocol, SocketQuery, Tuple, V4};

/// The agent runs this for `fairlead explain`. Unlike the agent, it can look into a pod's namespace.
#[classifier]
pub fn find_socket(context: TcContext) -> i32 {
    let (mut query, skb) = (SocketQuery::zeroed(), context.skb.skb.cast());
    let (into, length) = ((&raw mut query).cast(), size_of_val(&query) as u32);
    // SAFETY: the verifier checks the pointer against the length.
    unsafe { bpf_skb_load_bytes(skb, 0, into, length) };
    let narrow = Tuple::<V4> {
        source: Addr::narrow(&query.tuple.source),
        destination: Addr::narrow(&query.tuple.destination),
        source_port: query.tuple.source_port,
        destination_port: query.tuple.destination_port,
    };
    let is_taken = match query.is_ipv4 {
        0 => any_takes_in(query.namespace, skb, &query.tuple, query.protocol),
        _ => any_takes_in(query.namespace, skb, &narrow, query.protocol),
    };
    if is_taken { TC_ACT_OK } else { TC_ACT_SHOT }
}

/// Whether a socket of the node would take the packet. The kernel has no lookup for SCTP, so there
/// one may.
#[inline(always)]
pub fn any_takes<const N: usize>(
    context: *mut c_void,
    tuple: &Tuple<N>,
    protocol: Protocol,
) -> bool {
    any_takes_in(BPF_F_CURRENT_NETNS, context, tuple, protocol)
}

#[inline(always)]
fn any_takes_in<const N: usize>(
    namespace: i32,
    context: *mut c_void,
    tuple: &Tuple<N>,
    protocol: Protocol,
) -> bool {
    // A `Tuple` is laid out as the kernel's `struct bpf_sock_tuple`, whose size gives the family.
    let tuple = ptr::from_ref(tuple).cast_mut().cast();
    let (size, namespace) = (size_of::<Tuple<N>>() as u32, namespace as u64);
    // SAFETY: the context is the running program's, the helpers only read the tuple, and the
    // verifier checks that the socket is released.
    unsafe {
        let socket = match protocol {
            Protocol::TCP => bpf_sk_lookup_tcp(context, tuple, size, namespace, 0),
            Protocol::UDP => bpf_sk_lookup_udp(context, tuple, size, namespace, 0),
            _ => return true,
        };
        if socket.is_null() {
            return false;
        }
        bpf_sk_release(socket.cast());
    }
    true
}
