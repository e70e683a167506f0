//! Nodes with more devices than one plain uplink. `old_kernel` runs those that need modules.

use std::net::{IpAddr, SocketAddr};

use fairlead_abi::Counter;
use fairlead_api::{Client, Filter, Request, Response, Status, socket_path};
use fairlead_kernel::inventory;
use fairlead_lab::{Family, Host, Lab, Namespace, Node, POD_PORT, Pod, Protocol, wait_until};

/// The agent serves NodePorts on every device.
pub const FLAG: &str = "--nodeport-addresses=all";

#[test]
fn a_second_uplink_has_its_own_routes() {
    let lab = Lab::builder().flags(&[FLAG, "--xdp=generic"]).start();
    let pods = [lab.node(0).pod("near"), lab.node(1).pod("far")];
    let side = Side::behind(lab.node(0), 1, "eth1");
    side.configure("eth1");
    side.check(&lab, &pods);
}

#[test]
fn an_unchanged_program_is_not_replaced() {
    let lab = Lab::builder().native_xdp().start();
    let (node, _near, far) = (lab.node(0), lab.node(0).pod("near"), lab.node(1).pod("far"));
    let service = lab.service("far").exposed().backends([&far]);
    lab.apply_service(&service);
    let ids = || {
        let attached = node.enter(|| inventory::attached_programs(node.bpffs()));
        Vec::from_iter(attached.unwrap().iter().map(|it| it.id))
    };
    let mut last = ids();
    for (flags, is_changed) in [
        (&[][..], false),
        (&["--max-flows=20000"], true),
        (&["--max-flows=20000", "--datapath-log=true"], true),
        (&["--max-flows=20000", "--datapath-log=true"], false),
    ] {
        node.agent.kill();
        node.start_agent(&[&["--xdp=native"], flags].concat());
        let now = ids();
        assert_eq!(now.len(), last.len());
        let as_expected = now
            .iter()
            .zip(&last)
            .all(|(now, last)| (now != last) == is_changed);
        assert!(as_expected, "with {flags:?}: {last:?}, and then {now:?}");
        last = now;
        for family in Family::BOTH {
            monitor_sees_xdp(&lab, node.address(family, service.node_port()));
        }
    }
}

fn monitor_sees_xdp(lab: &Lab, node_port: SocketAddr) {
    let node = lab.node(0);
    lab.outside().reach(Protocol::Tcp, node_port);
    let request = Request::Monitor {
        filter: Filter::default(),
        verdicts: Vec::new(),
        audited: false,
    };
    let agent = Client::new(socket_path(&node.state_dir()));
    let mut responses = agent.stream(&request).unwrap().map(Result::unwrap);
    assert!(matches!(responses.next(), Some(Response::Listening)));
    // XDP opens the flow, so no other program reports it.
    let before = node.counter(Counter::XdpForwarded);
    let client = lab.outside().connect(Protocol::Tcp, node_port);
    client.exchange(16).unwrap();
    assert!(node.counter(Counter::XdpForwarded) > before);
    let port = client.local_address().port();
    assert!(responses.any(|response| {
        matches!(response, Response::Event(it) if it.connection.source.port == Some(port))
    }));
}

#[test]
fn status_and_doctor_say_why_there_is_no_xdp() {
    let lab = Lab::builder().nodes(1).start();
    for command in ["status", "doctor"] {
        let printed = lab.node(0).fairlead_command(&[command]).output().unwrap();
        let printed = String::from_utf8(printed.stdout).unwrap();
        assert!(printed.contains("eth0: a veth"), "{printed}");
    }
}

pub fn a_vlan_on_a_bond_is_an_uplink(lab: &Lab, pods: &[Pod; 2]) {
    let side = Side::behind(lab.node(0), 2, "member");
    for end in side.ends() {
        end.configure(
            "link add bond up type bond mode active-backup
             link set member down
             link set member master bond
             link add link bond name vlan up type vlan id 7",
        );
    }
    side.configure("vlan");
    side.check(lab, pods);
    assert!(!has_programs(side.node, "bond") && !has_programs(side.node, "member"));

    // With a default route the bond itself is an uplink, and its driver would take XDP.
    side.node
        .configure("route add default dev bond metric 9999");
    wait_until("the reason for no XDP on the bond", || {
        status(side.node).datapath.without_xdp.contains_key("bond")
    });
    assert!(has_programs(side.node, "bond") && !side.node.run("ip link").contains("xdp"));
    side.node
        .configure("route del default dev bond metric 9999");
}

