//! Maps each address in the cluster to its pod or nodes.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use crate::objects::{Name, Namespace, Node, ObjectKey, Pod, PodSelector, Profile};

/// The pod and nodes that have an address, as selectors see them.
#[derive(Clone, Default, PartialEq)]
pub struct AddressOwner {
    /// None also while the pod's labels, or its namespace's, are not known.
    pub pod: Option<(Profile, Arc<Namespace>)>,
    /// The nodes that list the address, or that use it as their pods' gateway.
    pub nodes: Vec<Arc<Node>>,
}

#[derive(Default)]
pub struct AddressIndex {
    /// A namespace without an object is taken to have no labels of its own.
    implies_namespaces: bool,
    namespaces: HashMap<Name, Arc<Namespace>>,
    nodes: HashMap<Name, Arc<Node>>,
    node_addresses: HashMap<IpAddr, Vec<Arc<Node>>>,
    /// By namespace and then name, which takes half the memory of one map.
    pods: HashMap<Name, HashMap<Name, Arc<Pod>>>,
    /// The newest live Pod that lists each address, and any others that still list it.
    claims: HashMap<IpAddr, Arc<Pod>>,
    weaker_claims: HashMap<IpAddr, Vec<Arc<Pod>>>,
    /// This node gave these addresses out itself, so what Pod objects say of them does not count.
    local: HashMap<IpAddr, Option<Profile>>,
    /// Pods' addresses by namespace and profile, so that a selector is tried once for all replicas.
    by_profile: HashMap<Name, HashMap<Profile, HashSet<IpAddr>>>,
    /// The previous owners of changed addresses. None while no set needs them.
    journal: Option<HashMap<IpAddr, AddressOwner>>,
}

impl AddressIndex {
    pub fn new(implies_namespaces: bool) -> Self {
        Self {
            implies_namespaces,
            ..Self::default()
        }
    }

    /// A copy in which a namespace that has gone has no labels of its own.
    pub fn without_pods(&self) -> Self {
        Self {
            namespaces: self.namespaces.clone(),
            nodes: self.nodes.clone(),
            node_addresses: self.node_addresses.clone(),
            ..Self::new(true)
        }
    }

    /// The node whose pod range holds the address.
    pub fn node_of(&self, ip: IpAddr) -> Option<&Arc<Node>> {
        (self.nodes.values()).find(|node| node.pod_cidrs.iter().any(|range| range.contains(&ip)))
    }

    pub fn pod(&self, key: &ObjectKey) -> Option<&Arc<Pod>> {
        self.pods.get(&key.namespace)?.get(&key.name)
    }

    pub fn pod_with_address(&self, ip: IpAddr) -> Option<&Arc<Pod>> {
        self.claims.get(&ip)
    }

    pub fn namespace(&self, name: &Name) -> Option<Arc<Namespace>> {
        let implied = || {
            self.implies_namespaces
                .then(|| Arc::new(Namespace::bare(name.clone())))
        };
        self.namespaces.get(name).cloned().or_else(implied)
    }

    pub fn owner(&self, ip: IpAddr) -> AddressOwner {
        let with_namespace = |it: &Profile| Some((it.clone(), self.namespace(&it.namespace)?));
        AddressOwner {
            pod: self.profile(ip).and_then(with_namespace),
            nodes: self.node_addresses.get(&ip).cloned().unwrap_or_default(),
        }
    }

