//! Network policy: pods, namespaces, nodes and policies in, this node's rule lists and the sets
//! of addresses that they use out.
//!
//! Work follows the change. A remote pod meets only the selectors that ask for one of its labels,
//! and a policy recompiles only the local pods that it may select.

mod blocks;
mod compile;
mod directory;
mod layout;
mod list;
mod locals;
mod named_ports;
mod predict;
mod sets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::objects::{
    Direction, Kind, Name, Namespace, Object, ObjectKey, Pod, PodUid, Policy, PolicyId, Profile,
    Traits,
};
use compile::Compiler;
pub use compile::MOST_PAIRS;
use directory::Directory;
pub use list::{Peers, Reason, RuleId, RuleList, Step, Then};
pub use locals::LocalPod;
use locals::Locals;
use named_ports::{Lookup, NamedPorts};
pub use predict::{Attempt, Prediction};
use sets::Sets;
pub use sets::{Definition, Membership, Move, SetId, Term};

#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// What policy denies any pod of this node is reported and let through.
    pub audit: bool,
    /// A pod or namespace without an object has no labels, as with files. Otherwise its object
    /// is yet to come, and its labels could be any.
    pub objects_are_optional: bool,
}

/// What is in force for one address of a local pod. Without a list, everything is allowed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Enforcement {
    pub ingress: Option<Arc<RuleList>>,
    pub egress: Option<Arc<RuleList>>,
    pub audit: bool,
    /// A cluster policy may deny this pod by name, which a translated source would hide.
    pub keeps_source: bool,
}

impl Enforcement {
    pub fn lists(&self) -> impl Iterator<Item = &Arc<RuleList>> {
        self.ingress.iter().chain(&self.egress)
    }
}

/// Takes the kernel from one state to the next. A pod must see all of it at once.
#[derive(Debug, Default)]
pub struct Changes {
    pub new_sets: Vec<(SetId, Vec<(IpNet, Membership)>)>,
    pub moves: Vec<Move>,
    /// None for an address that no pod holds any more.
    pub pods: BTreeMap<IpAddr, Option<Enforcement>>,
    pub unused_sets: Vec<SetId>,
}

pub struct Policies {
    config: Config,
    directory: Directory,
    /// By namespace, which is empty for those of the whole cluster.
    policies: BTreeMap<Name, BTreeMap<PolicyId, Arc<Policy>>>,
    locals: Locals,
    sets: Sets,
    named_ports: NamedPorts,
}