pub fn a_tunnel_without_ethernet_is_an_uplink(lab: &Lab, pods: &[Pod; 2]) {
    let side = Side::behind(lab.node(0), 3, "under");
    for (end, (local, remote)) in side.ends().into_iter().zip([(1, 2), (2, 1)]) {
        // In this mode it is IPIP that also carries IPv6.
        end.configure(&format!(
            "address add 172.31.0.{local}/24 dev under
             link add tunnel up type sit mode any local 172.31.0.{local} remote 172.31.0.{remote}"
        ));
    }
    side.configure("tunnel");
    side.check(lab, pods);
}

/// Without a remote address, GRE has its outer headers for a link header. It is as long as IPoIB's.
pub fn a_device_with_another_link_header_is_an_uplink(lab: &Lab, pods: &[Pod; 2]) {
    let side = Side::behind(lab.node(0), 4, "below");
    let ends = side.ends().into_iter();
    for (end, (local, remote, neighbour)) in ends.zip([(1, 2, PEER), (2, 1, NODE)]) {
        let [v4, v6] = Family::BOTH.map(|family| ip(side.number, neighbour, family));
        end.configure(&format!(
            "address add 172.31.1.{local}/24 dev below
             link add mgre up type gre local 172.31.1.{local} ttl 64
             neighbour add {v4} lladdr 172.31.1.{remote} dev mgre
             neighbour add {v6} lladdr 172.31.1.{remote} dev mgre"
        ));
    }
    side.configure("mgre");
    // As under kube-proxy, a reply that crosses the stack is routed before it is translated.
    side.check_with_client(lab, pods, ROUTED);
    side.check_own_connections(lab);
}

/// As Calico's `tunl0`, which takes each packet's remote address from its route.
pub fn the_node_reaches_backends_through_a_multipoint_tunnel(lab: &Lab, flag: &str) {
    let node = lab.node(0);
    node.agent.stop();
    node.agent
        .start(node.agent_command(&["--mode=proxy", flag]));
    let agent = Client::new(socket_path(&node.state_dir()));
    wait_until("the agent to be ready in proxy mode", || {
        agent.status().is_ok_and(|status| status.ready)
    });
    let side = Side::behind(node, 5, "cable");
    let ends = side.ends().into_iter();
    for (end, (local, remote, near, far)) in ends.zip([(1, 2, NODE, ROUTED), (2, 1, ROUTED, NODE)])
    {
        let [near4, near6] = Family::BOTH.map(|family| ip(side.number, near, family));
        let [far4, far6] = Family::BOTH.map(|family| ip(side.number, far, family));
        // The first tunnel of a kind loads its module, which makes `tunl0` or `sit0`.
        end.configure(&format!(
            "address add 172.31.2.{local}/24 dev cable
             link add loader4 type ipip remote 192.0.2.4
             link add loader6 type sit remote 192.0.2.6
             link set tunl0 up
             link set sit0 up
             address add {near4} dev tunl0
             address add {near6} dev sit0 nodad
             route add {far4} via 172.31.2.{remote} dev tunl0 onlink
             route add {far6} via ::172.31.2.{remote} dev sit0 onlink"
        ));
    }
    wait_until("programs on the tunnels", || {
        has_programs(side.node, "tunl0") && has_programs(side.node, "sit0")
    });
    side.check_own_connections(lab);
}

fn status(node: &Node) -> Status {
    Client::new(socket_path(&node.state_dir()))
        .status()
        .unwrap()
}

fn has_programs(node: &Node, device: &str) -> bool {
    let status = status(node);
    let hooks = status.datapath.attachments.iter();
    hooks.filter(|it| it.device == device).count() >= 2
}

/// A network that only one device of the node leads to. The default route does not.
struct Side<'a> {
    node: &'a Node,
    number: u8,
    peer: Host,
}

/// The hosts of a side. The last two are beyond the peer's link.
const NODE: (u8, u8) = (0, 1);
const PEER: (u8, u8) = (0, 2);
const ROUTED: (u8, u8) = (1, 1);
/// Only a rule for the node's address on this link leads here.
const RULED: (u8, u8) = (2, 1);

