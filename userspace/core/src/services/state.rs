//! Decides what the Service writer writes, and when.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Instant;

use fairlead_abi::{Backend, FrontendKey};
use fairlead_api::ObjectCounts;
use fairlead_model::address::Family;
use fairlead_model::network::ExternalPort;
use fairlead_model::objects::{EndpointSlice, Kind, Node, NotProxied, Object, ObjectKey};
use fairlead_model::services::{ClusterRanges, RemoteHostPorts, Services};
use fairlead_model::store::{Delta, Store};
use ipnet::IpNet;
use jiff::Timestamp;

use super::report::Reporter;
use crate::change::{Change, Commit, MapWrite, Outbox, Report, ServiceUpdate, SyncKind};
use crate::config::Config;
use crate::input::{Committed, MapOutcome, MapResult, ServicesUpdated};
use crate::schedule::{Pass, Schedule, Ticket};

/// The most plans in one write.
const CHUNK: usize = 64;

/// What the writer may be given. Each phase includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// Only this node's hostPorts, so that CNI DEL works while the API server is down.
    HostPortsOnly,
    FirstSync,
    Synced,
    /// Also the removal of what an earlier agent left.
    Pruning,
    Pruned,
}

/// The update under way.
struct Batch {
    phase: Phase,
    remaining: BTreeSet<ObjectKey>,
    written: usize,
    is_chunk_in_flight: bool,
}

/// The object changes since the last poll.
#[derive(Default)]
struct Queued {
    services: u64,
    slices: u64,
    /// Nodes, Service ranges, hostPorts or denials changed.
    cluster: bool,
}

pub struct ServiceState {
    pub model: Services,
    pub schedule: Schedule,
    /// The ports on external and load-balancer IPs that are in the maps, by Service.
    pub external_frontends: HashMap<ObjectKey, Vec<ExternalPort>>,
    pub service_ranges: Vec<IpNet>,
    config: Config,
    phase: Phase,
    batch: Option<Batch>,
    queued: Option<Queued>,
    /// Objects have changed since the last sync. Other writes do not count as syncs.
    owes_sync: bool,
    trigger_times: Vec<(Family, Timestamp)>,
    /// The policies with a `Deny` that selects pods.
    denials: HashSet<(Kind, ObjectKey)>,
    remote_host_ports: RemoteHostPorts,
    must_write_remote_host_ports: bool,
    remote_host_ports_failed: bool,
    /// The Services with a NodePort whose last write failed.
    failed_node_ports: HashSet<ObjectKey>,
    host_ports: Vec<(FrontendKey, Backend)>,
    must_write_host_ports: bool,
    host_ports_error: Option<String>,
    reporter: Reporter,
}

impl ServiceState {
    pub fn new(config: &Config) -> Self {
        Self {
            model: Services::new(config.services.clone()),
            schedule: Schedule::new(config.sync_period),
            external_frontends: HashMap::new(),
            service_ranges: service_ranges(config, &Store::default()),
            config: config.clone(),
            phase: Phase::HostPortsOnly,
            batch: None,
            queued: None,
            owes_sync: false,
            trigger_times: Vec::new(),
            denials: HashSet::new(),
            remote_host_ports: RemoteHostPorts::default(),
            must_write_remote_host_ports: false,
            remote_host_ports_failed: false,
            failed_node_ports: HashSet::new(),
            host_ports: Vec::new(),
            must_write_host_ports: false,
            host_ports_error: None,
            reporter: Reporter::new(config.node_name()),
        }
    }

    /// The view of the cluster is complete, so Services may be written.
    pub fn activate(&mut self) {
        self.phase = Phase::FirstSync;
        self.schedule.request(Pass::Update);
    }

    pub fn has_synced(&self) -> bool {
        self.phase >= Phase::Synced
    }

    pub fn prune(&mut self) {
        self.phase = Phase::Pruning;
        self.schedule.request(Pass::Update);
    }

    pub fn has_pruned(&self) -> bool {
        self.phase == Phase::Pruned
    }

