//! Forged, broken and foreign packets.

use fairlead_abi::{
    ChoiceFlags, DropReason, FrontendFlags, Local, Protocol, RuleListId, SettingsFlags,
};
use fairlead_lab::Family;
use fairlead_lab::addresses::{gateway, node_subnet, nth, outside_subnet, pod_range};
use fairlead_lab::rig::{
    At, ETHERNET, Frame, Rig, Segment, TUNNEL_PORT, Verdict, node_ip, other_node_ip, outside_ip,
    pod_ip, remote_pod_ip,
};

use super::{at, check_all, frontend, reversed};

#[test]
fn bad_packets_do_no_harm() {
    check_all(&[
        sources_cannot_be_forged,
        a_wrong_route_gives_no_pod_the_flow_of_another,
        only_nodes_reach_the_tunnel,
        a_host_port_takes_only_the_nodes_addresses,
        a_cut_connection_stays_cut,
        truncated_packets_leave_flows_alone,
        foreign_traffic_passes_byte_for_byte,
    ]);
}

fn sources_cannot_be_forged(rig: &Rig, family: Family) {
    let ends = (
        at(pod_ip(family, 0), 40_000),
        at(remote_pod_ip(family, 0), 80),
    );
    rig.connect(At::FromPod(0), ends, At::FromNetwork);
    let ack = Frame::new(ends.0, ends.1, Segment::ACK);
    let datagram = Frame::new(ends.0, ends.1, Segment::Udp);
    let error = Frame::new(ends.1, ends.0, Segment::ACK).refused_by(ends.0.ip(), 100);
    let late_fragment = datagram.fragments(1, 16).remove(1);
    for forged in [
        &ack,
        &Frame::new(ends.0, ends.1, Segment::RST),
        &datagram,
        &error,
        &late_fragment,
    ] {
        assert_eq!(
            rig.refusal(At::FromPod(1), forged),
            DropReason::ForgedSource
        );
    }
    assert_eq!(
        rig.refusal(At::FromNetwork, &datagram),
        DropReason::ForgedSource
    );
    for genuine in [&ack, &datagram, &error] {
        assert_eq!(
            rig.forward(At::FromPod(0), genuine).source.ip(),
            ends.0.ip()
        );
    }
}

fn a_wrong_route_gives_no_pod_the_flow_of_another(rig: &Rig, family: Family) {
    let ends = (at(node_ip(family), 46_000), at(pod_ip(family, 0), 80));
    rig.connect(At::ToPod(0), ends, At::FromPod(0));
    let ack = Frame::new(ends.0, ends.1, Segment::ACK);
    let error = Frame::new(ends.1, ends.0, Segment::ACK).refused_by(ends.0.ip(), 100);
    for (frame, reason) in [(&ack, DropReason::NoSuchPod), (&error, DropReason::NoFlow)] {
        assert_eq!(rig.refusal(At::ToPod(1), frame), reason);
        assert_eq!(
            rig.receive(At::ToPod(0), frame),
            (Verdict::Pass, frame.clone())
        );
    }
}

fn only_nodes_reach_the_tunnel(rig: &Rig, family: Family) {
    let [own, other] = [0, 1].map(|node| at(other_node_ip(family, node), TUNNEL_PORT));
    let datagram = |from, to| Frame::new(at(from, 41_000), to, Segment::Udp);
    assert_eq!(
        rig.receive(At::Xdp, &datagram(other.ip(), own)).0,
        Verdict::Pass
    );
    let unlisted = at(gateway(pod_range(family, 0)), TUNNEL_PORT);
    assert_eq!(
        rig.refusal(At::Xdp, &datagram(other.ip(), unlisted)),
        DropReason::TunnelSource
    );
    if family == Family::V6 {
        let hidden = (0..5).fold(datagram(outside_ip(family), own), |frame, _| {
            frame.with_options()
        });
        assert_eq!(rig.refusal(At::Xdp, &hidden), DropReason::Malformed);
    }
    // The subnet's broadcast address, and its routers' anycast address.
    let everyone = family.pick(
        node_subnet(family, 0).broadcast(),
        node_subnet(family, 0).network(),
    );
    let from_pod = |to| datagram(pod_ip(family, 0), at(to, TUNNEL_PORT));
    for crosses in [true, false] {
        rig.change_settings(|it| it.flags = it.flags.with(SettingsFlags::HOST_STACK, crosses));
        assert_eq!(
            rig.refusal(At::FromPod(0), &from_pod(everyone)),
            DropReason::TunnelSource
        );
        let control = nth(outside_subnet(family), 7 + u32::from(crosses));
        rig.forward(At::FromPod(0), &from_pod(control));
    }
    rig.serve(
        frontend(family, 0),
        Protocol::UDP,
        &[other],
        ChoiceFlags::SNAT,
    );
    for (hook, from) in [
        (At::Xdp, outside_ip(family)),
        (At::FromPod(0), pod_ip(family, 0)),
    ] {
        for to in [own, other, frontend(family, 0)] {
            assert_eq!(
                rig.refusal(hook, &datagram(from, to)),
                DropReason::TunnelSource
            );
        }
    }
}

