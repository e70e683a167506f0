//! What the chart renders, and which pools an agent refuses.

use fairlead_lab::Lab;
use serde_json::{Value, json};

use super::{pod_spec, render_with};

#[test]
fn a_bad_pool_is_refused_at_start_by_name() {
    let lab = Lab::builder().nodes(1).idle().start();
    for (flags, words) in [
        ("edge=192.0.2.9-192.0.2.1", "ends before it starts"),
        (
            "a=192.0.2.0/24 --load-balancer-pool edge=192.0.2.7",
            "overlaps pool a",
        ),
        ("a=192.0.2.0/24;edge=192.0.2.7", "overlaps pool a"),
        (
            "edge=10.9.0.0/24 --cluster-cidr 10.8.0.0/15",
            "the pod range 10.8.0.0/15",
        ),
        (
            "edge=192.0.2.0/24 --announce bgp",
            "needs --bgp-asn and --bgp-peer",
        ),
        (
            "edge=192.0.2.0/24 --load-balancer-ip-cidrs 192.0.2.0/25",
            "not within",
        ),
        // Only the cluster's objects show this one.
        (
            "edge=fd00:10:96::/120",
            "the Service range fd00:10:96::/112",
        ),
    ] {
        let flags = Vec::from_iter(["--load-balancer-pool"].into_iter().chain(flags.split(' ')));
        let (node, seen) = (lab.node(0), lab.node(0).agent.log().len());
        node.agent.start(node.agent_command(&flags));
        assert!(!node.agent.wait_for_exit().success());
        let log = &node.agent.log()[seen..];
        assert!(log.contains("pool edge") && log.contains(words), "{log}");
    }
}

#[test]
fn rights_come_only_with_a_pool() {
    let rendered = |values: Value| render_with(&values, "mode=proxy").unwrap();
    let has = |objects: &[Value], words| json!(objects).to_string().contains(words);
    let pools = json!([{"name": "main", "addresses": ["192.0.2.0/28"]}]);
    let (without, with) = (
        rendered(json!({"class": "a"})),
        rendered(json!({"pools": pools})),
    );
    for words in ["services/status", "leases", "NET_RAW", "--announce=l2"] {
        assert!(has(&with, words) && !has(&without, words), "{words}");
    }

    let peers = json!([{"asn": 64512, "address": "2001:db8::1"}]);
    let bgp = json!({"asn": 4_200_000_000_u32, "peers": peers, "passwordSecret": "key"});
    let routed = rendered(json!({"pools": pools, "bgp": bgp}));
    assert!(has(&routed, "--announce=bgp") && !has(&routed, "NET_RAW"));
    assert!(has(
        &routed,
        "64512@[2001:db8::1]:179,password-file=/etc/fairlead/bgp/key"
    ));
    let pod = pod_spec(&routed);
    assert!(
        pod["containers"][0]["volumeMounts"]
            .to_string()
            .contains("/etc/fairlead/bgp")
    );
    assert!(pod["volumes"].to_string().contains(r#""path":"key""#));

    let complaint = render_with(&json!({"pools": pools, "announce": ["bgp"]}), "mode=full");
    assert!(complaint.unwrap_err().contains("loadBalancer.bgp.peers"));
}
