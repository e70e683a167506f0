//! TCP through a Service, from one node to a backend on another.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use super::load::{Budget, Pair, listen};
use super::testbed::{Comparison, FEW_SERVICES, PORT, Setup, Testbed};
use super::{Form, Row, Target, Unit};
use crate::{Host, Lab};

const WRITE_BYTES: usize = 256 << 10;

/// A stateful firewall, whose first rule concerns every flow.
const FIREWALL: &str = "table inet firewall {
    chain forward {
        type filter hook forward priority filter
        ct state invalid drop
        ct state established,related accept
        ip saddr 192.0.2.0/24 drop
        tcp dport 25 reject
    }
}";

fn compare(testbed: &Testbed, form: Form) -> [Comparison; 4] {
    let budget = Budget {
        time: Duration::from_millis(100),
        steps: form.pick(20, 50_000, 50_000),
    };
    let mut buffer = vec![0; WRITE_BYTES];
    [
        connections(testbed, budget, |it| (&it.client, it.cluster_ip)),
        connections(testbed, budget, |it| (&it.outside, it.node_port)),
        established(testbed, |pair| {
            Ok(budget.rate(|| pair.round_trip())?.recip())
        }),
        established(testbed, |pair| {
            Ok(budget.rate(|| pair.transfer(&mut buffer))? * 8.0 * WRITE_BYTES as f64)
        }),
    ]
}

pub fn measure_with_rules(form: Form) -> Vec<Row> {
    let testbed = Testbed::with_services(form, Lab::builder(), FEW_SERVICES);
    testbed.load_rules(FIREWALL);
    let [from_pod, from_outside, latency, throughput] = compare(&testbed, form);
    let (level, no_slower) = (Target::AtLeast(1.0), Target::AtMost(1.0));
    let rows = [
        (
            from_pod,
            "connections-cluster-ip",
            "New connections, pod to ClusterIP",
            Unit::PerSecond,
            level,
        ),
        (
            from_outside,
            "connections-node-port",
            "New connections, outside to NodePort",
            Unit::PerSecond,
            level,
        ),
        (
            latency,
            "latency",
            "Request and response, pod to ClusterIP",
            Unit::Seconds,
            no_slower,
        ),
        (
            throughput,
            "throughput",
            "Bulk throughput, pod to ClusterIP",
            Unit::BitsPerSecond,
            level,
        ),
    ];
    let row = |(comparison, id, title, unit, target): (Comparison, &str, &str, Unit, Target)| {
        comparison.row(
            &format!("rules-{id}"),
            &format!("{title}, behind a firewall"),
            unit,
            target,
        )
    };
    rows.map(row).into()
}

pub fn measure(form: Form) -> Vec<Row> {
    let testbed = Testbed::start(form, Lab::builder());
    let [from_pod, from_outside, latency, throughput] = compare(&testbed, form);
    let rows = [
        from_pod.rows(
            "connections-cluster-ip",
            "New connections, pod to ClusterIP",
            Unit::PerSecond,
            Target::AtLeast(1.3),
        ),
        from_outside.rows(
            "connections-node-port",
            "New connections, outside to NodePort",
            Unit::PerSecond,
            Target::AtLeast(1.3),
        ),
        latency.rows(
            "latency",
            "Request and response, pod to ClusterIP",
            Unit::Seconds,
            Target::AtMost(0.9),
        ),
        throughput.rows(
            "throughput",
            "Bulk throughput, pod to ClusterIP",
            Unit::BitsPerSecond,
            Target::AtLeast(1.0),
        ),
    ];
    rows.into_iter().flatten().collect()
}

fn connections(
    testbed: &Testbed,
    budget: Budget,
    path: fn(&Setup) -> (&Host, SocketAddr),
) -> Comparison {
    testbed.compare(
        |setup| (setup, listen(&setup.backend, PORT)),
        |(setup, listener)| {
            let (client, to) = path(setup);
            let rate = client.enter(|| budget.rate(|| Pair::open(to, listener)?.round_trip()));
            setup.expect(rate)
        },
    )
}

fn established(
    testbed: &Testbed,
    mut turn: impl FnMut(&mut Pair) -> io::Result<f64>,
) -> Comparison {
    testbed.compare(
        |setup| {
            let listener = listen(&setup.backend, PORT);
            let open = || Pair::open(setup.cluster_ip, &listener)?.without_delay();
            (setup, setup.expect(setup.client.enter(open)))
        },
        |(setup, pair)| setup.expect(turn(pair)),
    )
}
