//! Who reaches whom over three nodes, one of them behind the tunnel, for each case in `cases.yaml`.

use std::fs;
use std::io::{ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use fairlead_api::Verdict;
use fairlead_lab::{Family, Host, Lab, POD_PORT, Pod, Protocol, scaled};
use serde::Deserialize;
use serde_json::{Value, json};
use socket2::Socket;

use super::namespace;
use super::reference::{Question, World};

const OTHER_PORT: u16 = 8081;
const HOST_PORT: u16 = 9000;
/// Each with its node, and the TCP port that it calls `main`.
const PODS: [(&str, usize, u16); 6] = [
    ("red/web", 0, POD_PORT),
    ("red/db", 1, OTHER_PORT),
    ("red/cli", 2, POD_PORT),
    ("green/web", 0, OTHER_PORT),
    ("green/db", 2, POD_PORT),
    ("blue/cli", 1, POD_PORT),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    name: String,
    objects: Vec<Value>,
    /// Samples of the matrix that check the reference itself, as `CLIENT SERVER PROTOCOL/PORT`.
    allowed: Vec<String>,
    denied: Vec<String>,
}

#[derive(Clone, Copy)]
struct Peer<'a> {
    name: &'a str,
    host: &'a Host,
    /// None for the outside.
    node: Option<usize>,
    is_pod: bool,
}

struct Probe<'a> {
    client: Peer<'a>,
    server: Peer<'a>,
    protocol: Protocol,
    destination: SocketAddr,
    /// Where the client's node sends it, and where it ends up.
    sent_to: SocketAddr,
    target: SocketAddr,
    /// The source as it comes to the server's node.
    source: IpAddr,
}

#[test]
fn every_case_has_the_reachability_that_the_reference_gives() {
    let lab = Lab::builder().subnets(&[0, 0, 1]).start();
    let mapping =
        |protocol| json!({"hostPort": HOST_PORT, "containerPort": POD_PORT, "protocol": protocol});
    let host_port = json!({"runtimeConfig": {"portMappings": [mapping("tcp"), mapping("udp")]}});
    let pods = PODS.map(|(name, node, _)| {
        let config = if name == PODS[0].0 {
            host_port.clone()
        } else {
            json!({})
        };
        lab.node(node).sandbox(name).with_config(config).add()
    });
    let mut peers = Vec::from_iter(PODS.iter().zip(&pods).map(|(&(name, node, _), pod)| Peer {
        name,
        host: pod,
        node: Some(node),
        is_pod: true,
    }));
    for (index, node) in lab.nodes().iter().enumerate() {
        peers.push(Peer {
            name: node.name(),
            host: node,
            node: Some(index),
            is_pod: false,
        });
        lab.families()
            .for_each(|family| lab.route_via(node.pod_range(family), node));
    }
    peers.push(Peer {
        name: "outside",
        host: lab.outside(),
        node: None,
        is_pod: false,
    });
    let _servers = Vec::from_iter(
        peers
            .iter()
            .map(|it| it.host.serve(if it.is_pod { OTHER_PORT } else { POD_PORT })),
    );

    let base = describe(&lab, &pods);
    publish(&lab, &base);
    let probes = plan(&lab, &peers, &pods);
    let cases: Vec<Case> = serde_saphyr::from_str(include_str!("cases.yaml")).unwrap();
    for case in cases {
        let mut world = base.clone();
        case.objects
            .into_iter()
            .map(with_api_version)
            .for_each(|object| world.apply(object));
        publish(&lab, &world);
        let expected = Vec::from_iter(probes.iter().map(|probe| probe.is_allowed(&world)));
        for (samples, allowed) in [(&case.allowed, true), (&case.denied, false)] {
            for sample in samples {
                let direct = probes.iter().position(|probe| probe.name() == *sample);
                assert_eq!(
                    direct.map(|it| expected[it]),
                    Some(allowed),
                    "{}: {sample}",
                    case.name
                );
            }
        }
        lab.wait_for_sync();
        let outcomes = probes.iter().zip(&expected).zip(sweep(&probes, &expected));
        let wrong = Vec::from_iter(
            outcomes
                .filter(|((_, expected), seen)| *expected != seen)
                .map(|((probe, _), seen)| {
                    format!(
                        "{} by {}: answered is {seen}",
                        probe.name(),
                        probe.destination
                    )
                }),
        );
        let first = &wrong[..wrong.len().min(20)];
        assert!(
            wrong.is_empty(),
            "{}: {} wrong: {first:#?}",
            case.name,
            wrong.len()
        );
        lab.without_side_effects(|| {
            for (probe, &allowed) in probes.iter().zip(&expected) {
                probe.check_explanation(&lab, allowed, &case.name);
            }
        });
    }
}

