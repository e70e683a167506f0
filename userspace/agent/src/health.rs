//! Whether the agent keeps up, by kube-proxy's rules.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;

/// A cheap handle on the agent's health.
#[derive(Clone, Debug)]
pub struct Health {
    patience: Duration,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    oldest_queued: Option<Instant>,
    last_sync: Option<Timestamp>,
    ready: bool,
    node_eligible: bool,
    problems: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub healthy: bool,
    pub ready: bool,
    pub node_eligible: bool,
    pub last_sync: Option<Timestamp>,
}

impl Health {
    pub fn new(sync_period: Duration) -> Self {
        Self {
            patience: sync_period.saturating_mul(2),
            state: Arc::default(),
        }
    }

    /// A change is waiting to reach the kernel.
    pub fn queued(&self) {
        self.state().oldest_queued.get_or_insert_with(Instant::now);
    }

    /// Every queued change is in the kernel.
    pub fn synced(&self) {
        let mut state = self.state();
        state.oldest_queued = None;
        state.last_sync = Some(Timestamp::now());
    }

    /// The first full state is in the kernel and the programs are attached. Never undone.
    pub fn set_ready(&self) {
        self.state().ready = true;
    }

    /// Whether this node's Node exists and is not being removed.
    pub fn set_node_eligible(&self, eligible: bool) {
        self.state().node_eligible = eligible;
    }

    /// Raises or clears a line in `fairlead status`. It does not affect the probes.
    pub fn set_problem(&self, topic: &str, problem: Option<String>) {
        match problem {
            Some(problem) => self.state().problems.insert(topic.to_owned(), problem),
            None => self.state().problems.remove(topic),
        };
    }

    pub fn problems(&self) -> Vec<String> {
        self.state().problems.values().cloned().collect()
    }

    pub fn report(&self) -> Report {
        self.report_at(Instant::now())
    }

    fn report_at(&self, now: Instant) -> Report {
        let state = self.state();
        let late = state
            .oldest_queued
            .is_some_and(|queued| now - queued >= self.patience);
        Report {
            // Waiting for the first full view is no fault: a restart would not shorten it.
            healthy: !late || state.last_sync.is_none(),
            ready: state.ready,
            node_eligible: state.node_eligible,
            last_sync: state.last_sync,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_that_waits_two_periods_after_the_first_sync_is_unhealthy() {
        let health = Health::new(Duration::from_secs(300));
        let healthy_in = |s| {
            health
                .report_at(Instant::now() + Duration::from_secs(s))
                .healthy
        };
        health.queued();
        assert!(healthy_in(9000));
        health.synced();
        assert!(healthy_in(9000));
        health.queued();
        assert!(healthy_in(400));
        assert!(!healthy_in(600));
        health.synced();
        assert!(healthy_in(600));
    }
}
