//! `fairlead monitor`. One task reads the programs' events while any client listens, and a client
//! that falls behind loses its own events and nobody else's.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use fairlead_abi::{Counter, DropReason, Event, EventFlags, FlowFlags, IfIndex, RuleListId};
use fairlead_api::{Filter, FlowEvent, Response, Verdict};
use fairlead_kernel::Maps;
use fairlead_kernel::events::Listener;
use fairlead_kernel::netlink::Netlink;
use fairlead_model::network::Link;
use fairlead_model::objects::Direction;
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::names::{Names, Seen, Wanted};
use super::{Debugger, blocking};
use crate::socket::Answer;

/// Together these bound what a flood costs the agent.
const PAUSE: Duration = Duration::from_millis(50);
const BATCH: usize = 1024;
/// The events that wait for one client.
const BACKLOG: usize = 4 * BATCH;
/// Writing is the only way to notice that a client has left.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// The clients. There are some exactly while the reading task runs.
#[derive(Default)]
pub struct Audience(Mutex<Vec<Arc<Inbox>>>);

#[derive(Default)]
struct Inbox {
    mail: Mutex<Mail>,
    arrived: Notify,
}

#[derive(Default)]
struct Mail {
    events: VecDeque<(Timestamp, Event)>,
    lost: u64,
    failure: Option<String>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Audience {
    async fn serve(self: Arc<Self>, mut listener: Listener, maps: Maps, mut lost_before: u64) {
        loop {
            sleep(PAUSE).await;
            let events = Vec::from_iter(listener.by_ref().take(BATCH));
            let lost = listener
                .renew()
                .and_then(|()| maps.counter(Counter::EventsLost));
            let mut inboxes = lock(&self.0);
            inboxes.retain(|inbox| Arc::strong_count(inbox) > 1);
            let now = Timestamp::now();
            for inbox in &*inboxes {
                let mut mail = lock(&inbox.mail);
                let room = events.len().min(BACKLOG - mail.events.len());
                mail.events
                    .extend(events[..room].iter().map(|&event| (now, event)));
                mail.lost += (events.len() - room) as u64;
                match &lost {
                    Ok(lost) => mail.lost += lost.saturating_sub(lost_before),
                    Err(error) => mail.failure = Some(error.to_string()),
                }
                inbox.arrived.notify_one();
            }
            match lost {
                Ok(lost) if !inboxes.is_empty() => lost_before = lost,
                _ => {
                    inboxes.clear();
                    // Under the lock, so that this cannot end the lease of the next listener.
                    return drop(listener);
                }
            }
        }
    }
}

impl Debugger {
    /// Ends only with an error, which is how a client's leaving shows too.
    pub async fn monitor(
        &self,
        filter: &Filter,
        verdicts: &[Verdict],
        answer: &mut Answer,
    ) -> Result<()> {
        let inbox = self.join_audience()?;
        let mut devices = BTreeMap::new();
        let mut next_heartbeat = Instant::now();
        loop {
            if next_heartbeat <= Instant::now() {
                next_heartbeat = Instant::now() + HEARTBEAT;
                answer.send(Response::Listening).await?;
            }
            answer.flush().await?;
            let _ = timeout(HEARTBEAT, inbox.arrived.notified()).await;
            let Mail {
                mut events,
                lost,
                failure,
            } = std::mem::take(&mut *lock(&inbox.mail));
            if let Some(failure) = failure {
                bail!(failure);
            }
            events.retain(|(_, event)| verdicts.is_empty() || verdicts.contains(&verdict(event)));
            if events
                .iter()
                .any(|(_, event)| !devices.contains_key(&event.device))
            {
                devices = blocking(|| Netlink::open()?.links()).await?;
            }
            for batch in events.make_contiguous().chunks(BATCH) {
                let mut wanted = Wanted::default();
                batch.iter().for_each(|(_, event)| want(event, &mut wanted));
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

    fn join_audience(&self) -> Result<Arc<Inbox>> {
        let mut inboxes = lock(&self.audience.0);
        if inboxes.is_empty() {
            let lost = self.maps.counter(Counter::EventsLost)?;
            let listener = self.events.listen()?;
            tokio::spawn(
                self.audience
                    .clone()
                    .serve(listener, self.maps.clone(), lost),
            );
        }
        let inbox = Arc::<Inbox>::default();
        inboxes.push(inbox.clone());
        Ok(inbox)
    }
}

fn verdict(event: &Event) -> Verdict {
    match DropReason::from_number(event.drop_reason) {
        None => Verdict::Forward,
        Some(reason) if reason.is_answered() => Verdict::Reject,
        Some(_) => Verdict::Drop,
    }
}

fn seen(event: &Event) -> Seen {
    let has_flow = event.flags.has(EventFlags::FLOW);
    let flags = event.flow_flags;
    Seen {
        protocol: event.protocol,
        arrived: event.arrived,
        translated: if has_flow {
            event.translated
        } else {
            event.arrived
        },
        frontend: (event.flags.has(EventFlags::FRONTEND)).then_some(event.frontend),
        is_balanced: has_flow && flags.has(FlowFlags::SERVICE) && !flags.has(FlowFlags::REPLY),
    }
}

pub(super) fn want(event: &Event, wanted: &mut Wanted) {
    seen(event).want(wanted);
    wanted.ruling(&event.egress);
    wanted.ruling(&event.ingress);
}

fn describe(
    time: Timestamp,
    event: &Event,
    names: &Names,
    devices: &BTreeMap<IfIndex, Link>,
) -> FlowEvent {
    let rulings = [
        (Direction::Egress, event.egress),
        (Direction::Ingress, event.ingress),
    ];
    let asked = rulings
        .iter()
        .filter(|(_, ruling)| ruling.list != RuleListId::OPEN);
    let device = devices.get(&event.device).map(|link| link.name.clone());
    FlowEvent {
        time: format!("{time:.3}"),
        verdict: verdict(event),
        reason: DropReason::from_number(event.drop_reason).map(|it| it.label().into()),
        connection: names.connection(&seen(event)),
        device: device.unwrap_or_else(|| format!("if{}", event.device.0)),
        policy: asked
            .map(|(direction, ruling)| names.decision(*direction, ruling))
            .collect(),
    }
}
