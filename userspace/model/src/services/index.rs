//! Services with their slices, and which of them have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Bound;
use std::sync::Arc;

use super::claims::{Claims, Target};
use super::config::{Config, LocalNode};
use super::ranges::ClusterRanges;
use crate::objects::{EndpointSlice, ObjectKey, Service};

/// A Service and its slices, which arrive and leave in any order.
#[derive(Default)]
pub(super) struct Entry {
    pub(super) service: Option<Arc<Service>>,
    /// In order of name, so that ties between slices fall the same way on every run.
    pub(super) slices: Vec<Arc<EndpointSlice>>,
}

pub struct Services {
    pub(super) config: Config,
    pub(super) local_node: LocalNode,
    pub(super) ranges: ClusterRanges,
    /// A cluster policy has a `Deny` that selects pods.
    pub(super) denies_pods: bool,
    /// The Nodes' addresses that are in a load-balancer pool.
    pub(super) nodes_in_pools: BTreeSet<IpAddr>,
    pub(super) entries: BTreeMap<ObjectKey, Entry>,
    pub(super) claims: Claims,
    changed: BTreeSet<ObjectKey>,
}

impl Services {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            local_node: LocalNode::default(),
            ranges: ClusterRanges::default(),
            denies_pods: false,
            nodes_in_pools: BTreeSet::new(),
            entries: BTreeMap::new(),
            claims: Claims::default(),
            changed: BTreeSet::new(),
        }
    }

    pub fn local_node(&self) -> &LocalNode {
        &self.local_node
    }

    pub fn set_local_node(&mut self, local_node: LocalNode) {
        if self.local_node != local_node {
            self.local_node = local_node;
            self.changed.extend(self.entries.keys().cloned());
        }
    }

    pub fn ranges(&self) -> &ClusterRanges {
        &self.ranges
    }

    /// What narrowed external IPs and NodePorts depend on.
    pub fn set_cluster(&mut self, ranges: ClusterRanges, denies_pods: bool) {
        if (&self.ranges, self.denies_pods) != (&ranges, denies_pods) {
            let affects_all = self.denies_pods != denies_pods;
            (self.ranges, self.denies_pods) = (ranges, denies_pods);
            let services = self.entries.values().filter_map(|it| it.service.as_ref());
            let is_allocated =
                |it: &Service| self.config.load_balancers.addresses_of(it).count() > 0;
            let affected = services
                .filter(|it| affects_all || !it.external_ips.is_empty() || is_allocated(it));
            self.changed.extend(affected.map(|it| it.key.clone()));
        }
    }

    /// A Service may have such an address in its status, but its other ports stay the node's.
    pub fn set_node_addresses(&mut self, addresses: impl Iterator<Item = IpAddr>) {
        let config = &self.config.load_balancers;
        let in_pools = addresses
            .filter(|&ip| config.pool_of(ip).is_some())
            .collect();
        if self.nodes_in_pools != in_pools {
            self.nodes_in_pools = in_pools;
            let services = self.entries.values().filter_map(|it| it.service.as_ref());
            let affected = services.filter(|it| !it.load_balancer_ips.is_empty());
            self.changed.extend(affected.map(|it| it.key.clone()));
        }
    }

    /// Adds, changes or (with `None`) deletes a Service.
    pub fn set_service(&mut self, key: &ObjectKey, new: Option<Arc<Service>>) {
        if self.service(key) == new.as_ref() {
            return;
        }
        let entry = self.entries.entry(key.clone()).or_default();
        if let Some(old) = std::mem::replace(&mut entry.service, new.clone()) {
            self.claims.remove(&old, &self.config, &mut self.changed);
        }
        if let Some(new) = new {
            self.claims.add(&new, &self.config, &mut self.changed);
        }
        self.mark_changed(key.clone());
    }

    /// Adds, changes or deletes a slice. The old version says which Service it belonged to.
    pub fn set_slice(&mut self, old: Option<&Arc<EndpointSlice>>, new: Option<Arc<EndpointSlice>>) {
        if old == new.as_ref() {
            return;
        }
        if let Some(old) = old
            && let Some(owner) = old.service_key()
        {
            if let Some(entry) = self.entries.get_mut(&owner) {
                entry.slices.retain(|slice| slice.key != old.key);
            }
            self.mark_changed(owner);
        }
        if let Some(new) = new
            && let Some(owner) = new.service_key()
        {
            let slices = &mut self.entries.entry(owner.clone()).or_default().slices;
            match slices.binary_search_by(|it| it.key.cmp(&new.key)) {
                Ok(index) => slices[index] = new,
                Err(index) => {
                    slices.reserve_exact(1);
                    slices.insert(index, new);
                }
            }
            self.mark_changed(owner);
        }
    }

    fn mark_changed(&mut self, key: ObjectKey) {
        let is_empty = |entry: &Entry| entry.service.is_none() && entry.slices.is_empty();
        if self.entries.get(&key).is_some_and(is_empty) {
            self.entries.remove(&key);
        }
        self.changed.insert(key);
    }

    /// The Services whose plans may differ since the last call, deleted ones included.
    pub fn take_changed(&mut self) -> BTreeSet<ObjectKey> {
        std::mem::take(&mut self.changed)
    }

    pub fn service(&self, key: &ObjectKey) -> Option<&Arc<Service>> {
        self.entries.get(key)?.service.as_ref()
    }

    pub fn slices(&self, key: &ObjectKey) -> &[Arc<EndpointSlice>] {
        self.entries.get(key).map_or(&[], |entry| &entry.slices)
    }

    /// The Services in order of namespace and name, from `start` on.
    pub fn services(&self, start: Bound<&ObjectKey>) -> impl Iterator<Item = &Arc<Service>> {
        let entries = self.entries.range((start, Bound::Unbounded));
        entries.filter_map(|(_, entry)| entry.service.as_ref())
    }

    /// The Service that a frontend belongs to.
    pub fn owner(&self, frontend: &fairlead_abi::FrontendKey) -> Option<&ObjectKey> {
        self.claims.owner(frontend)
    }

    /// Whether any Service has this ClusterIP.
    pub fn has_cluster_ip(&self, ip: IpAddr) -> bool {
        self.claims.winner(&Target::catch_all(ip)).is_some()
    }
}