    pub fn failure(&self, key: &ObjectKey) -> Option<&String> {
        self.reporter.failures.get(key)
    }

    /// Whether a port that other nodes may serve is missing from this node's maps.
    pub fn lacks_node_ports(&self) -> bool {
        self.remote_host_ports_failed || !self.failed_node_ports.is_empty()
    }

    /// Replaces the hostPorts of this node's pods.
    pub fn set_host_ports(&mut self, all: Vec<(FrontendKey, Backend)>) -> Ticket {
        (self.host_ports, self.must_write_host_ports) = (all, true);
        self.schedule.request_ticket()
    }

    /// Why the last write of those hostPorts failed, if it did.
    pub fn host_ports_error(&self) -> Option<&str> {
        self.host_ports_error.as_deref()
    }

    pub fn object_changed(&mut self, delta: &Delta, store: &Store, out: &mut Outbox) {
        let key = &delta.key;
        match delta.kind {
            Kind::Service => {
                let (_, new) = delta.both(Object::as_service);
                if new.is_some_and(|new| new.not_proxied == Some(NotProxied::NoClusterIp)) {
                    tracing::warn!("Service {key} is not served: {}", NotProxied::NoClusterIp);
                }
                self.model.set_service(key, new.cloned());
                return self.queued.get_or_insert_default().services += 1;
            }
            Kind::EndpointSlice => {
                let (old, new) = delta.both(Object::as_slice);
                let trigger = |slice: &EndpointSlice| slice.family.zip(slice.triggered);
                let [before, after] = [old, new].map(|slice| trigger(slice?));
                if before != after && self.phase > Phase::HostPortsOnly {
                    self.trigger_times.extend(after);
                }
                self.model.set_slice(old, new.cloned());
                return self.queued.get_or_insert_default().slices += 1;
            }
            Kind::Node => {
                let (old, new) = delta.both(Object::as_node);
                self.must_write_remote_host_ports |= !Node::same_addressing(old, new);
                let is_own = *key.name == *self.config.node_name();
                if is_own {
                    out.report(Report::NodeEligible(new.is_some_and(|it| !it.leaving)));
                }
                if let Some(node) = new.filter(|_| is_own) {
                    let local_node = self.config.local_node(node);
                    out.report(Report::OwnNode {
                        primary_addresses: local_node.primary_ips.clone(),
                        network_unavailable: node.network_unavailable,
                    });
                    self.model.set_local_node(local_node);
                }
            }
            Kind::ServiceCidr => self.service_ranges = service_ranges(&self.config, store),
            _ if self.workload_changed(delta) => self.must_write_remote_host_ports = true,
            _ => return,
        }
        self.queued.get_or_insert_default().cluster = true;
    }

    /// Returns whether the change to a Pod or a policy concerns frontends.
    fn workload_changed(&mut self, delta: &Delta) -> bool {
        let id = (delta.kind, delta.key.clone());
        match &delta.new {
            _ if delta.kind == Kind::Pod => {
                let (_, pod) = delta.both(Object::as_pod);
                self.remote_host_ports.set_pod(&delta.key, pod.cloned())
            }
            Some(Object::Policy(policy)) if policy.denies_pods() => self.denials.insert(id),
            _ => self.denials.remove(&id),
        }
    }

    /// Starts the next write, if one is due. Returns whether it did.
    pub fn poll(&mut self, store: &Store, now: Instant, out: &mut Outbox) -> bool {
        if let Some(queued) = self.queued.take() {
            self.enqueue(&queued, store, out);
        }
        let write = match self.schedule.start(now) {
            Some(Pass::Release) => Some(MapWrite::Release),
            Some(Pass::Resync) => Some(MapWrite::Resync),
            Some(pass) => {
                let failed = self
                    .reporter
                    .failures
                    .keys()
                    .filter(|_| pass == Pass::Retry);
                self.batch = Some(Batch {
                    phase: self.phase,
                    remaining: failed.cloned().collect(),
                    written: 0,
                    is_chunk_in_flight: false,
                });
                self.next_chunk(store, out)
            }
            None => self.next_chunk(store, out),
        };
        write
            .map(|it| out.push(Change::WriteServices(it)))
            .is_some()
    }

