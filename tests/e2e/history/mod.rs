//! `flows`, `policy test`, `policy suggest` and `explain` across two nodes, with real connections.

mod explain;
mod flows;
mod policy;

use std::process::Output;

use fairlead_lab::{Lab, Node, Pod, Service};
use serde_json::{Value, json};

/// `client` and `stranger` are on the first node, `web` and `db` on the second.
struct Fixture {
    client: Pod,
    stranger: Pod,
    web: Pod,
    db: Pod,
    service: Service,
    lab: Lab,
}

/// A pod of the Deployment `app`.
fn replica(lab: &Lab, node: usize, app: &str) -> (Pod, Value) {
    let pod = lab.node(node).pod(&format!("shop/{app}-5d4f-x"));
    let mut object = pod.object(json!({"app": app, "pod-template-hash": "5d4f"}));
    let owner = json!({"kind": "ReplicaSet", "name": format!("{app}-5d4f"), "controller": true});
    object["metadata"]["ownerReferences"] = json!([owner]);
    lab.apply_object(&object);
    (pod, object)
}

fn only_from(client: &str, server: &str) -> Value {
    let app = |name| json!({"matchLabels": {"app": name}});
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"namespace": "shop", "name": server},
        "spec": {"podSelector": app(server), "ingress": [{"from": [{"podSelector": app(client)}]}]},
    })
}

fn run(node: &Node, words: &str) -> Output {
    node.fairlead_command(&Vec::from_iter(words.split(' ')))
        .output()
        .unwrap()
}

#[track_caller]
fn json_of(node: &Node, words: &str) -> Value {
    serde_json::from_str(&node.fairlead(&Vec::from_iter(words.split(' ').chain(["-o", "json"]))))
        .unwrap()
}

#[test]
fn connections_are_recorded_explained_and_tried_against_policy() {
    let lab = Lab::builder().start();
    let [client, stranger, web, db] = [(0, "client"), (0, "stranger"), (1, "web"), (1, "db")]
        .map(|(node, app)| replica(&lab, node, app).0);
    let service = lab.service("web").backends([&web]).exposed();
    lab.apply_service(&service);
    lab.apply_object(&only_from("web", "db"));
    lab.wait_for_sync();
    let fixture = Fixture {
        client,
        stranger,
        web,
        db,
        service,
        lab,
    };

    flows::counts_each_connection_once(&fixture);
    flows::names_drops_and_their_namespace(&fixture);
    flows::keeps_a_gone_pod_through_a_kill(&fixture);
    policy::test_lists_what_would_break(&fixture);
    policy::test_sees_an_old_open_connection(&fixture);
    policy::a_suggestion_passes_the_recorded_and_denies_the_rest(&fixture);
    explain::names_a_missing_listener(&fixture);
    explain::names_the_selector(&fixture);
    explain::follows_direct_server_return(&fixture);
    explain::says_what_it_does_not_know(&fixture);
    flows::says_what_it_left_out(&fixture);
    explain::runs_a_stale_nodes_programs(&fixture);
}
