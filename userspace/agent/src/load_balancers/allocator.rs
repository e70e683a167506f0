//! Gives out addresses for one term of the Lease.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use fairlead_core::change::Event;
use fairlead_model::load_balancers::allocation::{Allocator, Outcome, Warning, Write};
use fairlead_model::objects::{Kind, ObjectKey};
use futures::StreamExt;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::Views;
use crate::observer::Observer;
use crate::source::kube::{AllocationApi, Events};

pub const TOPIC: &str = "load-balancer-allocation";
const WRITES_AT_ONCE: usize = 8;
const QUEUE: usize = 1024;
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The API server drops an Event after an hour, so one that still holds is sent again.
const EVENT_PERIOD: Duration = Duration::from_secs(1800);
/// Events in each second. Their queue drops what it has no room for.
const EVENT_RATE: usize = 4;

/// One unbroken time for which this node holds the Lease.
#[derive(Clone, Copy)]
pub struct Term {
    pub number: u64,
    pub until: Instant,
}

impl Term {
    pub fn is_running(term: Option<Self>) -> bool {
        term.is_some_and(|term| Instant::now() < term.until)
    }
}

/// A Service whose last write failed.
struct Failed {
    retry_at: Instant,
    backoff: Duration,
    cause: String,
}

/// Returns when the present term is over.
pub async fn run(
    observer: &Observer,
    api: &AllocationApi,
    events: &Events,
    mut views: Views,
    terms: watch::Receiver<Option<Term>>,
) {
    let number = terms.borrow().map(|term| term.number);
    let leads = || Term::is_running(terms.borrow().filter(|it| Some(it.number) == number));
    let (sender, mut updates) = mpsc::channel(QUEUE);
    let serve = async {
        let (mut allocator, mut new) = (Allocator::default(), Vec::new());
        let (mut failed, mut reporter) = (HashMap::new(), Reporter::new(events));
        let mut must_plan = false;
        while leads() {
            tokio::select! {
                _ = updates.recv_many(&mut new, QUEUE) => {
                    new.drain(..).for_each(|update| allocator.update(update));
                }
                Ok(()) = views.changed() => {}
                () = sleep(MIN_BACKOFF) => if !must_plan { continue },
            }
            let view = views.borrow_and_update().clone().unwrap_or_default();
            let config = &observer.options.load_balancers.config;
            let mut plan = allocator.plan(config, &view.reserved);
            write(api, &plan.writes, &leads, &mut allocator, &mut failed).await;
            let failures = plan.writes.into_iter().filter_map(|it| {
                let Failed { cause, .. } = failed.get(&it.service.key)?;
                Some(Warning {
                    service: it.service,
                    reason: "AllocationFailed",
                    message: format!("cannot write its status: {cause}"),
                })
            });
            plan.warnings.extend(failures);
            observer.health.set_problem(TOPIC, summary(&plan.warnings));
            must_plan = !reporter.report(plan.warnings) || !failed.is_empty();
        }
    };
    tokio::select! {
        () = api.watch_services(sender) => {}
        () = serve => {}
    }
}

/// A Service that cannot be written waits alone.
async fn write(
    api: &AllocationApi,
    writes: &[Write],
    leads: &(impl Fn() -> bool + Sync),
    allocator: &mut Allocator,
    failed: &mut HashMap<ObjectKey, Failed>,
) {
    let wanted = HashSet::<_>::from_iter(writes.iter().map(|it| &it.service.key));
    failed.retain(|key, _| wanted.contains(key));
    let mut attempts = Vec::new();
    for write in writes {
        if (failed.get(&write.service.key)).is_none_or(|it| it.retry_at <= Instant::now()) {
            // The term is checked for each write: the agent may have been paused since the last.
            attempts.push(async move {
                match leads() {
                    true => Some((write, api.write_status(write).await)),
                    false => None,
                }
            });
        }
    }
    let mut results = futures::stream::iter(attempts).buffer_unordered(WRITES_AT_ONCE);
    while let Some(Some((write, result))) = results.next().await {
        let key = &write.service.key;
        let before = failed.remove(key);
        let Err(failure) = result else {
            tracing::info!(service = %key, addresses = ?write.addresses, "assigning");
            allocator.written(write, Outcome::Answered);
            continue;
        };
        (failure.outcome).inspect(|&outcome| allocator.written(write, outcome));
        let backoff = before.map_or(MIN_BACKOFF, |it| MAX_BACKOFF.min(it.backoff * 2));
        let entry = Failed {
            retry_at: Instant::now() + backoff,
            backoff,
            cause: failure.cause,
        };
        failed.insert(key.clone(), entry);
    }
}

fn summary(warnings: &[Warning]) -> Option<String> {
    let (first, more) = warnings.split_first()?;
    let problem = format!("Service {}: {}", first.service.key, first.message);
    Some(match more.len() {
        0 => problem,
        more => format!("{problem}; and {more} more, in the Services' Events"),
    })
}

/// Gives each warning one Event and one line in the log.
struct Reporter<'a> {
    events: &'a Events,
    sent: HashMap<(Option<Box<str>>, String), Instant>,
    /// When the present second began, and how many Events it has had.
    second: (Instant, usize),
}

impl<'a> Reporter<'a> {
    fn new(events: &'a Events) -> Self {
        let (sent, second) = (HashMap::new(), (Instant::now(), 0));
        Self {
            events,
            sent,
            second,
        }
    }

    /// Takes all present warnings. Returns whether none has to wait.
    fn report(&mut self, warnings: Vec<Warning>) -> bool {
        let (mut before, mut is_done) = (std::mem::take(&mut self.sent), true);
        if self.second.0.elapsed() >= Duration::from_secs(1) {
            self.second = (Instant::now(), 0);
        }
        for warning in warnings {
            let (key, uid) = (warning.service.key.clone(), warning.service.uid.clone());
            let id = (uid.clone(), warning.message.clone());
            if let Some(at) = before.remove(&id).filter(|at| at.elapsed() < EVENT_PERIOD) {
                self.sent.insert(id, at);
            } else if self.second.1 == EVENT_RATE {
                is_done = false;
            } else {
                self.second.1 += 1;
                self.sent.insert(id, Instant::now());
                tracing::warn!("Service {key}: {}", warning.message);
                self.events.publish(Event {
                    kind: Kind::Service,
                    key,
                    uid,
                    reason: warning.reason,
                    message: warning.message,
                });
            }
        }
        is_done
    }
}
