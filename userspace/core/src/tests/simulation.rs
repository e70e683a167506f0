//! A driver with a simulated clock. Writes finish in random order, and may fail.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use fairlead_api::cni::{CniRequest, CniResponse};
use fairlead_model::network::PodDetection;
use fairlead_model::objects::{Kind, Object, ObjectKey};
use fairlead_model::services;
use fairlead_model::store::Update;
use fastrand::Rng;

use super::fake_node::{Fails, FakeNode, attempt};
use crate::change::{Change, MapWrite, Report, RequestId};
use crate::config::Config;
use crate::input::{Input, MapOutcome, MapResult};
use crate::state::Core;

/// The agent's default settings, on `node0`.
pub fn full_mode() -> Config {
    Config {
        services: services::Config {
            node_name: "node0".into(),
            ..Default::default()
        },
        node_ip: None,
        cluster_cidrs: Vec::new(),
        service_cidrs: Vec::new(),
        pod_detection: PodDetection::ClusterRanges,
        dns: Default::default(),
        audit: false,
        has_api_server: true,
        sync_period: Duration::from_secs(30),
    }
}

pub fn proxy_mode() -> Config {
    let mut config = full_mode();
    config.services.proxy_mode = true;
    config
}

pub struct Simulation {
    pub core: Core,
    pub node: FakeNode,
    /// What the API server has.
    pub objects: BTreeMap<(Kind, ObjectKey), Object>,
    pub now: Instant,
    pub rng: Rng,
    /// The share of operations that fail.
    pub failure_rate: f32,
    /// `None` until the request is answered.
    pub replies: BTreeMap<RequestId, Option<CniResponse>>,
    pub is_ready: bool,
    pub problems: BTreeMap<&'static str, String>,
    pub services_changed: u64,
    pub syncs: u64,
    /// When each update of the Service maps finished.
    pub service_updates: Vec<Instant>,
    pub in_flight: Vec<Change>,
    config: Config,
    listed: HashSet<Kind>,
}

impl Simulation {
    pub fn new(seed: u64, config: Config, mut node: FakeNode) -> Self {
        let now = Instant::now();
        Self {
            core: Core::new(&config, node.restart(), now),
            node,
            objects: BTreeMap::new(),
            now,
            rng: Rng::with_seed(seed),
            failure_rate: 0.0,
            replies: BTreeMap::new(),
            is_ready: false,
            problems: BTreeMap::new(),
            services_changed: 0,
            syncs: 0,
            service_updates: Vec::new(),
            in_flight: Vec::new(),
            config,
            listed: HashSet::new(),
        }
    }

    /// Kills the agent, with its writes in flight and its open requests, and starts another.
    pub fn restart(&mut self) {
        self.core = Core::new(&self.config, self.node.restart(), self.now);
        (self.in_flight, self.problems, self.listed, self.is_ready) = Default::default();
        self.replies.retain(|_, reply| reply.is_some());
        self.collect_changes();
    }

    /// Stores an object in the API server. The agent is not told.
    pub fn put(&mut self, object: Object) {
        self.objects.insert((object.kind(), object.key()), object);
    }

    pub fn list(&mut self, kind: Kind) {
        let objects = self.objects.values().filter(|it| it.kind() == kind);
        let mut objects = Vec::from_iter(objects.cloned());
        self.rng.shuffle(&mut objects);
        self.listed.insert(kind);
        self.handle(Input::Objects(Update::Replace {
            kinds: vec![kind],
            objects,
            unreadable: Vec::new(),
        }));
    }

    pub fn list_all(&mut self) {
        Kind::ALL.iter().for_each(|&kind| self.list(kind));
    }

    pub fn is_listed(&self, kind: Kind) -> bool {
        self.listed.contains(&kind)
    }

    pub fn request(&mut self, request: CniRequest) -> RequestId {
        let id = RequestId(self.replies.last_key_value().map_or(0, |(id, _)| id.0 + 1));
        self.replies.insert(id, None);
        self.handle(Input::Cni(id, request));
        id
    }

    pub fn handle(&mut self, input: Input) {
        self.core.handle(input, self.now);
        self.collect_changes();
    }

    /// Lets time pass. With `finish_writes`, every write takes no time.
    pub fn run_for(&mut self, time: Duration, finish_writes: bool) {
        let end = self.now + time;
        for _ in 0..10_000 {
            while finish_writes && self.finish_a_write() {}
            let Some(deadline) = self.core.next_deadline().filter(|&at| at <= end) else {
                return self.now = end;
            };
            self.now = self.now.max(deadline);
            self.handle(Input::Tick);
        }
        panic!("the core never rests");
    }

