//! The sets of addresses that local pods' rules use, kept up to date one address at a time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::address_index::{AddressIndex, AddressOwner, remove_from};
use super::blocks::{self, Membership};
use crate::address::Family;
use crate::objects::{Block, DomainName, Label, NamedPort, Node, PodSelector, Selector};

/// Never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId(pub u64);

/// An address that joins a set, leaves it, or now matches another of its terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberChange {
    pub set: SetId,
    pub address: IpAddr,
    pub membership: Membership,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Term {
    Pods {
        selector: PodSelector,
        /// Only pods that have this port.
        serving: Option<NamedPort>,
        /// Only their addresses in this block.
        within: Option<Block>,
    },
    Nodes(Selector),
    /// The gateways outside this block whose nodes have their primary address in it. A node sends
    /// through the tunnel from its gateway.
    Gateways(Block),
    /// Every address of a known pod or node.
    Known,
}

/// What a set is the union of. Equal definitions share one set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Definition {
    Terms(Vec<Term>),
    Blocks(Vec<Block>),
    /// It has no addresses of its own.
    Names(Vec<DomainName>),
}

/// What terms are indexed by: something that an address must have to match.
#[derive(Clone, PartialEq, Eq, Hash)]
enum IndexKey {
    Pod(Label),
    Namespace(Label),
    /// The address is a node's.
    Node,
    None,
}

impl Term {
    /// Whether it may well hold most of the cluster.
    pub fn is_broad(&self) -> bool {
        matches!(self.index_keys()[..], [IndexKey::None | IndexKey::Node])
    }

    fn index_keys(&self) -> Vec<IndexKey> {
        let selector = match self {
            Self::Pods { selector, .. } => selector,
            Self::Nodes(_) | Self::Gateways(_) => return vec![IndexKey::Node],
            Self::Known => return vec![IndexKey::None],
        };
        match (
            selector.pods.index_labels(),
            selector.namespaces.index_labels(),
        ) {
            (Some(labels), _) => labels.iter().cloned().map(IndexKey::Pod).collect(),
            (None, Some(labels)) => labels.iter().cloned().map(IndexKey::Namespace).collect(),
            (None, None) => vec![IndexKey::None],
        }
    }

    fn contains(&self, ip: IpAddr, owner: &AddressOwner) -> bool {
        match self {
            Self::Pods {
                selector,
                serving,
                within,
            } => owner.pod.as_ref().is_some_and(|(pod, namespace)| {
                selector.matches(pod, namespace)
                    && serving.iter().all(|port| pod.ports.contains(port))
                    && within.iter().all(|block| block.contains(ip))
            }),
            Self::Nodes(selector) => any_matches(&owner.nodes, selector),
            Self::Gateways(block) => is_gateway_into(block, ip, &owner.nodes),
            Self::Known => owner.pod.is_some() || !owner.nodes.is_empty(),
        }
    }

    fn for_each_address(&self, address_index: &AddressIndex, visit: &mut dyn FnMut(IpAddr)) {
        match self {
            Self::Pods {
                selector,
                serving,
                within,
            } => (address_index.select(selector))
                .filter(|(pod, _)| serving.iter().all(|port| pod.ports.contains(port)))
                .flat_map(|(_, addresses)| addresses.iter().copied())
                .filter(|&ip| within.iter().all(|block| block.contains(ip)))
                .for_each(visit),
            Self::Nodes(selector) => (address_index.node_addresses())
                .filter(|(_, nodes)| any_matches(nodes, selector))
                .for_each(|(ip, _)| visit(ip)),
            Self::Gateways(block) => (address_index.node_addresses())
                .filter(|(ip, nodes)| is_gateway_into(block, *ip, nodes))
                .for_each(|(ip, _)| visit(ip)),
            Self::Known => {
                let all = PodSelector::default();
                let pods = address_index
                    .select(&all)
                    .flat_map(|(_, addresses)| addresses.iter().copied());
                pods.chain(address_index.node_addresses().map(|(ip, _)| ip))
                    .for_each(visit);
            }
        }
    }
}

fn any_matches(nodes: &[Arc<Node>], selector: &Selector) -> bool {
    nodes.iter().any(|node| selector.matches(&node.labels))
}

/// `nodes` are those that hold `ip`.
fn is_gateway_into(block: &Block, ip: IpAddr, nodes: &[Arc<Node>]) -> bool {
    let stands_for = |node: &Arc<Node>| {
        (node.primary_ip(Family::of(ip))).is_some_and(|primary| block.contains(primary))
            && node.gateways().any(|gateway| gateway == ip)
    };
    nodes.iter().any(stands_for) && !block.contains(ip)
}

#[derive(Default)]
pub struct Sets {
    ids: HashMap<Arc<Definition>, SetId>,
    definitions: HashMap<SetId, Arc<Definition>>,
    /// Terms by index key, so that an address is tested only against those that it may match.
    index: HashMap<IndexKey, Vec<(SetId, u32)>>,
    /// For the sets whose size was asked.
    sizes: HashMap<SetId, usize>,
    created: Vec<SetId>,
    next_id: u64,
}

impl Sets {
    pub fn follows_addresses(&self) -> bool {
        !self.index.is_empty()
    }

    pub fn definition(&self, id: SetId) -> Option<&Definition> {
        self.definitions.get(&id).map(|definition| &**definition)
    }

    pub fn names(&self, id: SetId) -> Option<&[DomainName]> {
        match self.definition(id)? {
            Definition::Names(names) => Some(names),
            _ => None,
        }
    }

