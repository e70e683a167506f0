//! The work that time brings rather than changes: freeing, retrying, resyncing and reclaiming.

use std::time::{Duration, Instant};

use fairlead_kernel::services::Resync;
use fairlead_kernel::{Maps, flows};
use tokio::sync::mpsc::WeakSender;

use super::Reconciler;
use crate::health::Health;
use crate::metrics::{Metrics, SyncKind};
use crate::source::Update;

/// Longer than replaced backend sets are kept, so that a retry finds the room they leave.
const SHORTEST_RETRY: Duration = Duration::from_secs(2);
const SHORTEST_SWEEP_PAUSE: Duration = Duration::from_secs(10);
/// Repeated work pauses this many times as long as it took.
const REST: u32 = 30;

pub struct Schedule {
    sync_period: Duration,
    retry: Option<Instant>,
    /// In the past while a resync is under way.
    next_resync: Instant,
    resync: Option<(Resync, Instant)>,
}

impl Schedule {
    pub fn new(sync_period: Duration) -> Self {
        Self {
            sync_period,
            retry: None,
            next_resync: Instant::now() + sync_period,
            resync: None,
        }
    }

    pub fn retry_after(&mut self, failed_attempt: Duration) {
        let pause = SHORTEST_RETRY.max(self.sync_period.min(failed_attempt * REST));
        self.retry.get_or_insert(Instant::now() + pause);
    }
}

/// Yields even if the time has come, so that a signal is seen between the steps of a resync.
pub async fn until(due: Instant) {
    if due <= Instant::now() {
        tokio::task::yield_now().await;
    } else {
        tokio::time::sleep_until(due.into()).await;
    }
}

impl Reconciler {
    pub(super) fn upkeep_due(&self) -> Instant {
        let others = [self.tables.lock().next_retirement(), self.schedule.retry];
        (others.into_iter().flatten()).fold(self.schedule.next_resync, Ord::min)
    }

    pub(super) fn keep_up(&mut self) {
        let now = Instant::now();
        if let Err(error) = self.tables.lock().free_retired(now) {
            tracing::warn!("cannot free a backend set before the next resync: {error}");
        }
        if self.schedule.retry.take_if(|due| *due <= now).is_some() {
            let failed = self.reporter.failures().keys().cloned().collect();
            self.sync(failed, SyncKind::Partial);
        }
        if self.schedule.next_resync <= now {
            self.step_resync(now);
        }
    }

    fn step_resync(&mut self, now: Instant) {
        let mut tables = self.tables.lock();
        let under_way = self.schedule.resync.take();
        let (mut resync, began) = under_way.unwrap_or_else(|| (tables.start_resync(), now));
        let outcome = tables.continue_resync(&mut resync);
        let outcome = tables.commit().and(outcome);
        match outcome {
            Ok(false) => return self.schedule.resync = Some((resync, began)),
            Ok(true) => {
                self.health.synced();
                self.metrics.synced(SyncKind::Full, began.elapsed());
            }
            Err(error) => {
                tracing::error!("cannot check the Service tables: {error}");
                self.metrics.sync_failed();
            }
        }
        let repaired = resync.repaired();
        if repaired > 0 {
            tracing::warn!(
                repaired,
                "something else changed the Service tables; repaired them"
            );
            self.metrics.repaired(repaired);
        }
        self.schedule.next_resync = next_resync(began, self.schedule.sync_period);
    }
}

/// From the last one's start, so that damage lasts one period at most; but never without a rest.
pub fn next_resync(began: Instant, period: Duration) -> Instant {
    began + period.max(began.elapsed() * 2)
}

/// Starts the health clock for updates that the loop has not taken, as a stuck loop cannot.
pub async fn notice_backlog(updates: WeakSender<Update>, health: Health) {
    let has_backlog = || {
        updates
            .upgrade()
            .map(|it| it.capacity() < it.max_capacity())
    };
    while let Some(has_backlog) = has_backlog() {
        if has_backlog {
            health.queued();
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Sweeps the flow tables for ever, on a thread that may block.
pub async fn reclaim_flows(maps: Maps, metrics: Metrics) {
    let mut pause = SHORTEST_SWEEP_PAUSE;
    loop {
        tokio::time::sleep(pause).await;
        let (maps, began) = (maps.clone(), Instant::now());
        match tokio::task::spawn_blocking(move || flows::reclaim_idle(&maps)).await {
            Ok(Ok(reclaimed)) => metrics.flows_swept(reclaimed, began.elapsed()),
            Ok(Err(error)) => tracing::warn!("cannot reclaim idle flows: {error}"),
            Err(error) => tracing::warn!("cannot reclaim idle flows: {error}"),
        }
        pause = SHORTEST_SWEEP_PAUSE.max(began.elapsed() * REST);
    }
}
