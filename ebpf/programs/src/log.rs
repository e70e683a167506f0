//! Debug output. The level is fixed at load, so when it is off the verifier removes all this.

use aya_log_ebpf::macro_support::{Level, level_enabled};
use fairlead_abi::{Addr, FlowKey, Tuple};
use fairlead_datapath::{Hook, Outcome, Work};

#[inline(always)]
pub fn decision<const N: usize>(_: Hook, work: &Work<N>, outcome: Outcome) {
    if !level_enabled(Level::Debug) {
        return;
    }
    match (outcome, work.opened()) {
        (Outcome::Drop(reason), _) => dropped(work.key(), reason as u8),
        (_, Some(flow)) => opened(work.key(), &flow.translated),
        _ => {}
    }
}

#[inline(always)]
fn shown<const N: usize>(address: &Addr<N>) -> [u8; 16] {
    bytemuck::cast(address.widen())
}

#[inline(never)]
fn dropped<const N: usize>(key: &FlowKey<N>, reason: u8) {
    let tuple = &key.tuple;
    aya_log_ebpf::debug!(
        (),
        target: "datapath",
        "drop, reason {}: to {:i} port {}",
        reason,
        shown(&tuple.destination),
        tuple.destination_port.number(),
    );
}

#[inline(never)]
fn opened<const N: usize>(key: &FlowKey<N>, translated: &Tuple<N>) {
    aya_log_ebpf::debug!(
        (),
        target: "datapath",
        "new flow: {:i} port {} to {:i}",
        shown(&key.tuple.destination),
        key.tuple.destination_port.number(),
        shown(&translated.destination),
    );
}
