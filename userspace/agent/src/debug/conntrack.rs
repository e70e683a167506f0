//! `fairlead conntrack list`. A batch is read only when the client has taken the last one.

use anyhow::Result;
use fairlead_abi::{Direction, Flow, FlowFlags, FlowState, FrontendKey, Side};
use fairlead_api::{Filter, FlowInfo, Response};
use fairlead_kernel::{FlowTable, Maps, flows};

use super::debugger::{Debugger, blocking};
use super::labels::label;
use super::names::{NameQuery, ObservedFlow};
use crate::answer::Answer;

const BATCH: usize = 1024;

struct Entry {
    seen: ObservedFlow,
    state: FlowState,
    side: Side,
    idle_seconds: u32,
}

impl Debugger {
    pub async fn list_flows(&self, filter: &Filter, answer: &mut Answer) -> Result<()> {
        self.list_family(&self.maps.flows_v4, filter, answer)
            .await?;
        self.list_family(&self.maps.flows_v6, filter, answer).await
    }

    async fn list_family<const N: usize>(
        &self,
        table: &FlowTable<N>,
        filter: &Filter,
        answer: &mut Answer,
    ) -> Result<()> {
        let mut flows = table.flows();
        loop {
            let maps = self.maps.clone();
            let batch;
            (batch, flows) = blocking(move || Ok((read(&maps, &mut flows)?, flows))).await?;
            if batch.is_empty() {
                return Ok(());
            }
            self.send_flows(&batch, filter, answer).await?;
        }
    }

    async fn send_flows(
        &self,
        batch: &[Entry],
        filter: &Filter,
        answer: &mut Answer,
    ) -> Result<()> {
        let mut wanted = NameQuery::default();
        batch
            .iter()
            .for_each(|entry| entry.seen.add_names_to(&mut wanted));
        let names = self.names(wanted).await?;
        for entry in batch {
            let is_orphan = entry.seen.is_balanced && entry.seen.frontend.is_none();
            let flow = FlowInfo {
                connection: names.connection(&entry.seen),
                state: label(FlowState::NAMES, entry.state),
                side: label(Side::NAMES, entry.side),
                idle_seconds: entry.idle_seconds,
                problems: Vec::from_iter(
                    is_orphan.then(|| "this node has no such frontend now".into()),
                ),
            };
            if filter.admits(&flow.connection) {
                answer.send(Response::Flow(Box::new(flow))).await?;
            }
        }
        // A narrow filter may find nothing for longer than the client waits.
        answer.send(Response::Listening).await?;
        Ok(answer.flush().await?)
    }
}

/// The next batch of live flows.
fn read<const N: usize>(
    maps: &Maps,
    all: &mut impl Iterator<Item = fairlead_kernel::Result<Flow<N>>>,
) -> fairlead_kernel::Result<Vec<Entry>> {
    let timeouts = maps.settings.get(&0)?.map(|settings| settings.timeouts);
    let now = flows::now()?;
    let mut batch = Vec::new();
    while let Some(flow) = all.next().transpose()? {
        if timeouts.is_some_and(|it| flow.is_idle(&it, now)) {
            continue;
        }
        let key = flow.key(Direction::ORIGINAL);
        let mut seen = ObservedFlow {
            protocol: key.protocol,
            arrived: key.tuple.widen(),
            translated: flow.reply().tuple.reversed().widen(),
            frontend: None,
            is_balanced: flow.flags.has(FlowFlags::SERVICE),
            name: flow.name,
        };
        seen.frontend = frontend(maps, &seen)?;
        batch.push(Entry {
            seen,
            state: flow.status.state,
            side: key.side,
            idle_seconds: now.since(flow.last_seen),
        });
        if batch.len() == BATCH {
            break;
        }
    }
    Ok(batch)
}

fn frontend(maps: &Maps, seen: &ObservedFlow) -> fairlead_kernel::Result<Option<FrontendKey>> {
    for frontend in seen.frontends() {
        if maps.frontends.get(&frontend)?.is_some() {
            return Ok(Some(frontend));
        }
    }
    Ok(None)
}
