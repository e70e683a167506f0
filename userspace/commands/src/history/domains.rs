//! The ClusterNetworkPolicy that `policy suggest` adds for a workload's domain names, which a
//! NetworkPolicy cannot hold.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::selectors::Labels;
use super::suggest::Port;

/// The CRD's limit for one peer.
const MAX_NAMES: usize = 25;
/// So that every other cluster policy's denials come first.
const LAST_PRIORITY: u16 = 1000;

pub(super) fn policy(
    namespace: &str,
    name: &str,
    pods: &Labels,
    domains: BTreeMap<String, BTreeSet<Port>>,
) -> Option<Value> {
    let mut by_ports = BTreeMap::<_, Vec<_>>::new();
    for (domain, ports) in domains {
        by_ports.entry(ports).or_default().push(domain);
    }
    let rules = Vec::from_iter(by_ports.into_iter().map(|(ports, domains)| {
        let port = |it: Port| json!({it.protocol.to_lowercase(): {"destinationPort": {"number": it.port}}});
        json!({
            "action": "Accept",
            "to": Vec::from_iter(domains.chunks(MAX_NAMES).map(|it| json!({"domainNames": it}))),
            "protocols": Vec::from_iter(ports.into_iter().map(port)),
        })
    }));
    let subject = json!({"pods": {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "podSelector": {"matchLabels": pods},
    }});
    (!rules.is_empty()).then(|| {
        json!({
            "apiVersion": "policy.networking.k8s.io/v1alpha2",
            "kind": "ClusterNetworkPolicy",
            "metadata": {"name": format!("{namespace}.{name:.180}")},
            "spec": {"tier": "Admin", "priority": LAST_PRIORITY, "subject": subject, "egress": rules},
        })
    })
}
