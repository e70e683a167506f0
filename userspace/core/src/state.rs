//! Routes each input to the parts that it concerns, and orders their first writes.

use std::time::Instant;

use fairlead_model::objects::{Kind, Object, ObjectKey};
use fairlead_model::policy::Policies;
use fairlead_model::services::Services;
use fairlead_model::store::{Delta, Store, Update};

use crate::change::{Change, Outbox, Report};
use crate::config::Config;
use crate::input::{Input, KernelEvent};
use crate::load_balancers::LoadBalancerState;
use crate::network::NetworkState;
use crate::pods::lifecycle::{PodState, Restored};
use crate::pods::task::Context;
use crate::policy::state::PolicyState;
use crate::schedule::Pass;
use crate::services::state::ServiceState;

/// How far start-up has come. Each stage waits for the first write of the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// The settings do not fit the cluster, and the agent exits.
    Refused,
    /// Waiting for every kind to be listed, and for this node's Node. Writing from a partial view
    /// would remove what an earlier agent left in force.
    Listing,
    Services,
    Policy,
    /// Attaching the programs, whose maps are now filled.
    Network,
    Pods,
    /// Removing the frontends that an earlier agent left.
    Pruning,
    Ready,
}

pub struct Core {
    node_name: String,
    is_proxy: bool,
    /// The time of the latest input.
    now: Instant,
    stage: Stage,
    store: Store,
    services: ServiceState,
    policy: PolicyState,
    network: NetworkState,
    pods: PodState,
    load_balancers: LoadBalancerState,
    is_node_missing: bool,
    out: Outbox,
}

impl Core {
    /// `restored` has the pods that outlived the last agent.
    pub fn new(config: &Config, restored: Restored, now: Instant) -> Self {
        let (mut services, mut policy) = (ServiceState::new(config), PolicyState::new(config));
        let (store, mut out) = (Store::default(), Outbox::default());
        let context = &mut Context {
            store: &store,
            services: &mut services,
            policy: &mut policy,
            out: &mut out,
            now,
        };
        Self {
            node_name: config.node_name().into(),
            is_proxy: config.is_proxy(),
            now,
            stage: Stage::Listing,
            pods: PodState::new(config, restored, context),
            network: NetworkState::new(config),
            load_balancers: LoadBalancerState::new(config),
            store,
            services,
            policy,
            is_node_missing: false,
            out,
        }
    }

    pub fn handle(&mut self, input: Input, now: Instant) {
        self.now = now;
        let out = &mut self.out;
        match input {
            Input::Tick => {
                self.services.schedule.tick(now);
                self.policy.schedule.tick(now);
                self.network.schedule.tick(now);
                self.pods.schedule.tick(now);
                self.load_balancers.tick(now);
            }
            Input::Objects(update) => self.update_store(update),
            Input::Cni(id, request) => self.pods.request(id, request, now, out),
            Input::Kernel(KernelEvent::HostChanged) => self.network.mark_changed(),
            Input::Kernel(KernelEvent::RulesChanged) => self.network.rules_changed(now),
            Input::Kernel(KernelEvent::VethChanged(device)) => self.pods.veth_changed(&device),
            Input::Kernel(KernelEvent::VethDeleted(device)) => self.pods.veth_deleted(&device),
            Input::Kernel(KernelEvent::Overrun) => {
                self.network.mark_changed();
                self.pods.resync_soon();
            }
            Input::Paths(paths) => self.network.set_paths(paths),
            Input::ServicesWritten(result) => {
                if self.services.written(result, now, out) {
                    self.network.mark_changed();
                }
            }
            Input::PolicyWritten(result) => self.policy.written(result, now, out),
            Input::NetworkWritten(result) => {
                self.load_balancers.mark_changed();
                if let Some(config) = self.network.written(result, now, out) {
                    self.pods.configure(config);
                }
            }
            Input::PodWritten(result) => {
                self.network.set_has_shaped_pods(result.has_shaped_pods);
                self.pods.written(&result.device, result.outcome);
            }
            Input::StrayPodsRemoved(result) => self.pods.strays_removed(result),
            Input::PodLookedUp(id, result) => self.pods.looked_up(id, result, now),
        }
    }

