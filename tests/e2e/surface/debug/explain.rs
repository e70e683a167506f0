use fairlead_lab::{Family, POD_PORT, Protocol, SERVICE_PORT};
use serde_json::json;

use super::{Shop, find};

pub fn names_causes(shop: &Shop) {
    let ask = |to: &str| format!("explain --from pod/shop/client --to {to}");
    let web = ask(&format!("svc/shop/web:{SERVICE_PORT}"));
    for family in ["ipv4", "ipv6"] {
        let story = shop
            .lab
            .without_trace(|| shop.json(&format!("{web} --family {family}")));
        assert_eq!(
            [&story["verdict"], &story["mixed"]],
            [&json!("drop"), &json!(true)]
        );
        assert_eq!(story["frontend"]["service"], "shop/web");
        assert_eq!(
            find(&story["paths"], "/backend/pod", "shop/web-0")["verdict"],
            "forward"
        );
        let denied = find(&story["paths"], "/backend/pod", "shop/web-1");
        assert_eq!(denied["failure"]["reason"], "ingress_policy");
        let decision = find(&denied["policy"], "/direction", "ingress");
        assert_eq!(decision["policies"], json!(["NetworkPolicy shop/friends"]));
    }
    assert!(
        shop.text(&web)
            .ends_with("Verdict:   drop, for 1 of 2 backends\n")
    );

    let nobody = format!(
        "{}:80",
        shop.node().pod_range(Family::V4).hosts().last().unwrap()
    );
    for (to, verdict, reason) in [
        (
            format!("svc/shop/empty:{SERVICE_PORT}"),
            "reject",
            "no_endpoints",
        ),
        (format!("svc/shop/web:{POD_PORT}"), "reject", "no_such_port"),
        (
            format!("svc/shop/web:{SERVICE_PORT} --protocol sctp"),
            "reject",
            "no_such_port",
        ),
        (
            format!("pod/shop/web-1:{POD_PORT} --protocol udp"),
            "drop",
            "ingress_policy",
        ),
        (nobody, "reject", "no_such_pod"),
    ] {
        let story = shop.json(&ask(&to));
        let failure = &story["paths"][0]["failure"];
        assert_eq!(
            [&story["verdict"], &failure["reason"]],
            [verdict, reason],
            "{to}"
        );
        assert!(
            shop.text(&ask(&to))
                .contains(failure["remedy"].as_str().unwrap())
        );
    }
    let from_node = shop.text(&format!(
        "explain --from node --to pod/shop/web-1:{POD_PORT}"
    ));
    assert!(from_node.contains("a node may always reach its own pods"));
    let (outside, node_port) = (shop.lab.outside().ip(Family::V4), shop.open.node_port());
    let to = shop.node().address(Family::V4, node_port);
    assert!(
        shop.text(&format!("explain --from {outside} --to {to} -o wide"))
            .contains("NodePort")
    );

    shop.fails(&ask("svc/shop/wbe:80"), 1, "did you mean shop/web?");
    shop.fails(&ask("pod/default/web-1:80"), 1, "did you mean shop/web-1?");
    shop.fails("service show shop/opne", 1, "did you mean shop/open?");
    shop.fails("explain --from 192.0.2.1 --to [fd::1]:80", 1, "family");
    shop.fails(&ask("svc/shop/web"), 2, "svc/NS/NAME:PORT");
}

pub fn follows_affinity(shop: &Shop) {
    let service = shop.lab.service("sticky").backends(&shop.backends);
    let service = service.with_spec(json!({"sessionAffinity": "ClientIP"}));
    shop.lab.apply_service(&service);
    let node = shop.node();
    node.reach(Protocol::Tcp, service.cluster_ip(Family::V6));

    let to = service.cluster_ip(Family::V4);
    let backends = || {
        let paths = shop
            .lab
            .without_trace(|| node.explain(None, Protocol::Tcp, to))
            .paths;
        Vec::from_iter(
            paths
                .into_iter()
                .map(|path| path.backend.unwrap().pod.unwrap()),
        )
    };
    assert_eq!(backends(), ["shop/web-0", "shop/web-1"]);
    let held_to = node.request(Protocol::Tcp, to).backend;
    assert_eq!(backends(), [format!("shop/{held_to}")]);
}
