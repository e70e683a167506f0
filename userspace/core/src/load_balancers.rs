//! Decides when allocation, L2 and BGP get a new view of the cluster.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_model::load_balancers::{self, View};
use fairlead_model::objects::{Kind, Object, ObjectKey};
use fairlead_model::store::{Delta, Store};

use crate::change::{Change, Event, Outbox, Report};
use crate::config::Config;
use crate::services::state::ServiceState;

/// A view is made from scratch, so changes that come close together share one.
const MIN_PERIOD: Duration = Duration::from_millis(100);

pub struct LoadBalancerState {
    config: load_balancers::Config,
    node_name: String,
    has_changed: bool,
    /// Until then no view is made.
    paused_until: Option<Instant>,
    /// This node's addresses that have had their Event.
    reported: BTreeSet<std::net::IpAddr>,
}

impl LoadBalancerState {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.services.load_balancers.clone(),
            node_name: config.node_name().into(),
            has_changed: true,
            paused_until: None,
            reported: BTreeSet::new(),
        }
    }

    /// For the start, before anything is written. A range that was added to a running cluster must
    /// not stop its agents at their next restart, so a pool only goes without those addresses.
    pub fn check_pools(&self, store: &Store) -> Result<(), String> {
        let own = store.node(&self.node_name).map(|node| &node.pod_cidrs[..]);
        (self.config).check_against("pod", own.unwrap_or_default())?;
        let first = store.service_cidrs().find(|it| &*it.name == "kubernetes");
        (self.config).check_against("Service", first.map_or(&[], |it| &it.cidrs))
    }

    /// The node's links matter to L2, once they have their programs.
    pub fn mark_changed(&mut self) {
        self.has_changed = true;
    }

    pub fn object_changed(&mut self, delta: &Delta, services: &ServiceState) {
        let matters = |object: &Object| match object {
            Object::Service(service) => service.load_balancer.is_some(),
            Object::EndpointSlice(slice) => (slice.service_key())
                .and_then(|key| services.model.service(&key))
                .is_some_and(|service| service.load_balancer.is_some()),
            Object::Node(_) | Object::ServiceCidr(_) => true,
            _ => false,
        };
        self.has_changed = self.has_changed || delta.old.iter().chain(&delta.new).any(matters);
    }

    pub fn tick(&mut self, now: Instant) {
        self.paused_until.take_if(|until| *until <= now);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.paused_until
    }

    /// Call it only while the Service maps are up to date: no address may draw traffic before its
    /// frontends are there.
    pub fn poll(&mut self, store: &Store, services: &ServiceState, now: Instant, out: &mut Outbox) {
        if !(self.config.is_on() && self.has_changed && self.paused_until.is_none()) {
            return;
        }
        (self.has_changed, self.paused_until) = (false, Some(now + MIN_PERIOD));
        let view = View::of(
            &self.config,
            store,
            &services.model,
            &services.service_ranges,
        );
        let ranges = view.reserved.0.iter().filter(|(it, _)| it.size() > 1);
        let overlaps =
            ranges.map(|(_, what)| format!("a pool overlaps {what}, and goes without it"));
        out.problems("load-balancer-pools", overlaps.collect());
        self.report_own_addresses(store, out);
        out.push(Change::SetLoadBalancers(Arc::new(view)));
    }

    /// An agent may write Events about its own Node only.
    fn report_own_addresses(&mut self, store: &Store, out: &mut Outbox) {
        let Some(node) = store.node(&self.node_name) else {
            return;
        };
        for &ip in &node.addresses {
            if let Some(pool) = self.config.pool_of(ip).filter(|_| self.reported.insert(ip)) {
                let name = &pool.name;
                let message = format!(
                    "the Node's address {ip} is in pool {name}, and is neither given out nor \
                     announced. Take it out of the pool"
                );
                tracing::warn!("{message}");
                out.report(Report::Event(Event {
                    kind: Kind::Node,
                    key: ObjectKey::cluster_scoped(node.name.clone()),
                    uid: None,
                    reason: "AddressInPool",
                    message,
                }));
            }
        }
    }
}