fn a_host_port_takes_only_the_nodes_addresses(rig: &Rig, family: Family) {
    let backend = at(pod_ip(family, 1), 8080);
    let (own, foreign) = (at(node_ip(family), 53), at(outside_ip(family), 53));
    for (host_port, reached) in [(own, backend), (foreign, foreign)] {
        rig.serve(host_port, Protocol::UDP, &[backend], ChoiceFlags::NONE);
        let frontends = &rig.maps().frontends;
        let (key, mut frontend) = (frontends.entries().map(Result::unwrap))
            .find(|(key, _)| key.address.ip() == host_port.ip())
            .unwrap();
        frontend.flags = FrontendFlags::HOST_PORT;
        frontends.insert(&key, &frontend).unwrap();
        let ends = (at(pod_ip(family, 0), 44_000), host_port);
        assert_eq!(
            rig.send(At::FromPod(0), ends, Segment::Udp).destination,
            reached
        );
    }
}

fn a_cut_connection_stays_cut(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 0), 45_000), at(pod_ip(family, 2), 80));
    rig.connect(At::FromPod(0), ends, At::FromPod(2));
    let set_rules = |ingress_rules| {
        let (locals, address) = (&rig.maps().locals, ends.1.ip().into());
        let local = locals.get(&address).unwrap().unwrap();
        locals
            .insert(
                &address,
                &Local {
                    ingress_rules,
                    ..local
                },
            )
            .unwrap();
        rig.maps().generation.raise_for_all().unwrap();
    };
    let reply = Frame::new(ends.1, ends.0, Segment::ACK);
    let attempts = [
        (
            At::FromPod(0),
            Frame::new(ends.0, ends.1, Segment::tcp(0x02, 9, 0)),
        ),
        (At::FromPod(2), reply.clone()),
        (At::FromPod(0), Frame::new(ends.0, ends.1, Segment::ACK)),
        (At::FromPod(0), reply.refused_by(ends.0.ip(), 100)),
    ];
    set_rules(RuleListId::CLOSED);
    for (hook, frame) in &attempts {
        assert_eq!(rig.refusal(*hook, frame), DropReason::IngressPolicy);
    }
    set_rules(RuleListId::OPEN);
    for (hook, frame) in &attempts {
        rig.forward(*hook, frame);
    }
}

fn truncated_packets_leave_flows_alone(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 0), 42_000), at(outside_ip(family), 443));
    let seen = rig.connect(At::FromPod(0), ends, At::FromNetwork);
    let afresh = Segment::tcp(0x02, 9, 0);
    let outward = Frame::new(ends.0, ends.1, afresh).with_options();
    let inward = Frame::new(seen.1, seen.0, afresh).with_options();
    // The kernel will not run a program on less than an IP header.
    for length in ETHERNET + family.pick(20, 40)..outward.0.len() {
        let cut = |frame: &Frame| Frame(frame.0[..length].to_vec());
        assert_eq!(
            rig.refusal(At::FromPod(0), &cut(&outward)),
            DropReason::Malformed
        );
        assert_eq!(
            rig.receive(At::Xdp, &cut(&inward)),
            (Verdict::Pass, cut(&inward))
        );
    }
    assert_eq!(rig.send(At::FromPod(0), ends, Segment::ACK).ends(), seen);
    assert_eq!(
        rig.send(At::Xdp, reversed(seen), Segment::ACK).ends(),
        reversed(ends)
    );
}

fn foreign_traffic_passes_byte_for_byte(rig: &Rig, family: Family) {
    let (node, outside) = (node_ip(family), outside_ip(family));
    let multicast = family.pick("224.0.0.5", "ff02::5").parse().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let samples = |from, to| {
        let segments = [
            Segment::SYN,
            Segment::ACK,
            Segment::RST,
            Segment::Udp,
            Segment::INIT,
            Segment::Echo { reply: false },
        ];
        let mut frames = segments
            .map(|segment| Frame::new(at(from, 43_000), at(to, 22), segment))
            .to_vec();
        frames.push(Frame::new(at(to, 1), at(from, 2), Segment::Udp).refused_by(from, 100));
        frames.push(Frame::ip(from, to, Protocol(47), b"some tunnel"));
        frames.push(Frame::ip(from, multicast, Protocol(89), b"hello"));
        frames.extend(frames.clone().into_iter().map(Frame::with_options));
        frames
    };
    for (hook, from, to) in [
        (At::Xdp, outside, node),
        (At::ToNetwork, node, outside),
        (At::Loopback, node, node),
    ] {
        for frame in samples(from, to) {
            assert_eq!(
                rig.receive(hook, &frame),
                (Verdict::Pass, frame.clone()),
                "at {hook:?}"
            );
            for _ in 0..20 {
                // Anything behind the addresses may be wrong, short of making it a fragment.
                let mut damaged = frame.clone();
                let byte = random.usize(ETHERNET + family.pick(20, 40)..frame.0.len());
                damaged.0[byte] = random.u8(45..);
                assert_eq!(
                    rig.receive(hook, &damaged),
                    (Verdict::Pass, damaged.clone()),
                    "at {hook:?}"
                );
            }
        }
    }
}