    /// What the driver is to do, in order. Call it again until it returns nothing.
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.advance_stage();
        let (store, now, out) = (&self.store, self.now, &mut self.out);
        self.pods.poll(&mut Context {
            store,
            services: &mut self.services,
            policy: &mut self.policy,
            out,
            now,
        });
        // Services go out first and alone, so that they do not wait for policy to be compiled.
        if !self.services.poll(store, now, out) {
            if self.stage >= Stage::Policy {
                self.policy.poll(now, out);
            }
            // Routes must not lead to a frontend before it is in the maps.
            if self.stage >= Stage::Network && !self.services.schedule.is_updating() {
                self.network.poll(store, &self.services, now, out);
            }
            if self.stage == Stage::Ready && !self.services.schedule.is_updating() {
                self.load_balancers.poll(store, &self.services, now, out);
            }
        }
        std::mem::take(&mut out.0)
    }

    /// When the driver must next send [`Input::Tick`].
    pub fn next_deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.services.schedule.next_deadline(),
            self.policy.schedule.next_deadline(),
            self.network.schedule.next_deadline(),
            self.pods.next_deadline(),
            self.load_balancers.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn services(&self) -> &Services {
        &self.services.model
    }

    pub fn policies(&self) -> &Policies {
        &self.policy.model
    }

    /// Why this Service is not fully in the kernel, if its last write failed.
    pub fn service_failure(&self, key: &ObjectKey) -> Option<&String> {
        self.services.failure(key)
    }

    /// Whether a policy update waits for the writer to finish another pass.
    pub fn is_policy_update_waiting(&self) -> bool {
        self.stage >= Stage::Policy && self.policy.schedule.is_due(Pass::Update)
    }

    pub fn has_written_services(&self) -> bool {
        self.stage > Stage::Services
    }

    fn update_store(&mut self, update: Update) {
        self.store.update(update, |delta, store| {
            if self.is_proxy && delta.kind.is_for_policy() {
                return;
            }
            log_skipped_fields(delta);
            self.services.object_changed(delta, store, &mut self.out);
            self.network.object_changed(delta, &self.services);
            self.load_balancers.object_changed(delta, &self.services);
            if !self.is_proxy {
                self.policy.object_changed(delta, &mut self.out);
            }
        });
        self.check_own_node();
    }

    fn check_own_node(&mut self) {
        let name = &self.node_name;
        let is_missing = self.store.is_listed(Kind::Node) && self.store.node(name).is_none();
        if std::mem::replace(&mut self.is_node_missing, is_missing) == is_missing {
            return;
        }
        let problem = is_missing.then(|| match self.stage {
            Stage::Listing => missing_node(name),
            _ => format!("the Node {name:?} was deleted; its last known settings stay in force"),
        });
        if let Some(problem) = &problem {
            tracing::error!("{problem}");
        }
        self.out.problem("node-object", problem);
    }

    fn advance_stage(&mut self) {
        let is_listed = |&kind: &Kind| self.store.is_listed(kind);
        self.stage = match self.stage {
            Stage::Listing if Kind::ALL.iter().all(is_listed) && !self.is_node_missing => {
                if let Err(reason) = self.load_balancers.check_pools(&self.store) {
                    self.stage = Stage::Refused;
                    return self.out.push(Change::Exit(reason));
                }
                self.services.activate();
                Stage::Services
            }
            Stage::Services if self.services.has_synced() => {
                self.policy.activate(self.now);
                Stage::Policy
            }
            Stage::Policy if self.policy.schedule.has_written_once() => {
                self.network.activate(self.now);
                Stage::Network
            }
            Stage::Network if self.network.is_set_up() => Stage::Pods,
            Stage::Pods if self.is_proxy || self.pods.has_resynced() => {
                self.services.prune();
                Stage::Pruning
            }
            Stage::Pruning if self.services.has_pruned() => {
                self.services.schedule.enable_resync(self.now);
                self.out.report(Report::Ready);
                let [services, nodes] = [Kind::Service, Kind::Node].map(|it| self.store.count(it));
                tracing::info!(services, nodes, "ready");
                Stage::Ready
            }
            _ => return,
        };
        self.advance_stage();
    }
}

fn log_skipped_fields(
    Delta {
        kind,
        key,
        old,
        new,
    }: &Delta,
) {
    let known = old.as_ref().map_or(&[][..], Object::skipped);
    let skipped = new.iter().flat_map(Object::skipped);
    for note in skipped.filter(|note| !known.contains(note)) {
        tracing::warn!("{kind} {key}: ignoring {note}");
    }
}

pub fn missing_node(name: &str) -> String {
    format!(
        "there is no Node named {name:?}, and nothing is served until there is. If this node goes \
         by another name, pass it with --node-name"
    )
}