    fn enqueue(&mut self, queued: &Queued, store: &Store, out: &mut Outbox) {
        if queued.cluster {
            let of_nodes = store.nodes().flat_map(|node| &node.pod_cidrs);
            let pods = of_nodes.chain(&self.config.cluster_cidrs).copied();
            let ranges = ClusterRanges::new(pods.collect(), self.service_ranges.clone());
            self.model.set_cluster(ranges, !self.denials.is_empty());
            let addresses = store.nodes().flat_map(|node| &node.addresses);
            self.model.set_node_addresses(addresses.copied());
        }
        let count = |kind| store.count(kind) as u64;
        out.report(Report::Queued {
            services: queued.services,
            slices: queued.slices,
            totals: ObjectCounts {
                services: count(Kind::Service),
                endpoint_slices: count(Kind::EndpointSlice),
                nodes: count(Kind::Node),
            },
        });
        self.owes_sync = true;
        if self.phase > Phase::HostPortsOnly {
            self.schedule.request(Pass::Update);
        }
    }

    fn next_chunk(&mut self, store: &Store, out: &mut Outbox) -> Option<MapWrite<ServiceUpdate>> {
        let batch = self.batch.as_mut().filter(|it| !it.is_chunk_in_flight)?;
        let phase = batch.phase;
        if phase > Phase::HostPortsOnly {
            // Later changes join the batch: one of them may take over a frontend that it gives up.
            batch.remaining.append(&mut self.model.take_changed());
        }
        let keys = std::iter::from_fn(|| batch.remaining.pop_first()).take(CHUNK);
        let plans = Vec::from_iter(keys.map(|key| (key.clone(), self.model.plan(&key))));
        batch.written += plans.len();
        batch.is_chunk_in_flight = true;
        let commit = (batch.remaining.is_empty()).then(|| self.commit(phase, store, out));
        Some(MapWrite::Update(ServiceUpdate { plans, commit }))
    }

    fn commit(&mut self, phase: Phase, store: &Store, out: &mut Outbox) -> Commit {
        let remote_are_due =
            phase > Phase::HostPortsOnly && std::mem::take(&mut self.must_write_remote_host_ports);
        let remote_host_ports = remote_are_due.then(|| {
            let mut plan = self.remote_host_ports.plan(store, self.config.node_name());
            self.reporter.host_ports_left_out(&plan.left_out, out);
            // Until a pod's address is known its hostPorts are left to its node, unless that could
            // get round a `Deny`.
            let denies_pods = !self.denials.is_empty();
            (plan.frontends).retain(|_, backend| backend.is_some() || denies_pods);
            plan.frontends
        });
        let local_are_due = std::mem::take(&mut self.must_write_host_ports);
        Commit {
            host_ports: local_are_due.then(|| self.host_ports.clone()),
            remote_host_ports,
            prune: phase == Phase::Pruning,
        }
    }

    /// Returns whether anything changed that the node's network depends on.
    pub fn written(
        &mut self,
        result: MapResult<ServicesUpdated>,
        now: Instant,
        out: &mut Outbox,
    ) -> bool {
        if let Some(at) = result.next_release {
            self.schedule.request_at(Pass::Release, at);
        }
        match result.outcome {
            Ok(MapOutcome::Updated(updated)) => return self.updated(updated, now, out),
            Ok(MapOutcome::Released) => {}
            Ok(MapOutcome::ResyncContinues) => self.schedule.continue_resync(now),
            Ok(MapOutcome::ResyncFinished { repaired }) => {
                out.repaired(repaired, "the Service maps");
                out.report(Report::Synced(
                    SyncKind::Full,
                    self.schedule.finish_resync(now),
                ));
            }
            Err(error) if self.schedule.running() == Some(Pass::Resync) => {
                tracing::error!("cannot check the Service tables: {error}");
                out.report(Report::SyncFailed);
                self.schedule.finish_resync(now);
            }
            Err(error) => tracing::warn!("cannot free a backend set: {error}"),
        }
        self.schedule.finish(now);
        false
    }