fn with_api_version(mut object: Value) -> Value {
    object["apiVersion"] = match super::reference::text(&object["kind"]) {
        "NetworkPolicy" => "networking.k8s.io/v1",
        "ClusterNetworkPolicy" => "policy.networking.k8s.io/v1alpha2",
        "Pod" | "Namespace" => "v1",
        _ => "policy.networking.k8s.io/v1alpha1",
    }
    .into();
    object
}

fn describe(lab: &Lab, pods: &[Pod]) -> World {
    let mut world = World::default();
    for (name, env) in [("red", "prod"), ("green", "prod"), ("blue", "dev")] {
        world.apply(namespace(name, json!({"env": env})));
    }
    for (pod, (_, _, port)) in pods.iter().zip(PODS) {
        let mut object = pod.object(json!({"app": pod.name()}));
        object["spec"]["containers"][0]["ports"] = json!([{"name": "main", "containerPort": port}]);
        if std::ptr::eq(pod, &pods[0]) {
            let ports = object["spec"]["containers"][0]["ports"]
                .as_array_mut()
                .unwrap();
            ports.extend(["TCP", "UDP"].map(|protocol| {
                json!({"hostPort": HOST_PORT, "containerPort": POD_PORT, "protocol": protocol})
            }));
        }
        world.apply(object);
    }
    lab.nodes()
        .iter()
        .for_each(|node| world.apply(node.object()));
    world
}

/// As one file, so that a case takes the place of the last.
fn publish(lab: &Lab, world: &World) {
    let objects = world
        .objects
        .values()
        .filter(|object| object["kind"] != "Node");
    let draft = lab.directory().join("draft");
    fs::write(
        &draft,
        String::from_iter(objects.map(|object| format!("---\n{object}\n"))),
    )
    .unwrap();
    fs::rename(draft, lab.manifests().join("case.yaml")).unwrap();
}

/// Every path between each two peers. The source addresses are learnt while there is no policy.
fn plan<'a>(lab: &Lab, peers: &[Peer<'a>], pods: &[Pod]) -> Vec<Probe<'a>> {
    let services = Vec::from_iter(pods.iter().enumerate().map(|(index, pod)| {
        let service = lab.service(&format!("s{index}")).backends([pod]).exposed();
        lab.apply_service(&service);
        service
    }));
    let mut probes = Vec::new();
    for (family, protocol) in lab.variants() {
        for (&client, (index, &server)) in peers
            .iter()
            .flat_map(|it| peers.iter().enumerate().map(move |to| (it, to)))
        {
            let target = server.host.address(family, POD_PORT);
            let mut add = |destination, entry: Option<usize>, target| {
                let seen = client.host.reach(protocol, destination).source.ip();
                // A pod meets every frontend on its own node, and keeps its source.
                let meets_frontend = client.is_pod && destination != target;
                let is_translated_here = client.node == entry || meets_frontend;
                let arrives_as_sent =
                    entry == server.node && (is_translated_here || client.node.is_none());
                probes.push(Probe {
                    client,
                    server,
                    protocol,
                    destination,
                    target,
                    sent_to: if is_translated_here {
                        target
                    } else {
                        destination
                    },
                    source: if arrives_as_sent || meets_frontend {
                        client.host.ip(family)
                    } else {
                        seen
                    },
                });
            };
            if client.is_pod || server.is_pod {
                add(target, client.node, target);
            }
            let Some(service) = services.get(index) else {
                continue;
            };
            let other = server.host.address(family, OTHER_PORT);
            add(other, client.node, other);
            let first_node = |port| lab.node(0).address(family, port);
            if client.node.is_some() {
                add(service.cluster_ip(family), client.node, target);
            }
            if client.is_pod || client.node.is_none_or(|node| node == 0) {
                add(first_node(service.node_port()), Some(0), target);
            }
            if index == 0 {
                add(first_node(HOST_PORT), Some(0), target);
            }
        }
    }
    probes
}

