//! Network policy: against a reference evaluator, and with real sockets.

mod api;
mod denials;
mod evasion;
mod generate;
mod incremental;
mod lifecycle;
mod matrix;
mod programs;
mod reference;
mod sources;
mod tables;

use std::net::SocketAddr;

use fairlead_lab::{Host, Lab, Outcome, POD_PORT, Pod};
use serde_json::{Value, json};

pub use self::api::DEFINITION;

fn network_policy(name: &str, spec: Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"namespace": namespace, "name": name},
        "spec": spec,
    })
}

fn cluster_policy(name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2",
        "kind": "ClusterNetworkPolicy",
        "metadata": {"name": name},
        "spec": spec,
    })
}

fn namespace(name: &str, labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

fn role(role: &str) -> Value {
    json!({"matchLabels": {"role": role}})
}

/// Servers take only friends, and only on the pods' port.
fn friends_only() -> Value {
    let ports = ["TCP", "UDP"].map(|protocol| json!({"protocol": protocol, "port": POD_PORT}));
    let rule = json!({"from": [{"podSelector": role("friend")}], "ports": ports});
    network_policy(
        "friends-only",
        json!({"podSelector": role("server"), "ingress": [rule]}),
    )
}

pub fn pod_as(lab: &Lab, node: usize, name: &str, role: &str) -> Pod {
    let pod = lab.node(node).pod(name);
    lab.apply_object(&pod.object(json!({"role": role})));
    pod
}

fn addresses(server: &Host) -> impl Iterator<Item = SocketAddr> {
    server.ips().iter().map(|&ip| SocketAddr::new(ip, POD_PORT))
}

#[track_caller]
fn wait_until_open(lab: &Lab, client: &Host, server: &Host) {
    for (family, protocol) in lab.variants() {
        client.reach(protocol, server.address(family, POD_PORT));
    }
}

/// Once the agents have applied the manifests, the first probe must be dropped.
#[track_caller]
fn sync_and_assert_closed(lab: &Lab, client: &Host, server: &Host) {
    lab.wait_for_sync();
    assert_closed(lab, client, server);
}

#[track_caller]
fn assert_closed(lab: &Lab, client: &Host, server: &Host) {
    fairlead_lab::in_parallel(lab.variants(), |(family, protocol)| {
        let outcome = client.probe(protocol, server.address(family, POD_PORT));
        assert_eq!(
            outcome,
            Outcome::Silent,
            "{} to {}",
            client.name(),
            server.name()
        );
    });
}
