//! Pods, Services and policies come and go for a long time, and must leave nothing behind.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Run;
use super::load::Load;
use super::testbed::Testbed;
use crate::{Outcome, Pod, Service, eventually, in_parallel};

const MOST_APPS: usize = 8;
/// Enough for the agent's buffers and thread pools to reach their working size.
const WARM_UP_STEPS: usize = 40;
/// For the allocator, which does not hand back every page.
const MEMORY_SLACK_KIB: u64 = 4096;

struct App {
    service: Service,
    pod: Pod,
    /// It has a NetworkPolicy.
    is_isolated: bool,
}

struct Churn<'a> {
    testbed: &'a Testbed,
    apps: VecDeque<App>,
    /// How many of each have been created.
    pods: usize,
    services: usize,
    policies: usize,
}

pub fn run(testbed: &Testbed, run: &mut Run, duration: Duration) {
    let node = testbed.node();
    let mut churn = Churn {
        testbed,
        apps: VecDeque::new(),
        pods: 0,
        services: 0,
        policies: 0,
    };
    // Where there is a policy, a pod without its Pod object is denied everything.
    let pods = testbed.backends.iter().chain([&testbed.client]);
    let pods = Vec::from_iter(pods.map(|pod| pod.object(json!({"app": pod.name()}))));
    pods.iter().for_each(|pod| testbed.lab.apply_object(pod));
    testbed.lab.wait_for_sync();
    let empty = testbed.settled_footprint();
    let light = Load {
        pause: Duration::from_millis(500),
        new_connections: false,
    };
    let memory = || node.metric("process_resident_memory_bytes") >> 10;
    let descriptors = || node.metric("process_open_fds");
    // In entries: one for each direction.
    let flows = || 2 * node.flows().iter().filter(|it| it.is_assured).count();
    let pid = node.agent.pid();
    light.during(testbed, || {
        (0..run.pick(4, WARM_UP_STEPS)).for_each(|_| churn.step(run));
        churn.drain();
        testbed.wait_for_footprint(&empty);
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
        testbed.wait_for_footprint(&empty);
        let after = eventually(&format!("a return to {before:?}"), || {
            let now = (memory(), descriptors(), flows());
            let is_back =
                now.0 <= before.0 + MEMORY_SLACK_KIB && now.1 <= before.1 && now.2 <= before.2;
            is_back.then_some(now).ok_or(format!("{now:?}"))
        });
        println!(
            "  after {steps} changes, {} pods, {} Services and {} policies: {after:?}",
            churn.pods, churn.services, churn.policies
        );
        println!("  as at first: {empty:?}");
    });
    assert_eq!(node.agent.pid(), pid);
    pods.iter().for_each(|pod| testbed.lab.delete_object(pod));
}

impl Churn<'_> {
    /// Adds or removes a Service with its pod, replaces its pod, or adds or removes its policy.
    fn step(&mut self, run: &mut Run) {
        let lab = &self.testbed.lab;
        let choice = run.rng.usize(..MOST_APPS);
        if choice >= self.apps.len() {
            self.services += 1;
            return self.add(lab.numbered_service("churn"), run.rng.bool());
        }
        let mut app = self.apps.remove(choice).expect("it is in range");
        match run.rng.u8(..3) {
            0 => {
                app.is_isolated = !app.is_isolated;
                if app.is_isolated {
                    self.apply_policy(&app.service);
                } else {
                    lab.delete_object(&policy(&app.service));
                }
                self.check(&app);
                return self.apps.push_back(app);
            }
            1 => self.start_pod(app.service, app.is_isolated),
            _ => self.delete_service(&app),
        }
        lab.delete_object(&app.pod.object(json!({})));
        // Some vanish without a DEL, as after a crash of the runtime.
        if run.rng.u8(..4) != 0 {
            app.pod.delete();
        }
    }

    fn add(&mut self, service: Service, is_isolated: bool) {
        if is_isolated {
            self.apply_policy(&service);
        }
        self.start_pod(service, is_isolated);
    }

    fn apply_policy(&mut self, service: &Service) {
        self.policies += 1;
        self.testbed.lab.apply_object(&policy(service));
    }

    /// Makes a new pod the Service's only backend.
    fn start_pod(&mut self, service: Service, is_isolated: bool) {
        let lab = &self.testbed.lab;
        self.pods += 1;
        let pod = self.testbed.node().pod(&format!("churn-{}", self.pods));
        lab.apply_object(&pod.object(json!({"app": service.name()})));
        let service = service.backends([&pod]);
        lab.apply_service(&service);
        let app = App {
            service,
            pod,
            is_isolated,
        };
        self.check(&app);
        self.apps.push_back(app);
    }

    /// The client always reaches the pod. Another pod does so only if there is no policy.
    fn check(&self, app: &App) {
        let Testbed { lab, client, .. } = self.testbed;
        let other = &self.testbed.backends[1];
        lab.wait_for_sync();
        in_parallel(lab.variants(), |(family, protocol)| {
            let to = app.service.cluster_ip(family);
            assert_eq!(client.request(protocol, to).backend, app.pod.name());
            if app.is_isolated {
                other.assert_outcome(protocol, to, &Outcome::Silent);
            } else {
                assert_eq!(other.request(protocol, to).backend, app.pod.name());
            }
        });
    }

    fn delete_service(&self, app: &App) {
        self.testbed.lab.delete_service(&app.service);
        if app.is_isolated {
            self.testbed.lab.delete_object(&policy(&app.service));
        }
    }

    fn drain(&mut self) {
        while let Some(app) = self.apps.pop_front() {
            self.delete_service(&app);
            self.testbed.lab.delete_object(&app.pod.object(json!({})));
            app.pod.delete();
        }
    }
}

/// Admits only the client to the Service's pods.
fn policy(service: &Service) -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"namespace": "default", "name": service.name()},
        "spec": {
            "podSelector": {"matchLabels": {"app": service.name()}},
            "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "client"}}}]}],
        },
    })
}
