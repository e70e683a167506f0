//! The network around a node: switches that flood, routers that loop, and further subnets.

use std::net::{IpAddr, SocketAddr};

use fairlead_lab::{
    Builder, Connection, DataPlane, Family, Host, Lab, Outcome, POD_PORT, Protocol, Server,
};

#[test]
fn flooded_frames_are_left_alone_by_tc() {
    flooded_frames_are_left_alone(Lab::builder());
}

#[test]
fn flooded_frames_are_left_alone_by_xdp() {
    flooded_frames_are_left_alone(Lab::builder().native_xdp());
}

fn flooded_frames_are_left_alone(builder: Builder) {
    let lab = builder.nodes(3).start();
    let backend = lab.node(2).pod("backend");
    let service = lab.service("web").exposed().backends([&backend]);
    lab.apply_service(&service);
    for family in lab.families() {
        for node in lab.nodes() {
            node.reach(Protocol::Tcp, service.load_balancer_ip(family));
        }
    }
    // The bridge now sends every frame to every port.
    for node in lab.nodes() {
        let port = node.name();
        (lab.router()).configure(&format!("link set {port} type bridge_slave learning off"));
        (lab.router()).configure(&format!("link set {port} type bridge_slave fdb_flush"));
    }
    const DATAGRAMS: u64 = 50;
    for family in lab.families() {
        let (to, before) = (
            service.load_balancer_ip(family),
            backend.server().datagrams(),
        );
        let connection = lab.outside().connect(Protocol::Udp, to);
        for _ in 0..DATAGRAMS {
            assert_eq!(
                connection.exchange(16).unwrap().source.ip(),
                lab.node(0).ip(family)
            );
        }
        assert_eq!(backend.server().datagrams() - before, DATAGRAMS);
        (lab.outside().connect(Protocol::Tcp, to).exchange(1 << 18)).unwrap();
    }
}

#[test]
fn a_load_balancers_address_is_not_sent_back() {
    let lab = Lab::builder().start();
    let (outside, backend) = (lab.outside(), lab.node(1).pod("backend"));
    let service = lab.service("web").exposed().backends([&backend]);
    lab.apply_service(&service);
    for family in lab.families() {
        let address = service.load_balancer_ip(family);
        outside.reach(Protocol::Tcp, address);
        let ranges = lab.node(0).maps().ranges;
        let key = fairlead_abi::RangeKey {
            prefix_bits: 128,
            address: address.ip().into(),
        };
        fairlead_lab::wait_until("the agent to know the address", || {
            (ranges.get(&key).unwrap()).is_some_and(|it| it.has(fairlead_abi::RangeFlags::EXTERNAL))
        });
        let (ip, name) = (address.ip(), family.pick("ip", "ip6"));
        lab.router().nft(&format!(
            "table {name} watch {{ chain count {{
                type filter hook forward priority 0; iifname subnet0 {name} daddr {ip} counter
            }}; }}"
        ));
        for protocol in Protocol::BOTH {
            assert_eq!(
                outside.probe_with_long_timeout(protocol, SocketAddr::new(ip, 81)),
                Outcome::Refused
            );
        }
        use fairlead_lab::rig::{Frame, Segment};
        let (from, to) = (outside.address(family, 5000), SocketAddr::new(ip, 81));
        let strays =
            [Segment::SYN_ACK, Segment::Echo { reply: false }].map(|it| Frame::new(from, to, it));
        crate::ip::send_raw(outside, ip, &strays);
        outside.request(Protocol::Tcp, address);
        let counters = lab.router().run(&format!("nft list table {name} watch"));
        assert!(counters.contains("packets 0 "), "{counters}");
    }
}

#[test]
fn masquerade_takes_the_source_that_the_node_would() {
    let lab = Lab::builder().nodes(1).start();
    let (node, router) = (lab.node(0), lab.router());
    let client = node.pod("client");
    let address = |family: Family, subnet: u8, host: u8| -> IpAddr {
        let v6 = format!("fd00:172:16:{subnet}::{host}");
        family
            .pick(format!("172.16.{subnet}.{host}"), v6)
            .parse()
            .unwrap()
    };
    // The router is also on a second subnet, has a third behind it, and a fourth whose route names a source.
    for family in lab.families() {
        let at =
            |subnet, host| format!("{}/{}", address(family, subnet, host), family.pick(24, 64));
        router.configure(&format!(
            "address add {} dev subnet0\naddress add {} dev lo\naddress add {} dev lo",
            at(1, 1),
            address(family, 2, 1),
            address(family, 3, 1),
        ));
        node.configure(&format!(
            "address add {} dev eth0\nroute add {} via {}\nroute add {} via {} src {}",
            at(1, 2),
            at(2, 0),
            address(family, 1, 1),
            at(3, 0),
            address(family, 1, 1),
            node.ip(family),
        ));
    }
    for family in lab.families() {
        let servers = [1, 2, 3].map(|subnet| address(family, subnet, 1));
        let servers = [&servers[..], &[router.ip(family)]].concat();
        let servers = Vec::from_iter(servers.iter().map(|&ip| SocketAddr::new(ip, POD_PORT)));
        let _server = Server::start(router, "router", &servers);
        let table = node.maps().route_sources;
        fairlead_lab::wait_until("the agent to follow the routes", || {
            table.count().unwrap() == 8
        });
        for (to, protocol) in servers
            .iter()
            .flat_map(|&to| Protocol::BOTH.map(|it| (to, it)))
        {
            let own = node.reach(protocol, to).source.ip();
            assert_eq!(client.request(protocol, to).source.ip(), own, "to {to}");
        }
        let second = client.request(Protocol::Tcp, servers[0]).source.ip();
        assert_eq!(second, address(family, 1, 2));
    }
}

#[test]
fn the_nodes_first_large_datagram_arrives() {
    first_large_datagram_arrives(&Lab::builder().offload_off().start());
}

#[test]
fn the_nodes_first_large_datagram_arrives_with_kube_proxy() {
    first_large_datagram_arrives(&Lab::builder().data_plane(DataPlane::KubeProxy).start());
}

fn first_large_datagram_arrives(lab: &Lab) {
    let node: &Host = lab.node(0);
    for (index, name) in ["local", "remote"].into_iter().enumerate() {
        let backend = lab.node(index).pod(name);
        let service = lab.service(name).exposed().backends([&backend]);
        lab.apply_service(&service);
        for family in lab.families() {
            let balancer = service.load_balancer_ip(family);
            node.reach(Protocol::Udp, balancer);
            if lab.data_plane() == DataPlane::Fairlead && family == Family::V6 {
                fairlead_lab::wait_until("the routing rule", || {
                    node.run("ip -6 rule")
                        .contains(&format!("to {} ", balancer.ip()))
                });
            }
            for to in [node.address(family, service.node_port()), balancer] {
                let connection: Connection = node.connect(Protocol::Udp, to);
                if let Err(error) = connection.exchange(20_000) {
                    panic!("20 kB to {to}, for the {name} backend: {error}");
                }
            }
        }
    }
}