    fn updated(&mut self, updated: ServicesUpdated, now: Instant, out: &mut Outbox) -> bool {
        let (mut external_changed, lacked) = (false, self.lacks_node_ports());
        for (key, plan, outcome) in updated.plans {
            let mut ports = plan.iter().flat_map(|plan| &plan.service.ports);
            if outcome.is_err() && ports.any(|port| port.node_port.is_some()) {
                self.failed_node_ports.insert(key.clone());
            } else {
                self.failed_node_ports.remove(&key);
            }
            let written = plan.as_ref().filter(|_| outcome.is_ok());
            let external = written.map(|plan| plan.external_frontends());
            let external = external.filter(|frontends| !frontends.is_empty());
            external_changed |= self.external_frontends.remove(&key) != external;
            (self.external_frontends).extend(external.map(|it| (key.clone(), it)));
            match plan {
                Some(plan) => self.reporter.applied(&plan, outcome, out),
                None => self.reporter.removed(key, out),
            }
        }
        match (updated.commit, self.batch.take()) {
            (Some(committed), Some(batch)) => self.committed(committed, &batch, now, out),
            (_, batch) => {
                self.batch = batch.map(|it| Batch {
                    is_chunk_in_flight: false,
                    ..it
                })
            }
        }
        external_changed || lacked != self.lacks_node_ports()
    }

    fn committed(&mut self, committed: Committed, batch: &Batch, now: Instant, out: &mut Outbox) {
        let took = self.schedule.finish(now);
        tracing::debug!(services = batch.written, ?took, "synced");
        let mut converged = self.reporter.failures.is_empty();
        if let Some(outcome) = committed.host_ports {
            let error = outcome.as_ref().and(committed.outcome.as_ref()).err();
            self.host_ports_error = error.map(ToString::to_string);
            self.must_write_host_ports |= error.is_some();
            converged &= error.is_none();
            out.problem(
                "host-ports",
                error.map(|error| format!("hostPorts: {error}")),
            );
        }
        if let Some(outcome) = committed.remote_host_ports {
            self.must_write_remote_host_ports |= outcome.is_err();
            self.remote_host_ports_failed = outcome.is_err();
            converged &= outcome.is_ok();
            Reporter::remote_host_ports_written(outcome, out);
        }
        self.reporter.totals(out);
        for (family, triggered) in self.trigger_times.drain(..) {
            out.report(Report::Programmed(family, triggered));
        }
        // A Service that does not fit is no reason to restart the agent or to drain the node, so
        // the sync counts even then.
        match (committed.outcome, batch.phase) {
            (Err(error), _) => {
                tracing::error!("cannot finish a sync, and will try again: {error}");
                converged = false;
            }
            (Ok(()), Phase::HostPortsOnly) => {}
            (Ok(()), phase) => {
                let owed = std::mem::take(&mut self.owes_sync);
                if phase == Phase::FirstSync {
                    out.report(Report::Synced(SyncKind::Full, took));
                } else if owed || batch.written > 0 {
                    out.report(Report::Synced(SyncKind::Partial, took));
                }
            }
        }
        if !converged {
            out.report(Report::SyncFailed);
        }
        self.schedule.set_converged(converged, took, now);
        match batch.phase {
            Phase::FirstSync => self.phase = Phase::Synced,
            Phase::Pruning => self.phase = Phase::Pruned,
            _ => {}
        }
    }
}

/// From the options if they give any, or else from the ServiceCIDR objects.
fn service_ranges(config: &Config, store: &Store) -> Vec<IpNet> {
    let mut ranges = config.service_cidrs.clone();
    if ranges.is_empty() {
        ranges.extend(store.service_cidrs().flat_map(|it| &it.cidrs));
    }
    ranges.sort_unstable();
    ranges.dedup();
    ranges
}
