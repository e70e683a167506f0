use std::collections::HashMap;
use std::net::SocketAddr;

use super::*;

fn annotated(annotations: Value, policy: &str) -> Value {
    let ports = json!([{"port": 80, "nodePort": 30080}]);
    let spec = json!({"externalTrafficPolicy": policy, "ports": ports});
    let mut service = service("web", spec);
    service["metadata"]["annotations"] = annotations;
    service
}

fn table_of(numbers: impl IntoIterator<Item = u8>) -> Vec<SocketAddr> {
    let endpoints = Vec::from_iter(numbers.into_iter().map(|it| it.to_string()));
    let endpoints = Vec::from_iter(endpoints.iter().map(String::as_str));
    let service = annotated(json!({"fairlead.io/algorithm": "maglev"}), "Cluster");
    let plan = plan_of(model(), &service, &endpoints);
    plan.ports[0].slots(List::Cluster).into_owned()
}

#[test]
fn removing_one_of_100_backends_moves_under_2_percent_of_the_other_flows() {
    let before = table_of(1..=100);
    for gone in 1..=100 {
        let after = table_of((1..=100).filter(|&it| it != gone));
        assert_eq!(after.len(), before.len());
        let gone = SocketAddr::from(([10, 0, 0, gone], 8080));
        assert!(before.contains(&gone) && !after.contains(&gone));
        let others = before.iter().zip(&after).filter(|(old, _)| **old != gone);
        let moved = others.clone().filter(|(old, new)| old != new).count();
        assert!(moved * 50 < others.count(), "{moved} moved for {gone}");
    }
}

#[test]
fn a_table_is_even_and_ignores_the_order_of_endpoints() {
    for (count, size) in [(1, 1), (2, 509), (16, 509), (17, 16_381)] {
        let table = table_of(1..=count);
        assert_eq!(table, table_of((1..=count).rev()));
        let mut shares = HashMap::<_, usize>::new();
        for backend in table {
            *shares.entry(backend).or_default() += 1;
        }
        assert_eq!(shares.len(), usize::from(count));
        assert_eq!(shares.values().sum::<usize>(), size);
        assert!(
            shares
                .values()
                .all(|it| it.abs_diff(size / shares.len()) <= 1)
        );
    }
}

/// Nodes on different releases must build the same table.
#[test]
fn a_table_never_changes() {
    assert_eq!(
        last_bytes(&table_of(1..=5)[..16]),
        "3 5 4 4 5 1 2 3 1 4 4 5 5 1 3 4"
    );
}

/// The number of slots, and what an outside client gets from the ClusterIP and the NodePort.
fn outcome(config: &Config, annotations: Value, policy: &str) -> (usize, [&'static str; 2]) {
    let service = annotated(annotations, policy);
    let plan = plan_of(model_with(config.clone()), &service, &["1 local", "2"]);
    let port = &plan.ports[0];
    let word = |index: usize| {
        let frontend = &port.frontends[index];
        let snat = matches!(frontend.verdicts.outside, Verdict::Forward { snat, .. } if snat);
        match (frontend.direct_return, snat) {
            (true, false) => "dsr",
            (false, true) => "snat",
            (false, false) => "plain",
            (true, true) => "both",
        }
    };
    (port.slots(List::Cluster).len(), [0, 1].map(word))
}

#[test]
fn an_annotation_beats_the_flag() {
    let plain = Config::default();
    let fast = Config {
        algorithm: Algorithm::Maglev,
        forwarding: Forwarding::DirectReturn,
        ..Config::default()
    };
    let ask = |a, f| json!({"fairlead.io/algorithm": a, "fairlead.io/forwarding": f});
    let (slow, quick) = ((2, ["snat", "snat"]), (509, ["snat", "dsr"]));
    assert_eq!(outcome(&plain, json!({}), "Cluster"), slow);
    assert_eq!(outcome(&fast, json!({}), "Cluster"), quick);
    assert_eq!(outcome(&plain, ask("maglev", "dsr"), "Cluster"), quick);
    assert_eq!(outcome(&fast, ask("random", "snat"), "Cluster"), slow);
    assert_eq!(outcome(&fast, ask("ring", "DSR"), "Cluster"), quick);
    assert_eq!(outcome(&fast, json!({}), "Local").1, ["snat", "plain"]);
}

#[test]
fn an_annotation_that_cannot_be_followed_is_reported() {
    let junk = json!({"fairlead.io/algorithm": "ring", "fairlead.io/forwarding": true});
    let plan = plan_of(model(), &annotated(junk, "Cluster"), &["1"]);
    let expected = [
        r#"fairlead.io/algorithm: "ring" is not random or maglev"#,
        r#"fairlead.io/forwarding: "true" is not snat or dsr"#,
    ];
    assert_eq!(*plan.service.skipped, expected);

    let proxy = model_with(Config {
        beside_other_cni: true,
        ..Config::default()
    });
    let service = annotated(json!({"fairlead.io/forwarding": "dsr"}), "Cluster");
    let plan = plan_of(proxy, &service, &["1"]);
    assert_eq!(plan.warnings, [Warning::NoDirectReturn]);
    assert!(!plan.ports[0].frontends[1].direct_return);
}
