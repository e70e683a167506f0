//! What the agent does for the flow table: its memory, the changes that it announces, and the
//! clients that it names.

use std::fs;
use std::net::TcpStream;
use std::time::Duration;

use fairlead_abi::{DropReason, Port, Subject};
use fairlead_kernel::FlowSizes;
use fairlead_lab::addresses::{nth, service_range};
use fairlead_lab::{Family, Lab, Node, POD_PORT, Protocol, eventually, wait_until};
use serde_json::{Value, json};

/// What the kernel reports for all the pinned maps, in MiB.
fn map_memory(node: &Node) -> u64 {
    let pins = node.run(&format!(
        "find {} -type f -not -path */links/*",
        node.bpffs().display()
    ));
    let memory = |pin: &str| {
        // Some of the pins are programs.
        let shown = node
            .command("bpftool")
            .args(["-j", "map", "show", "pinned", pin])
            .output();
        let info: Value = serde_json::from_slice(&shown.unwrap().stdout).unwrap();
        info["bytes_memlock"].as_u64().unwrap_or(0)
    };
    pins.lines().map(memory).sum::<u64>() >> 20
}

/// A flow table takes all its memory at once, so it makes no difference how full it is.
#[test]
fn only_the_families_in_use_take_memory() {
    const FLAG: &str = "--max-flows=131072";
    let lab = Lab::builder()
        .nodes(1)
        .families(&[Family::V4])
        .flags(&[FLAG])
        .start();
    let (node, client) = (lab.node(0), lab.node(0).pod("client"));
    let sizes = || node.enter(|| fairlead_kernel::Maps::open_pinned(node.bpffs())?.flow_sizes());
    assert_eq!(sizes().unwrap().v6, FlowSizes::UNUSED);
    let memory = map_memory(node);
    assert!((15..40).contains(&memory), "{memory} MiB");

    let _server = lab.outside().serve(POD_PORT);
    let open = client.connect(Protocol::Tcp, lab.outside().address(Family::V4, POD_PORT));
    let first = open.exchange(16).unwrap();
    let mut dual_stack = node.object();
    dual_stack["spec"]["podCIDRs"] =
        json!([node.pod_range(Family::V4), node.pod_range(Family::V6)]);
    lab.apply_object(&dual_stack);
    node.agent
        .wait_for_log("restarting, to enlarge that flow table");
    wait_until("IPv6's table to grow", || {
        sizes().is_ok_and(|it| it == FlowSizes::both(131_072))
    });
    node.wait_until_ready();
    assert_eq!(open.exchange(16).unwrap(), first);
    let memory = map_memory(node);
    assert!((40..80).contains(&memory), "{memory} MiB");
}

#[test]
fn the_agent_looks_after_the_table() {
    let lab = Lab::builder().nodes(1).flags(&["--max-flows=256"]).start();
    an_unrelated_change_concerns_no_flow(&lab);
    a_new_route_reaches_open_flows(&lab);
    the_tables_for_services_grow_under_traffic(&lab);
    a_pod_that_fills_the_table_is_named(&lab);
}

fn an_unrelated_change_concerns_no_flow(lab: &Lab) {
    let node = lab.node(0);
    let (client, server) = (node.pod("client"), node.pod("server"));
    let service = lab.service("steady").backends([&server]);
    lab.apply_service(&service);
    lab.wait_for_sync();
    let (generation, to) = (node.maps().generation, service.cluster_ip(Family::V4));
    let addresses = [client.ip(Family::V4), server.ip(Family::V4), to.ip()].map(Subject::from);
    let port = Subject::port(fairlead_abi::Protocol::TCP, Port::new(to.port()));
    let subjects = [&addresses[..], &[port, Subject::ALL_FLOWS]].concat();
    let last = || Vec::from_iter(subjects.iter().map(|&it| generation.last_for(it).unwrap()));
    // The node's first routes are announced within a second.
    let mut before = last();
    wait_until("the node to settle", || {
        std::thread::sleep(Duration::from_millis(1500));
        std::mem::replace(&mut before, last()) == before
    });
    let began = generation.current().unwrap();

    let other = node.pod("elsewhere/other");
    let changing = lab.service("changing").exposed().backends([&other]);
    lab.apply_service(&changing);
    lab.apply_object(&json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "closed", "namespace": "elsewhere"},
        "spec": {"podSelector": {}},
    }));
    lab.wait_for_sync();
    lab.delete_service(&changing);
    other.delete();
    lab.wait_for_sync();
    assert!(generation.current().unwrap().0 >= began.0 + 3);
    assert_eq!(last(), before);
}