impl Probe<'_> {
    fn name(&self) -> String {
        let route = if self.destination == self.target {
            ""
        } else {
            " translated"
        };
        let family = Family::of(self.target.ip()).pick("", " IPv6");
        let (client, server, port) = (self.client.name, self.server.name, self.target.port());
        format!("{client} {server} {}/{port}{route}{family}", self.protocol)
    }

    fn is_allowed(&self, world: &World) -> bool {
        let own = self.client.host.ip(Family::of(self.target.ip()));
        let protocol = if self.protocol == Protocol::Tcp {
            "TCP"
        } else {
            "UDP"
        };
        let allows = |direction, source, destination| {
            world
                .evaluate(
                    direction,
                    Question {
                        source,
                        destination,
                        protocol,
                    },
                )
                .allowed
        };
        let is_own_node = !self.client.is_pod && self.client.node == self.server.node;
        self.destination.ip() == own && self.client.is_pod
            || (allows("egress", own, self.sent_to)
                && (is_own_node || allows("ingress", self.source, self.target)))
    }

    /// Asks the first node on the path, and each that it sends the packet on to.
    fn check_explanation(&self, lab: &Lab, allowed: bool, case: &str) {
        let own = self.client.host.ip(Family::of(self.target.ip()));
        let is_node = !self.client.is_pod && self.client.node.is_some();
        let is_direct = self.destination == self.target;
        let entry = if is_direct { self.server.node } else { Some(0) };
        let first = lab.node(self.client.node.or(entry).unwrap_or(0));
        let explanation = lab.explain(
            first,
            (!is_node).then_some(own),
            self.protocol,
            self.destination,
        );
        let path = &explanation.paths[0];
        assert!(path.policy.iter().all(|it| !it.modelled));
        assert_eq!(
            path.listening == Some(true),
            allowed && self.server.node.is_some(),
            "{explanation:#?}"
        );
        let verdict = if allowed {
            Verdict::Forward
        } else {
            Verdict::Drop
        };
        assert_eq!(
            explanation.verdict,
            verdict,
            "{case}: {}: {explanation:#?}",
            self.name()
        );
        if allowed && !is_direct {
            assert_eq!(explanation.paths[0].backend_address(), Some(self.target));
        }
    }

    fn send(&self) -> Socket {
        let socket = self
            .client
            .host
            .bound_socket(self.protocol, self.destination);
        let socket = socket.unwrap();
        socket.set_nonblocking(true).unwrap();
        // Whatever comes of it shows as an answer or the lack of one.
        let _ = socket.connect(&self.destination.into());
        if self.protocol == Protocol::Udp {
            socket.send(b"?").unwrap();
        }
        socket
    }
}

/// Which probes are answered. Those that should not be go first, so they have had at least as
/// long as the others took.
fn sweep(probes: &[Probe], expected: &[bool]) -> Vec<bool> {
    let mut order = Vec::from_iter(0..probes.len());
    order.sort_by_key(|&index| (expected[index], probes[index].client.name));
    let mut waiting = Vec::new();
    for alike in order.chunk_by(|&one, &other| probes[one].client.name == probes[other].client.name)
    {
        let send = || Vec::from_iter(alike.iter().map(|&index| (index, probes[index].send())));
        waiting.extend(probes[alike[0]].client.host.enter(send));
    }
    let (mut answered, began) = (vec![false; probes.len()], Instant::now());
    let mut limit = scaled(Duration::from_secs(10));
    loop {
        std::thread::sleep(Duration::from_millis(50));
        let is_last = began.elapsed() > limit;
        waiting.retain(|(index, socket)| match { socket }.read(&mut [0; 256]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => true,
            // A denial is silent, so a refusal counts as an answer that should not have come.
            outcome => {
                answered[*index] = outcome.is_ok() || !expected[*index];
                false
            }
        });
        if is_last {
            return answered;
        }
        if waiting.iter().all(|(index, _)| !expected[*index]) {
            limit = Duration::ZERO;
        }
    }
}
