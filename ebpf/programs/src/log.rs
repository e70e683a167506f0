//! Debug output. The level is fixed at load, so when it is off the verifier removes all this.

use aya_log_ebpf::debug;
use aya_log_ebpf::macro_support::{Level, level_enabled};
use fairlead_abi::{Address, Event};

#[inline(always)]
pub fn is_on() -> bool {
    level_enabled(Level::Debug)
}

#[inline(always)]
pub fn event(event: &Event) {
    match event.drop_reason {
        _ if !is_on() => {}
        0 => opened(event),
        _ => dropped(event),
    }
}

#[inline(always)]
fn shown(address: Address) -> [u8; 16] {
    bytemuck::cast(address)
}

#[inline(never)]
fn dropped(event: &Event) {
    debug!(
        (),
        target: "datapath",
        "drop, reason {}: to {:i} port {}",
        event.drop_reason,
        shown(event.arrived.destination),
        event.arrived.destination_port.number(),
    );
}

#[inline(never)]
fn opened(event: &Event) {
    debug!(
        (),
        target: "datapath",
        "new flow: {:i} port {} to {:i}",
        shown(event.arrived.destination),
        event.arrived.destination_port.number(),
        shown(event.translated.destination),
    );
}
