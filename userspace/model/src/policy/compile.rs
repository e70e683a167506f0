//! From the policies that select a pod to its list of rules for one direction.

use fairlead_abi::Protocol;

use super::address_index::AddressIndex;
use super::layout::{LEAVE_TIER, Layout, PeerGroup, RuleGroup};
use super::list::{Peers, Reason, RuleId, RuleList, StepAction};
use super::named_ports::{self, Lookup, NamedPorts};
use super::sets::{Sets, Term};
use crate::objects::{
    Direction, NamedPort, PodAttributes, PodSelector, Policy, PolicyAction, PolicyPeer, PolicyPort,
    PolicyRule, PortName, PortRange, Tier,
};

/// Up to this many consecutive rules of a cluster tier keep their order, so that a verdict names
/// the first that matches. More are merged, and it names one of those that match.
const MAX_ORDERED_RULES: usize = 8;

/// Each pair of a peer and a port takes memory, and one small object can hold millions.
pub const MAX_PAIRS: usize = 100_000;

pub struct Compiler<'a> {
    pub pod: &'a PodAttributes,
    pub direction: Direction,
    /// What NetworkPolicy denies is reported and let through.
    pub audit: bool,
    pub address_index: &'a AddressIndex,
    pub named_ports: &'a mut NamedPorts,
    /// Collects the lookups that the list depends on.
    pub lookups: &'a mut Vec<Lookup>,
}

