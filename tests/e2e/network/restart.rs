//! The data path goes on without the agent, and each agent repairs what it finds.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use fairlead_lab::{Family, Lab, Node, POD_PORT, Protocol, eventually, wait_until};

use super::{footprint, link_pins, sorted, status};

/// Each hook of the node, and how our program is on it.
fn attachments(node: &Node) -> Vec<String> {
    let all = status(node).datapath.attachments.into_iter();
    sorted(all.map(|it| format!("{} {} {} {}", it.device, it.hook, it.program, it.mechanism)))
}

/// Ends the traffic when it is dropped, also by a panic.
struct Running<'a>(&'a AtomicBool);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

#[test]
fn restarts_lose_nothing_with_either_mechanism() {
    let lab = Lab::builder()
        .subnets(&[0, 1])
        .flags(&["--xdp", "generic"])
        .start();
    let node = lab.node(0);
    let (client, web) = (node.pod("client"), lab.node(1).pod("web"));
    let service = lab.service("web").backends([&web]).exposed();
    lab.apply_service(&service);
    let mut paths = Vec::new();
    for (family, protocol) in lab.variants() {
        paths.extend([&*client, &**node].map(|from| (from, protocol, service.cluster_ip(family))));
        paths.push((
            lab.outside(),
            protocol,
            node.address(family, service.node_port()),
        ));
    }
    let open = paths.iter().map(|&(from, protocol, to)| {
        from.reach(protocol, to);
        from.connect(protocol, to)
    });
    let open: Vec<_> = open.collect();
    let usual = attachments(node);
    assert_eq!(usual.len(), 9, "{usual:#?}");
    let with_clsact = sorted(usual.iter().map(|line| line.replace("tcx", "clsact")));

    for (mechanism, expected) in [("clsact", &with_clsact), ("auto", &usual)] {
        let restart = |max_flows| {
            node.agent.kill();
            node.start_agent(&["--xdp=generic", "--tc-attach", mechanism, max_flows]);
            assert_eq!(&attachments(node), expected);
            let is_filter = |it: &&String| it.starts_with("eth0 ingress") && it.ends_with("clsact");
            let filters = node.run("tc filter show dev eth0 ingress");
            assert_eq!(
                filters.matches("direct-action").count(),
                expected.iter().filter(is_filter).count()
            );
        };
        // Not under load: Linux stops a device for a moment to add or remove its clsact.
        restart("--max-flows=65536");
        let running = AtomicBool::new(true);
        thread::scope(|scope| {
            // Datagrams are never sent again, so one lost packet fails the test.
            scope.spawn(|| {
                while running.load(Ordering::Relaxed) {
                    for (connection, &(from, protocol, to)) in open.iter().zip(&paths) {
                        connection.exchange(64).unwrap();
                        from.request(protocol, to);
                    }
                    thread::sleep(std::time::Duration::from_millis(2));
                }
            });
            let _running = Running(&running);
            restart("--max-flows=32768");
        });
    }
    assert_eq!(node.max_flows(), 32768);
}

#[test]
fn damage_is_repaired() {
    let lab = Lab::builder()
        .subnets(&[0, 1])
        .flags(&["--sync-period", "1s"])
        .start();
    let node = lab.node(0);
    let (client, web) = (node.pod("client"), lab.node(1).pod("web"));
    let service = lab.service("web").backends([&web]);
    lab.apply_service(&service);
    let hooks = attachments(node);
    let is_whole = || {
        eventually("every hook", || {
            Some(attachments(node))
                .filter(|now| *now == hooks)
                .ok_or("some differ")
        });
        for family in Family::BOTH {
            client.reach(Protocol::Tcp, service.cluster_ip(family));
            node.reach(Protocol::Tcp, service.cluster_ip(family));
            node.reach(Protocol::Tcp, client.address(family, POD_PORT));
        }
    };
    is_whole();
    let before = footprint(node);

    node.run("ip -4 route flush proto 70");
    node.run("ip -6 route flush proto 70");
    node.run("ip neighbour flush dev fairlead-vxlan nud permanent");
    node.sysctl("ipv4/ip_forward", "0");
    node.maps()
        .locals
        .remove(&client.ip(Family::V6).into())
        .unwrap();
    for pin in link_pins(node) {
        node.enter(|| fs::remove_file(node.bpffs().join("links").join(pin)))
            .unwrap();
    }
    is_whole();
    wait_until("all to be as it was", || footprint(node) == before);
    assert!(node.agent.log().contains("repaired changes"));

    node.configure("link del fairlead0\nlink del fairlead-vxlan");
    is_whole();

    // The pins outlive a device, and its successor may have the same index.
    node.agent.stop();
    let index = node.run("ip -oneline link show fairlead0");
    let index = index.split(':').next().unwrap();
    node.configure(&format!(
        "link del fairlead0\nlink add fairlead0 index {index} type veth peer name fairlead1"
    ));
    let pins = link_pins(node);
    node.start_agent(&[]);
    is_whole();
    assert_eq!(link_pins(node), pins);

    node.restart_agent(&["--sync-period=1s", "--tc-attach=clsact"]);
    node.run("tc filter del dev eth0 ingress");
    node.run("tc qdisc del dev fairlead0 clsact");
    wait_until("the filters, and their repair to be counted", || {
        attachments(node).len() == hooks.len() && node.metric("fairlead_repairs_total") >= 2
    });
    for family in Family::BOTH {
        node.reach(Protocol::Tcp, service.cluster_ip(family));
    }
}
