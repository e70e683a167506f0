//! Every way through the node, there and back.

use std::collections::BTreeSet;

use fairlead_abi::{ChoiceFlags, Counter, DropReason, LOOPBACK_SOURCE, Protocol, SettingsFlags};
use fairlead_lab::addresses::{gateway, pod_range};
use fairlead_lab::rig::{
    At, ETHERNET, Frame, ROUTER_MAC, Rig, Segment, TUNNEL_PORT, Verdict, node_ip, other_node_ip,
    outside_ip, pod_ip, remote_pod_ip,
};
use fairlead_lab::{Family, in_parallel, wait_until};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use super::{at, check_all, frontend, reversed};

#[test]
fn packets_are_translated_and_restored() {
    check_all(&[
        every_client_reaches_every_backend,
        xdp_carries_remote_flows,
        xdp_leaves_a_renewal_to_tc,
        pods_are_masqueraded,
        a_zero_udp_checksum_stays_zero,
        sctp_has_the_right_crc_at_any_length,
        hashed_choices_agree_and_spread,
        direct_return_wraps_and_unwraps,
        crossing_flows_are_translated_in_two_steps,
    ]);
}

fn every_client_reaches_every_backend(rig: &Rig, family: Family) {
    let (node, gateway) = (node_ip(family), gateway(pod_range(family, 0)));
    let (pod, local, remote) = (
        pod_ip(family, 0),
        pod_ip(family, 1),
        remote_pod_ip(family, 0),
    );
    let outside = outside_ip(family);
    let loopback = family.pick(LOOPBACK_SOURCE.v4.ip(), LOOPBACK_SOURCE.v6.ip());
    // The client and its hook, the backend and its hook, and the source that the backend sees.
    let ways = [
        (pod, At::FromPod(0), local, At::FromPod(1), pod),
        (pod, At::FromPod(0), remote, At::FromNetwork, pod),
        (pod, At::FromPod(0), pod, At::FromPod(0), gateway),
        (pod, At::FromPod(0), node, At::ToPod(0), pod),
        (pod, At::FromPod(0), outside, At::FromNetwork, node),
        (outside, At::FromNetwork, local, At::FromPod(1), outside),
        (outside, At::FromNetwork, remote, At::FromNetwork, node),
        (outside, At::FromNetwork, node, At::ToNetwork, outside),
        (outside, At::Xdp, local, At::FromPod(1), outside),
        (outside, At::Xdp, remote, At::Xdp, node),
        (node, At::FromHost, local, At::FromPod(1), gateway),
        (node, At::FromHost, remote, At::Xdp, node),
        (node, At::FromHost, node, At::FromHost, loopback),
        (node, At::ToNetwork, remote, At::FromNetwork, node),
        (node, At::Loopback, local, At::FromPod(1), gateway),
    ];
    let protocols = [
        (
            Protocol::TCP,
            [Segment::SYN, Segment::SYN_ACK, Segment::ACK],
        ),
        (Protocol::UDP, [Segment::Udp; 3]),
        (
            Protocol::SCTP,
            [Segment::INIT, Segment::Sctp(2), Segment::Sctp(0)],
        ),
    ];
    let mut port = 40_000;
    for (client, entry, backend, answered_at, source) in ways {
        for (protocol, [first, answer, later]) in protocols {
            rig.serve(
                frontend(family, 0),
                protocol,
                &[at(backend, 8080)],
                ChoiceFlags::NONE,
            );
            for shape in [|frame| frame, Frame::with_options] {
                port += 1;
                let way = format!("{protocol:?} from {client} at {entry:?} to {backend}");
                let send = |hook, (from, to), segment| {
                    rig.forward(hook, &shape(Frame::new(from, to, segment)))
                        .ends()
                };
                let dialled = (at(client, port), frontend(family, 0));
                let seen = send(entry, dialled, first);
                assert_eq!((seen.0.ip(), seen.1), (source, at(backend, 8080)), "{way}");
                assert_eq!(
                    send(answered_at, reversed(seen), answer),
                    reversed(dialled),
                    "{way}"
                );
                for _ in 0..3 {
                    assert_eq!(send(entry, dialled, later), seen, "{way}");
                    assert_eq!(
                        send(answered_at, reversed(seen), later),
                        reversed(dialled),
                        "{way}"
                    );
                }
            }
        }
    }
}

