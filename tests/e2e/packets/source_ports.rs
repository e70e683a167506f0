//! Who gets which source port.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener, UdpSocket};

use fairlead_abi::flow_table::{HIGH_PORTS, LOW_PORTS};
use fairlead_abi::{
    Address, ChoiceFlags, DropReason, Frontend, FrontendKey, PodKey, Port, Protocol, Scope,
};
use fairlead_kernel::flows::Excess;
use fairlead_lab::Family;
use fairlead_lab::rig::{
    At, Frame, Rig, Segment, TUNNEL_PORT, Verdict, node_ip, outside_ip, pod_device, pod_ip,
};

use super::{at, check_all, frontend, remote_backends, reversed};

#[test]
fn a_flow_gets_the_port_that_linux_would_give() {
    check_all(&[
        one_socket_shows_one_port_to_all_servers,
        a_port_that_must_change_stays_in_its_class,
        the_ports_that_the_node_uses_are_never_taken,
        the_node_and_a_pod_want_one_port,
        a_syn_that_met_time_wait_keeps_its_port_once,
    ]);
}

fn masqueraded_port(rig: &Rig, pod: u32, port: u16, server: SocketAddr, segment: Segment) -> u16 {
    let family = if server.is_ipv4() {
        Family::V4
    } else {
        Family::V6
    };
    let ends = (at(pod_ip(family, pod), port), server);
    let source = rig.send(At::FromPod(pod), ends, segment).source;
    assert_eq!(source.ip(), node_ip(family));
    source.port()
}

fn one_socket_shows_one_port_to_all_servers(rig: &Rig, family: Family) {
    let ports_seen = |own| {
        let seen = |port| masqueraded_port(rig, 0, own, at(outside_ip(family), port), Segment::Udp);
        Vec::from_iter(BTreeSet::from([3478, 3479, 3480].map(seen)))
    };
    assert_eq!(ports_seen(41_640), [41_640]);
    let _the_nodes = UdpSocket::bind(at(node_ip(family), 41_641)).unwrap();
    assert!(matches!(ports_seen(41_641)[..], [other] if other != 41_641));
}

fn a_port_that_must_change_stays_in_its_class(rig: &Rig, family: Family) {
    let server = at(outside_ip(family), 2049);
    for (first, class) in [(300, 1..=511), (700, 600..=1023), (5000, HIGH_PORTS)] {
        let ports = first..first + 40;
        for port in ports.clone() {
            assert_eq!(masqueraded_port(rig, 0, port, server, Segment::SYN), port);
        }
        for port in ports {
            let changed = masqueraded_port(rig, 1, port, server, Segment::SYN);
            assert!(changed != port && class.contains(&changed), "{changed}");
        }
    }
    let service = frontend(family, 0);
    let backends = remote_backends(family, 0..1);
    rig.serve(service, Protocol::TCP, &backends, ChoiceFlags::SNAT);
    for port in 600..700 {
        let seen = rig.send(
            At::Xdp,
            (at(outside_ip(family), port), service),
            Segment::SYN,
        );
        assert!(HIGH_PORTS.contains(&seen.source.port()));
    }
}

fn the_ports_that_the_node_uses_are_never_taken(rig: &Rig, family: Family) {
    let server = at(outside_ip(family), 444);
    let (own, any) = (node_ip(family), family.everything().addr());
    let scopes = [
        (Scope::NODE_PORT, any),
        (Scope::HOST_PORT, any),
        (Scope::ADDRESS, own),
        (Scope::EXTERNAL_IP, own),
    ];
    let keeps = |port, segment| masqueraded_port(rig, 0, port, server, segment) == port;
    for (port, (scope, address)) in (30_080..).zip(scopes) {
        let key = FrontendKey {
            address: Address::from(address),
            port: Port::new(port),
            protocol: Protocol::TCP,
            scope,
        };
        rig.maps()
            .frontends
            .insert(&key, &Frontend::default())
            .unwrap();
        assert!(!keeps(port, Segment::SYN) && keeps(port, Segment::Udp));
    }
    assert!(!keeps(TUNNEL_PORT, Segment::Udp));
    let _bound = (
        TcpListener::bind(at(any, 10_250)).unwrap(),
        UdpSocket::bind(at(any, 5353)).unwrap(),
    );
    assert!(!keeps(10_250, Segment::SYN) && keeps(10_250, Segment::Udp));
    assert!(!keeps(5353, Segment::Udp) && keeps(5353, Segment::SYN));

    let nodes = (at(own, 45_000), server);
    assert_eq!(rig.connect(At::ToNetwork, nodes, At::FromNetwork), nodes);
    assert!(!keeps(45_000, Segment::SYN));
}

