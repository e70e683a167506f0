//! The connections that are open now. One that is older than the history is in no record.

use std::collections::HashMap;

use bytemuck::Zeroable;
use fairlead_abi::{Event, EventFlags, Flow, FlowState, HistoryKey, NameId, Side, Tick, Timeouts};
use fairlead_kernel::{FlowTable, Maps, Result, flows};

/// As many as the programs count between two drains.
const MAX_KEYS: usize = 1 << 14;

#[derive(Default)]
pub struct OpenFlows {
    pub counts: HashMap<(HistoryKey, NameId), u32>,
    pub left_out: u64,
}

impl OpenFlows {
    pub fn read(maps: &Maps) -> Result<Self> {
        let timeouts = (maps.settings.get(&0)?).map_or(Timeouts::DEFAULT, |it| it.timeouts);
        let (mut open, now) = (Self::default(), flows::now()?);
        open.add(&maps.flows_v4, &timeouts, now)?;
        open.add(&maps.flows_v6, &timeouts, now)?;
        Ok(open)
    }

    fn add<const N: usize>(
        &mut self,
        table: &FlowTable<N>,
        timeouts: &Timeouts,
        now: Tick,
    ) -> Result<()> {
        for flow in table.flows() {
            let (flow, mut key) = (flow?, HistoryKey::zeroed());
            // With direct server return, the backend's node has the whole connection.
            let is_open = flow.status.state == FlowState::CONFIRMED
                && !flow.is_idle(timeouts, now)
                && !flow.is_one_way();
            if !is_open || !key.describe(&opening(&flow)) {
                continue;
            }
            let key = (key, flow.name);
            match self.counts.len() < MAX_KEYS || self.counts.contains_key(&key) {
                true => *self.counts.entry(key).or_default() += 1,
                false => self.left_out += 1,
            }
        }
        Ok(())
    }
}

/// The event that the flow's first packet caused, as far as the flow tells.
fn opening<const N: usize>(flow: &Flow<N>) -> Event {
    let to_pod = flow.reply().path.side == Side::POD;
    Event {
        arrived: flow.original().tuple.widen(),
        translated: flow.reply().tuple.reversed().widen(),
        protocol: flow.protocol,
        side: flow.original().path.side,
        flow_flags: flow.flags,
        flags: (EventFlags::FLOW | EventFlags::OPENED).with(EventFlags::TO_POD, to_pod),
        ..Event::zeroed()
    }
}