    /// The profiles that match, each with its addresses.
    pub fn select<'a>(
        &'a self,
        selector: &'a PodSelector,
    ) -> impl Iterator<Item = (&'a Profile, &'a HashSet<IpAddr>)> {
        let matches = |name| match self.namespaces.get(name) {
            Some(known) => selector.namespaces.matches(&known.labels),
            None => self
                .namespace(name)
                .is_some_and(|it| selector.namespaces.matches(&it.labels)),
        };
        (self.by_profile.iter())
            .filter(move |(name, _)| matches(*name))
            .flat_map(|(_, profiles)| profiles)
            .filter(|(profile, _)| selector.pods.matches(&profile.labels))
    }

    pub fn node_addresses(&self) -> impl Iterator<Item = (IpAddr, &[Arc<Node>])> {
        self.node_addresses
            .iter()
            .map(|(&ip, nodes)| (ip, &**nodes))
    }

    /// The addresses that changed since the journal was started, as they were then. Stops it.
    pub fn take_journal(&mut self) -> HashMap<IpAddr, AddressOwner> {
        self.journal.take().unwrap_or_default()
    }

    pub fn start_journal(&mut self) {
        self.journal = Some(HashMap::new());
    }

    /// Returns whether anything changed.
    pub fn set_namespace(&mut self, name: &Name, new: Option<Arc<Namespace>>) -> bool {
        if self.namespaces.get(name) == new.as_ref() {
            return false;
        }
        let profiles = self
            .by_profile
            .get(name)
            .into_iter()
            .flat_map(HashMap::values);
        for ip in Vec::from_iter(profiles.flatten().copied()) {
            self.record_old_owner(ip);
        }
        match new {
            Some(new) => self.namespaces.insert(name.clone(), new),
            None => self.namespaces.remove(name),
        };
        true
    }

    pub fn set_node(&mut self, name: &Name, new: Option<Arc<Node>>) {
        if self.nodes.get(name) == new.as_ref() {
            return;
        }
        let addresses = |node: &Node| {
            HashSet::<IpAddr>::from_iter(node.gateways().chain(node.addresses.iter().copied()))
        };
        for ip in self
            .nodes
            .remove(name)
            .iter()
            .flat_map(|old| addresses(old))
        {
            self.record_old_owner(ip);
            remove_from(&mut self.node_addresses, ip, |node| node.name == *name);
        }
        let Some(new) = new else { return };
        for ip in addresses(&new) {
            self.record_old_owner(ip);
            self.node_addresses.entry(ip).or_default().push(new.clone());
        }
        self.nodes.insert(name.clone(), new);
    }

    /// Returns whether anything changed.
    pub fn set_pod(&mut self, key: &ObjectKey, new: Option<Arc<Pod>>) -> bool {
        if self.pod(key) == new.as_ref() {
            return false;
        }
        let in_namespace = self.pods.entry(key.namespace.clone()).or_default();
        let old = in_namespace.remove(&key.name);
        in_namespace.extend(new.clone().map(|pod| (pod.name.clone(), pod)));
        if in_namespace.is_empty() {
            self.pods.remove(&key.namespace);
        }
        if let Some(old) = old {
            for &ip in &old.addresses {
                self.change(ip, |this| this.withdraw(ip, &old));
            }
        }
        if let Some(new) = new {
            for &ip in &new.addresses {
                self.change(ip, |this| this.claim(ip, new.clone()));
            }
        }
        true
    }

    pub fn set_local(&mut self, ip: IpAddr, profile: Option<Profile>) {
        self.change(ip, |this| drop(this.local.insert(ip, profile)));
    }

    pub fn remove_local(&mut self, ip: IpAddr) {
        self.change(ip, |this| drop(this.local.remove(&ip)));
    }

    pub fn profile(&self, ip: IpAddr) -> Option<&Profile> {
        match self.local.get(&ip) {
            Some(local) => local.as_ref(),
            None => self.claims.get(&ip).map(|pod| &pod.profile),
        }
    }

    /// Two Pods may list one address, since it can be reused before the old Pod is deleted.
    fn claim(&mut self, ip: IpAddr, pod: Arc<Pod>) {
        match self.claims.entry(ip) {
            Entry::Vacant(free) => drop(free.insert(pod)),
            Entry::Occupied(mut held) => {
                let rank = |pod: &Pod| (!pod.terminating, pod.created, pod.key());
                let weaker = if rank(&pod) > rank(held.get()) {
                    held.insert(pod)
                } else {
                    pod
                };
                self.weaker_claims.entry(ip).or_default().push(weaker);
            }
        }
    }

    fn withdraw(&mut self, ip: IpAddr, pod: &Arc<Pod>) {
        let weaker = self.weaker_claims.remove(&ip).unwrap_or_default();
        for other in self.claims.remove(&ip).into_iter().chain(weaker) {
            if !Arc::ptr_eq(&other, pod) {
                self.claim(ip, other);
            }
        }
    }

    fn change(&mut self, ip: IpAddr, change: impl FnOnce(&mut Self)) {
        self.record_old_owner(ip);
        let before = self.profile(ip).cloned();
        change(self);
        let after = self.profile(ip).cloned();
        if before == after {
            return;
        }
        if let Some(before) = before {
            self.remove_from_profile(ip, &before);
        }
        if let Some(after) = after {
            let profiles = self.by_profile.entry(after.namespace.clone()).or_default();
            profiles.entry(after).or_default().insert(ip);
        }
    }

    fn remove_from_profile(&mut self, ip: IpAddr, profile: &Profile) {
        let Some(profiles) = self.by_profile.get_mut(&profile.namespace) else {
            return;
        };
        if profiles
            .get_mut(profile)
            .is_some_and(|ips| ips.remove(&ip) && ips.is_empty())
        {
            profiles.remove(profile);
        }
        if profiles.is_empty() {
            self.by_profile.remove(&profile.namespace);
        }
    }

    fn record_old_owner(&mut self, ip: IpAddr) {
        if self
            .journal
            .as_ref()
            .is_some_and(|journal| !journal.contains_key(&ip))
        {
            let owner = self.owner(ip);
            self.journal.get_or_insert_default().insert(ip, owner);
        }
    }
}

pub fn remove_from<K: Eq + std::hash::Hash, V>(
    lists: &mut HashMap<K, Vec<V>>,
    key: K,
    is_gone: impl Fn(&V) -> bool,
) {
    if let Entry::Occupied(mut list) = lists.entry(key) {
        list.get_mut().retain(|value| !is_gone(value));
        if list.get().is_empty() {
            list.remove();
        }
    }
}
