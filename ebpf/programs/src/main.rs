//! The BPF entry points. All that they decide is in `fairlead-datapath`.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod answers;
mod clock;
mod encryption;
mod fib;
mod flow_table;
mod format_1;
mod link_header;
mod log;
mod maps;
mod requests;
mod runtime;
mod scratch;
mod skb;
mod sockets;
mod window;
mod words;
mod xdp;

use aya_ebpf::bindings::{TC_ACT_OK, TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use fairlead_datapath::{Hook, Outcome, Packet, Scratch, Sum, fast_path, slow_path};

use crate::skb::{Skb, TcHook};
use crate::xdp::Frame;

const ETHERNET: u32 = 14;

#[inline(always)]
fn run(packet: &mut impl Packet) -> Option<Outcome> {
    if encryption::forbids(packet) {
        return encryption::refuse(packet);
    }
    if let Some(outcome) = fast_path(packet, &mut maps::Maps) {
        return Some(outcome);
    }
    let slot = scratch::take()?;
    let outcome = slow_path(packet, &mut maps::Maps, &mut slot.scratch);
    finish(slot);
    Some(outcome)
}

#[inline(always)]
fn finish(slot: &'static mut scratch::Slot) {
    if slot.scratch.has_report() {
        let result = send_report(slot.scratch.index());
        // SAFETY: it is empty. It keeps the compiler from dropping the function's result.
        unsafe {
            core::arch::asm!("/* {0} */", in(reg) u64::from(result), options(nomem, nostack))
        };
    }
    scratch::release(slot);
}

/// A global function, which the verifier checks once.
// SAFETY: nothing else has the name.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_report(index: u32) -> u32 {
    // SAFETY: the only caller passes its own slot, which it does not use meanwhile.
    let Some(report) = unsafe { scratch::part(index, 0) }.and_then(Scratch::take_report) else {
        return 0;
    };
    fairlead_datapath::report(&mut maps::Maps, report);
    if log::is_on() {
        log::event(&report.event);
    }
    // The verifier wants a result in the register, which a constant one need not leave there.
    report.event.drop_reason.into()
}

macro_rules! tc_programs {
    ($($program:ident: $hook:ident, $link_bytes:expr;)*) => {$(
        #[classifier]
        #[inline(always)]
        pub fn $program(context: TcContext) -> i32 {
            struct This;
            impl TcHook for This {
                const HOOK: Hook = Hook::$hook;
                const LINK_BYTES: u32 = $link_bytes;
            }
            match run(&mut Skb::<This>::new(&context)) {
                // Not TC_ACT_OK, so that other people's programs still run.
                Some(Outcome::Pass) => TC_ACT_UNSPEC,
                Some(Outcome::Received) if This::HOOK.is_ingress() => TC_ACT_OK,
                Some(Outcome::Redirected) => TC_ACT_REDIRECT,
                Some(Outcome::Received | Outcome::Consumed | Outcome::Drop(_)) | None => TC_ACT_SHOT,
            }
        }
    )*};
}

tc_programs! {
    from_pod: FromPod, ETHERNET;
    to_pod: ToPod, ETHERNET;
    from_network: FromNetwork, ETHERNET;
    to_network: ToNetwork, ETHERNET;
    from_ip_device: FromNetwork, 0;
    to_ip_device: ToNetwork, 0;
    from_host: FromHost, ETHERNET;
}

#[xdp(frags)]
#[inline(always)]
pub fn xdp_forward(context: XdpContext) -> u32 {
    let mut frame = Frame::new(&context);
    match run(&mut frame) {
        Some(Outcome::Redirected) if encryption::forbids_sending(&frame) => xdp_action::XDP_DROP,
        Some(Outcome::Redirected) => xdp_action::XDP_TX,
        Some(Outcome::Drop(_)) => xdp_action::XDP_DROP,
        Some(Outcome::Pass | Outcome::Received | Outcome::Consumed) | None => xdp_action::XDP_PASS,
    }
}

/// A macvlan takes unicast frames for itself, but leaves the others to the stack as well, where
/// `from_pod` would not have seen them. This makes every frame unicast.
#[xdp(frags)]
pub fn xdp_unicast(context: XdpContext) -> u32 {
    const GROUP: u8 = 1;
    let (mut frame, mut first) = (Frame::new(&context), 0_u8);
    match frame.load(0, &mut first) && frame.store(0, &(first & !GROUP), Sum::Kept) {
        true => xdp_action::XDP_PASS,
        false => xdp_action::XDP_DROP,
    }
}