    /// Returns false if none was in flight.
    pub fn finish_a_write(&mut self) -> bool {
        if self.in_flight.is_empty() {
            return false;
        }
        let change = self
            .in_flight
            .swap_remove(self.rng.usize(..self.in_flight.len()));
        let (node, now) = (&mut self.node, self.now);
        let fails: Fails<'_> = &mut || self.rng.f32() < self.failure_rate;
        let input = match change {
            Change::WriteServices(write) => {
                Input::ServicesWritten(write_map(write, now, fails, |update, fails| {
                    self.service_updates
                        .extend(update.commit.is_some().then_some(now));
                    node.write_services(update, fails)
                }))
            }
            // A failure here ends the agent, and restarts are simulated apart.
            Change::WritePolicy(MapWrite::Release) => Input::PolicyWritten(MapResult {
                outcome: Ok(MapOutcome::Released),
                next_release: None,
            }),
            Change::WritePolicy(write) => {
                Input::PolicyWritten(write_map(write, now, fails, |changes, fails| {
                    node.write_policy(changes, fails)
                }))
            }
            Change::WriteNetwork(write) => Input::NetworkWritten(node.write_network(write, fails)),
            Change::WritePod(write) => Input::PodWritten(node.write_pod(write, fails)),
            Change::RemoveStrayPods(in_use) => {
                let mut wired = node.veths.values().flat_map(|pod| pod.ips());
                assert!(
                    wired.all(|ip| in_use.contains(&ip)),
                    "a live pod is taken for a stray"
                );
                Input::StrayPodsRemoved(
                    attempt(fails, || ())
                        .map(|()| 0)
                        .map_err(|it| it.to_string()),
                )
            }
            Change::LookUpPod(id, key) => {
                let pod = self.objects.get(&(Kind::Pod, key)).and_then(Object::as_pod);
                let pod = attempt(fails, || ()).map(|()| pod.map(|it| (**it).clone()));
                Input::PodLookedUp(id, pod.map_err(|it| it.to_string()))
            }
            _ => unreachable!("it has no result"),
        };
        self.handle(input);
        true
    }

    fn collect_changes(&mut self) {
        while let changes = self.core.take_changes()
            && !changes.is_empty()
        {
            changes.into_iter().for_each(|change| self.receive(change));
        }
    }

    fn receive(&mut self, change: Change) {
        match change {
            Change::Report(Report::Ready) => self.is_ready = true,
            Change::Report(Report::Problem(topic, Some(text))) => {
                drop(self.problems.insert(topic, text))
            }
            Change::Report(Report::Problem(topic, None)) => drop(self.problems.remove(topic)),
            Change::Report(Report::Queued { services, .. }) => self.services_changed += services,
            Change::Report(Report::Synced(..)) => self.syncs += 1,
            Change::Report(_) | Change::SetProbeTargets(_) | Change::SetLoadBalancers(_) => {}
            Change::Reply(id, response) => {
                let earlier = self.replies.insert(id, Some(response));
                assert_eq!(earlier, Some(None), "a request gets exactly one reply");
            }
            Change::Exit(reason) => panic!("{reason}"),
            write => {
                let needs_full_view = match &write {
                    Change::WriteServices(MapWrite::Update(it)) => {
                        !it.plans.is_empty() || it.commit.as_ref().is_some_and(|it| it.prune)
                    }
                    write => !matches!(write, Change::WritePod(_) | Change::WriteServices(_)),
                };
                assert!(
                    !needs_full_view || self.listed.len() == Kind::ALL.len(),
                    "written from a partial view"
                );
                let is_busy = self
                    .in_flight
                    .iter()
                    .any(|it| queue_of(it) == queue_of(&write));
                assert!(!is_busy, "two writes in flight for {}", queue_of(&write));
                self.in_flight.push(write);
            }
        }
    }
}

/// Each of these has at most one write in flight.
fn queue_of(write: &Change) -> String {
    match write {
        Change::WritePod(write) => write.pod.device.clone(),
        Change::LookUpPod(id, _) => format!("{id:?}"),
        other => format!("{:?}", std::mem::discriminant(other)),
    }
}

fn write_map<T, U>(
    write: MapWrite<T>,
    now: Instant,
    fails: Fails<'_>,
    update: impl FnOnce(T, Fails<'_>) -> U,
) -> MapResult<U> {
    let next_release = matches!(write, MapWrite::Update(_)).then(|| now + Duration::from_secs(1));
    let outcome = match write {
        MapWrite::Update(changes) => Ok(MapOutcome::Updated(update(changes, fails))),
        MapWrite::Release => attempt(fails, || ()).map(|()| MapOutcome::Released),
        MapWrite::Resync if fails() => Ok(MapOutcome::ResyncContinues),
        MapWrite::Resync => {
            attempt(fails, || ()).map(|()| MapOutcome::ResyncFinished { repaired: 0 })
        }
    };
    MapResult {
        outcome,
        next_release,
    }
}
