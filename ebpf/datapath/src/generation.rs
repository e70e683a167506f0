//! Whether a change since a flow was last checked concerns that flow.

use fairlead_abi::{Addr, Direction, FlowFlags, Generation, Protocol, Subject};

use crate::flow_table::slot::{self, HalfWords};
use crate::tables::{GENERATION, Tables};
use crate::wire::Ports;
use crate::words::Words;

/// Whether one of a flow's subjects has changed since `checked`. `word` reads the flow as its slot
/// has it.
#[inline(always)]
pub fn concerns<const N: usize, T: Tables>(
    tables: &mut T,
    word: impl Fn(usize) -> u32,
    checked: Generation,
    current: Generation,
) -> bool {
    let mut has_changed = |subject: Subject| {
        // The agent writes `current` last, so this must be read after it.
        let last = (tables.words(GENERATION, subject.0)).map(|it| it.after(current.0).load(0));
        last.is_none_or(|last| Generation(last).follows(checked, current))
    };
    let [original, reply] = [Direction::ORIGINAL, Direction::REPLY].map(slot::half_start::<N>);
    let address = |first| Subject::address(&Addr::<N>(core::array::from_fn(|at| word(first + at))));
    let [protocol, flags, ..] = word(slot::KIND).to_ne_bytes();
    let ports = |half| bytemuck::cast::<_, Ports>(word(half + HalfWords::<N>::PORTS));
    // The policy of such a flow is a pod's whose address it does not have.
    FlowFlags(flags).has(FlowFlags::THROUGH_POD)
        || has_changed(Subject::port(
            Protocol(protocol),
            ports(original).destination,
        ))
        || has_changed(Subject::port(Protocol(protocol), ports(reply).source))
        || has_changed(Subject::ALL_FLOWS)
        || has_changed(address(original + HalfWords::<N>::SOURCE))
        || has_changed(address(original + HalfWords::<N>::DESTINATION))
        || has_changed(address(reply + HalfWords::<N>::SOURCE))
}

#[inline(always)]
pub fn current(tables: &mut impl Tables) -> Option<Generation> {
    Some(Generation(
        tables.words(GENERATION, Subject::CURRENT.0)?.load(0),
    ))
}
