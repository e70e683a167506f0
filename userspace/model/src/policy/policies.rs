//! Keeps the rules of local pods up to date as objects change.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_abi::LocalFlags;
use ipnet::IpNet;

use super::address_index::AddressIndex;
use super::blocks::Membership;
use super::compile::Compiler;
use super::layout::Layout;
use super::list::{Enforcement, Peers, Reason, StepAction};
use super::locals::{LocalPod, Locals};
use super::mismatch;
use super::named_ports::{Lookup, NamedPorts};
use super::quota::{self, Usage};
use super::released::{NamedPod, Released};
use super::resolvers::Dns;
use super::sets::{Definition, MemberChange, SetId, Sets};
use crate::objects::{
    Direction, DomainName, Kind, Name, Namespace, Object, ObjectKey, PodAttributes, PodUid, Policy,
    PolicyId, Profile, Tier,
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// What policy denies any pod of this node is reported and let through.
    pub audit: bool,
    /// A pod or namespace without an object has no labels, as with files. Otherwise its object
    /// is yet to come, and its labels could be any.
    pub objects_are_optional: bool,
}

/// Takes the kernel from one state to the next. A pod must see all of it at once.
#[derive(Debug, Default)]
pub struct Changes {
    pub new_sets: Vec<(SetId, Vec<(IpNet, Membership)>)>,
    /// Those of `new_sets` that hold domain names, in the order of their `Membership`.
    pub new_names: Vec<(SetId, Vec<DomainName>)>,
    pub dns: Option<Dns>,
    pub member_changes: Vec<MemberChange>,
    /// None for an address that no pod holds any more.
    pub pods: BTreeMap<IpAddr, Option<Enforcement>>,
    pub unused_sets: Vec<SetId>,
}

pub struct Policies {
    pub(super) config: Config,
    pub(super) address_index: AddressIndex,
    /// By namespace, which is empty for those of the whole cluster.
    pub(super) policies: BTreeMap<Name, BTreeMap<PolicyId, Arc<Policy>>>,
    locals: Locals,
    pub(super) sets: Sets,
    pub(super) named_ports: NamedPorts,
    released: Released,
    changes_since_check: usize,
}