fn xdp_carries_remote_flows(rig: &Rig, family: Family) {
    let ends = (at(outside_ip(family), 41_000), frontend(family, 1));
    rig.serve(
        ends.1,
        Protocol::TCP,
        &[at(remote_pod_ip(family, 0), 8080)],
        ChoiceFlags::SNAT,
    );
    let seen = rig.connect(At::Xdp, ends, At::Xdp);
    let before = rig.maps().counter(Counter::XdpForwarded).unwrap();
    let mut carried = 0;
    for _ in 0..100 {
        // Now and then one goes to TC, to keep the neighbour alive.
        if let (Verdict::Redirect, out) =
            rig.run(At::Xdp, &Frame::new(ends.0, ends.1, Segment::ACK))
        {
            assert_eq!((out.read().ends(), out.read().hop_limit), (seen, 63));
            assert_eq!(out.0[..6], ROUTER_MAC);
            carried += 1;
        }
    }
    assert!(carried > 90, "XDP carried {carried} of 100");
    assert_eq!(
        rig.maps().counter(Counter::XdpForwarded).unwrap() - before,
        carried
    );
}

/// The packets that follow in the same poll are at XDP before the passed one is at TC.
fn xdp_leaves_a_renewal_to_tc(rig: &Rig, family: Family) {
    let ends = (at(outside_ip(family), 41_001), frontend(family, 1));
    rig.connect(At::Xdp, ends, At::Xdp);
    let frame = Frame::new(ends.0, ends.1, Segment::ACK);
    let renewals = || {
        let hops = rig.maps().next_hops.entries();
        Vec::from_iter(hops.map(|it| it.unwrap().1.resolved_at))
    };
    // Each CPU counts for itself.
    in_parallel([sched_getcpu().unwrap()], |cpu| {
        let mut only = CpuSet::new();
        only.set(cpu).unwrap();
        sched_setaffinity(Pid::from_raw(0), &only).unwrap();
        // The first may be passed while the next hop is current.
        for _ in 0..2 {
            wait_until("XDP to pass a packet", || {
                rig.run(At::Xdp, &frame).0 == Verdict::Pass
            });
        }
        let before = renewals();
        let next = (0..2).find(|_| rig.run(At::Xdp, &frame).0 == Verdict::Redirect);
        assert!(next.is_some());
        assert!(renewals() == before);
        rig.run(At::FromNetwork, &frame);
        assert!(renewals() != before);
    });
}

fn pods_are_masqueraded(rig: &Rig, family: Family) {
    let (pod, outside) = (pod_ip(family, 0), outside_ip(family));
    let seen = rig.connect(
        At::FromPod(0),
        (at(pod, 42_000), at(outside, 443)),
        At::FromNetwork,
    );
    assert_eq!(seen.0.ip(), node_ip(family));

    let ping = (at(pod, 7), at(outside, 0));
    let seen = rig
        .send(At::FromPod(0), ping, Segment::Echo { reply: false })
        .ends();
    assert_eq!(seen.0.ip(), node_ip(family));
    let answer = rig.send(
        At::FromNetwork,
        reversed(seen),
        Segment::Echo { reply: true },
    );
    assert_eq!(answer.ends(), reversed(ping));

    let direct = (at(pod, 42_000), at(remote_pod_ip(family, 0), 443));
    assert_eq!(rig.connect(At::FromPod(0), direct, At::FromNetwork), direct);
}

fn a_zero_udp_checksum_stays_zero(rig: &Rig, family: Family) {
    rig.serve(
        frontend(family, 2),
        Protocol::UDP,
        &[at(remote_pod_ip(family, 0), 53)],
        ChoiceFlags::SNAT,
    );
    let mut frame = Frame::new(
        at(outside_ip(family), 43_000),
        frontend(family, 2),
        Segment::Udp,
    );
    let checksum = ETHERNET + family.pick(20, 40) + 6;
    frame.0[checksum..checksum + 2].fill(0);
    for hook in [At::Xdp, At::Xdp, At::FromNetwork] {
        let out = rig.forward(hook, &frame);
        assert_eq!(
            (out.destination.port(), &out.transport[6..8]),
            (53, &[0, 0][..])
        );
    }
}

