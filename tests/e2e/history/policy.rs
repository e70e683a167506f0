use std::fs;

use fairlead_lab::{Family, Node, Outcome, POD_PORT, Protocol, in_parallel, wait_until};
use serde_json::{Value, json};

use super::{Fixture, json_of, only_from, run};

/// The exit status, and each row as `AFTER SOURCE PROTOCOL: WHY`.
fn test(node: &Node, policy: &Value, flags: &str) -> (i32, Vec<String>) {
    let file = node.directory().join("change.yaml");
    fs::write(&file, policy.to_string()).unwrap();
    let output = run(
        node,
        &format!("policy test -o json -f {}{flags}", file.display()),
    );
    let said = String::from_utf8(output.stderr).unwrap();
    let rows: Vec<Value> = serde_json::from_slice(&output.stdout).expect(&said);
    assert!(said.contains("Based on "), "{said}");
    let row = |it: &Value| {
        let source = it["source"]["workload"].as_str().unwrap_or("other");
        let [after, protocol, why] =
            ["after", "protocol", "why"].map(|field| it[field].as_str().unwrap());
        format!("{after} {source} {protocol}: {why}")
    };
    (
        output.status.code().unwrap(),
        rows.iter().map(row).collect(),
    )
}

pub fn test_lists_what_would_break(Fixture { lab, .. }: &Fixture) {
    let node = lab.node(1);
    let isolated = "isolated by NetworkPolicy shop/db, and no rule matches";
    let expected = vec![
        format!("denied deployment/web TCP: {isolated}"),
        format!("denied deployment/web UDP: {isolated}"),
        "allowed deployment/stranger UDP: NetworkPolicy shop/db, ingress[0]".into(),
    ];
    assert_eq!(test(node, &only_from("stranger", "db"), ""), (3, expected));
    assert_eq!(test(node, &only_from("web", "db"), ""), (0, Vec::new()));
    // The pod has gone, and the outside client's source was translated on the other node.
    for node in lab.nodes() {
        let (status, rows) = test(node, &only_from("client", "web"), "");
        let sources = Vec::from_iter(rows.iter().filter_map(|it| it.split(' ').nth(1)));
        assert_eq!(
            (status, &sources[..]),
            (3, &["deployment/brief", "other"][..])
        );
    }
    let file = node.directory().join("wrong.yaml");
    fs::write(
        &file,
        "apiVersion: v1\nkind: NetworkPolicy\nmetadata: {name: a}",
    )
    .unwrap();
    let output = run(node, &format!("policy test -f {}", file.display()));
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(1) && said.contains("wrong.yaml:1: write apiVersion"),
        "{said}"
    );
}

pub fn test_sees_an_old_open_connection(Fixture { lab, web, db, .. }: &Fixture) {
    let (node, connection) = (
        lab.node(1),
        web.connect(Protocol::Tcp, db.address(Family::V6, POD_PORT)),
    );
    connection.exchange(16).unwrap();
    wait_until("its opening to be older than the period", || {
        let flows = json_of(node, "flows --since 1s --pod shop/db-5d4f-x");
        flows
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["connections"] == 0)
    });
    let (status, rows) = test(node, &only_from("nobody", "db"), " --since 1s");
    assert!(
        status == 3 && rows[0].starts_with("denied deployment/web TCP"),
        "{rows:?}"
    );
}

pub fn a_suggestion_passes_the_recorded_and_denies_the_rest(fixture: &Fixture) {
    let Fixture {
        lab,
        client,
        stranger,
        web,
        db,
        service,
    } = fixture;
    // The plugin would join both nodes' records. Here each node's policies are applied.
    let suggested = Vec::from_iter(lab.nodes().iter().flat_map(|node| {
        let list = json_of(node, "policy suggest -n shop");
        let mut items = list["items"].as_array().unwrap().clone();
        let is_local =
            |it: &Value| (it["metadata"]["name"] == "recorded-client") == (node.name() == "node1");
        items.retain(is_local);
        items
    }));
    let db_policy = suggested
        .iter()
        .find(|it| it["metadata"]["name"] == "recorded-db")
        .unwrap();
    let ports = ["TCP", "UDP"].map(|it| json!({"port": POD_PORT, "protocol": it}));
    let from_web =
        json!([{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}], "ports": ports}]);
    assert_eq!(db_policy["spec"]["ingress"], from_web);
    let yaml = lab.node(1).fairlead(&["policy", "suggest", "-n", "shop"]);
    assert!(
        yaml.starts_with("# Based on ") && yaml.contains("k8s-app: kube-dns"),
        "{yaml}"
    );

    suggested.iter().for_each(|policy| lab.apply_object(policy));
    lab.wait_for_sync();
    in_parallel(lab.variants(), |(family, protocol)| {
        client.request(protocol, service.cluster_ip(family));
        web.request(protocol, db.address(family, POD_PORT));
        in_parallel(
            [(stranger, web), (client, db), (web, client)],
            |(from, to)| {
                from.assert_outcome(protocol, to.address(family, POD_PORT), &Outcome::Silent);
            },
        );
    });
    lab.outside().request(
        Protocol::Tcp,
        lab.node(0).address(Family::V4, service.node_port()),
    );
    suggested
        .iter()
        .for_each(|policy| lab.delete_object(policy));
    lab.wait_for_sync();
}
