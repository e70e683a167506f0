//! Removes the flows that have expired or whose pod is gone. The programs check both themselves, so
//! this only frees room and source ports sooner.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;

use fairlead_abi::{
    Address, Direction, Flow, FlowFlags, Local, RangeFlags, RangeKey, Side, Tick, Timeouts,
};

use super::hogs::{Census, Hog};
use super::{FlowTable, now, remove};
use crate::error::Result;
use crate::maps::Maps;
use crate::programs::Programs;

#[derive(Debug, Default)]
pub struct Swept {
    pub removed: u64,
    pub hogs: Vec<Hog>,
}

/// It walks whole tables, in bounded memory, so it is for a thread that may block.
pub fn sweep(maps: &Maps, programs: &Programs) -> Result<Swept> {
    let settings = maps.settings.get(&0)?;
    // Until the settings are written, every timeout reads as zero.
    let Some(timeouts) = (settings.map(|it| it.timeouts)).filter(|it| it.established != 0) else {
        return Ok(Swept::default());
    };
    let mut sweep = Sweep {
        maps,
        programs,
        timeouts,
        now: now()?,
        locals: maps.locals.entries().collect::<Result<_>>()?,
        wired: (maps.pods.entries().map(|it| Ok(it?.1))).collect::<Result<_>>()?,
        swept: Swept::default(),
    };
    sweep.table(&maps.flows_v4)?;
    sweep.table(&maps.flows_v6)?;
    Ok(sweep.swept)
}

struct Sweep<'a> {
    maps: &'a Maps,
    programs: &'a Programs,
    timeouts: Timeouts,
    now: Tick,
    locals: HashMap<Address, Local>,
    /// The addresses in `pods`. A pod's flows must outlast damage to one map.
    wired: HashSet<Address>,
    swept: Swept,
}

impl Sweep<'_> {
    fn table<const N: usize>(&mut self, table: &FlowTable<N>) -> Result<()> {
        let (mut census, mut evictable) = (Census::of(table)?, 0);
        for flow in table.flows() {
            let flow = flow?;
            let is_idle = flow.is_idle(&self.timeouts, self.now);
            // A new flow takes an idle one's slot or port by itself.
            if (is_idle && flow.is_assured()) || (!is_idle && self.has_lost_its_pod(&flow)?) {
                self.swept.removed += u64::from(remove(self.programs, &flow)?);
            } else if !is_idle {
                evictable += usize::from(!flow.is_assured());
                census.add(&flow);
            }
        }
        table.evictable.store(evictable, Relaxed);
        self.swept.hogs.extend(census.hogs());
        Ok(())
    }

    fn has_lost_its_pod<const N: usize>(&self, flow: &Flow<N>) -> Result<bool> {
        if flow.flags.has(FlowFlags::THROUGH_POD) {
            return Ok(false);
        }
        for direction in [Direction::ORIGINAL, Direction::REPLY] {
            let (half, veth) = (flow.half(direction), flow.half(direction.opposite()).device);
            let address = half.tuple.source.widen();
            let is_there = |local: Option<&Local>| {
                local.map_or_else(|| self.wired.contains(&address), |it| it.device == veth)
            };
            // The pod may be newer than the copy.
            if half.path.side == Side::POD
                && !is_there(self.locals.get(&address))
                && !is_there(self.maps.locals.get(&address)?.as_ref())
            {
                return Ok(true);
            }
        }
        // A flow that is masqueraded as it leaves the host stack does not name its pod's veth.
        let (client, address) = (flow.original(), flow.original().tuple.source.widen());
        if client.path.side != Side::STACK
            || !flow.has_snat()
            || self.locals.contains_key(&address)
            || self.wired.contains(&address)
        {
            return Ok(false);
        }
        let range = self.maps.ranges.get(&RangeKey {
            prefix_bits: 128,
            address,
        })?;
        Ok(range.is_some_and(|it| it.has(RangeFlags::LOCAL_PODS))
            && self.maps.locals.get(&address)?.is_none())
    }
}
