//! `fairlead monitor`: the programs' events, in Kubernetes terms.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use fairlead_abi::{DropReason, Event, EventFlags, FlowFlags, IfIndex, RuleListId};
use fairlead_api::{Filter, FlowEvent, Response, Verdict};
use fairlead_kernel::netlink::Netlink;
use fairlead_model::network::Link;
use fairlead_model::objects::Direction;
use jiff::Timestamp;

use super::debugger::{Debugger, blocking};
use super::names::{NameQuery, Names, ObservedFlow};
use super::subscribers::{BATCH, Pending};
use crate::answer::Answer;

/// Writing is the only way to notice that a client has left.
const HEARTBEAT: Duration = Duration::from_secs(1);

impl Debugger {
    /// Ends only with an error, which is how a client's leaving shows too.
    pub async fn monitor(
        &self,
        filter: &Filter,
        verdicts: &[Verdict],
        audited: bool,
        answer: &mut Answer,
    ) -> Result<()> {
        let queue = self.subscribers.subscribe(&self.maps, &self.events)?;
        if audited {
            // An open connection is reported when its policy is evaluated again.
            self.maps.generation.raise_for_all()?;
        }
        answer.send(Response::Listening).await?;
        for error in self.unknown_names(filter).await {
            let message = error.to_string();
            answer.send(Response::Warning { message }).await?;
        }
        let mut devices = BTreeMap::new();
        let mut next_heartbeat = Instant::now() + HEARTBEAT;
        loop {
            if next_heartbeat <= Instant::now() {
                next_heartbeat = Instant::now() + HEARTBEAT;
                answer.send(Response::Listening).await?;
            }
            answer.flush().await?;
            let Pending {
                mut events,
                lost,
                failure,
            } = queue.take(HEARTBEAT).await;
            if let Some(failure) = failure {
                bail!(failure);
            }
            events.retain(|(_, event)| verdicts.is_empty() || verdicts.contains(&verdict(event)));
            events.retain(|(_, it)| !audited || it.egress.audited | it.ingress.audited != 0);
            if events
                .iter()
                .any(|(_, event)| !devices.contains_key(&event.device))
            {
                devices = blocking(|| Netlink::open()?.links()).await?;
            }
            for batch in events.make_contiguous().chunks(BATCH) {
                let mut wanted = NameQuery::default();
                batch
                    .iter()
                    .for_each(|(_, event)| add_names_to(event, &mut wanted));
                let names = self.names(wanted).await?;
                for (time, event) in batch {
                    let event = describe(*time, event, &names, &devices);
                    if filter.admits(&event.connection) {
                        answer.send(Response::Event(Box::new(event))).await?;
                    }
                }
            }
            if lost > 0 {
                answer.send(Response::Lost { events: lost }).await?;
            }
        }
    }
}

fn verdict(event: &Event) -> Verdict {
    verdict_of(DropReason::from_number(event.drop_reason))
}

pub fn verdict_of(reason: Option<DropReason>) -> Verdict {
    match reason {
        None => Verdict::Forward,
        Some(reason) if reason.is_answered() => Verdict::Reject,
        Some(_) => Verdict::Drop,
    }
}

fn is_reply(event: &Event) -> bool {
    event.flags.has(EventFlags::FLOW) && event.flow_flags.has(FlowFlags::REPLY)
}

/// The event's connection, in its client's direction.
fn seen(event: &Event) -> ObservedFlow {
    let has_flow = event.flags.has(EventFlags::FLOW);
    let (arrived, translated) = match (has_flow, is_reply(event)) {
        (false, _) => (event.arrived, event.arrived),
        (true, false) => (event.arrived, event.translated),
        (true, true) => (event.translated.reversed(), event.arrived.reversed()),
    };
    ObservedFlow {
        protocol: event.protocol,
        arrived,
        translated,
        frontend: (event.flags.has(EventFlags::FRONTEND) && !is_reply(event))
            .then_some(event.frontend),
        is_balanced: has_flow && event.flow_flags.has(FlowFlags::SERVICE),
        name: event.egress.name,
    }
}

pub(super) fn add_names_to(event: &Event, wanted: &mut NameQuery) {
    seen(event).add_names_to(wanted);
    wanted.verdict(&event.egress);
    wanted.verdict(&event.ingress);
}

fn describe(
    time: Timestamp,
    event: &Event,
    names: &Names,
    devices: &BTreeMap<IfIndex, Link>,
) -> FlowEvent {
    let verdicts = [
        (Direction::Egress, event.egress),
        (Direction::Ingress, event.ingress),
    ];
    let asked = verdicts
        .iter()
        .filter(|(_, verdict)| verdict.list != RuleListId::OPEN);
    let device = devices.get(&event.device).map(|link| link.name.clone());
    FlowEvent {
        time: format!("{time:.3}"),
        verdict: verdict(event),
        reason: DropReason::from_number(event.drop_reason).map(|it| it.label().into()),
        connection: names.connection(&seen(event)),
        reply: is_reply(event),
        device: device.unwrap_or_else(|| format!("if{}", event.device.0)),
        nodes: Vec::new(),
        policy: asked
            .map(|(direction, verdict)| names.decision(*direction, verdict))
            .collect(),
    }
}
