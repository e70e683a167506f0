//! The DNS parser as a global function, which the verifier checks once for each program.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::programs::TcContext;
use fairlead_datapath::dns::{self, Reader};
use fairlead_datapath::{Hook, Packet};

use crate::maps::Maps;
use crate::scratch;
use crate::skb::{Skb, TcHook};

/// Offsets are the frame's own, whatever its link header.
struct AnyHook;

impl TcHook for AnyHook {
    const HOOK: Hook = Hook::ToPod;
    const LINK_BYTES: u32 = crate::ETHERNET;
}

/// Returns 1 if the packet is to be delivered.
// SAFETY: nothing else has the name.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn read_answer(context: *mut __sk_buff, scratch: u32, offset: usize) -> u32 {
    // SAFETY: the only caller passes the place of its own reader, which it does not use meanwhile.
    let Some(reader) = (unsafe { scratch::part::<Reader>(scratch, offset) }) else {
        return 1;
    };
    let packet = Skb::<AnyHook>::new(&TcContext::new(context));
    dns::read(
        move |offset, byte| packet.load(offset, byte),
        &mut Maps,
        reader,
    )
    .into()
}
