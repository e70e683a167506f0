//! What the commands say of names.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use fairlead_lab::{Node, dns};
use serde_json::{Value, json};

use super::{Fixture, assert_admitted, both};

fn run(node: &Node, words: &str) -> String {
    node.fairlead(&Vec::from_iter(words.split(' ')))
}

/// The destinations whose connections would break.
fn broken_by(node: &Node, policy: &Value) -> Vec<Value> {
    let file = node.directory().join("names.yaml");
    fs::write(&file, policy.to_string()).unwrap();
    let mut test = node.fairlead_command(&["policy", "test", "-o", "json", "-f"]);
    let output = test.arg(file).output().unwrap();
    let rows: Vec<Value> =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let broken = rows.iter().filter(|it| it["after"] == "denied");
    broken.map(|it| it["destination"].clone()).collect()
}

pub fn a_new_rule_is_tried_on_bare_addresses(Fixture { lab, client, .. }: &Fixture) {
    // Those of `exact` and of `other`.
    assert_admitted(client, [1, 7].into_iter().flat_map(both));
    let broken = broken_by(lab.node(0), &dns::policy(&["exact.a.test"]));
    assert_eq!(broken, both(7).map(|ip| json!({"address": ip})));
}

pub fn show_the_name(fixture: &Fixture) {
    let Fixture { lab, client, .. } = fixture;
    let (node, [v4, v6]) = (lab.node(0), both(3));
    let says = |words: &str, parts: &[&str]| {
        let text = run(node, words);
        assert!(
            parts.iter().all(|it| text.contains(it)),
            "{words}: {text:.4000}"
        );
    };
    says("policy list", &["exact.a.test; *.wild.a.test"]);
    let from = "explain --from pod/default/client --to";
    says(
        &format!("{from} [{v6}]:443"),
        &[
            "egress[1], for *.wild.a.test",
            "s more",
            "Verdict:   forward",
        ],
    );
    says(
        &format!("{from} {}:443", both(7)[0]),
        &["no trusted resolver has given it", "Verdict:   drop"],
    );
    // This pod has never asked.
    let from = "explain --from pod/default/neighbour --to";
    says(
        &format!("{from} deep.down.wild.a.test:443"),
        &["(deep.down.wild.a.test)", "Verdict:   forward"],
    );
    says(
        &format!("{from} other.a.test:443 --family ipv6"),
        &["Verdict:   drop"],
    );
    says(&format!("{from} {v4}:443"), &["Verdict:   drop"]);
    says("map dump dns_tables", &[&format!("address={v6}")]);
    says("map dump domain_names", &["wild.a.test"]);

    let mut monitor = node.fairlead_command(&[
        "monitor",
        "--port",
        "443",
        "--verdict",
        "forward",
        "--count",
        "1",
    ]);
    let mut monitor = monitor
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(monitor.stderr.as_mut().unwrap())
        .lines()
        .next();
    assert_admitted(client, [v4]);
    let event = String::from_utf8(monitor.wait_with_output().unwrap().stdout).unwrap();
    assert!(
        event.contains(&format!("-> *.wild.a.test({v4}:443)")),
        "{event}"
    );
    says("flows --port 443", &[&format!("*.wild.a.test ({v4})")]);

    let wider = broken_by(node, &dns::policy(&["*.a.test", "*.ip.test"]));
    assert!(wider.iter().all(|it| it["name"].is_null()), "{wider:?}");
    let narrower = broken_by(
        node,
        &dns::policy(&["exact.a.test", "*.many.a.test", "*.ip.test"]),
    );
    assert!(
        narrower.contains(&json!({"address": v4, "name": "*.wild.a.test"})),
        "{narrower:?}"
    );

    let suggested: Value =
        serde_json::from_str(&run(node, "policy suggest -n default -o json")).unwrap();
    let mut items = suggested["items"].as_array().unwrap().iter();
    let by_name = items
        .find(|it| it["kind"] == "ClusterNetworkPolicy")
        .unwrap();
    let names = [
        "*.ip.test",
        "*.many.a.test",
        "*.wild.a.test",
        "exact.a.test",
    ];
    assert_eq!(
        by_name["spec"]["egress"][0]["to"],
        json!([{"domainNames": names}])
    );
}
