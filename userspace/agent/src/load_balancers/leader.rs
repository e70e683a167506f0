//! Competes for the Lease, and gives out addresses while it holds it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_model::load_balancers::allocation::Election;
use tokio::sync::watch;
use tokio::time::sleep;

use super::allocator::{self, Term};
use super::{Views, next_view};
use crate::observer::Observer;
use crate::source::kube::{AllocationApi, Events};

const TOPIC: &str = "load-balancer-lease";
/// Nodes read a Lease that is being renewed less often the more there are, so that together they
/// read it about once in this time.
const CLUSTER_READ_PERIOD: Duration = Duration::from_millis(50);

pub async fn run(observer: Arc<Observer>, api: AllocationApi, events: Events, mut views: Views) {
    // The view says which addresses are reserved.
    next_view(&mut views).await;
    let (sender, mut terms) = watch::channel(None);
    let serve = async {
        while terms.wait_for(|term| Term::is_running(*term)).await.is_ok() {
            tracing::info!("leading: this node gives out load-balancer addresses");
            allocator::run(&observer, &api, &events, views.clone(), terms.clone()).await;
            observer.health.set_problem(allocator::TOPIC, None);
            tracing::info!("no longer leading");
        }
    };
    tokio::select! {
        never = compete(&observer, &api, &views, sender) => match never {},
        never = observer.health.heartbeat("allocation").keep_beating() => match never {},
        () = serve => {}
    }
}

async fn compete(
    observer: &Observer,
    api: &AllocationApi,
    views: &Views,
    terms: watch::Sender<Option<Term>>,
) -> Infallible {
    let duration = observer.options.load_balancers.lease_duration;
    let mut election = Election::new(observer.options.node_name.as_str().into(), duration);
    let (mut number, mut has_failed) = (0, false);
    loop {
        let mut pause = duration / 5;
        let attempt = async {
            let read = api.read_lease().await?;
            if election.observe(read.summary(), Instant::now()) {
                let sent = Instant::now();
                if let Some(written) = api.write_lease(read).await? {
                    number += u64::from(election.leads_until(Instant::now()).is_none());
                    election.renewed(written, sent);
                }
            } else if !read.seems_older_than(duration / 2) {
                let nodes = views.borrow().as_ref().map_or(0, |view| view.nodes.len());
                let period = pause.max(CLUSTER_READ_PERIOD * nodes as u32);
                pause = period.mul_f64(0.75 + fastrand::f64() / 2.0);
            }
            Ok(())
        };
        let problem = attempt.await.err().map(|cause: String| {
            format!(
                "cannot use the Lease {}, so this node gives out no load-balancer addresses: {}. \
                 The chart makes the Lease, and grants get and update on it",
                api.lease_key(),
                cause.escape_debug()
            )
        });
        if let Some(problem) = problem.as_ref().filter(|_| !has_failed) {
            tracing::warn!("{problem}");
        }
        has_failed = problem.is_some();
        observer.health.set_problem(TOPIC, problem);
        observer.load_balancers.set_leader(election.holder());
        let until = election.leads_until(Instant::now());
        terms.send_replace(until.map(|until| Term { number, until }));
        sleep(pause).await;
    }
}
