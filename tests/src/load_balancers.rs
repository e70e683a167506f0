//! Services that get their addresses from a pool, and the nodes' link as the router sees it.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fairlead_api::{LoadBalancerStatus, Status};
use nix::sys::socket::{LinkAddr, MsgFlags, sendto};
use serde_json::{Value, json};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{Family, Lab, Node, SERVICE_PORT, Service, eventually, scaled};

/// Addresses of the nodes' link that no host has.
pub const ON_LINK_POOL: [&str; 2] = ["192.168.10.200-192.168.10.219", "fd00:192:168:10::c0/123"];

const BRIDGE: &str = "subnet0";

impl Lab {
    /// A LoadBalancer with no address yet.
    pub fn load_balancer(&self, name: &str) -> Service {
        self.service(name)
            .with_spec(json!({"type": "LoadBalancer"}))
    }

    /// What is in the Service's status now, each with the Service's port.
    #[track_caller]
    pub fn assigned(&self, service: &Service) -> Vec<SocketAddr> {
        let path = format!("/api/v1/namespaces/default/services/{}", service.name());
        let object: Value =
            serde_json::from_str(&self.control_plane().get(&path).unwrap()).unwrap();
        let ingress = object["status"]["loadBalancer"]["ingress"].as_array();
        let ips = ingress
            .into_iter()
            .flatten()
            .filter_map(|it| it["ip"].as_str()?.parse().ok());
        ips.map(|ip| SocketAddr::new(ip, SERVICE_PORT)).collect()
    }

    /// Applies the Service, and waits until it has addresses.
    #[track_caller]
    pub fn allocate(&self, service: &Service) -> Vec<SocketAddr> {
        self.apply_service(service);
        eventually(&format!("{} to get an address", service.name()), || {
            Some(self.assigned(service))
                .filter(|it| !it.is_empty())
                .ok_or("it has none")
        })
    }

    /// Takes the node's port out of the bridge, or puts it back. Its carrier stays.
    pub fn set_attached(&self, node: &Node, is_attached: bool) {
        let master = if is_attached {
            "master subnet0"
        } else {
            "nomaster"
        };
        (self.router()).configure(&format!("link set {} {master}", node.name()));
    }

    /// The node that the router's neighbour table has for the address.
    pub fn router_neighbour(&self, ip: IpAddr) -> Option<&Node> {
        let entry = self
            .router()
            .run(&format!("ip neighbour show {ip} dev {BRIDGE}"));
        (self.nodes().iter()).find(|node| entry.contains(&node.mac()))
    }

    /// Asks the link who has the address. Returns a node's name, or else a MAC, for each answer.
    pub fn answering(&self, ip: IpAddr) -> Vec<String> {
        let router = self.router();
        let macs = router.enter(|| match (ip, router.ip(Family::of(ip))) {
            (IpAddr::V4(ip), IpAddr::V4(source)) => ask_by_arp(source, ip),
            (IpAddr::V6(ip), _) => solicit(ip),
            _ => unreachable!(),
        });
        let name = |mac: String| {
            let node = self.nodes().iter().find(|node| node.mac() == mac);
            node.map_or(mac, |node| node.name().to_owned())
        };
        macs.into_iter().map(name).collect()
    }

    /// Waits until some node answers for the address, and no other.
    #[track_caller]
    pub fn holder(&self, ip: IpAddr) -> &Node {
        eventually(&format!("one node to answer for {ip}"), || {
            let answers = self.answering(ip);
            let node = self.nodes().iter().find(|node| answers == [node.name()]);
            node.ok_or(format!("these answer: {answers:?}"))
        })
    }

