//! TCP through a Service, from one node to a backend on another.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use super::arena::{Arena, Course, PORT, Standings};
use super::load::{Bound, Pair, listen};
use super::{Form, Row, Target, Unit};
use crate::{Host, Lab};

const WRITE_BYTES: usize = 256 << 10;

pub fn measure(form: Form) -> Vec<Row> {
    let arena = Arena::start(form, Lab::builder());
    let bound = Bound {
        time: Duration::from_millis(100),
        steps: form.pick(20, 50_000, 50_000),
    };
    let from_pod = connections(&arena, bound, |it| (&it.client, it.cluster_ip));
    let from_outside = connections(&arena, bound, |it| (&it.outside, it.node_port));
    let latency = established(&arena, |pair| Ok(bound.rate(|| pair.round_trip())?.recip()));
    let mut buffer = vec![0; WRITE_BYTES];
    let throughput = established(&arena, |pair| {
        Ok(bound.rate(|| pair.transfer(&mut buffer))? * 8.0 * WRITE_BYTES as f64)
    });
    let rows = [
        from_pod.rows(
            "connections-cluster-ip",
            "New connections, pod to ClusterIP",
            Unit::PerSecond,
            Target::AtLeast(1.25),
        ),
        from_outside.rows(
            "connections-node-port",
            "New connections, outside to NodePort",
            Unit::PerSecond,
            Target::AtLeast(1.25),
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

fn connections(arena: &Arena, bound: Bound, way: fn(&Course) -> (&Host, SocketAddr)) -> Standings {
    arena.race(
        |course| (course, listen(&course.backend, PORT)),
        |(course, listener)| {
            let (client, to) = way(course);
            let rate = client.enter(|| bound.rate(|| Pair::open(to, listener)?.round_trip()));
            course.expect(rate)
        },
    )
}

fn established(arena: &Arena, mut turn: impl FnMut(&mut Pair) -> io::Result<f64>) -> Standings {
    arena.race(
        |course| {
            let listener = listen(&course.backend, PORT);
            let open = || Pair::open(course.cluster_ip, &listener)?.without_delay();
            (course, course.expect(course.client.enter(open)))
        },
        |(course, pair)| course.expect(turn(pair)),
    )
}