impl Policies {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            directory: Directory::new(config.objects_are_optional),
            policies: BTreeMap::new(),
            locals: Locals::default(),
            sets: Sets::default(),
            named_ports: NamedPorts::default(),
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
        local.or_else(|| self.directory.claimant(ip).map(|pod| pod.key()))
    }

    /// The addresses in these ranges that Pod objects show.
    pub fn claimed_in(&self, ranges: &[IpNet]) -> Vec<IpAddr> {
        let shown = self
            .directory
            .pods()
            .values()
            .flat_map(|pod| &pod.addresses)
            .copied();
        shown
            .filter(|ip| ranges.iter().any(|range| range.contains(ip)))
            .collect()
    }

    pub fn pod(&self, key: &ObjectKey) -> Option<&Arc<Pod>> {
        self.directory.pods().get(key)
    }

    pub fn knows_namespace(&self, name: &Name) -> bool {
        self.directory.namespace(name).is_some()
    }

    pub fn definition(&self, set: SetId) -> Option<&Definition> {
        self.sets.definition(set)
    }

    pub fn keys(&self, kind: Kind) -> Vec<ObjectKey> {
        let cluster_scoped = |name: &Name| ObjectKey::cluster_scoped(name.clone());
        match kind {
            Kind::Pod => self.directory.pods().keys().cloned().collect(),
            Kind::Namespace => self
                .directory
                .namespace_names()
                .map(cluster_scoped)
                .collect(),
            Kind::Node => self.directory.node_names().map(cluster_scoped).collect(),
            _ => {
                let ids = self.policies().map(|policy| &policy.id);
                ids.filter(|id| id.kind == kind)
                    .map(|id| id.key.clone())
                    .collect()
            }
        }
    }

    /// Ignores the kinds that policy does not read.
    pub fn apply(&mut self, object: Object) {
        let key = object.key();
        match object {
            Object::Pod(pod) => {
                let is_news = self.directory.set_pod(&key, Some(pod.clone()));
                if is_news {
                    self.locals.follow(&pod, &mut self.directory);
                }
            }
            Object::Namespace(namespace) => self.set_namespace(&key.name, Some(namespace)),
            Object::Node(node) => self.directory.set_node(&key.name, Some(node)),
            Object::Policy(policy) => self.set_policy(policy.id.clone(), Some(policy)),
            _ => {}
        }
    }

    /// A local pod keeps its last labels for as long as it keeps its addresses.
    pub fn delete(&mut self, kind: Kind, key: &ObjectKey) {
        match kind {
            Kind::Pod => drop(self.directory.set_pod(key, None)),
            Kind::Namespace => self.set_namespace(&key.name, None),
            Kind::Node => self.directory.set_node(&key.name, None),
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
            .then(|| Traits::bare(key.namespace.clone()));
        self.locals
            .attach(ip, LocalPod::new(key, uid, bare), &mut self.directory);
    }

    pub fn detach(&mut self, ip: IpAddr) {
        self.locals.detach(ip, &mut self.directory);
    }

    fn set_namespace(&mut self, name: &Name, new: Option<Arc<Namespace>>) {
        if self.directory.set_namespace(name, new) {
            self.locals.outdate(|pod| pod.key.namespace == *name);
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
        self.locals.outdate(|pod| {
            namespace.is_empty() || pod.key.namespace == namespace || pod.key.name.is_empty()
        });
    }

    /// What has changed since the last call.
    pub fn take_changes(&mut self) -> Changes {
        let mut changes = Changes::default();
        let mut ports_changed = false;
        for (ip, old) in self.directory.take_journal() {
            let new = self.directory.holder(ip);
            if old != new {
                changes.moves.extend(self.sets.moves(ip, &old, &new));
                ports_changed |= self.named_ports.follow(&old, &new);
            }
        }
        if ports_changed {
            self.locals.outdate(|pod| !pod.lookups.is_empty());
        }
        let outdated = self.locals.take_outdated();
        if !outdated.is_empty() {
            changes.pods = self.recompile(outdated);
            self.settle_sets(&mut changes);
        }
        if self.sets.follows_addresses() || !self.named_ports.is_empty() {
            self.directory.start_journal();
        }
        changes
    }

    fn recompile(&mut self, addresses: HashSet<IpAddr>) -> BTreeMap<IpAddr, Option<Enforcement>> {
        let mut compiled = HashMap::new();
        let mut changed = BTreeMap::new();
        for ip in addresses {
            let Some(pod) = self.locals.all().get(&ip) else {
                changed.insert(ip, None);
                continue;
            };
            let alike = (pod.key.namespace.clone(), pod.profile.clone());
            let (enforcement, lookups) =
                (compiled.entry(alike)).or_insert_with_key(|(namespace, profile)| {
                    self.compile(namespace, profile.as_ref())
                });
            if self.locals.enforce(ip, enforcement, lookups) {
                changed.insert(ip, Some(enforcement.clone()));
            }
        }
        changed
    }

    fn compile(&mut self, name: &Name, profile: Option<&Profile>) -> (Enforcement, Vec<Lookup>) {
        let namespace = self.directory.namespace(name).filter(|_| !name.is_empty());
        let scopes = match &**name {
            "" => Vec::from_iter(self.policies.keys().map(|scope| &**scope)),
            name => vec!["", name],
        };
        let policies = scopes
            .into_iter()
            .filter_map(|scope| self.policies.get(scope));
        // What is not known could be anything.
        let mut selecting: Vec<&Policy> = (policies.flat_map(BTreeMap::values).map(|it| &**it))
            .filter(|it| profile.is_none_or(|pod| it.subject.pods.matches(&pod.labels)))
            .filter(|it| {
                namespace
                    .iter()
                    .all(|own| it.subject.namespaces.matches(&own.labels))
            })
            .collect();
        selecting.sort_unstable_by_key(|policy| (policy.tier, policy.priority, &policy.id));
        let mut lookups = Vec::new();
        let [ingress, egress] = Direction::BOTH.map(|direction| {
            let Some(pod) = profile.filter(|_| namespace.is_some()) else {
                let has_a_say = selecting
                    .iter()
                    .any(|policy| policy.rules(direction).is_some());
                let closed = layout::Layout::new(&mut self.sets, Vec::new());
                return has_a_say
                    .then(|| Arc::new(closed.finish(Then::Deny, Reason::AwaitingObject)));
            };
            let compiler = Compiler {
                pod,
                direction,
                directory: &self.directory,
                named_ports: &mut self.named_ports,
                lookups: &mut lookups,
            };
            compiler.compile(&selecting, &mut self.sets).map(Arc::new)
        });
        let audit = self.config.audit || namespace.is_some_and(|namespace| namespace.audit);
        (
            Enforcement {
                ingress,
                egress,
                audit,
                keeps_source: self.policies.contains_key(""),
            },
            lookups,
        )
    }

    /// Only the sets that local pods use exist.
    fn settle_sets(&mut self, changes: &mut Changes) {
        let pods = || self.locals.all().values();
        let lists = pods().flat_map(|pod| pod.enforcement.iter().flat_map(Enforcement::lists));
        let used = HashSet::from_iter(lists.flat_map(|list| list.sets()));
        self.named_ports
            .retain(&pods().flat_map(|pod| &pod.lookups).collect());
        changes.unused_sets = self.sets.retain(&used);
        changes.moves.retain(|change| used.contains(&change.set));
        let created = self.sets.take_created().into_iter();
        changes
            .new_sets
            .extend(created.map(|set| (set, self.sets.entries(set, &self.directory))));
    }
}