fn the_node_and_a_pod_want_one_port(rig: &Rig, family: Family) {
    let pods = (at(pod_ip(family, 0), 43_000), at(outside_ip(family), 443));
    let taken = rig.connect(At::FromPod(0), pods, At::FromNetwork);
    let moved = rig.connect(At::ToNetwork, taken, At::FromNetwork);
    assert_eq!(moved.0.ip(), node_ip(family));
    assert_ne!(moved, taken);
    let reply = rig.send(At::FromNetwork, reversed(taken), Segment::ACK);
    assert_eq!(reply.ends(), reversed(pods));
}

fn a_syn_that_met_time_wait_keeps_its_port_once(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 0), 44_000), at(outside_ip(family), 80));
    let meet_time_wait = || {
        let seen = rig.send(At::FromPod(0), ends, Segment::SYN).ends();
        rig.send(
            At::FromNetwork,
            reversed(seen),
            Segment::tcp(0x10, 7 << 24, 9 << 24),
        );
        let reset = rig.send(At::FromPod(0), ends, Segment::tcp(0x04, 9 << 24, 0));
        assert_eq!(reset.ends(), seen);
        seen.0
    };
    let [first, second, third] = [(); 3].map(|()| meet_time_wait());
    assert!(first == second && second != third);
}

/// Each of these takes every port that there is towards one server.
#[test]
fn ports_are_shared_and_come_back() {
    Rig::with(3, 1 << 17, |rig| {
        for family in Family::BOTH {
            a_pod_leaves_ports_for_its_neighbours(rig, family);
            closed_flows_give_their_ports_back(rig, family);
            answered_queries_give_their_ports_back(rig, family);
        }
    });
}

fn all_ports() -> u16 {
    (HIGH_PORTS.len() + LOW_PORTS.len()) as u16
}

fn a_pod_leaves_ports_for_its_neighbours(rig: &Rig, family: Family) {
    let server = at(outside_ip(family), 443);
    let ends = |pod, port| (at(pod_ip(family, pod), port), server);
    let opens = |port: &u16| {
        let (ends, pod) = (ends(1, *port), At::FromPod(1));
        let opens = rig.run(pod, &Frame::new(ends.0, ends.1, Segment::SYN)).0 != Verdict::Drop;
        opens && rig.connect(pod, ends, At::FromNetwork).1 == server
    };
    let held = (1024..=u16::MAX).rev().take_while(opens).count();
    assert!((45_000..50_000).contains(&held), "{held}");
    let (hog, _) = ends(1, 1100);
    let refused = rig.refusal(At::FromPod(1), &Frame::new(hog, server, Segment::SYN));
    assert_eq!(refused, DropReason::NoSourcePort);
    let [named] = &rig.sweep().hogs[..] else {
        panic!("not one hog");
    };
    assert_eq!(
        (named.client.addr(), named.excess),
        (hog.ip(), Excess::Ports { server })
    );
    for port in 40_000..42_000 {
        rig.connect(At::FromPod(0), ends(0, port), At::FromNetwork);
    }

    // A pod is gone when both of its maps say so.
    let (pods, key) = (&rig.maps().pods, PodKey::new(pod_device(1), hog.is_ipv4()));
    pods.insert(&key, &hog.ip().into()).unwrap();
    rig.maps().locals.remove(&hog.ip().into()).unwrap();
    assert_eq!(rig.sweep().removed, 0);
    pods.remove(&key).unwrap();
    assert_eq!(
        masqueraded_port(rig, 2, 50_000, server, Segment::SYN),
        50_000
    );
    assert_eq!(rig.sweep().removed, held as u64 - 1);
    rig.add_pod(1, 1);
}

fn closed_flows_give_their_ports_back(rig: &Rig, family: Family) {
    let (server, drops) = (at(outside_ip(family), 80), rig.drops());
    for n in 0..u32::from(all_ports()) + 3000 {
        let (pod, port) = (n % 3, 32_768 + (n / 3) as u16);
        let seen = masqueraded_port(rig, pod, port, server, Segment::SYN);
        assert!(HIGH_PORTS.contains(&seen));
        masqueraded_port(rig, pod, port, server, Segment::RST);
    }
    assert_eq!(rig.drops(), drops);
}

/// A resolver asks for both kinds of address from one socket, which makes its flow established.
fn answered_queries_give_their_ports_back(rig: &Rig, family: Family) {
    let resolver = at(outside_ip(family), 53);
    for n in 0..u32::from(all_ports()) + 3000 {
        if n % 20_000 == 19_999 {
            rig.age_flows(5);
        }
        let (pod, port) = (n % 3, 32_768 + (n / 3) as u16);
        let seen = masqueraded_port(rig, pod, port, resolver, Segment::Udp);
        let answer = rig.send(
            At::FromNetwork,
            (resolver, at(node_ip(family), seen)),
            Segment::Udp,
        );
        assert_eq!(answer.destination, at(pod_ip(family, pod), port));
        assert_eq!(
            masqueraded_port(rig, pod, port, resolver, Segment::Udp),
            seen
        );
    }
}
