//! A very large cluster from files, against one of a tenth of its size.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use fairlead_api::Status;
use serde_json::{Value, json};

use super::generated::{self, GeneratedService, with_commas};
use super::prober::Prober;
use super::{Form, Row, Series, Unit, memory};
use crate::{Family, Lab, Node};

/// As the EndpointSlice controller fills them.
const SLICE_SIZE: u32 = 100;

struct Cluster {
    lab: Lab,
    prober: Prober,
    services: u32,
    /// Also how many endpoints the one large Service has.
    nodes: u32,
    times: Vec<f64>,
    memory: Vec<f64>,
}

pub fn measure(form: Form) -> Vec<Row> {
    let (services, rounds) = (form.pick(400, 20_000, 100_000), form.pick(1, 1, 3));
    let mut clusters = [services, services / 10].map(|size| Cluster::write(size, rounds));
    for round in 0..rounds {
        for cluster in &mut clusters {
            cluster.start(round);
        }
    }
    let [large, small] = clusters;
    let size = format!(
        "{} Services, {1} nodes, a Service with {1} endpoints",
        with_commas(large.services),
        with_commas(large.nodes)
    );
    let row = |id, title, unit, large, small| {
        let large = Series::new("Fairlead", large);
        let row = Row::new(id, format!("{size}: {title}"), unit, large);
        let small = Series::new("Fairlead, a tenth of the size", small);
        row.against([small]).at_most(12.0)
    };
    let (start, memory) = ("start until all answer", "agent plus maps");
    vec![
        row(
            "growth-start",
            start,
            Unit::Seconds,
            large.times,
            small.times,
        ),
        row(
            "growth-memory",
            memory,
            Unit::Bytes,
            large.memory,
            small.memory,
        ),
    ]
}

impl Cluster {
    fn write(services: u32, rounds: usize) -> Self {
        let builder = Lab::builder().nodes(rounds).families(&[Family::V4]);
        let lab = builder.idle().start();
        generated::add_ranges(&lab);
        let nodes = services / 20;
        let large = GeneratedService(services);
        let endpoints = Vec::from_iter(large_endpoints(services, nodes));
        let slices = (0..).zip(endpoints.chunks(SLICE_SIZE as usize));
        let objects = ((0..services)
            .map(GeneratedService)
            .flat_map(GeneratedService::objects))
        .chain((0..nodes).map(remote_node))
        .chain(slices.map(|(number, chunk)| large.slice(number, chunk.iter().copied())))
        .chain([large.service()]);
        generated::write_manifests(&lab, objects);
        Self {
            prober: Prober::new(&lab),
            lab,
            services,
            nodes,
            times: Vec::new(),
            memory: Vec::new(),
        }
    }

    fn start(&mut self, round: usize) {
        let node = self.lab.node(round);
        let start = Instant::now();
        (node.agent).start(node.agent_command(&["--max-flows=131072"]));
        let time = node.enter(|| self.prober.wait_for_all(self.services, start));
        self.times.push(time.as_secs_f64());
        node.wait_until_ready();
        (self.memory).push(memory::peak(&node.agent) + memory::maps(&node.agent));
        self.check(node);
        node.agent.kill();
    }

    /// The nodes have their routes, and the large Service spreads its connections.
    fn check(&self, node: &Node) {
        let routes = node.run("ip route show root 10.128.0.0/11");
        assert_eq!(routes.lines().count(), self.nodes as usize);
        let status: Status =
            serde_json::from_str(&node.fairlead(&["status", "-o", "json"])).expect("a status");
        // The other nodes do not exist, which the agent notices after ten seconds.
        let is_expected = |it: &String| it.starts_with("probes: cannot reach");
        assert!(
            status.problems.iter().all(is_expected),
            "{:?}",
            status.problems
        );

        let all: HashSet<_> = large_endpoints(self.services, self.nodes).collect();
        let mut unseen = all.clone();
        node.enter(|| {
            let start = Instant::now();
            self.prober
                .wait_for(GeneratedService(self.services), start, |_| true);
            while !unseen.is_empty() {
                assert!(
                    start.elapsed() < crate::deadline(),
                    "{unseen:?} got nothing"
                );
                if let Some(endpoint) = self
                    .prober
                    .probe(GeneratedService(self.services), crate::deadline())
                {
                    assert!(all.contains(&endpoint), "{endpoint} is no endpoint");
                    unseen.remove(&endpoint);
                }
            }
        });
    }
}

/// Those of Services that do not exist.
fn large_endpoints(services: u32, count: u32) -> impl Iterator<Item = IpAddr> {
    let spares = (services..).map(GeneratedService);
    spares
        .flat_map(GeneratedService::endpoints)
        .take(count as usize)
}

/// On another subnet, so it takes a route, a neighbour and an entry of the tunnel's.
fn remote_node(number: u32) -> Value {
    let address = Ipv4Addr::from(Ipv4Addr::new(172, 16, 0, 1).to_bits() + number);
    let pods = Ipv4Addr::from(Ipv4Addr::new(10, 128, 0, 0).to_bits() + (number << 8));
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": format!("remote-{number}")},
        "spec": {"podCIDRs": [format!("{pods}/24")]},
        "status": {"addresses": [{"type": "InternalIP", "address": address}]},
    })
}
