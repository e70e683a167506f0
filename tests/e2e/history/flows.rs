use std::net::UdpSocket;

use fairlead_abi::Counter;
use fairlead_lab::{Family, Node, Outcome, POD_PORT, Protocol, in_parallel};
use serde_json::{Value, json};

use super::{Fixture, json_of, replica, run};

/// Each row as `SOURCE DESTINATION PROTOCOL VERDICT CONNECTIONS`.
fn rows(node: &Node, flags: &str) -> Vec<String> {
    let name = |peer: &Value| {
        ["workload", "node", "address"]
            .iter()
            .find_map(|it| peer[it].as_str())
            .unwrap()
            .to_owned()
    };
    let flows = json_of(node, &format!("flows {flags}"));
    Vec::from_iter(flows.as_array().unwrap().iter().map(|it| {
        let [protocol, verdict] = ["protocol", "verdict"].map(|field| it[field].as_str().unwrap());
        format!(
            "{} {} {protocol} {verdict} {}",
            name(&it["source"]),
            name(&it["destination"]),
            it["connections"]
        )
    }))
}

pub fn counts_each_connection_once(
    Fixture {
        lab,
        client,
        web,
        db,
        service,
        ..
    }: &Fixture,
) {
    for (family, protocol) in lab.variants() {
        (0..3).for_each(|_| drop(client.request(protocol, service.cluster_ip(family))));
        web.request(protocol, db.address(family, POD_PORT));
    }
    lab.outside().request(
        Protocol::Tcp,
        lab.node(0).address(Family::V4, service.node_port()),
    );
    let to_web =
        ["TCP", "UDP"].map(|it| format!("deployment/client deployment/web {it} forward 6"));
    let outside = format!(
        "{} deployment/web TCP forward 1",
        lab.outside().ip(Family::V4)
    );
    assert_eq!(
        rows(lab.node(0), "--service default/web"),
        [&to_web[..], &[outside]].concat()
    );
    assert_eq!(rows(lab.node(1), "--pod shop/client-5d4f-x"), to_web);
    let to_db = ["TCP", "UDP"].map(|it| format!("deployment/web deployment/db {it} forward 2"));
    assert_eq!(
        rows(lab.node(1), "--pod shop/db-5d4f-x --since 1h --port 8080"),
        to_db
    );
    assert_eq!(rows(lab.node(1), "-n elsewhere"), [""; 0]);
    let first = &json_of(lab.node(0), "flows -n shop")[0];
    assert_eq!(
        first["source"],
        json!({"namespace": "shop", "workload": "deployment/client", "pods": [client.name()]})
    );
    assert_eq!(
        [&first["port"], &first["services"]],
        [&json!(POD_PORT), &json!(["default/web"])]
    );
}

pub fn names_drops_and_their_namespace(
    Fixture {
        lab, stranger, db, ..
    }: &Fixture,
) {
    in_parallel(Family::BOTH, |family| {
        stranger.assert_outcome(
            Protocol::Udp,
            db.address(family, POD_PORT),
            &Outcome::Silent,
        );
    });
    let node = lab.node(1);
    assert_eq!(
        rows(node, "--verdict drop -n shop"),
        ["deployment/stranger deployment/db UDP drop 2"]
    );
    assert_eq!(
        json_of(node, "flows --verdict drop -n shop")[0]["reason"],
        "ingress_policy"
    );
    let series = r#"fairlead_namespace_drops_total{namespace="shop",reason="ingress_policy"}"#;
    assert_eq!(
        node.metric(series),
        node.metric(r#"fairlead_drops_total{reason="ingress_policy"}"#)
    );
}

pub fn keeps_a_gone_pod_through_a_kill(
    Fixture {
        lab, web, client, ..
    }: &Fixture,
) {
    let (job, object) = replica(lab, 0, "brief");
    lab.wait_for_sync();
    job.request(Protocol::Tcp, web.address(Family::V6, POD_PORT));
    job.delete();
    lab.delete_object(&object);
    lab.wait_for_sync();
    let expected = ["deployment/brief deployment/web TCP forward 1"];
    for node in lab.nodes() {
        assert_eq!(rows(node, "--pod shop/brief-5d4f-x"), expected);
    }
    let node = lab.node(0);
    node.agent.kill();
    client.request(Protocol::Tcp, web.address(Family::V4, POD_PORT));
    node.start_agent(&[]);
    assert_eq!(rows(node, "--pod shop/brief-5d4f-x"), expected);
    assert_eq!(
        rows(node, "--pod shop/client-5d4f-x")[0],
        "deployment/client deployment/web TCP forward 7"
    );
}

/// More ports than the programs' map and the agent's table hold.
pub fn says_what_it_left_out(
    Fixture {
        lab,
        stranger,
        client,
        ..
    }: &Fixture,
) {
    const PORTS: u16 = 14_000;
    let node = lab.node(0);
    node.agent.signal(nix::sys::signal::Signal::SIGSTOP);
    stranger.enter(|| {
        let socket = UdpSocket::bind(stranger.address(Family::V4, 0)).unwrap();
        (10_000..10_000 + PORTS)
            .for_each(|port| drop(socket.send_to(b"?", client.address(Family::V4, port))));
    });
    node.agent.signal(nix::sys::signal::Signal::SIGCONT);
    assert!(node.counter(Counter::HistoryLost) > 0);
    let output = run(node, "flows -o json --pod shop/stranger-5d4f-x");
    let flows: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let kept = flows
        .iter()
        .filter(|it| it["port"].as_u64() >= Some(10_000))
        .count();
    let said = String::from_utf8(output.stderr).unwrap();
    let left_out = said
        .split(" more were left out")
        .next()
        .unwrap()
        .rsplit(' ')
        .next()
        .unwrap();
    assert!(
        kept > 1000 && kept + left_out.parse::<usize>().expect(&said) >= PORTS.into(),
        "{kept}: {said}"
    );
    assert_eq!(rows(node, "--pod shop/brief-5d4f-x").len(), 1);
    let stored = std::fs::metadata(node.state_dir().join("history.json"))
        .unwrap()
        .len();
    assert!(stored < 2 << 20, "{stored}");
}