impl Compiler<'_> {
    /// `selecting` is in the order of evaluation. None if no policy has rules for this direction.
    pub fn compile(mut self, selecting: &[&Policy], sets: &mut Sets) -> Option<RuleList> {
        let direction = self.direction;
        let of_tier = |tier| {
            let policies = selecting.iter().copied();
            Vec::from_iter(policies.filter(|it| it.tier == tier && it.rules(direction).is_some()))
        };
        let ids = |policies: &[&Policy]| Vec::from_iter(policies.iter().map(|it| it.id.clone()));
        let (admin, isolating) = (of_tier(Tier::Admin), of_tier(Tier::NetworkPolicy));
        let is_isolated = !isolating.is_empty();
        let mut baseline = of_tier(Tier::Baseline);
        if is_isolated && !self.audit {
            baseline.clear();
        }
        let all = [&admin[..], &isolating, &baseline].concat();
        if all.is_empty() {
            return None;
        }
        let mut layout = Layout::new(sets, ids(&all));
        let rules = all.iter().filter_map(|it| it.rules(direction));
        let pairs = rules
            .flatten()
            .map(|rule| rule.peers.len() * rule.ports.len());
        if pairs.sum::<usize>() > MAX_PAIRS {
            return Some(layout.finish(StepAction::Deny, Reason::NotProgrammed));
        }
        self.tier(&admin, StepAction::Allow, &mut layout);
        if !is_isolated {
            self.tier(&baseline, StepAction::Allow, &mut layout);
            return Some(layout.finish(StepAction::Allow, Reason::NotIsolated));
        }
        self.tier(&isolating, StepAction::Allow, &mut layout);
        layout.always(Peers::Itself, StepAction::Allow, Reason::Itself);
        // What audit lets through must still pass the baseline, and is reported if it does.
        self.tier(&baseline, LEAVE_TIER, &mut layout);
        let denial = if self.audit {
            StepAction::Audit
        } else {
            StepAction::Deny
        };
        Some(layout.finish(denial, Reason::Isolated(ids(&isolating))))
    }

    fn tier(&mut self, policies: &[&Policy], on_accept: StepAction, layout: &mut Layout<'_>) {
        let direction = self.direction;
        let rules = Vec::from_iter(policies.iter().flat_map(|policy| {
            let rules = policy
                .rules(direction)
                .unwrap_or_default()
                .iter()
                .enumerate();
            rules.map(move |(index, rule)| {
                let (policy, name) = (policy.id.clone(), rule.name.clone());
                (
                    RuleId {
                        policy,
                        direction,
                        index,
                        name,
                    },
                    rule,
                )
            })
        }));
        let is_ordered = policies
            .iter()
            .any(|policy| policy.tier != Tier::NetworkPolicy);
        for same_action in rules.chunk_by(|(_, one), (_, other)| one.action == other.action) {
            let then = match same_action[0].1.action {
                PolicyAction::Accept => on_accept,
                PolicyAction::Deny => StepAction::Deny,
                PolicyAction::Pass => LEAVE_TIER,
            };
            let chunk_size = if is_ordered && same_action.len() <= MAX_ORDERED_RULES {
                1
            } else {
                same_action.len()
            };
            for merged in same_action.chunks(chunk_size) {
                let mut run = RuleGroup::new();
                merged
                    .iter()
                    .for_each(|(id, rule)| self.add(id, rule, &mut run));
                layout.run(run, then);
            }
        }
        layout.end_tier();
    }

    fn add(&mut self, id: &RuleId, rule: &PolicyRule, run: &mut RuleGroup) {
        for port in &rule.ports {
            let ranges = match port {
                PolicyPort::Range(range) => vec![*range],
                PolicyPort::Named(name) if self.direction == Direction::Ingress => {
                    named_ports::resolve(name, self.pod).map(only).collect()
                }
                PolicyPort::Named(name) => {
                    self.add_peers_port(id, rule, name, run);
                    continue;
                }
            };
            for range in ranges {
                for peer in &rule.peers {
                    add_peer(run.entry(range).or_default(), id, rule.action, peer);
                }
            }
        }
    }

    /// The name may stand for another number in each destination pod.
    fn add_peers_port(
        &mut self,
        id: &RuleId,
        rule: &PolicyRule,
        name: &PortName,
        run: &mut RuleGroup,
    ) {
        for peer in &rule.peers {
            let (selector, within) = match peer {
                PolicyPeer::Pods(selector) => (selector.clone(), None),
                PolicyPeer::Anyone => (PodSelector::default(), None),
                PolicyPeer::Block(block) => (PodSelector::default(), Some(block)),
                PolicyPeer::Nodes(_) | PolicyPeer::DomainName(_) => continue,
            };
            let lookup = (selector, name.clone());
            for port in self.named_ports.ports(&lookup, self.address_index) {
                let terms = &mut run.entry(only(&port)).or_default().terms;
                let (selector, within) = (lookup.0.clone(), within.cloned());
                let term = Term::Pods {
                    selector,
                    serving: Some(port),
                    within,
                };
                terms
                    .entry(term)
                    .or_insert_with(|| Reason::Rule(id.clone()));
            }
            self.lookups.push(lookup);
            if rule.action == PolicyAction::Deny {
                for protocol in [Protocol::TCP, Protocol::UDP, Protocol::SCTP] {
                    let group = run.entry(PortRange::all_of(protocol)).or_default();
                    group
                        .unknown
                        .get_or_insert_with(|| Reason::UnknownPeer(id.clone()));
                }
            }
        }
    }
}

fn add_peer(group: &mut PeerGroup, id: &RuleId, action: PolicyAction, peer: &PolicyPeer) {
    let reason = || Reason::Rule(id.clone());
    match peer {
        PolicyPeer::Anyone => group.anyone.get_or_insert_with(reason),
        PolicyPeer::Block(block) => group.blocks.entry(block.clone()).or_insert_with(reason),
        PolicyPeer::DomainName(name) => (group.names.entry(name.clone()))
            .or_insert_with(|| Reason::DomainName(id.clone(), name.clone())),
        PolicyPeer::Nodes(nodes) => group
            .terms
            .entry(Term::Nodes(nodes.clone()))
            .or_insert_with(reason),
        PolicyPeer::Pods(selector) => {
            if action == PolicyAction::Deny {
                group
                    .unknown
                    .get_or_insert_with(|| Reason::UnknownPeer(id.clone()));
            }
            let term = Term::Pods {
                selector: selector.clone(),
                serving: None,
                within: None,
            };
            group.terms.entry(term).or_insert_with(reason)
        }
    };
}

fn only(port: &NamedPort) -> PortRange {
    PortRange {
        protocol: port.protocol,
        first: port.number,
        last: port.number,
    }
}