fn ip(side: u8, (subnet, host): (u8, u8), family: Family) -> IpAddr {
    let v4 = format!("172.{}.{subnet}.{host}", 16 + side);
    let v6 = format!("fd00:172:{side}:{subnet}::{host}");
    family.pick(v4, v6).parse().unwrap()
}

impl<'a> Side<'a> {
    fn behind(node: &'a Node, number: u8, cable: &str) -> Self {
        let namespace = Namespace::create();
        node.configure(&format!(
            "link add {cable} index {} up type veth peer name {cable} netns {}",
            900 + u32::from(number),
            namespace.path().display()
        ));
        namespace.configure(&format!("link set lo up\nlink set {cable} up"));
        let ips = Family::BOTH.map(|family| ip(number, ROUTED, family));
        let peer = Host::new("peer", namespace, ips.to_vec());
        Self { node, number, peer }
    }

    fn ends(&self) -> [&Namespace; 2] {
        [self.node, &self.peer]
    }

    fn configure(&self, device: &str) {
        let table = 100 + self.number;
        for family in Family::BOTH {
            let [node, peer, routed, ruled] =
                [NODE, PEER, ROUTED, RULED].map(|host| ip(self.number, host, family));
            let (link, version) = family.pick(("24", "-4"), ("64 nodad", "-6"));
            self.peer.configure(&format!(
                "address add {peer}/{link} dev {device}
                 address add {routed} dev lo
                 address add {ruled} dev lo
                 route add default via {node}"
            ));
            self.node.configure(&format!(
                "address add {node}/{link} dev {device}
                 route add {routed} via {peer}
                 route add default via {peer} table {table}"
            ));
            (self.node).run(&format!("ip {version} rule add from {node} lookup {table}"));
        }
        wait_until("programs on the device", || has_programs(self.node, device));
    }

    /// The node connects to a Service whose backend is the peer.
    fn check_own_connections(&self, lab: &Lab) {
        let _server = self.peer.serve(POD_PORT);
        let service = lab.numbered_service("peer").backends([&self.peer]);
        lab.apply_service(&service);
        for (family, protocol) in lab.variants() {
            self.node.reach(protocol, service.cluster_ip(family));
            let connection = self.node.connect(protocol, service.cluster_ip(family));
            // Later packets take the fast path.
            for _ in 0..3 {
                let seen = connection.exchange(1000).unwrap().source;
                assert_eq!(seen.ip(), ip(self.number, NODE, family));
            }
        }
    }

    fn check(&self, lab: &Lab, pods: &[Pod; 2]) {
        self.check_with_client(lab, pods, RULED);
    }

    fn check_with_client(&self, lab: &Lab, pods: &[Pod; 2], node_port_client: (u8, u8)) {
        let services = pods.each_ref().map(|pod| {
            let service = lab.numbered_service("side").exposed().backends([pod]);
            lab.apply_service(&service);
            (pod, service)
        });
        let _peer_server = self.peer.serve(POD_PORT);
        for (family, protocol) in lab.variants() {
            let at = |host, port| SocketAddr::new(ip(self.number, host, family), port);
            let reach = |from, to| {
                fairlead_lab::eventually(&format!("{protocol} from {from} to {to}"), || {
                    self.peer.probe_from(protocol, from, to).reply()
                })
            };
            // Replies follow the node's routes and rules, whichever node has the backend.
            for (pod, service) in &services {
                for (from, to) in [
                    (ROUTED, service.load_balancer_ip(family)),
                    (node_port_client, at(NODE, service.node_port())),
                ] {
                    assert_eq!(reach(at(from, 0), to).backend, pod.name());
                }
            }
            // A pod takes the address of the device that it leaves by.
            let egress = pods[0].connect(protocol, at(ROUTED, POD_PORT));
            let seen = egress.exchange(1000).unwrap().source;
            assert_eq!(seen.ip(), at(NODE, 0).ip());

            // The node's own traffic is none of ours.
            let _own = fairlead_lab::Server::start(self.node, "own", &[at(NODE, 22)]);
            let reply = reach(at(RULED, 0), at(NODE, 22));
            assert_eq!(reply.source.ip(), at(RULED, 0).ip());
            let reply = self.node.request(protocol, at(ROUTED, POD_PORT));
            assert_eq!(reply.source.ip(), at(NODE, 0).ip());
        }
    }
}
