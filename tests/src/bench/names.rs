//! What policy by domain name costs a pod that has such a rule, and one that has none.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use serde_json::json;

use super::load::{Budget, Pair, listen};
use super::{Form, Row, Target, Unit, interleave};
use crate::dns::{self, CoreDns};
use crate::{Family, Lab, Pod};

const NAMES: u16 = 500;

pub fn measure(form: Form) -> Vec<Row> {
    let lab = Lab::builder().nodes(3).families(&[Family::V4]).start();
    // The first node has the names, the second none, and the third the resolver.
    let [named, beside, plain, resolver] =
        [(0, "named"), (0, "beside"), (1, "plain"), (2, "resolver")]
            .map(|(node, name)| lab.node(node).pod(name));
    lab.apply_object(&named.object(json!({"role": "client"})));
    let outside = lab.outside().ip(Family::V4);
    let names = Vec::from_iter((0..NAMES).map(|number| format!("api-{number}.a.test")));
    let zone = String::from_iter(
        names
            .iter()
            .map(|name| format!("{name}. 600 A {outside}\n")),
    );
    let _coredns = CoreDns::start(&resolver, lab.directory(), resolver.ips(), 53, &zone);
    let service = lab.service("kube-dns").backends([&resolver]);
    dns::apply_resolver(&lab, &service, 53);
    lab.apply_object(&resolver.object(json!({})));
    lab.apply_object(&dns::policy(&names));
    lab.wait_for_sync();

    let budget = Budget {
        time: Duration::from_millis(100),
        steps: form.pick(20, 50_000, 50_000),
    };
    let pods = [
        ("Fairlead", &named),
        ("Fairlead", &beside),
        ("a node without names", &plain),
    ];
    let to = dns::resolver_address(&service, Family::V4);
    let ask = |pod: &mut &Pod| {
        let mut names = names.iter().cycle();
        let step = || {
            assert_eq!(dns::ask(to, names.next().expect("a cycle"), Family::V4), 1);
            Ok(())
        };
        pod.enter(|| budget.rate(step)).unwrap().recip()
    };
    let [asked, asked_beside, asked_plain] = interleave(3 * form.rounds(), pods, ask);

    // The address has expired for no name, and only the rule with names admits it.
    let listener: TcpListener = listen(lab.outside(), dns::HTTPS);
    let server = SocketAddr::new(outside, dns::HTTPS);
    let connect = |pod: &mut &Pod| {
        let step = || Pair::open(server, &listener)?.round_trip();
        pod.enter(|| budget.rate(step)).unwrap().recip()
    };
    let [opened, opened_beside, opened_plain] = interleave(3 * form.rounds(), pods, connect);
    assert!(
        lab.node(0)
            .fairlead(&["flows", "--port", "443"])
            .contains(".a.test (")
    );

    let row = |id, title, ours| Row::new(id, title, Unit::Seconds, ours);
    vec![
        row(
            "names-dns",
            "A DNS round trip, from a pod with 500 names",
            asked,
        )
        .against([asked_plain.clone()])
        .at_most(1.1),
        row(
            "names-connection",
            "A new connection that one of 500 names admits",
            opened,
        )
        .against([opened_plain.clone()])
        .at_most(1.1),
        row(
            "no-names-dns",
            "A DNS round trip, from a pod without names on that node",
            asked_beside,
        )
        .against([asked_plain])
        .aim(Target::Within(0.0)),
        row(
            "no-names-connection",
            "A new connection, from that pod",
            opened_beside,
        )
        .against([opened_plain])
        .aim(Target::Within(0.0)),
    ]
}