    /// The messages of the Service's Events with this reason, once there is one.
    #[track_caller]
    pub fn wait_for_event(&self, name: &str, reason: &str) -> String {
        let path =
            format!("/api/v1/events?fieldSelector=involvedObject.name={name},reason={reason}");
        eventually(&format!("an Event {reason} on {name}"), || {
            let list: Value = serde_json::from_str(&self.control_plane().get(&path)?)?;
            let items = list["items"].as_array().into_iter().flatten();
            let messages = Vec::from_iter(items.filter_map(|it| it["message"].as_str()));
            ensure!(!messages.is_empty(), "there is none");
            Ok(messages.join("\n"))
        })
    }
}

impl Node {
    pub fn mac(&self) -> String {
        let mac = self.enter(|| std::fs::read_to_string("/sys/class/net/eth0/address"));
        mac.expect("reading a MAC").trim().to_owned()
    }

    #[track_caller]
    pub fn load_balancers(&self) -> LoadBalancerStatus {
        let status: Status =
            serde_json::from_str(&self.fairlead(&["status", "-o", "json"])).unwrap();
        status.load_balancers.expect("the agent has no pool")
    }
}

fn bridge() -> LinkAddr {
    let devices = nix::ifaddrs::getifaddrs().unwrap();
    let mut bridge = devices.filter(|it| it.interface_name == BRIDGE);
    (bridge.find_map(|it| it.address?.as_link_addr().copied())).expect("the router's bridge")
}

fn ask_by_arp(source: Ipv4Addr, target: Ipv4Addr) -> Vec<String> {
    let protocol = i32::from((libc::ETH_P_ARP as u16).to_be()).into();
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(protocol)).unwrap();
    let (link, header) = (bridge(), [8, 6, 0, 1, 8, 0, 6, 4, 0, 1]);
    let (mac, source, target) = (link.addr().unwrap(), source.octets(), target.octets());
    let request = [
        &[0xff; 6][..],
        &mac,
        &header,
        &mac,
        &source,
        &[0; 6],
        &target,
    ]
    .concat();
    sendto(socket.as_raw_fd(), &request, &link, MsgFlags::empty()).unwrap();
    collect(socket, |frame| {
        let is_answer = *frame.get(28..42)? == [&target[..], &mac, &source].concat();
        (is_answer && frame[21] == 2).then(|| &frame[22..28])
    })
}

/// The kernel checks the answers' checksums.
fn solicit(target: Ipv6Addr) -> Vec<String> {
    let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)).unwrap();
    socket.set_multicast_hops_v6(255).unwrap();
    let (link, target) = (bridge(), target.octets());
    let mut group = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).octets();
    group[13..].copy_from_slice(&target[13..]);
    let request = [
        &[135, 0, 0, 0, 0, 0, 0, 0][..],
        &target,
        &[1, 1],
        &link.addr().unwrap(),
    ]
    .concat();
    let to = SocketAddrV6::new(group.into(), 0, 0, link.ifindex() as u32);
    socket.send_to(&request, &to.into()).unwrap();
    collect(socket, |message| {
        let is_solicited = message[0] == 136 && message.get(4)? & 0x40 != 0;
        (is_solicited && *message.get(8..24)? == target).then(|| message.get(26..32))?
    })
}

/// Kernels answer while the request is being sent, so the wait is only a margin.
fn collect(mut socket: Socket, sender: impl Fn(&[u8]) -> Option<&[u8]>) -> Vec<String> {
    let margin = scaled(Duration::from_millis(50));
    socket.set_read_timeout(Some(6 * margin)).unwrap();
    let (start, mut buffer, mut macs) = (Instant::now(), [0; 256], Vec::new());
    for read in 0.. {
        let Ok(length) = socket.read(&mut buffer) else {
            break;
        };
        let bytes = sender(&buffer[..length]).map(|it| it.iter().map(|byte| format!("{byte:02x}")));
        macs.extend(bytes.map(|it| Vec::from_iter(it).join(":")));
        if !macs.is_empty() {
            socket.set_read_timeout(Some(margin)).unwrap();
        }
        if read > 100 && start.elapsed() > 6 * margin {
            break;
        }
    }
    macs
}
