//! Nodes with more devices than one plain uplink. `old_kernel` runs those that need modules.

use std::net::{IpAddr, SocketAddr};

use fairlead_lab::{Family, Host, Lab, Namespace, Node, POD_PORT, Pod, wait_until};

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

fn has_programs(node: &Node, device: &str) -> bool {
    let socket = fairlead_api::socket_path(&node.state_dir());
    let status = fairlead_api::Client::new(socket).status().unwrap();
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

    fn check(&self, lab: &Lab, pods: &[Pod; 2]) {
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
                    (RULED, at(NODE, service.node_port())),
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