    pub fn id_of(&mut self, definition: Definition) -> SetId {
        if let Some(&id) = self.ids.get(&definition) {
            return id;
        }
        let id = SetId(self.next_id);
        self.next_id += 1;
        for (position, term) in (0..).zip(terms(&definition)) {
            for key in term.index_keys() {
                self.index.entry(key).or_default().push((id, position));
            }
        }
        let definition = Arc::new(definition);
        self.ids.insert(definition.clone(), id);
        self.definitions.insert(id, definition);
        self.created.push(id);
        id
    }

    pub fn take_created(&mut self) -> Vec<SetId> {
        let mut created = std::mem::take(&mut self.created);
        created.retain(|id| self.definitions.contains_key(id));
        created
    }

    /// Drops the sets that are not in `used`, and returns them.
    pub fn retain(&mut self, used: &HashSet<SetId>) -> Vec<SetId> {
        let unused = Vec::from_iter(self.definitions.extract_if(|id, _| !used.contains(id)));
        for (id, definition) in &unused {
            self.ids.remove(definition);
            self.sizes.remove(id);
            for key in terms(definition).iter().flat_map(Term::index_keys) {
                remove_from(&mut self.index, key, |(set, _)| set == id);
            }
        }
        unused.into_iter().map(|(id, _)| id).collect()
    }

    /// A set's entries, of which the longest prefix decides.
    pub fn entries(&self, id: SetId, address_index: &AddressIndex) -> Vec<(IpNet, Membership)> {
        let terms = match self.definition(id) {
            Some(Definition::Terms(terms)) => terms,
            Some(Definition::Blocks(blocks)) => return blocks::union(blocks),
            Some(Definition::Names(_)) | None => return Vec::new(),
        };
        let mut entries = Vec::new();
        for_each_member(terms, address_index, |ip, position| {
            entries.push((ip.into(), Some(position)));
        });
        entries.sort_unstable();
        entries.dedup_by_key(|(prefix, _)| *prefix);
        entries
    }

    /// What the set's entries would say of an address with this owner.
    pub fn membership(&self, id: SetId, ip: IpAddr, owner: &AddressOwner) -> Membership {
        let position = match self.definition(id)? {
            Definition::Terms(terms) => terms.iter().position(|term| term.contains(ip, owner)),
            Definition::Blocks(blocks) => blocks.iter().position(|block| block.contains(ip)),
            Definition::Names(_) => None,
        };
        position.map(|it| it as u32)
    }

    /// How many entries a set has.
    pub fn size(&mut self, id: SetId, address_index: &AddressIndex) -> usize {
        if let Some(&size) = self.sizes.get(&id) {
            return size;
        }
        let mut size = 0;
        match self.definition(id) {
            Some(Definition::Terms(terms)) => {
                for_each_member(terms, address_index, |_, _| size += 1)
            }
            Some(Definition::Names(names)) => size = names.len(),
            _ => size = self.entries(id, address_index).len(),
        }
        self.sizes.insert(id, size);
        size
    }

    pub fn member_changes(
        &mut self,
        address: IpAddr,
        old: &AddressOwner,
        new: &AddressOwner,
    ) -> Vec<MemberChange> {
        let (old, new) = (self.containing(address, old), self.containing(address, new));
        for (sets, change) in [(&new, 1), (&old, -1)] {
            for &set in sets.keys() {
                (self.sizes.entry(set))
                    .and_modify(|size| *size = size.saturating_add_signed(change));
            }
        }
        let left = old.keys().filter(|set| !new.contains_key(set));
        let joined = new
            .iter()
            .filter(|&(set, position)| old.get(set) != Some(position));
        (left.chain(joined.map(|(set, _)| set)))
            .map(|&set| MemberChange {
                set,
                address,
                membership: new.get(&set).copied(),
            })
            .collect()
    }

    fn containing(&self, ip: IpAddr, owner: &AddressOwner) -> BTreeMap<SetId, u32> {
        let labels = owner.pod.iter().flat_map(|(pod, namespace)| {
            let own = pod.labels.labels().iter().cloned().map(IndexKey::Pod);
            own.chain(
                namespace
                    .labels
                    .labels()
                    .iter()
                    .cloned()
                    .map(IndexKey::Namespace),
            )
        });
        let candidates = labels
            .chain([IndexKey::None])
            .chain((!owner.nodes.is_empty()).then_some(IndexKey::Node))
            .filter_map(|key| self.index.get(&key));
        let mut containing = BTreeMap::new();
        for &(set, position) in candidates.flatten() {
            let term = self
                .definition(set)
                .and_then(|it| terms(it).get(position as usize));
            if term.is_some_and(|term| term.contains(ip, owner)) {
                let first = containing.entry(set).or_insert(position);
                *first = position.min(*first);
            }
        }
        containing
    }
}

/// Visits each address with the first term that holds it.
fn for_each_member(
    terms: &[Term],
    address_index: &AddressIndex,
    mut visit: impl FnMut(IpAddr, u32),
) {
    let mut seen = HashSet::new();
    for (position, term) in (0..).zip(terms) {
        term.for_each_address(address_index, &mut |ip| {
            if terms.len() == 1 || seen.insert(ip) {
                visit(ip, position);
            }
        });
    }
}

fn terms(definition: &Definition) -> &[Term] {
    match definition {
        Definition::Terms(terms) => terms,
        Definition::Blocks(_) | Definition::Names(_) => &[],
    }
}