impl Policies {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            address_index: AddressIndex::new(config.objects_are_optional),
            policies: BTreeMap::new(),
            locals: Locals::default(),
            sets: Sets::default(),
            named_ports: NamedPorts::default(),
            released: Released::default(),
            changes_since_check: 0,
        }
    }

    pub fn policies(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.policies.values().flat_map(BTreeMap::values)
    }

    pub fn policy(&self, id: &PolicyId) -> Option<&Arc<Policy>> {
        self.policies.get(&id.key.namespace)?.get(id)
    }

    pub fn local_pods(&self) -> &BTreeMap<IpAddr, LocalPod> {
        self.locals.all()
    }

    /// The pod behind an address, on any node.
    pub fn pod_at(&self, ip: IpAddr) -> Option<ObjectKey> {
        let local = self.local_pods().get(&ip).map(|local| local.key.clone());
        local.or_else(|| self.address_index.pod_with_address(ip).map(|pod| pod.key()))
    }

    /// The same with its labels, unless it has no name.
    pub fn named_pod(&self, ip: IpAddr) -> Option<NamedPod> {
        let key = self.pod_at(ip).filter(|key| !key.name.is_empty())?;
        let profile = self.address_index.profile(ip).cloned();
        Some(NamedPod { key, profile })
    }

    pub fn released(&self) -> &Released {
        &self.released
    }

    /// A line for each of the policy's selectors that matches no pod in the cluster.
    pub fn empty_selectors(&self, policy: &Policy) -> Vec<String> {
        mismatch::empty_selectors(policy, &self.address_index)
    }

    pub fn knows_namespace(&self, name: &Name) -> bool {
        self.address_index.namespace(name).is_some()
    }

    pub fn definition(&self, set: SetId) -> Option<&Definition> {
        self.sets.definition(set)
    }

    /// Ignores the kinds that policy does not read.
    pub fn apply(&mut self, object: Object) {
        let key = object.key();
        match object {
            Object::Pod(pod) => {
                self.note_released(&key, &pod.addresses);
                let changed = self.address_index.set_pod(&key, Some(pod.clone()));
                if changed {
                    self.locals.follow(&pod, &mut self.address_index);
                }
            }
            Object::Namespace(namespace) => self.set_namespace(&key.name, Some(namespace)),
            Object::Node(node) => self.address_index.set_node(&key.name, Some(node)),
            Object::Policy(policy) => self.set_policy(policy.id.clone(), Some(policy)),
            _ => {}
        }
    }

    /// A local pod keeps its last labels for as long as it keeps its addresses.
    pub fn delete(&mut self, kind: Kind, key: &ObjectKey) {
        match kind {
            Kind::Pod => {
                self.note_released(key, &[]);
                self.address_index.set_pod(key, None);
            }
            Kind::Namespace => self.set_namespace(&key.name, None),
            Kind::Node => self.address_index.set_node(&key.name, None),
            _ => self.set_policy(
                PolicyId {
                    key: key.clone(),
                    kind,
                },
                None,
            ),
        }
    }

    /// This node gave `ip` to a pod. Whatever was known of the address is forgotten.
    pub fn attach(&mut self, ip: IpAddr, key: ObjectKey, uid: Option<PodUid>) {
        let bare = self
            .config
            .objects_are_optional
            .then(|| PodAttributes::bare(key.namespace.clone()));
        self.locals
            .attach(ip, LocalPod::new(key, uid, bare), &mut self.address_index);
    }

    fn note_released(&mut self, key: &ObjectKey, kept: &[IpAddr]) {
        let Some(old) = self.address_index.pod(key) else {
            return;
        };
        for &ip in old.addresses.iter().filter(|ip| !kept.contains(ip)) {
            let (key, profile) = (key.clone(), Some(old.profile.clone()));
            self.released.push(ip, NamedPod { key, profile });
        }
    }

    pub fn detach(&mut self, ip: IpAddr) {
        if let Some(pod) = self.named_pod(ip) {
            self.released.push(ip, pod);
        }
        if let Some(namespace) = (self.local_pods().get(&ip)).map(|pod| pod.key.namespace.clone()) {
            // Its share of the namespace's quota comes free.
            self.locals.invalidate(|pod| {
                pod.key.namespace == namespace && pod.denies_all_because(&Reason::NotProgrammed)
            });
        }
        self.locals.detach(ip, &mut self.address_index);
    }

    fn set_namespace(&mut self, name: &Name, new: Option<Arc<Namespace>>) {
        if self.address_index.set_namespace(name, new) {
            self.locals.invalidate(|pod| pod.key.namespace == *name);
        }
    }

    fn set_policy(&mut self, id: PolicyId, new: Option<Arc<Policy>>) {
        if self.policy(&id) == new.as_ref() {
            return;
        }
        let namespace = id.key.namespace.clone();
        let policies = self.policies.entry(namespace.clone()).or_default();
        match new {
            Some(new) => policies.insert(id, new),
            None => policies.remove(&id),
        };
        if policies.is_empty() {
            self.policies.remove(&namespace);
        }
        self.locals.invalidate(|pod| {
            namespace.is_empty() || pod.key.namespace == namespace || pod.key.name.is_empty()
        });
    }

    /// What has changed since the last call.
    pub fn take_changes(&mut self) -> Changes {
        let mut changes = Changes::default();
        let mut ports_changed = false;
        for (ip, old) in self.address_index.take_journal() {
            let new = self.address_index.owner(ip);
            if old != new {
                changes
                    .member_changes
                    .extend(self.sets.member_changes(ip, &old, &new));
                ports_changed |= self.named_ports.follow(&old, &new);
            }
        }
        if ports_changed {
            self.locals.invalidate(|pod| !pod.lookups.is_empty());
        }
        self.changes_since_check += changes.member_changes.len();
        if self.changes_since_check > quota::CHANGES_BETWEEN_CHECKS {
            self.changes_since_check = 0;
            self.locals.invalidate(|_| true);
        }
        let stale = self.locals.take_stale();
        if !stale.is_empty() {
            changes.pods = self.recompile(stale);
            self.sync_sets(&mut changes);
        }
        if self.sets.follows_addresses() || !self.named_ports.is_empty() {
            self.address_index.start_journal();
        }
        changes
    }

    /// Goes through all pods of the namespaces concerned, since they share a quota.
    fn recompile(&mut self, stale: HashSet<IpAddr>) -> BTreeMap<IpAddr, Option<Enforcement>> {
        let mut changed = BTreeMap::new();
        let mut usages = HashMap::<Name, Usage>::new();
        for &ip in &stale {
            match self.locals.all().get(&ip) {
                Some(pod) => drop(usages.entry(pod.key.namespace.clone()).or_default()),
                None => drop(changed.insert(ip, None)),
            }
        }
        let mut compiled = HashMap::new();
        for (ip, pod) in self.locals.all().clone() {
            let Some(usage) = usages.get_mut(&pod.key.namespace) else {
                continue;
            };
            let is_current =
                !stale.contains(&ip) && !pod.denies_all_because(&Reason::NotProgrammed);
            let (mut enforcement, lookups) = match pod.enforcement {
                Some(enforcement) if is_current => (enforcement, pod.lookups),
                _ => (compiled.entry((pod.key.namespace, pod.profile)))
                    .or_insert_with_key(|(name, profile)| self.compile(name, profile.as_ref()))
                    .clone(),
            };
            for list in (enforcement.ingress.iter_mut()).chain(&mut enforcement.egress) {
                usage.charge(list, &mut self.sets, &self.address_index);
            }
            if self.locals.enforce(ip, &enforcement, &lookups) {
                changed.insert(ip, Some(enforcement));
            }
        }
        changed
    }

    pub(super) fn compile(
        &mut self,
        name: &Name,
        profile: Option<&Profile>,
    ) -> (Enforcement, Vec<Lookup>) {
        let namespace = self
            .address_index
            .namespace(name)
            .filter(|_| !name.is_empty());
        let scopes = match &**name {
            "" => Vec::from_iter(self.policies.keys().map(|scope| &**scope)),
            name => vec!["", name],
        };
        let policies = scopes
            .into_iter()
            .filter_map(|scope| self.policies.get(scope));
        // Unknown labels count as a match, so that policy fails closed.
        let mut selecting: Vec<&Policy> = (policies.flat_map(BTreeMap::values).map(|it| &**it))
            .filter(|it| profile.is_none_or(|pod| it.subject.pods.matches(&pod.labels)))
            .filter(|it| {
                namespace
                    .iter()
                    .all(|own| it.subject.namespaces.matches(&own.labels))
            })
            .collect();
        selecting.sort_unstable_by_key(|policy| (policy.tier, policy.priority, &policy.id));
        let audit = namespace.as_ref().is_some_and(|namespace| namespace.audit);
        let flags = self.flags(&selecting, profile.zip(namespace.as_deref()), audit);
        let mut lookups = Vec::new();
        let [ingress, egress] = Direction::BOTH.map(|direction| {
            let Some(pod) = profile.filter(|_| namespace.is_some()) else {
                let has_rules = selecting
                    .iter()
                    .any(|policy| policy.rules(direction).is_some());
                let closed = Layout::new(&mut self.sets, Vec::new());
                return has_rules
                    .then(|| Arc::new(closed.finish(StepAction::Deny, Reason::AwaitingObject)));
            };
            let compiler = Compiler {
                pod,
                direction,
                audit,
                address_index: &self.address_index,
                named_ports: &mut self.named_ports,
                lookups: &mut lookups,
            };
            compiler.compile(&selecting, &mut self.sets).map(Arc::new)
        });
        let mut steps = egress.iter().flat_map(|list| &list.steps);
        let has_names = steps.any(|step| matches!(step.peers, Peers::Names(_)));
        let enforcement = Enforcement {
            ingress,
            egress,
            flags: flags.with(LocalFlags::DOMAIN_NAMES, has_names),
        };
        (enforcement, lookups)
    }

    /// `pod` is None while its labels are not known. `audit` is its namespace's switch.
    fn flags(
        &self,
        selecting: &[&Policy],
        pod: Option<(&Profile, &Namespace)>,
        audit: bool,
    ) -> LocalFlags {
        let cluster_wide = || self.policies.get("").into_iter().flat_map(BTreeMap::values);
        let is_protected = (selecting.iter())
            .any(|policy| policy.denied_pods(Direction::Ingress).next().is_some())
            || (cluster_wide().flat_map(|policy| policy.denied_pods(Direction::Egress)))
                .any(|peer| pod.is_none_or(|(pod, namespace)| peer.matches(pod, namespace)));
        // The flag lifts every denial, also of a pod that is denied everything because its rules do
        // not fit.
        let audits_all = audit && selecting.iter().all(|it| it.tier == Tier::NetworkPolicy);
        LocalFlags::NONE
            .with(LocalFlags::AUDIT, self.config.audit || audits_all)
            .with(LocalFlags::KEEPS_SOURCE, cluster_wide().next().is_some())
            .with(LocalFlags::PROTECTED, is_protected)
            .with(
                LocalFlags::NO_DETOUR,
                cluster_wide().any(|policy| policy.denies_pods()),
            )
    }

    /// Only the sets that local pods use exist.
    fn sync_sets(&mut self, changes: &mut Changes) {
        let pods = || self.locals.all().values();
        let lists = pods().flat_map(|pod| pod.enforcement.iter().flat_map(Enforcement::lists));
        let used = HashSet::from_iter(lists.flat_map(|list| list.sets()));
        self.named_ports
            .retain(&pods().flat_map(|pod| &pod.lookups).collect());
        changes.unused_sets = self.sets.retain(&used);
        changes
            .member_changes
            .retain(|change| used.contains(&change.set));
        for set in self.sets.take_created() {
            (changes.new_sets).push((set, self.sets.entries(set, &self.address_index)));
            (changes.new_names).extend(self.sets.names(set).map(|names| (set, names.to_vec())));
        }
    }
}
