//! Moves flows from one set of tables to another while packets keep coming.
//!
//! Hooks are swapped one at a time. So first every hook gets programs that know both sets, but still
//! use the old one as the earlier programs do. Until then the new set can be discarded. Then one
//! write has all hooks put new flows in the new set, and the agent moves the rest one by one.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use fairlead_abi::maps::programs;
use fairlead_abi::{Direction, Flow, FlowKey, FlowState};

use super::FlowTable;
use super::requests::move_flow;
use crate::error::{Context, Result};
use crate::hooks;
use crate::loader::Loader;
use crate::maps::Maps;
use crate::netlink::Netlink;
use crate::pins::Pins;
use crate::programs::Programs;

/// How long to wait for runs of a program that began before a change. They take microseconds.
const DRAIN_TIME: Duration = Duration::from_millis(100);

pub(crate) struct Moving {
    /// With the new flow tables.
    pub maps: Maps,
    pub programs: Programs,
}

impl Moving {
    pub fn load(loader: &Loader, object: &[u8]) -> Result<Self> {
        let (ebpf, maps) = loader.create_maps(object)?;
        let programs = Programs::new(ebpf, None);
        Ok(Self { maps, programs })
    }

    /// No hook changes unless the verifier accepts all the programs.
    pub fn attach(&self, pins: &Pins) -> Result<()> {
        self.programs.fd(programs::MOVE_FLOW)?;
        hooks::swap_all(&mut Netlink::open()?, pins, &self.programs)?;
        sleep(DRAIN_TIME);
        Ok(())
    }

    /// This cannot be undone.
    pub fn take_new_flows(&self) -> Result<()> {
        self.maps.flows_v4.take_new_flows()?;
        self.maps.flows_v6.take_new_flows()?;
        sleep(DRAIN_TIME);
        Ok(())
    }

    pub fn move_tables(&self, old: &Maps) -> Result<()> {
        self.move_flows(keys(&old.flows_v4))?;
        self.move_flows(keys(&old.flows_v6))
    }

    pub fn move_flows<const N: usize>(
        &self,
        keys: impl Iterator<Item = Result<FlowKey<N>>>,
    ) -> Result<()> {
        let mut lost = 0_u64;
        for key in keys {
            lost += u64::from(!move_flow(&self.programs, key?)?);
        }
        if lost != 0 {
            tracing::warn!("{lost} flows found no room in the new table: raise --max-flows");
        }
        Ok(())
    }
}

pub(super) fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).context(|| format!("rename {} to {}", from.display(), to.display()))
}

/// Closed flows come first. In a smaller table the others then push them out, and not the reverse.
fn keys<const N: usize>(table: &FlowTable<N>) -> impl Iterator<Item = Result<FlowKey<N>>> {
    let is_closed = |flow: &Flow<N>| flow.status.state == FlowState::CLOSED;
    let closed = (table.flows()).filter(move |flow| flow.as_ref().is_ok_and(is_closed));
    (closed.chain(table.flows())).map(|flow| Ok(flow?.key(Direction::ORIGINAL)))
}
