//! Says in words why a policy's selectors do not match. It decides nothing.

use super::address_index::{AddressIndex, AddressOwner};
use super::dry_run::PolicyQuery;
use super::named_ports;
use crate::objects::{Direction, PodSelector, Policy, PolicyPeer, PolicyPort};

/// A line for each rule of a policy that has not admitted the connection. `peer` is the end that
/// the rules select.
pub fn describe(
    policy: &Policy,
    direction: Direction,
    query: &PolicyQuery,
    peer: &AddressOwner,
) -> Vec<String> {
    let (id, rules) = (&policy.id, policy.rules(direction).unwrap_or_default());
    if rules.is_empty() {
        return vec![format!("{id} has no {direction} rules")];
    }
    let role = match direction {
        Direction::Ingress => "client",
        Direction::Egress => "server",
    };
    let ip = query.ends(direction).1.ip;
    let peer_mismatch = |wanted: &PolicyPeer| match (wanted, &peer.pod) {
        (PolicyPeer::Pods(PodSelector { namespaces, .. }), Some((_, namespace)))
            if !namespaces.matches(&namespace.labels) =>
        {
            let labels = &namespace.labels;
            Some(format!(
                "the namespace selector [{namespaces}] does not match the {role}'s [{labels}]"
            ))
        }
        (PolicyPeer::Pods(PodSelector { pods, .. }), Some((pod, _))) => {
            let labels = &pod.labels;
            (!pods.matches(labels)).then(|| {
                format!("the pod selector [{pods}] does not match the {role}'s [{labels}]")
            })
        }
        (PolicyPeer::Pods(selector), None) => {
            Some(format!("it admits {selector}, and {ip} is no known pod"))
        }
        (PolicyPeer::Block(block), _) => {
            (!block.contains(ip)).then(|| format!("{block} does not hold {ip}"))
        }
        _ => None,
    };
    let has_port = |port: &PolicyPort| match port {
        PolicyPort::Range(range) => range.contains(query.protocol, query.port),
        PolicyPort::Named(name) => (query.server.pod.iter())
            .flat_map(|pod| named_ports::resolve(name, pod))
            .any(|it| (it.protocol, it.number) == (query.protocol, query.port)),
    };
    let lines = rules.iter().enumerate().map(|(index, rule)| {
        let peers = Option::<Vec<_>>::from_iter(rule.peers.iter().map(peer_mismatch));
        let mut causes = peers.unwrap_or_default();
        if !rule.ports.iter().any(has_port) {
            let ports = Vec::from_iter(rule.ports.iter().map(ToString::to_string));
            causes.push(format!("its ports are only [{}]", ports.join(", ")));
        }
        if causes.is_empty() {
            causes.push("it has no valid peer".into());
        }
        format!("{id}, {direction}[{index}]: {}", causes.join("; "))
    });
    lines.collect()
}

/// A line for each selector of the policy that matches no pod in the cluster.
pub fn empty_selectors(policy: &Policy, index: &AddressIndex) -> Vec<String> {
    /// One that matches nothing is tried on every set of labels.
    const MAX_CHECKED: usize = 64;
    let mut checked = 0;
    let mut is_empty = |selector| {
        checked += 1;
        checked <= MAX_CHECKED && index.select(selector).next().is_none()
    };
    let mut lines = Vec::new();
    if is_empty(&policy.subject) {
        lines.push(format!("it applies to {}: there are none", policy.subject));
    }
    for direction in Direction::BOTH {
        for (position, rule) in policy.rules(direction).into_iter().flatten().enumerate() {
            lines.extend(rule.peers.iter().filter_map(|peer| match peer {
                PolicyPeer::Pods(selector) if is_empty(selector) => Some(format!(
                    "{direction}[{position}] selects {selector}: there are none"
                )),
                _ => None,
            }));
        }
    }
    lines
}
