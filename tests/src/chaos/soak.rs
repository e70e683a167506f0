//! Pods and Services come and go for a long time, and must leave nothing behind.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use super::Run;
use super::load::Load;
use super::stage::Stage;
use crate::{Pod, Protocol, Service, eventually};

const MOST_APPS: usize = 8;
/// Enough for the agent's buffers and thread pools to reach their working size.
const WARM_UP_STEPS: usize = 40;
/// For the allocator, which does not hand back every page.
const MEMORY_SLACK_KIB: u64 = 4096;

struct Churn<'a> {
    stage: &'a Stage,
    apps: VecDeque<(Service, Pod)>,
    pods: usize,
    services: usize,
}

pub fn run(stage: &Stage, run: &mut Run, duration: Duration) {
    let node = stage.node();
    let mut churn = Churn {
        stage,
        apps: VecDeque::new(),
        pods: 0,
        services: 0,
    };
    let empty = stage.settled_footprint();
    let gentle = Load {
        pause: Duration::from_millis(500),
        new_connections: false,
    };
    let memory = || node.metric("process_resident_memory_bytes") >> 10;
    let descriptors = || node.metric("process_open_fds");
    let flows = || {
        let maps = node.maps();
        let counts = [
            maps.flows_v4.confirmed.count(),
            maps.flows_v6.confirmed.count(),
        ];
        counts
            .into_iter()
            .map(|it| it.expect("counting"))
            .sum::<usize>()
    };
    let pid = node.agent.pid();
    gentle.during(stage, || {
        (0..run.pick(4, WARM_UP_STEPS)).for_each(|_| churn.step(run));
        churn.drain();
        stage.wait_for_footprint(&empty);
        let before = (memory(), descriptors(), flows());
        println!("  KiB of memory, descriptors and confirmed entries at first: {before:?}");

        let began = Instant::now();
        let mut steps = 0;
        while began.elapsed() < duration {
            let next = Instant::now() + Duration::from_secs(1);
            churn.step(run);
            steps += 1;
            if steps % 120 == 0 {
                let now = (memory(), descriptors(), flows());
                println!("  after {:.0?}: {now:?}", began.elapsed());
            }
            thread::sleep(next.saturating_duration_since(Instant::now()));
        }
        churn.drain();
        stage.wait_for_footprint(&empty);
        let after = eventually(&format!("a return to {before:?}"), || {
            let now = (memory(), descriptors(), flows());
            let is_back =
                now.0 <= before.0 + MEMORY_SLACK_KIB && now.1 <= before.1 && now.2 <= before.2;
            is_back.then_some(now).ok_or(format!("{now:?}"))
        });
        let (pods, services) = (churn.pods, churn.services);
        println!("  after {steps} changes, {pods} pods and {services} Services: {after:?}");
        println!("  as at first: {empty:?}");
    });
    assert_eq!(node.agent.pid(), pid);
}

impl Churn<'_> {
    /// Adds or removes a Service with its pod, or replaces its pod.
    fn step(&mut self, run: &mut Run) {
        let lab = &self.stage.lab;
        let choice = run.rng.usize(..MOST_APPS);
        if choice >= self.apps.len() {
            self.services += 1;
            return self.serve(lab.numbered_service("churn"));
        }
        let (service, pod) = self.apps.remove(choice).expect("it is in range");
        if run.rng.bool() {
            self.serve(service);
        } else {
            lab.delete_service(&service);
        }
        // Some vanish without a DEL, as after a crash of the runtime.
        if run.rng.u8(..4) != 0 {
            pod.delete();
        }
    }

    fn serve(&mut self, service: Service) {
        let Stage { lab, client, .. } = self.stage;
        self.pods += 1;
        let pod = self.stage.node().pod(&format!("churn-{}", self.pods));
        let service = service.backends([&pod]);
        lab.apply_service(&service);
        for family in lab.families() {
            for protocol in Protocol::BOTH {
                eventually("the new pod to answer", || {
                    let outcome = client.probe(protocol, service.cluster_ip(family));
                    let is_new = outcome.to_string() == pod.name();
                    is_new.then_some(()).ok_or(outcome)
                });
            }
        }
        self.apps.push_back((service, pod));
    }

    fn drain(&mut self) {
        for (service, pod) in self.apps.drain(..) {
            self.stage.lab.delete_service(&service);
            pod.delete();
        }
    }
}
