//! Finds the affected objects through the API server. This covers every node, but ignores flags.

use fairlead_model::address::Family;
use fairlead_model::objects::{
    Algorithm, Direction, Kind, Node, Object, Policy, PolicyAction, PolicyPeer, PolicyRule,
    Service, Tier, TrafficPolicy,
};

use super::changes::{Change, Changes};

pub const KINDS: &[Kind] = &[
    Kind::Service,
    Kind::Node,
    Kind::Namespace,
    Kind::NetworkPolicy,
    Kind::ClusterNetworkPolicy,
    Kind::AdminNetworkPolicy,
    Kind::BaselineAdminNetworkPolicy,
];

pub fn changes(all: &[Object]) -> Changes {
    let (mut nodes, mut cluster_denials) = (Vec::<&Node>::new(), Vec::<&Policy>::new());
    for object in all {
        match object {
            Object::Node(node) => nodes.push(node),
            Object::Policy(policy) if policy.tier != Tier::NetworkPolicy => {
                let denies = rules(policy).any(|rule| rule.action == PolicyAction::Deny);
                cluster_denials.extend(denies.then_some(&**policy));
            }
            _ => {}
        }
    }
    let mut changes = Changes::default();
    for object in all {
        match object {
            Object::Service(service) if service.not_proxied.is_none() => {
                note_service(service, &mut changes);
            }
            Object::Namespace(namespace) => {
                let selects = |it: &&Policy| it.subject.namespaces.matches(&namespace.labels);
                let applies = namespace.audit && cluster_denials.iter().any(selects);
                changes.note(Change::Audit, applies, object.key());
            }
            Object::Policy(policy) => {
                let mut peers = rules(policy).flat_map(|rule| &rule.peers);
                let applies = peers.any(|peer| nodes.iter().any(|node| gains_gateway(peer, node)));
                changes.note(Change::NodeAddress, applies, &policy.id);
                changes.note(Change::Denial, policy.denies_pods(), &policy.id);
            }
            _ => {}
        }
    }
    changes
}

fn note_service(service: &Service, changes: &mut Changes) {
    let has_external_ips = !service.external_ips.is_empty();
    changes.note(Change::ExternalIps, has_external_ips, &service.key);
    let is_exposed = has_external_ips
        || !service.load_balancer_ips.is_empty()
        || service.ports.iter().any(|port| port.node_port.is_some());
    let has_snat = is_exposed && service.external_policy == TrafficPolicy::Cluster;
    changes.note(Change::PodSource, has_snat, &service.key);
    let is_maglev = service.algorithm == Some(Algorithm::Maglev);
    changes.note(Change::Maglev, is_maglev, &service.key);
}

fn rules(policy: &Policy) -> impl Iterator<Item = &PolicyRule> {
    (Direction::BOTH.into_iter()).flat_map(|direction| policy.rules(direction).unwrap_or_default())
}

fn gains_gateway(peer: &PolicyPeer, node: &Node) -> bool {
    node.gateways().any(|gateway| match peer {
        PolicyPeer::Nodes(selector) => selector.matches(&node.labels),
        PolicyPeer::Block(block) => {
            let primary = node.primary_ip(Family::of(gateway));
            primary.is_some_and(|ip| block.contains(ip)) && !block.contains(gateway)
        }
        PolicyPeer::Anyone | PolicyPeer::Pods(_) | PolicyPeer::DomainName(_) => false,
    })
}
