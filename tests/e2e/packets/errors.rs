//! ICMP errors through a translation, and the resets and errors that the programs send.

use fairlead_abi::{ChoiceFlags, DropReason, Protocol};
use fairlead_lab::Family;
use fairlead_lab::addresses::{gateway, node_subnet};
use fairlead_lab::rig::{At, Frame, MTU, Rig, Segment, node_ip, outside_ip, pod_ip, remote_pod_ip};

use super::{at, check_all, frontend, reversed};

#[test]
fn errors_reach_whom_they_concern() {
    check_all(&[
        errors_are_translated_both_ways,
        an_error_about_a_masqueraded_ping_reaches_the_pod,
        no_endpoints_are_refused,
        packets_too_big_or_too_old_are_answered,
    ]);
}

fn errors_are_translated_both_ways(rig: &Rig, family: Family) {
    let router = gateway(node_subnet(family, 0));
    let dialled = (at(outside_ip(family), 40_000), frontend(family, 0));
    for (protocol, segment) in [(Protocol::TCP, Segment::ACK), (Protocol::UDP, Segment::Udp)] {
        rig.serve(
            dialled.1,
            protocol,
            &[at(remote_pod_ip(family, 0), 8080)],
            ChoiceFlags::SNAT,
        );
        let seen = rig.send(At::Xdp, dialled, segment).ends();
        for (sent, original) in [(seen, dialled), (reversed(dialled), reversed(seen))] {
            let plain = Frame::new(sent.0, sent.1, segment);
            let shortest = family.pick(20, 40) + 8;
            for error in [
                plain.refused_by(sent.1.ip(), 1000),
                plain.refused_by(router, shortest),
                plain
                    .clone()
                    .with_options()
                    .refused_by(router, 1000)
                    .with_options(),
            ] {
                let out = rig.forward(At::Xdp, &error);
                assert_eq!(
                    (out.source.ip(), out.destination.ip()),
                    (original.1.ip(), original.0.ip())
                );
                assert_eq!(out.quoted().unwrap().ends(), original);
            }
        }
    }
}

fn an_error_about_a_masqueraded_ping_reaches_the_pod(rig: &Rig, family: Family) {
    let (ping, request) = (
        (at(pod_ip(family, 0), 9), at(outside_ip(family), 0)),
        Segment::Echo { reply: false },
    );
    let seen = rig.send(At::FromPod(0), ping, request).ends();
    let router = gateway(node_subnet(family, 0));
    let out = rig.forward(
        At::FromNetwork,
        &Frame::new(seen.0, seen.1, request).refused_by(router, 1000),
    );
    assert_eq!(
        (out.source.ip(), out.destination.ip()),
        (router, ping.0.ip())
    );
    assert_eq!(out.quoted().unwrap().ends(), ping);
}

fn no_endpoints_are_refused(rig: &Rig, family: Family) {
    let service = frontend(family, 1);
    for protocol in [Protocol::TCP, Protocol::UDP] {
        rig.serve(service, protocol, &[], ChoiceFlags::NONE);
    }
    let clients = [
        (At::Xdp, outside_ip(family)),
        (At::FromPod(0), pod_ip(family, 0)),
        (At::FromHost, node_ip(family)),
    ];
    for (hook, client) in clients {
        let ends = (at(client, 41_000), service);
        let reset = rig.forward(
            hook,
            &Frame::new(ends.0, ends.1, Segment::SYN).with_options(),
        );
        assert_eq!(reset.ends(), reversed(ends));
        assert_eq!(
            (reset.transport[13], &reset.transport[8..12]),
            (0x14, &1001_u32.to_be_bytes()[..])
        );

        for length in [0, 1, 1400] {
            let error = rig.forward(
                hook,
                &Frame::with_payload(ends.0, ends.1, Segment::Udp, &vec![7; length]),
            );
            assert_eq!(error.transport[..2], family.pick([3, 3], [1, 4]));
            assert_eq!(
                (error.source.ip(), error.destination.ip()),
                (service.ip(), client)
            );
            assert_eq!(error.quoted().unwrap().ends(), ends);
        }
        assert_eq!(
            rig.refusal(hook, &Frame::new(ends.0, ends.1, Segment::RST)),
            DropReason::NoFlow
        );
    }
}

fn packets_too_big_or_too_old_are_answered(rig: &Rig, family: Family) {
    let ends = (at(outside_ip(family), 42_000), frontend(family, 2));
    rig.serve(
        ends.1,
        Protocol::TCP,
        &[at(remote_pod_ip(family, 0), 8080)],
        ChoiceFlags::SNAT,
    );
    let seen = rig.connect(At::Xdp, ends, At::Xdp);
    let fitting = usize::from(MTU) - family.pick(40, 60);
    let of_length = |length| Frame::with_payload(ends.0, ends.1, Segment::ACK, &vec![0; length]);
    assert_eq!(
        rig.forward(At::Xdp, &of_length(fitting).with_hop_limit(2))
            .ends(),
        seen
    );

    let too_big = rig.forward(At::Xdp, &of_length(fitting + 1));
    assert_eq!(too_big.transport[..2], family.pick([3, 4], [2, 0]));
    assert_eq!(too_big.transport[6..8], MTU.to_be_bytes());
    let too_old = rig.forward(At::Xdp, &of_length(0).with_hop_limit(1));
    assert_eq!(too_old.transport[..2], family.pick([11, 0], [3, 0]));
    for error in [too_big, too_old] {
        assert_eq!(
            (error.source.ip(), error.destination.ip()),
            (node_ip(family), ends.0.ip())
        );
        assert_eq!(error.quoted().unwrap().ends(), ends);
    }
}
