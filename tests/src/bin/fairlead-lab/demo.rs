//! A first look at Fairlead. Its first part needs no Kubernetes programs.

use std::fs;
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::Result;
use fairlead_abi::Counter;
use fairlead_lab::{Family, Host, Lab, Pod, Protocol, in_parallel, wait_until};

const NODES: &str = include_str!("../../../../examples/demo/nodes.yaml");
const SERVICE: &str = include_str!("../../../../examples/demo/service.yaml");
const ENDPOINTS: &str = include_str!("../../../../examples/demo/endpoints.yaml");
const CLUSTER_IPS: [&str; 2] = ["10.96.0.80:80", "[fd00:10:96::80]:80"];
const NODE_PORT: u16 = 30080;
const REQUESTS: usize = 300;

pub fn run(has_api_server: bool) -> Result<()> {
    heading("Starting three nodes in network namespaces, from examples/demo/");
    let lab = Lab::builder()
        .zones(&["east", "east", "west"])
        .native_xdp()
        .idle()
        .start();
    for node in lab.nodes() {
        lab.delete_object(&node.object());
    }
    for (file, text) in [
        ("nodes.yaml", NODES),
        ("service.yaml", SERVICE),
        ("endpoints.yaml", ENDPOINTS),
    ] {
        write_manifest(&lab, file, text)?;
    }
    let backends = in_parallel(lab.nodes().iter().zip(1..), |(node, number)| {
        node.start_agent(&[]);
        node.pod(&format!("web-{number}"))
    });
    let client = lab.node(0).pod("client");
    for (node, pod) in lab.nodes().iter().zip(&backends) {
        let (zone, ip) = (node.zone().unwrap_or_default(), node.ip(Family::V4));
        let [v4, v6] = Family::BOTH.map(|family| pod.ip(family));
        println!(
            "  {}  {ip}  zone {zone}   pod {}  {v4}  {v6}",
            node.name(),
            pod.name()
        );
    }

    heading("node1$ fairlead service list");
    for line in lab.node(0).fairlead(&["service", "list"]).lines() {
        println!("  {line}");
    }

    let [v4, v6] = [CLUSTER_IPS[0].parse()?, CLUSTER_IPS[1].parse()?];
    show_spread("a pod to the ClusterIP", &client, v4, &backends);
    show_spread("a pod to the ClusterIP", &client, v6, &backends);
    let node_port = lab.node(0).address(Family::V4, NODE_PORT);
    show_spread(
        "outside to the node port",
        lab.outside(),
        node_port,
        &backends,
    );
    println!(
        "  XDP forwarded {} packets on node1.",
        lab.node(0).counter(Counter::XdpForwarded)
    );

    heading("Removing web-2 from endpoints.yaml");
    let remaining: Vec<_> = ENDPOINTS
        .lines()
        .filter(|line| !line.contains("node2"))
        .collect();
    let start = Instant::now();
    write_manifest(&lab, "endpoints.yaml", &remaining.join("\n"))?;
    wait_until("traffic to leave web-2", || {
        !client.spread(Protocol::Tcp, v4, 35).contains_key("web-2")
    });
    println!(
        "  Traffic followed within {} ms.",
        start.elapsed().as_millis()
    );
    show_spread("a pod to the ClusterIP", &client, v4, &backends);

    let question = "explain --from pod/default/client --to svc/default/web:80";
    heading(&format!("node1$ fairlead {question}"));
    for line in lab
        .node(0)
        .fairlead(&Vec::from_iter(question.split(' ')))
        .lines()
    {
        println!("{}", format!("  {line}").trim_end());
    }

    drop((client, backends, lab));
    if has_api_server {
        crate::demo_load_balancer::run();
    }
    heading("Cleaned up. `cargo xtask lab up` starts a cluster to try things in.");
    Ok(())
}

fn write_manifest(lab: &Lab, file: &str, text: &str) -> Result<()> {
    let draft = lab.directory().join(file);
    fs::write(&draft, text)?;
    Ok(fs::rename(draft, lab.manifests().join(file))?)
}

pub fn heading(text: &str) {
    println!("\n{text}");
}

fn show_spread(what: &str, client: &Host, to: SocketAddr, backends: &[Pod]) {
    heading(&format!("{REQUESTS} connections from {what}, {to}"));
    let spread = client.spread(Protocol::Tcp, to, REQUESTS);
    for pod in backends {
        let count = spread.get(pod.name()).copied().unwrap_or(0);
        let line = format!(
            "  {} on {}  {count:>3}  {}",
            pod.name(),
            pod.node_name(),
            "█".repeat(count / 4)
        );
        println!("{}", line.trim_end());
    }
}