/// Another flow keeps the old next hop current, so only the agent can tell this one.
fn a_new_route_reaches_open_flows(lab: &Lab) {
    let (node, outside) = (lab.node(0), lab.outside());
    let (client, _server) = (node.pod("routed"), outside.serve(POD_PORT));
    for family in lab.families() {
        let (to, generation) = (outside.address(family, POD_PORT), node.maps().generation);
        let open = client.connect(Protocol::Udp, to);
        open.exchange(16).unwrap();
        let before = generation.last_for(to.ip().into()).unwrap();
        node.configure(&format!("route add unreachable {}", to.ip()));
        wait_until("the flows to that address to be told", || {
            generation.last_for(to.ip().into()).unwrap() != before
        });
        let drops = node.drops(DropReason::NoRoute);
        open.set_timeout(Duration::from_millis(200));
        assert!(open.exchange(16).is_err());
        wait_until("the drop", || node.drops(DropReason::NoRoute) > drops);
        node.configure(&format!("route del unreachable {}", to.ip()));
    }
}

fn the_tables_for_services_grow_under_traffic(lab: &Lab) {
    let node = lab.node(0);
    let (client, web) = (node.pod("asking"), node.pod("web"));
    let service = lab.service("web").backends([&web]);
    lab.apply_service(&service);
    client.reach(Protocol::Tcp, service.cluster_ip(Family::V6));
    let limit = node.maps().frontends.capacity();
    let ports =
        Vec::from_iter((80..90).map(|port| json!({"name": format!("p{port}"), "port": port})));
    let many = Vec::from_iter((0..100).map(|n| {
        let ip = nth(service_range(Family::V4), 20_000 + n);
        let external = Vec::from_iter((1..20).map(|host| format!("100.64.{n}.{host}")));
        json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": format!("many-{n}"), "namespace": "default"},
            "spec": {"clusterIP": ip, "externalIPs": external, "ports": ports},
        })
    }));
    let (draft, file) = (
        lab.directory().join("draft"),
        lab.manifests().join("many.json"),
    );
    fs::write(
        &draft,
        json!({"apiVersion": "v1", "kind": "List", "items": many}).to_string(),
    )
    .unwrap();
    fs::rename(draft, &file).unwrap();
    wait_until("the frontends to outgrow two maps", || {
        for (family, protocol) in lab.variants() {
            client.request(protocol, service.cluster_ip(family));
        }
        node.maps().frontends.count().unwrap() > 18_000
    });
    assert_eq!(
        (limit, node.maps().frontends.capacity()),
        (1 << 19, 1 << 19)
    );
    node.restart_agent(&["--max-flows=256"]);
    assert!(node.maps().frontends.count().unwrap() > 18_000);
    client.request(Protocol::Tcp, service.cluster_ip(Family::V4));
}

fn a_pod_that_fills_the_table_is_named(lab: &Lab) {
    let (node, outside) = (lab.node(0), lab.outside());
    let (hog, _server) = (node.pod("shop/hog"), outside.serve(POD_PORT));
    let to = outside.address(Family::V4, POD_PORT);
    let _held = hog.enter(|| Vec::from_iter((0..300).map(|_| TcpStream::connect(to).unwrap())));
    // The agent sweeps every ten seconds.
    let problems = || node.agent_client().status().unwrap().problems.join("\n");
    let wait_for = |what, holds: &dyn Fn(&str) -> bool| {
        eventually(what, || {
            Some(problems()).filter(|it| holds(it)).ok_or_else(problems)
        });
    };
    wait_for("the pod to be named", &|it| {
        it.contains("the pod shop/hog") && it.contains("300 connections")
    });
    drop(hog.delete());
    wait_for("its flows to go", &str::is_empty);
    assert!(
        !node
            .flows()
            .iter()
            .any(|it| it.is_assured && it.original.1 == to && it.protocol.0 == 6)
    );
}