fn sctp_has_the_right_crc_at_any_length(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 0), 44_000), frontend(family, 3));
    rig.serve(
        ends.1,
        Protocol::SCTP,
        &[at(pod_ip(family, 1), 9999)],
        ChoiceFlags::SNAT,
    );
    for length in (0..3000).step_by(97) {
        let frame = Frame::with_payload(ends.0, ends.1, Segment::INIT, &vec![length as u8; length]);
        assert_eq!(rig.forward(At::FromPod(0), &frame).destination.port(), 9999);
    }
}

fn hashed_choices_agree_and_spread(rig: &Rig, family: Family) {
    let backends: Vec<_> = (0..4)
        .map(|pod| at(remote_pod_ip(family, pod), 8080))
        .collect();
    rig.serve(
        frontend(family, 5),
        Protocol::TCP,
        &backends,
        ChoiceFlags::HASHED,
    );
    let mut used = BTreeSet::new();
    for port in 46_000..46_040 {
        let ends = (at(outside_ip(family), port), frontend(family, 5));
        let [first, second] = [1, 2].map(|sequence| {
            rig.send(At::Xdp, ends, Segment::tcp(0x02, sequence, 0))
                .destination
        });
        assert_eq!(first, second);
        used.insert(first);
    }
    assert_eq!(used.len(), backends.len());
}

fn direct_return_wraps_and_unwraps(rig: &Rig, family: Family) {
    let (service, backend) = (frontend(family, 7), at(remote_pod_ip(family, 0), 8080));
    rig.serve(
        service,
        Protocol::TCP,
        &[backend],
        ChoiceFlags::DIRECT_RETURN,
    );
    for (entry, port) in [(At::Xdp, 48_000), (At::FromNetwork, 48_001)] {
        let client = at(outside_ip(family), port);
        let confirmed = rig.maps().counter(Counter::FlowsConfirmed).unwrap();
        let mut wrapped = Vec::new();
        for segment in [Segment::SYN, Segment::ACK, Segment::ACK] {
            let sent = Frame::new(client, service, segment);
            let out = rig.forward(entry, &sent);
            assert_eq!(
                (out.source.ip(), out.destination),
                (node_ip(family), at(backend.ip(), TUNNEL_PORT))
            );
            assert_eq!(out.transport[16 + 12..], sent.0[12..]);
            wrapped.push(out.transport);
        }
        assert_eq!(
            rig.maps().counter(Counter::FlowsConfirmed).unwrap(),
            confirmed + 1
        );

        // Now as the backend's node, which has a flow of its own for the same client in the way.
        let local = at(pod_ip(family, 1), 8080);
        let from = |sender, payload| Frame::ip(sender, local.ip(), Protocol::UDP, payload);
        assert_eq!(
            rig.refusal(entry, &from(client.ip(), &wrapped[0])),
            DropReason::TunnelSource
        );
        for payload in &wrapped {
            assert_eq!(
                rig.forward(entry, &from(other_node_ip(family, 1), payload))
                    .ends(),
                (client, local)
            );
            assert_eq!(
                rig.send(At::FromPod(1), (local, client), Segment::ACK)
                    .ends(),
                (service, client)
            );
        }
    }
}

fn crossing_flows_are_translated_in_two_steps(rig: &Rig, family: Family) {
    rig.change_settings(|settings| settings.flags = SettingsFlags::PROXY_MODE);
    let (dialled, backend) = (
        (at(outside_ip(family), 47_000), frontend(family, 6)),
        at(remote_pod_ip(family, 0), 8080),
    );
    rig.serve(dialled.1, Protocol::TCP, &[backend], ChoiceFlags::SNAT);
    let inside = rig.send(At::FromNetwork, dialled, Segment::SYN).ends();
    assert_eq!(inside, (dialled.0, backend));
    let seen = rig
        .send(At::ForwardedToNetwork, inside, Segment::SYN)
        .ends();
    assert_eq!((seen.0.ip(), seen.1), (node_ip(family), backend));
    assert_eq!(
        rig.send(At::FromNetwork, reversed(seen), Segment::SYN_ACK)
            .ends(),
        reversed(inside)
    );
    assert_eq!(
        rig.send(At::ForwardedToNetwork, reversed(inside), Segment::SYN_ACK)
            .ends(),
        reversed(dialled)
    );

    // A connection that kube-proxy began is left to it.
    let older = Frame::new(at(outside_ip(family), 47_001), dialled.1, Segment::ACK);
    assert_eq!(rig.run(At::FromNetwork, &older), (Verdict::Pass, older));
}
