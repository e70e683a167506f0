//! Threads that turn the kernel's notifications into inputs for the core.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use fairlead_abi::Subject;
use fairlead_core::input::{Input, KernelEvent};
use fairlead_kernel::GenerationHandle;
use fairlead_kernel::netfilter::Watch;
use fairlead_kernel::netlink::{Change, Monitor, PodMonitor};
use tokio::sync::mpsc::Sender;

use crate::health::Health;
use crate::threads::spawn;

const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// A routing daemon may change thousands of routes a second, and each raise costs flows a packet on
/// the slow path.
const REROUTING_PERIOD: Duration = Duration::from_millis(500);

/// The flows that must look up their routes again.
struct Rerouted {
    generation: GenerationHandle,
    subjects: HashSet<Subject>,
    raised_at: Option<Instant>,
}

impl Rerouted {
    fn raise_if_due(&mut self) -> fairlead_kernel::Result<()> {
        if self.subjects.is_empty()
            || self
                .raised_at
                .is_some_and(|it| it.elapsed() < REROUTING_PERIOD)
        {
            return Ok(());
        }
        self.raised_at = Some(Instant::now());
        self.generation.raise(self.subjects.drain())
    }
}

/// Follows the node's devices, addresses, routes, netfilter rules and IPsec policies.
pub fn watch_host(
    inputs: &Sender<Input>,
    generation: &GenerationHandle,
    health: &Health,
) -> Result<()> {
    let (mut monitor, heartbeat) = (Monitor::open()?, health.heartbeat("netlink"));
    let mut rerouted = Rerouted {
        generation: generation.clone(),
        subjects: HashSet::new(),
        raised_at: None,
    };
    forward(
        "netlink",
        inputs,
        || vec![KernelEvent::Overrun],
        move || {
            heartbeat.beat();
            let mut events = Vec::new();
            for change in monitor.wait()? {
                match change {
                    Change::Host => events.push(KernelEvent::HostChanged),
                    Change::Route(subject) => drop(rerouted.subjects.insert(subject)),
                    Change::PodGone(device) => events.push(KernelEvent::VethDeleted(device)),
                    Change::Missed => {
                        rerouted.subjects.insert(Subject::ALL_FLOWS);
                        events.push(KernelEvent::Overrun);
                    }
                }
            }
            rerouted.raise_if_due()?;
            Ok(events)
        },
    )?;

    let (mut watch, heartbeat) = (Watch::open()?, health.heartbeat("rules"));
    forward(
        "rules",
        inputs,
        || vec![KernelEvent::RulesChanged],
        move || {
            watch.wait(|| heartbeat.beat())?;
            Ok(vec![KernelEvent::RulesChanged])
        },
    )
}

/// It has a socket of its own, so that a pod that keeps changing its device hides no other event.
pub fn watch_pod_devices(inputs: &Sender<Input>, health: &Health) -> Result<()> {
    let (mut monitor, heartbeat) = (PodMonitor::open()?, health.heartbeat("pod device"));
    forward("pod-devices", inputs, Vec::new, move || {
        heartbeat.beat();
        Ok(Vec::from_iter(
            monitor.wait()?.into_iter().map(KernelEvent::VethChanged),
        ))
    })
}

/// `after_error` stands in for the events that a failed `wait` may have lost.
fn forward(
    name: &str,
    inputs: &Sender<Input>,
    after_error: fn() -> Vec<KernelEvent>,
    mut wait: impl FnMut() -> Result<Vec<KernelEvent>> + Send + 'static,
) -> Result<()> {
    let inputs = inputs.clone();
    spawn(name, move || {
        loop {
            let events = wait().unwrap_or_else(|error| {
                tracing::warn!("{error}");
                sleep(PAUSE_AFTER_ERROR);
                after_error()
            });
            for event in events {
                if inputs.blocking_send(Input::Kernel(event)).is_err() {
                    return;
                }
            }
        }
    })
}
