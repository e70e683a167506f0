use std::net::{Ipv4Addr, TcpListener};

use fairlead_api::{ExitKind, Verdict};
use fairlead_lab::{Family, Outcome, POD_PORT, Protocol, eventually};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{Fixture, json_of, only_from};

pub fn names_a_missing_listener(
    Fixture {
        lab, client, web, ..
    }: &Fixture,
) {
    let service = lab.service("wrong-port").backends([web]).target_port(9999);
    lab.apply_service(&service);
    lab.wait_for_sync();
    let remedy = |family, protocol| {
        let to = service.cluster_ip(family);
        client.assert_outcome(protocol, to, &Outcome::Refused);
        let explanation = lab.explain(lab.node(0), Some(client.ip(family)), protocol, to);
        let failure = explanation.paths[0].failure.clone().unwrap();
        assert_eq!(
            (explanation.verdict, &*failure.reason),
            (Verdict::Reject, "not_listening")
        );
        failure.remedy
    };
    for (family, protocol) in lab.variants() {
        assert!(remedy(family, protocol).contains("targetPort"));
    }
    let _private = web
        .enter(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 9999)))
        .unwrap();
    assert!(remedy(Family::V4, Protocol::Tcp).contains("loopback only"));
}

pub fn names_the_selector(Fixture { lab, .. }: &Fixture) {
    let words = [
        "explain",
        "--from",
        "pod/shop/stranger-5d4f-x",
        "--to",
        "pod/shop/db-5d4f-x:8080",
    ];
    for node in lab.nodes() {
        let text = node.fairlead(&words);
        assert!(
            text.contains("the pod selector [app=web] does not match the client's [app=stranger,"),
            "{text}"
        );
    }
    let typo = only_from("wbe", "nobody");
    lab.apply_object(&typo);
    lab.wait_for_sync();
    let text = lab.node(0).fairlead(&["policy", "list", "-n", "shop"]);
    assert!(
        text.contains("ingress[0] selects pods [app=wbe]")
            && text.contains("it applies to pods [app=nobody]"),
        "{text}"
    );
    assert_eq!(text.matches("there are none").count(), 2, "{text}");
    lab.delete_object(&typo);
}

pub fn follows_direct_server_return(Fixture { lab, web, db, .. }: &Fixture) {
    let annotations = json!({"metadata": {"annotations": {"fairlead.io/forwarding": "dsr"}}});
    let service = lab
        .service("direct")
        .backends([web, db])
        .exposed()
        .with(annotations);
    lab.apply_service(&service);
    lab.wait_for_sync();
    for family in Family::BOTH {
        let (from, to) = (
            Some(lab.outside().ip(family)),
            service.load_balancer_ip(family),
        );
        let explanation = lab.explain(lab.node(0), from, Protocol::Tcp, to);
        let ends = Vec::from_iter(explanation.paths.iter().map(|path| {
            assert_eq!(path.exit.as_ref().unwrap().kind, ExitKind::DirectReturn);
            (
                path.backend_address().unwrap(),
                path.verdict,
                path.listening,
            )
        }));
        let [web, db] = [web, db].map(|pod| pod.address(family, POD_PORT));
        assert_eq!(
            ends,
            [
                (web, Verdict::Forward, Some(true)),
                (db, Verdict::Drop, None)
            ]
        );
    }
}

pub fn says_what_it_does_not_know(Fixture { lab, service, .. }: &Fixture) {
    for (port, verdict) in [
        (service.node_port(), Verdict::Forward),
        (31_999, Verdict::Reject),
    ] {
        let to = lab.node(1).address(Family::V4, port);
        assert_eq!(
            json_of(lab.node(0), &format!("explain --from node --to {to}"))["verdict"],
            "unknown"
        );
        assert_eq!(
            lab.explain(lab.node(0), None, Protocol::Tcp, to).verdict,
            verdict
        );
    }
}

/// The second agent stops following the objects, and so its node goes on forwarding.
pub fn runs_a_stale_nodes_programs(
    Fixture {
        lab, stranger, web, ..
    }: &Fixture,
) {
    let (stale, frozen) = (lab.node(1), lab.directory().join("frozen"));
    stale.run(&format!(
        "cp -r {} {}",
        lab.manifests().display(),
        frozen.display()
    ));
    stale.agent.signal(Signal::SIGKILL);
    stale.agent.wait_for_exit();
    stale.start_agent(&[&format!("--manifests={}", frozen.display())]);
    lab.apply_object(&only_from("client", "web"));
    let (from, to) = (
        Some(stranger.ip(Family::V4)),
        web.address(Family::V4, POD_PORT),
    );
    let words = [
        "explain",
        "--from",
        "pod/shop/stranger-5d4f-x",
        "--to",
        &to.to_string(),
    ];
    eventually(
        "the first node to expect a drop, and say that it only does",
        || {
            let text = lab.node(0).fairlead(&words);
            text.contains("Verdict:   drop, expected: another node was not asked")
                .then_some(())
                .ok_or(text)
        },
    );
    stranger.request(Protocol::Tcp, to);
    assert_eq!(
        lab.explain(lab.node(0), from, Protocol::Tcp, to).verdict,
        Verdict::Forward
    );
}
