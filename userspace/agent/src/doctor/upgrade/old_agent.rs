//! Finds the affected objects by querying a running agent of release 0.1.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use fairlead_abi::FamilyAddresses;
use fairlead_api::{
    Client, FrontendKind, Handling, PodInfo, PolicyInfo, Request, Response, RuleInfo, ServiceInfo,
};
use fairlead_kernel::Maps;
use fairlead_model::objects::Block;
use fairlead_model::services::{max_backends, max_source_ranges};

use super::changes::{Change, Changes};
use crate::doctor::target::Target;

pub fn changes(target: &Target) -> Result<Changes> {
    let agent = Client::new(fairlead_api::socket_path(&target.state_dir))
        .with_timeout(Duration::from_secs(15));
    let mut listings = Vec::new();
    for request in [
        Request::ListServices { namespace: None },
        Request::ListPolicies { namespace: None },
        Request::ListPods { namespace: None },
    ] {
        for response in agent.stream(&request)? {
            listings.push(response?);
        }
    }
    let settings = Maps::pinned_settings(&target.bpffs)?;
    let ips = |both: FamilyAddresses| [both.v4.ip(), both.v6.ip()];
    let pairs = (settings.iter()).flat_map(|it| ips(it.node).into_iter().zip(ips(it.gateway)));
    Ok(changes_in(&listings, &Vec::from_iter(pairs)))
}

/// Policies come before pods. `addresses` pairs this node's primary addresses with its gateways:
/// it stands for the other nodes, which the listings do not show.
fn changes_in(listings: &[Response], addresses: &[(IpAddr, IpAddr)]) -> Changes {
    let mut changes = Changes::default();
    let mut cluster_denials = Vec::new();
    for response in listings {
        match response {
            Response::Service(service) => note_service(service, &mut changes),
            Response::Policy(policy) => {
                note_policy(policy, addresses, &mut changes);
                cluster_denials.extend(denials(policy).next().map(|_| &**policy));
            }
            Response::Pod(pod) => {
                let applies = pod.audit && cluster_denials.iter().any(|it| may_select(it, pod));
                changes.note(Change::Audit, applies, &pod.namespace);
            }
            _ => {}
        }
    }
    changes
}

fn note_service(service: &ServiceInfo, changes: &mut Changes) {
    let name = format!("{}/{}", service.namespace, service.name);
    changes.note(Change::Maglev, service.algorithm == "maglev", &name);
    let count = service.ports.len();
    for port in &service.ports {
        let has_members = port.protocol == "UDP" || service.affinity_seconds.is_some();
        let is_over = port.cluster_backends.len() > max_backends(count, has_members);
        changes.note(Change::Quota, is_over, &name);
        for frontend in &port.frontends {
            let is_external = frontend.kind == FrontendKind::ExternalIP;
            changes.note(Change::ExternalIps, is_external, &name);
            let has_snat = matches!(frontend.from_pod, Handling::Forward { snat: true, .. });
            changes.note(Change::PodSource, has_snat, &name);
            let is_over = frontend.source_ranges.len() > max_source_ranges(count);
            changes.note(Change::Quota, is_over, &name);
        }
    }
}

fn note_policy(policy: &PolicyInfo, addresses: &[(IpAddr, IpAddr)], changes: &mut Changes) {
    let name = match policy.namespace.as_str() {
        "" => format!("{} {}", policy.kind, policy.name),
        namespace => format!("{} {namespace}/{}", policy.kind, policy.name),
    };
    let names = |peer: &str, kind: &str| peer.trim_start_matches("all ").starts_with(kind);
    let mut denied = denials(policy).flat_map(|rule| &rule.peers);
    changes.note(Change::Denial, denied.any(|it| names(it, "pods")), &name);
    let gains_gateway = |block: Block| {
        let mut pairs = addresses.iter().copied();
        pairs.any(|(primary, gateway)| block.contains(primary) && !block.contains(gateway))
    };
    let mut peers = rules(policy).flat_map(|rule| &rule.peers);
    let applies = peers.any(|it| names(it, "nodes") || block(it).is_some_and(gains_gateway));
    changes.note(
        Change::NodeAddress,
        applies && !policy.pods.is_empty(),
        &name,
    );
}

fn rules(policy: &PolicyInfo) -> impl Iterator<Item = &RuleInfo> {
    policy.ingress.iter().chain(&policy.egress).flatten()
}

fn denials(policy: &PolicyInfo) -> impl Iterator<Item = &RuleInfo> {
    rules(policy).filter(|rule| rule.action == "Deny")
}

/// A Baseline policy does not list the pods that a NetworkPolicy isolates.
fn may_select(policy: &PolicyInfo, pod: &PodInfo) -> bool {
    policy.tier == "Baseline" || (policy.pods).contains(&format!("{}/{}", pod.namespace, pod.name))
}

/// Reads `CIDR except CIDR ...`.
fn block(text: &str) -> Option<Block> {
    let mut ranges = text.split(" except ").map(|range| range.parse().ok());
    Some(Block {
        cidr: ranges.next()??,
        except: ranges.collect::<Option<_>>()?,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_listings_name_what_will_change() {
        let service = |name, algorithm, kind, snat| {
            let forward = json!({"verdict": "forward", "backends": "cluster", "snat": snat});
            let frontend = json!({
                "kind": kind, "address": "192.0.2.1", "port": 80, "sourceRanges": [],
                "fromPod": forward, "fromNode": forward, "fromOutside": forward,
            });
            json!({"service": {
                "namespace": "a", "name": name, "algorithm": algorithm,
                "ports": [{"frontends": [frontend]}],
            }})
        };
        let policy = |name, action, peer| {
            json!({"policy": {
                "kind": "ClusterNetworkPolicy", "name": name, "tier": "Admin", "pods": ["a/p"],
                "ingress": [{"action": action, "peers": [peer]}],
            }})
        };
        let pod = |namespace| json!({"pod": {"namespace": namespace, "name": "p", "audit": true}});
        let listings: Vec<Response> = serde_json::from_value(json!([
            service("plain", "random", "ClusterIP", false),
            service("hashed", "maglev", "ClusterIP", false),
            service("external", "random", "ExternalIP", true),
            policy("tenants", "Deny", "all pods in all namespaces"),
            policy("world", "Accept", "0.0.0.0/0"),
            policy("webhooks", "Accept", "0.0.0.0/0 except 10.0.0.0/8"),
            pod("a"),
            pod("unselected"),
        ]))
        .unwrap();
        let addresses = [([192, 168, 0, 1].into(), [10, 0, 0, 1].into())];
        let expected = [
            (Change::ExternalIps, "a/external"),
            (Change::Audit, "a"),
            (Change::PodSource, "a/external"),
            (Change::NodeAddress, "ClusterNetworkPolicy webhooks"),
            (Change::Denial, "ClusterNetworkPolicy tenants"),
            (Change::Maglev, "a/hashed"),
        ];
        let expected = expected.map(|(change, name)| (change, [name.to_owned()].into()));
        assert_eq!(changes_in(&listings, &addresses).0, expected.into());
    }
}
