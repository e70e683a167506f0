//! Evaluates policy for any connection, with no kernel. It compiles the rule lists that an agent
//! would write, and walks them as the programs do.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, Ipv6Addr};

use fairlead_abi::{LocalFlags, Protocol};
use ipnet::{IpAdd, IpNet};

use super::address_index::AddressOwner;
use super::blocks::Membership;
use super::list::{Enforcement, Peers, Reason, StepAction};
use super::mismatch;
use super::named_ports::NamedPorts;
use super::policies::Policies;
use crate::objects::{Direction, DomainName, Object, PolicyPeer, Profile};

/// One end of a connection. The pod need not exist any more.
#[derive(Clone, Debug)]
pub struct Party {
    pub ip: IpAddr,
    pub pod: Option<Profile>,
    /// Names, or wildcards for a name, for which the client got this address.
    pub names: Vec<DomainName>,
}

impl Party {
    pub const fn new(ip: IpAddr, pod: Option<Profile>) -> Self {
        Self {
            ip,
            pod,
            names: Vec::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct PolicyQuery {
    pub client: Party,
    pub server: Party,
    pub protocol: Protocol,
    pub port: u16,
}

impl PolicyQuery {
    /// The end whose rules apply in this direction, and its peer.
    pub(super) fn ends(&self, direction: Direction) -> (&Party, &Party) {
        match direction {
            Direction::Egress => (&self.client, &self.server),
            Direction::Ingress => (&self.server, &self.client),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prediction {
    pub allowed: bool,
    /// The denial would only be reported, if that node is set up like this one.
    pub audited: bool,
    pub reason: Reason,
}

/// A copy of the policies, namespaces and nodes. Changes to it are not enforced.
pub struct DryRun {
    model: Policies,
    compiled: HashMap<Profile, Enforcement>,
    /// The servers whose named ports the lists know.
    servers: HashSet<Profile>,
}

impl Policies {
    pub fn dry_run(&self) -> DryRun {
        let mut model = Self::new(self.config);
        model.policies = self.policies.clone();
        model.address_index = self.address_index.without_pods();
        DryRun {
            model,
            compiled: HashMap::new(),
            servers: HashSet::new(),
        }
    }

    /// The end of a connection that has this address now.
    pub fn party(&self, ip: IpAddr) -> Party {
        let pod = self.address_index.owner(ip).pod.map(|(pod, _)| pod);
        Party::new(ip, pod)
    }
}

impl DryRun {
    pub fn apply(&mut self, object: Object) {
        self.model.apply(object);
        self.forget_lists();
    }

    /// An address of each range in which all `ipBlock`s agree.
    pub fn block_bounds(&self) -> BTreeSet<IpAddr> {
        let rules = (self.model.policies())
            .flat_map(|policy| Direction::BOTH.map(|direction| policy.rules(direction)));
        let peers = rules.flatten().flatten().flat_map(|rule| &rule.peers);
        let blocks = peers.filter_map(|peer| match peer {
            PolicyPeer::Block(block) => Some([&block.cidr].into_iter().chain(&block.except)),
            _ => None,
        });
        let after = |range: &IpNet| match range.broadcast() {
            IpAddr::V4(last) => IpAddr::V4(last.saturating_add(1)),
            IpAddr::V6(last) => IpAddr::V6(last.saturating_add(1)),
        };
        (blocks
            .flatten()
            .flat_map(|range| [range.network(), after(range)]))
        .collect()
    }

    /// The domain names in rules.
    pub fn domain_names(&self) -> BTreeSet<&DomainName> {
        let rules = (self.model.policies()).flat_map(|policy| policy.egress.iter().flatten());
        let names = rules
            .flat_map(|rule| &rule.peers)
            .filter_map(|peer| match peer {
                PolicyPeer::DomainName(name) => Some(name),
                _ => None,
            });
        names.collect()
    }

    fn forget_lists(&mut self) {
        self.compiled.clear();
        self.model.named_ports = NamedPorts::default();
    }

    /// The verdict of the client's egress rules or the server's ingress rules. None if that end is
    /// no pod.
    pub fn predict(&mut self, direction: Direction, query: &PolicyQuery) -> Option<Prediction> {
        let (own, peer) = query.ends(direction);
        let pod = own.pod.as_ref()?;
        self.learn_ports(&query.server);
        let model = &mut self.model;
        let enforcement = (self.compiled.entry(pod.clone()))
            .or_insert_with(|| model.compile(&pod.namespace, Some(pod)).0);
        let audits = enforcement.flags.has(LocalFlags::AUDIT);
        let list = match direction {
            Direction::Ingress => enforcement.ingress.clone(),
            Direction::Egress => enforcement.egress.clone(),
        };
        let verdict = |allowed: bool, audited, reason: &Reason| Prediction {
            allowed,
            audited: !allowed && audited,
            reason: reason.clone(),
        };
        let Some(list) = list else {
            return Some(verdict(true, false, &Reason::NotIsolated));
        };
        let (owner, mut index) = (self.owner(peer), 0);
        loop {
            let step = list.steps.get(index)?;
            index += 1;
            let member = (step.ports.contains(query.protocol, query.port))
                .then(|| self.membership(step.peers, own, peer, &owner));
            let Some(position) = member.flatten() else {
                continue;
            };
            let reason = || list.reasons.get((step.reason + position) as usize);
            return Some(match step.then {
                StepAction::Allow => verdict(true, false, reason()?),
                StepAction::Deny => verdict(false, audits, reason()?),
                StepAction::Audit => verdict(false, true, reason()?),
                StepAction::Jump(next) => {
                    index = next as usize;
                    continue;
                }
            });
        }
    }

    /// For a connection that no NetworkPolicy admits: what keeps each of their rules from matching.
    pub fn mismatches(&mut self, direction: Direction, query: &PolicyQuery) -> Vec<String> {
        let Some(Reason::Isolated(ids)) = self.predict(direction, query).map(|it| it.reason) else {
            return Vec::new();
        };
        let owner = self.owner(query.ends(direction).1);
        let policies = ids.iter().filter_map(|id| self.model.policy(id));
        (policies.flat_map(|policy| mismatch::describe(policy, direction, query, &owner))).collect()
    }

    /// An egress rule's named port is looked up among the pods in the index.
    fn learn_ports(&mut self, server: &Party) {
        let has_ports = |pod: &&Profile| !pod.ports.is_empty();
        if let Some(pod) = server.pod.as_ref().filter(has_ports)
            && self.servers.insert(pod.clone())
        {
            // An address of the discard prefix, which no party has.
            let unused = Ipv6Addr::from_bits(0x100 << 112 | self.servers.len() as u128);
            (self.model.address_index).set_local(unused.into(), Some(pod.clone()));
            if !self.model.named_ports.is_empty() {
                self.forget_lists();
            }
        }
    }

    fn owner(&self, party: &Party) -> AddressOwner {
        let index = &self.model.address_index;
        let with_namespace = |pod: &Profile| Some((pod.clone(), index.namespace(&pod.namespace)?));
        AddressOwner {
            pod: party.pod.as_ref().and_then(with_namespace),
            nodes: index.owner(party.ip).nodes,
        }
    }

    fn membership(
        &self,
        peers: Peers,
        own: &Party,
        peer: &Party,
        owner: &AddressOwner,
    ) -> Membership {
        let in_set = |set| self.model.sets.membership(set, peer.ip, owner);
        match peers {
            Peers::Anyone => Some(0),
            Peers::Itself => (own.ip == peer.ip).then_some(0),
            Peers::In(set) => in_set(set),
            Peers::Names(set) => {
                let is_it = |name: &DomainName| peer.names.iter().any(|it| name.covers(it));
                (self.model.sets.names(set)?.iter().position(is_it)).map(|it| it as u32)
            }
            Peers::Unknown(set) => {
                let is_unknown = in_set(set).is_none();
                (is_unknown && self.model.address_index.node_of(peer.ip).is_some()).then_some(0)
            }
        }
    }
}
