//! The ClusterNetworkPolicy that `policy suggest` adds for a workload's domain names, which a
//! NetworkPolicy cannot hold.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::selectors::Labels;
use super::suggest::Port;

/// The CRD's limit for each list.
const MAX_ITEMS: usize = 25;
/// So that every other cluster policy's denials come first.
const LAST_PRIORITY: u16 = 1000;

pub(super) fn policies(
    namespace: &str,
    name: &str,
    pods: &Labels,
    domains: BTreeMap<String, BTreeSet<Port>>,
) -> Vec<Value> {
    let mut by_ports = BTreeMap::<_, Vec<_>>::new();
    for (domain, ports) in domains {
        by_ports.entry(ports).or_default().push(domain);
    }
    let mut rules = Vec::new();
    for (ports, domains) in by_ports {
        let port = |it: Port| json!({it.protocol.to_lowercase(): {"destinationPort": {"number": it.port}}});
        let ports = Vec::from_iter(ports.into_iter().map(port));
        let peers = Vec::from_iter(
            domains
                .chunks(MAX_ITEMS)
                .map(|it| json!({"domainNames": it})),
        );
        for to in peers.chunks(MAX_ITEMS) {
            let rule = |protocols| json!({"action": "Accept", "to": to, "protocols": protocols});
            rules.extend(ports.chunks(MAX_ITEMS).map(rule));
        }
    }
    let subject = json!({"pods": {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "podSelector": {"matchLabels": pods},
    }});
    let policy = |(number, rules): (usize, &[Value])| {
        json!({
            "apiVersion": "policy.networking.k8s.io/v1alpha2",
            "kind": "ClusterNetworkPolicy",
            "metadata": {"name": format!("{namespace}.{name}.{number}")},
            "spec": {"tier": "Admin", "priority": LAST_PRIORITY, "subject": subject, "egress": rules},
        })
    };
    (1..).zip(rules.chunks(MAX_ITEMS)).map(policy).collect()
}

#[test]
fn no_list_is_longer_than_the_crd_allows() {
    let port = |port| Port {
        port,
        protocol: "TCP".into(),
    };
    let domains = (1..=30).map(|last| (format!("{last}.a.io"), (1..=last).map(port).collect()));
    let policies = policies("shop", "web", &Labels::new(), domains.collect());
    let rules = Vec::from_iter(
        policies
            .iter()
            .map(|it| it["spec"]["egress"].as_array().unwrap()),
    );
    assert_eq!([rules[0].len(), rules[1].len()], [25, 10]);
    assert!(
        rules[1]
            .iter()
            .all(|it| it["protocols"].as_array().unwrap().len() <= 25)
    );
}
