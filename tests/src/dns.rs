//! DNS for the lab: messages, a real CoreDNS, and outside addresses for names to have.

use std::fs;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::Path;

use ipnet::IpNet;
use serde_json::{Value, json};
use simple_dns::rdata::{OPT, RData};
use simple_dns::{CLASS, Name, Packet, Question, ResourceRecord, TYPE};

use crate::addresses::nth;
use crate::{Daemon, Family, Host, Lab, Server, Service, deadline, programs};

/// Where [`serve_outside`] listens.
pub const HTTPS: u16 = 443;

fn outside_range(family: Family) -> IpNet {
    let range = family.pick("100.64.0.0/16", "2001:db8:99::/112");
    range.parse().expect("a range")
}

/// One of 65,536 addresses of the outside host.
pub fn address(family: Family, number: u16) -> IpAddr {
    nth(outside_range(family), number.into())
}

/// The name under `ip.test` that [`CoreDns`] gives those addresses.
pub fn name_of(number: u16) -> String {
    format!("{}-{}-{number:x}.ip.test", number >> 8, number & 0xff)
}

/// Has the outside host accept TCP connections at all those addresses.
pub fn serve_outside(lab: &Lab) -> Server {
    for family in lab.families() {
        let (range, outside) = (outside_range(family), lab.outside());
        outside.configure(&format!("route add local {range} dev lo"));
        (lab.router()).configure(&format!("route add {range} via {}", outside.ip(family)));
    }
    let anywhere = Vec::from_iter(
        lab.families()
            .map(|it| SocketAddr::new(it.unspecified(), HTTPS)),
    );
    Server::start(lab.outside(), "outside", &anywhere)
}

/// Applies a Service as `kube-system/NAME` on port 53. Its backends listen on `port`.
pub fn apply_resolver(lab: &Lab, service: &Service, port: u16) {
    let ports =
        ["TCP", "UDP"].map(|it| json!({"name": it.to_lowercase(), "protocol": it, "port": 53}));
    let service = (service.clone().target_port(port)).with_spec(json!({"ports": ports}));
    for mut object in service.objects() {
        object["metadata"]["namespace"] = "kube-system".into();
        lab.apply_object(&object);
    }
}

pub fn resolver_address(service: &Service, family: Family) -> SocketAddr {
    SocketAddr::new(service.cluster_ip(family).ip(), 53)
}

/// Pods with the role `client` may reach pods, link-local addresses, and these names.
pub fn policy(names: &[impl AsRef<str>]) -> Value {
    let names = Vec::from_iter(names.iter().map(AsRef::as_ref));
    let peers = Vec::from_iter(names.chunks(25).map(|it| json!({"domainNames": it})));
    json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2",
        "kind": "ClusterNetworkPolicy",
        "metadata": {"name": "names"},
        "spec": {
            "tier": "Admin",
            "priority": 1,
            "subject": {"pods": {"podSelector": {"matchLabels": {"role": "client"}}}},
            "egress": [
                {"action": "Accept", "to": [{"namespaces": {}}, {"networks": ["169.254.0.0/16"]}]},
                {"action": "Accept", "to": peers},
                {"action": "Deny", "to": [{"networks": ["0.0.0.0/0", "::/0"]}]},
            ],
        },
    })
}

/// It allows an answer of 4,096 bytes.
pub fn question(name: &str, family: Family) -> Packet<'_> {
    let (mut packet, kind) = (Packet::new_query(7), family.pick(TYPE::A, TYPE::AAAA));
    let question = Question::new(
        Name::new_unchecked(name),
        kind.into(),
        CLASS::IN.into(),
        false,
    );
    packet.questions.push(question);
    *packet.opt_mut() = Some(OPT {
        opt_codes: Vec::new(),
        udp_packet_size: 4096,
        version: 0,
    });
    packet
}

pub fn record(name: &str, ttl: u32, ip: IpAddr) -> ResourceRecord<'_> {
    let data = match ip {
        IpAddr::V4(ip) => RData::A(ip.into()),
        IpAddr::V6(ip) => RData::AAAA(ip.into()),
    };
    ResourceRecord::new(Name::new_unchecked(name), CLASS::IN, ttl, data)
}

pub fn answer(name: &str, ttl: u32, ip: IpAddr) -> Packet<'_> {
    let mut packet = question(name, Family::of(ip)).into_reply();
    packet.answers.push(record(name, ttl, ip));
    packet
}

pub fn bytes(packet: &Packet<'_>) -> Vec<u8> {
    packet.build_bytes_vec_compressed().expect("a message")
}

/// A socket for one resolver. The calling thread must be in the client's namespace.
pub fn socket(resolver: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind((Family::of(resolver.ip()).unspecified(), 0)).unwrap();
    socket.connect(resolver).unwrap();
    socket.set_read_timeout(Some(deadline())).unwrap();
    socket
}

#[track_caller]
pub fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut bytes = [0; 4096];
    let length = socket.recv(&mut bytes).expect("an answer");
    bytes[..length].to_vec()
}

/// Asks once, over UDP, and returns the number of answers. The thread must be as for [`socket`].
#[track_caller]
pub fn ask(resolver: SocketAddr, name: &str, family: Family) -> usize {
    let socket = socket(resolver);
    socket.send(&bytes(&question(name, family))).unwrap();
    Packet::parse(&receive(&socket)).unwrap().answers.len()
}

pub struct CoreDns(#[expect(dead_code, reason = "dropping it ends the process")] Daemon);

impl CoreDns {
    /// It answers for [`name_of`], and for the zone `a.test` from `records`.
    pub fn start(
        host: &Host,
        directory: &Path,
        addresses: &[IpAddr],
        port: u16,
        records: &str,
    ) -> Self {
        let file = |suffix| {
            directory.join(format!(
                "coredns-{}.{suffix}",
                host.name().replace('/', "-")
            ))
        };
        let zone = format!("$ORIGIN a.test.\n@ 600 SOA ns root 1 600 600 600 600\n{records}");
        fs::write(file("zone"), zone).unwrap();
        let bind = Vec::from_iter(addresses.iter().map(ToString::to_string)).join(" ");
        let template = |kind, address| {
            format!(
                "template IN {kind} {{\n match ^(?P<a>[0-9]+)-(?P<b>[0-9]+)-(?P<c>[0-9a-f]+)[.]\n \
                 answer \"{{{{ .Name }}}} 600 IN {kind} {address}\"\n}}\n"
            )
        };
        let configuration = format!(
            "ip.test:{port} {{\n bind {bind}\n{}{}}}\na.test:{port} {{\n bind {bind}\n file {}\n}}\n",
            template("A", "100.64.{{ .Group.a }}.{{ .Group.b }}"),
            template("AAAA", "2001:db8:99::{{ .Group.c }}"),
            file("zone").display(),
        );
        fs::write(file("conf"), configuration).unwrap();
        let daemon = Daemon::new(format!("CoreDNS in {}", host.name()), file("log"));
        let mut command = host.command(programs::tool("coredns"));
        command.arg("-conf").arg(file("conf"));
        daemon.start(command);
        // It prints its version once it listens.
        daemon.wait_for_log("CoreDNS-");
        Self(daemon)
    }
}
