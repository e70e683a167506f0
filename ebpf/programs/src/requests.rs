//! The programs that the agent runs itself, each on one flow.

use aya_ebpf::bindings::{TC_ACT_OK, TC_ACT_SHOT};
use aya_ebpf::btf_maps::Array;
use aya_ebpf::helpers::generated::bpf_skb_load_bytes;
use aya_ebpf::macros::{btf_map, classifier};
use aya_ebpf::programs::TcContext;
use bytemuck::Zeroable;
use fairlead_abi::flow_table::FlowRequest;
use fairlead_abi::maps::SETTINGS;
use fairlead_abi::{Tick, V4, V6};
use fairlead_datapath::Tables;
use fairlead_datapath::flow_table::{Cursor, FlowStore};

use crate::flow_table::{Flows, is_moving, moving};
use crate::maps::Maps;

#[repr(C)]
struct Cursors(Cursor<V4>, Cursor<V6>);

/// Not the packets' scratch memory, since a packet may interrupt such a run.
#[btf_map(name = "request_scratch")]
static CURSORS: Array<[u64; size_of::<Cursors>().div_ceil(8)], 1> = Array::new();

/// Puts the request's key in the cursor, and returns its `last_seen`.
#[inline(always)]
fn read<const N: usize>(context: &TcContext, cursor: &mut Cursor<N>) -> Option<Tick> {
    let mut request = FlowRequest::<N>::zeroed();
    let (into, length) = ((&raw mut request).cast(), size_of_val(&request) as u32);
    // SAFETY: the verifier checks the pointer against the length.
    (unsafe { bpf_skb_load_bytes(context.skb.skb.cast(), 0, into, length) } == 0).then_some(())?;
    cursor.key = request.key;
    cursor.timeouts = Maps.get(SETTINGS, &0)?.timeouts;
    cursor.now = Maps.now();
    Some(request.last_seen)
}

#[inline(never)]
fn remove<const N: usize>(context: &TcContext, cursor: &mut Cursor<N>) -> bool {
    let is_due = read(context, cursor)
        .is_some_and(|last_seen| Flows.find(cursor) && cursor.flow.last_seen <= last_seen);
    if is_due {
        Flows.remove(cursor);
    }
    is_due
}

#[inline(never)]
fn move_to_new_table<const N: usize>(context: &TcContext, cursor: &mut Cursor<N>) -> bool {
    is_moving() && read(context, cursor).is_some() && moving::<N>().move_flow(cursor)
}

macro_rules! request_programs {
    ($($program:ident: $work:ident;)*) => {$(
        #[classifier]
        pub fn $program(context: TcContext) -> i32 {
            let cursors = CURSORS.get_ptr_mut(0).unwrap_or_default().cast::<Cursors>();
            // SAFETY: any bits are valid cursors, and the agent makes one request at a time.
            let is_done = unsafe { cursors.as_mut() }.is_some_and(|Cursors(v4, v6)| {
                match context.len() as usize == size_of::<FlowRequest<V4>>() {
                    true => $work(&context, v4),
                    false => $work(&context, v6),
                }
            });
            if is_done { TC_ACT_OK } else { TC_ACT_SHOT }
        }
    )*};
}

request_programs! {
    remove_flow: remove;
    move_flow: move_to_new_table;
}
