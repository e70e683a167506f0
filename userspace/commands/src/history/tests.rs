use std::fs;

use fairlead_api::{Peer, Record, Verdict};
use serde_json::{Value, json};

use super::History;
use super::files::Objects;
use super::flows::sum;
use super::merge::merge;
use super::suggest::suggest;

fn peer(text: &str, labels: Value) -> Peer {
    let value = match text.split_once('/') {
        Some(("node", node)) => json!({"node": node, "address": "192.0.2.1"}),
        Some((namespace, name)) => {
            json!({"namespace": namespace, "workload": format!("deployment/{name}"), "labels": labels})
        }
        None => json!({"address": text}),
    };
    serde_json::from_value(value).unwrap()
}

fn sent(source: &str, destination: &str, connections: u64) -> Record {
    let labelled = |text: &str| {
        peer(
            text,
            json!({"app": text.rsplit('/').next(), "version": "1"}),
        )
    };
    Record {
        source: labelled(source),
        destination: labelled(destination),
        port: Some(80),
        protocol: "TCP".into(),
        service: Some("shop/web".into()),
        service_port: Some(8000),
        verdict: Verdict::Forward,
        reason: None,
        audited: false,
        connections,
        open: 0,
        last_seen: 0,
        is_first: true,
        is_delivered: false,
        is_from_node: false,
        snat_node: None,
    }
}

fn arrived(source: &str, destination: &str, connections: u64, verdict: Verdict) -> Record {
    Record {
        service: None,
        is_first: false,
        is_delivered: true,
        verdict,
        reason: (verdict == Verdict::Drop).then(|| "ingress_policy".into()),
        ..sent(source, destination, connections)
    }
}

#[test]
fn a_connection_counts_once_with_its_first_source_and_its_last_verdict() {
    let snat = |record| Record {
        snat_node: Some("a".into()),
        ..record
    };
    let records = [
        sent("shop/ok", "shop/web", 5),
        arrived("shop/ok", "shop/web", 5, Verdict::Forward),
        sent("shop/denied", "shop/web", 2),
        arrived("shop/denied", "shop/web", 6, Verdict::Drop),
        sent("shop/later", "shop/web", 7),
        arrived("shop/later", "shop/web", 4, Verdict::Forward),
        arrived("shop/later", "shop/web", 9, Verdict::Drop),
        snat(sent("198.51.100.7", "shop/web", 3)),
        arrived("node/a", "shop/web", 3, Verdict::Forward),
        arrived("shop/unasked", "shop/web", 1, Verdict::Forward),
    ];
    let shown = Vec::from_iter(sum(merge(records)).iter().map(|it| {
        format!(
            "{} {} {} {}",
            it.source,
            it.verdict.label(),
            it.connections,
            it.services.len()
        )
    }));
    let expected = [
        "shop/deployment/denied drop 2 1",
        "shop/deployment/later forward 4 1",
        "shop/deployment/later drop 3 1",
        "shop/deployment/ok forward 5 1",
        "shop/deployment/unasked forward 1 0",
        "198.51.100.7 forward 3 1",
    ];
    assert_eq!(shown, expected);
}

#[test]
fn a_selector_is_short_and_keeps_out_a_silent_workload() {
    let mut canary = arrived("shop/api", "shop/web", 1, Verdict::Forward);
    canary
        .destination
        .labels
        .insert("track".into(), "true".into());
    let mut records = vec![canary, arrived("shop/denied", "shop/web", 1, Verdict::Drop)];
    records[1].destination = records[0].destination.clone();
    records.extend((0..100).map(|it| sent("shop/api", &format!("198.51.100.{}", 2 * it), 1)));
    let history = History {
        records,
        workloads: vec![peer("shop/silent", json!({"app": "web", "version": "2"}))],
        ..History::default()
    };
    let (policies, warnings) = suggest(&history, "shop");
    let text = String::from_iter(
        policies
            .iter()
            .map(|it| serde_saphyr::to_string(it).unwrap() + "---\n"),
    );
    let mut read = Vec::new();
    assert_eq!(
        fairlead_documents::read(text.as_bytes(), |it| read.push(it.value)),
        []
    );
    let [dns, api, web] = &read[..] else {
        panic!("{text}")
    };
    assert_eq!(dns["spec"]["podSelector"], json!({}));
    assert_eq!(
        dns["spec"]["egress"][0]["ports"].as_array().unwrap().len(),
        2
    );
    assert_eq!(
        web["spec"]["podSelector"]["matchLabels"],
        json!({"app": "web", "track": "true"})
    );
    assert_eq!(
        web["spec"]["ingress"][0]["from"],
        json!([{"podSelector": {"matchLabels": {"app": "api"}}}])
    );
    assert_eq!(
        api["spec"]["egress"][0]["to"][1],
        json!({"ipBlock": {"cidr": "0.0.0.0/0"}})
    );
    assert!(
        warnings.len() == 1 && warnings.first().unwrap().contains("admits any address"),
        "{warnings:?}"
    );
}

#[test]
fn a_suggestion_needs_no_record_from_the_server_and_says_what_it_cannot_name() {
    let mut record = sent("shop/web", "shop/db", 1);
    record.destination = peer(
        "shop/db",
        json!({"apps.kubernetes.io/pod-index": "0", "role": "q"}),
    );
    let mut unnamed = arrived("10.244.1.7", "shop/web", 1, Verdict::Forward);
    unnamed.source.unnamed = true;
    let history = History {
        records: vec![record, unnamed],
        ..History::default()
    };
    let (policies, warnings) = suggest(&history, "shop");
    let db = &json!(policies)[2]["spec"];
    assert_eq!(db["podSelector"], json!({"matchLabels": {"role": "q"}}));
    assert_eq!(
        db["ingress"][0]["from"],
        json!([{"podSelector": {"matchLabels": {"app": "web"}}}])
    );
    assert!(
        warnings.len() == 1
            && warnings
                .first()
                .unwrap()
                .starts_with("10.244.1.7 was a pod")
    );
}

#[test]
fn files_are_read_as_kubectl_reads_them() {
    let root = tempfile::tempdir().unwrap();
    let policy = |name: &str| json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "data": {"a": "b"}});
    let utf16 = format!(
        "\u{feff}# note\r\n---\r\n{}\r\n---\r\n{secret}\r\n",
        policy("a")
    );
    fs::create_dir(root.path().join("below")).unwrap();
    for (name, bytes) in [
        (
            "a.yaml",
            Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes)),
        ),
        (
            "b.json",
            json!({"apiVersion": "v1", "kind": "List", "items": [policy("b")]})
                .to_string()
                .into(),
        ),
        ("README.md", "not: [yaml".into()),
        ("below/c.yml", policy("c").to_string().into()),
    ] {
        fs::write(root.path().join(name), bytes).unwrap();
    }
    let names = |is_recursive| {
        let objects = Objects::read(&[root.path().into()], is_recursive, "shop").unwrap();
        assert!(
            objects.others == 1
                && objects
                    .manifests
                    .iter()
                    .all(|it| it.object["metadata"]["namespace"] == "shop")
        );
        String::from_iter(
            objects
                .manifests
                .iter()
                .filter_map(|it| it.object["metadata"]["name"].as_str()),
        )
    };
    assert_eq!([names(false), names(true)], ["ab", "abc"]);
    let error = |path: std::path::PathBuf| {
        Objects::read(&[path], false, "shop")
            .err()
            .unwrap()
            .to_string()
    };
    assert!(error(root.path().join("README.md")).contains("README.md:1"));
    assert!(error("https://example.com/a.yaml".into()).contains("curl"));
}
