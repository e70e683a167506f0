//! Has a program remove or move one flow. A run cannot be interrupted by a signal, so a killed agent
//! never leaves a table half changed.

use fairlead_abi::flow_table::FlowRequest;
use fairlead_abi::maps::programs;
use fairlead_abi::{Direction, Flow, FlowKey, IfIndex, Tick};
use parking_lot::Mutex;

use crate::error::Result;
use crate::programs::Programs;
use crate::test_run::{self, Place, Verdict};

/// These programs have one working memory for all CPUs.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Returns whether it did. It does not if the flow has had a packet since it was read.
pub fn remove<const N: usize>(programs: &Programs, flow: &Flow<N>) -> Result<bool> {
    let key = flow.key(Direction::ORIGINAL);
    request(programs, programs::REMOVE_FLOW, key, flow.last_seen)
}

/// Returns false if the new table has no room for the flow.
pub(super) fn move_flow<const N: usize>(programs: &Programs, key: FlowKey<N>) -> Result<bool> {
    request(programs, programs::MOVE_FLOW, key, Tick(0))
}

fn request<const N: usize>(
    programs: &Programs,
    name: &str,
    key: FlowKey<N>,
    last_seen: Tick,
) -> Result<bool> {
    let request = FlowRequest {
        header: [0; 4],
        key,
        last_seen,
    };
    let place = Place::Tc {
        device: IfIndex::NONE,
        arrived_on: IfIndex::NONE,
    };
    let (program, _turn) = (programs.fd(name)?, ONE_AT_A_TIME.lock());
    let run = test_run::run(program, place, bytemuck::bytes_of(&request), 1)?;
    Ok(run.verdict == Verdict::Pass)
}
