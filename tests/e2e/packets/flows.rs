//! What keeps a flow, and what ends it.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use fairlead_abi::{
    ChoiceFlags, Counter, DropReason, FlowState, Port, Protocol, RuleListId, Subject,
};
use fairlead_lab::rig::{At, Frame, Rig, Segment, Verdict, outside_ip, pod_ip, remote_pod_ip};
use fairlead_lab::{Family, SeenFlow};

use super::{at, check_all, frontend, remote_backends, reversed};

#[test]
fn flows_live_and_end_as_they_should() {
    check_all(&[
        only_a_new_sequence_number_starts_afresh,
        tcp_keeps_its_backend_and_udp_follows_the_members,
        one_port_dials_two_frontends_with_one_backend,
        a_closed_connections_ports_serve_the_next,
        a_new_pod_inherits_no_flows,
        an_ignored_reset_ends_nothing,
        a_reset_or_fin_outside_the_window_changes_nothing,
        a_forged_syn_harms_no_connection,
        a_client_that_lost_its_connection_opens_another,
        a_servers_syn_is_subject_to_policy,
        only_the_flows_that_a_change_concerns_are_checked,
        idle_flows_expire,
    ]);
}

#[track_caller]
fn flow_of(rig: &Rig, ends: (SocketAddr, SocketAddr)) -> SeenFlow {
    let found = rig.flows().into_iter().find(|it| it.original == ends);
    found.expect("a flow")
}

fn only_a_new_sequence_number_starts_afresh(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 0), 40_000), frontend(family, 0));
    rig.serve(
        ends.1,
        Protocol::TCP,
        &remote_backends(family, 0..16),
        ChoiceFlags::NONE,
    );
    let backends = |sequence: fn(u32) -> u32| -> BTreeSet<_> {
        (0..20)
            .map(|n| {
                rig.send(At::FromPod(0), ends, Segment::tcp(0x02, sequence(n), 0))
                    .destination
            })
            .collect()
    };
    assert_eq!(backends(|_| 77).len(), 1);
    assert!(backends(|n| n).len() > 1);
}

fn tcp_keeps_its_backend_and_udp_follows_the_members(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 0), 41_000), frontend(family, 1));
    let udp = || rig.send(At::FromPod(0), ends, Segment::Udp).destination;
    let serve = |backends: &[SocketAddr]| {
        for protocol in [Protocol::TCP, Protocol::UDP] {
            rig.serve(ends.1, protocol, backends, ChoiceFlags::NONE);
        }
    };
    assert_eq!(udp(), ends.1, "before the Service");
    let all = remote_backends(family, 0..16);
    serve(&all[..1]);
    let tcp = rig.connect(At::FromPod(0), ends, At::FromNetwork);
    assert_eq!((tcp.1, udp()), (all[0], all[0]));
    for _ in 0..5 {
        serve(&all);
        assert_eq!(udp(), all[0]);
    }
    serve(&all[1..2]);
    assert_eq!(udp(), all[1]);
    assert_eq!(rig.send(At::FromPod(0), ends, Segment::ACK).ends(), tcp);
}

fn one_port_dials_two_frontends_with_one_backend(rig: &Rig, family: Family) {
    let client = at(pod_ip(family, 0), 42_000);
    let backend = remote_backends(family, 0..1);
    let dialled = [frontend(family, 2), frontend(family, 3), backend[0]];
    for frontend in &dialled[..2] {
        rig.serve(*frontend, Protocol::TCP, &backend, ChoiceFlags::NONE);
    }
    let seen = dialled.map(|to| rig.connect(At::FromPod(0), (client, to), At::FromNetwork));
    assert_eq!(seen[0].0, client);
    for (seen, dialled) in seen.into_iter().zip(dialled) {
        assert_eq!(seen.0.ip(), client.ip());
        assert_eq!(
            rig.send(At::FromNetwork, reversed(seen), Segment::ACK)
                .ends(),
            (dialled, client)
        );
    }
}

fn a_closed_connections_ports_serve_the_next(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 0), 48_000), frontend(family, 5));
    let backends = remote_backends(family, 30..33);
    for (backend, end) in backends
        .into_iter()
        .zip([Segment::FIN, Segment::RST, Segment::FIN])
    {
        rig.serve(ends.1, Protocol::TCP, &[backend], ChoiceFlags::NONE);
        let seen = rig.connect(At::FromPod(0), ends, At::FromNetwork);
        assert_eq!(seen.1, backend);
        rig.send(At::FromPod(0), ends, end);
        let last = rig.send(At::FromNetwork, reversed(seen), end);
        assert_eq!(last.ends(), reversed(ends));
    }
}

fn a_new_pod_inherits_no_flows(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 1), 44_000), at(outside_ip(family), 53));
    let seen = rig.send(At::FromPod(1), ends, Segment::Udp).ends();
    let reply = || {
        rig.send(At::FromNetwork, reversed(seen), Segment::Udp)
            .destination
    };
    assert_eq!(reply(), ends.0);
    rig.add_pod(2, 1);
    rig.maps().generation.raise([ends.0.ip().into()]).unwrap();
    assert_eq!(reply(), seen.0);
    rig.add_pod(1, 1);
}

fn an_ignored_reset_ends_nothing(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 0), 46_000), at(outside_ip(family), 443));
    let is_assured = || flow_of(rig, ends).is_assured;
    let seen = rig.connect(At::FromPod(0), ends, At::FromNetwork);
    assert!(is_assured());
    rig.send(At::FromNetwork, reversed(seen), Segment::RST);
    assert!(!is_assured());

    let reply = rig.send(At::FromNetwork, reversed(seen), Segment::ACK);
    assert_eq!(reply.ends(), reversed(ends));
    assert!(is_assured());

    rig.send(At::FromPod(0), ends, Segment::FIN);
    assert!(is_assured());
    rig.send(At::FromNetwork, reversed(seen), Segment::FIN);
    assert_eq!(rig.send(At::FromPod(0), ends, Segment::ACK).ends(), seen);
    assert!(!is_assured());
}

fn a_reset_or_fin_outside_the_window_changes_nothing(rig: &Rig, family: Family) {
    const FAR: u32 = 1 << 30;
    let ends = (at(pod_ip(family, 0), 46_001), at(outside_ip(family), 443));
    let seen = rig.connect(At::FromPod(0), ends, At::FromNetwork);
    let from_server = |flags, sequence| {
        rig.send(
            At::FromNetwork,
            reversed(seen),
            Segment::tcp(flags, sequence, 1001),
        );
        flow_of(rig, ends).state
    };
    assert_eq!(from_server(0x04, FAR), FlowState::CONFIRMED);
    assert_eq!(from_server(0x11, FAR), FlowState::CONFIRMED);
    // The window moves with what the client acknowledges.
    rig.send(At::FromPod(0), ends, Segment::tcp(0x10, 1001, FAR));
    assert_eq!(from_server(0x04, 5001), FlowState::CONFIRMED);
    assert_eq!(from_server(0x04, FAR), FlowState::CLOSED);
}

fn a_forged_syn_harms_no_connection(rig: &Rig, family: Family) {
    let ends = (at(outside_ip(family), 46_002), frontend(family, 6));
    let backends = remote_backends(family, 0..16);
    rig.serve(ends.1, Protocol::TCP, &backends, ChoiceFlags::SNAT);
    let seen = rig.connect(At::Xdp, ends, At::Xdp);
    for sequence in 1..10 {
        // Also if the server is slow to answer.
        rig.age_flows(1);
        let forged = Segment::tcp(0x02, sequence << 20, 0);
        assert_eq!(rig.send(At::Xdp, ends, forged).ends(), seen);
        assert!(flow_of(rig, ends).is_assured);
    }
    assert_eq!(rig.send(At::Xdp, ends, Segment::SYN_ACK).ends(), seen);
    assert!(flow_of(rig, ends).is_assured);
    rig.send(At::Xdp, reversed(seen), Segment::tcp(0x02, 1 << 20, 0));
    assert_eq!(rig.send(At::Xdp, ends, Segment::ACK).ends(), seen);
    assert_eq!(
        rig.send(At::Xdp, reversed(seen), Segment::ACK).ends(),
        reversed(ends)
    );
    assert!(flow_of(rig, ends).is_assured);
}

fn a_client_that_lost_its_connection_opens_another(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 0), 46_003), frontend(family, 7));
    let backends = remote_backends(family, 40..43);
    let serve = |n: usize| rig.serve(ends.1, Protocol::TCP, &[backends[n]], ChoiceFlags::NONE);
    let syn = || rig.send(At::FromPod(0), ends, Segment::SYN).destination;
    serve(0);
    let seen = rig.connect(At::FromPod(0), ends, At::FromNetwork);
    serve(1);
    // A server that still has the connection answers with an ACK, and the client resets that.
    assert_eq!(syn(), backends[0]);
    rig.send(
        At::FromNetwork,
        reversed(seen),
        Segment::tcp(0x10, 5001, 1001),
    );
    rig.send(At::FromPod(0), ends, Segment::RST);
    assert_eq!(
        rig.connect(At::FromPod(0), ends, At::FromNetwork).1,
        backends[1]
    );

    // One that has left the Service may never answer.
    serve(2);
    assert_eq!(syn(), backends[1]);
    rig.age_flows(2);
    assert_eq!(syn(), backends[2]);
}

fn set_ingress_rules(rig: &Rig, family: Family, pod: u32, ingress_rules: RuleListId) {
    let (locals, address) = (&rig.maps().locals, pod_ip(family, pod).into());
    let mut local = locals.get(&address).unwrap().unwrap();
    local.ingress_rules = ingress_rules;
    locals.insert(&address, &local).unwrap();
}

fn a_servers_syn_is_subject_to_policy(rig: &Rig, family: Family) {
    let ends = (
        at(pod_ip(family, 2), 46_004),
        at(remote_pod_ip(family, 0), 80),
    );
    rig.connect(At::FromPod(2), ends, At::FromNetwork);
    let passes = |segment| {
        let (verdict, _) = rig.run(At::FromNetwork, &Frame::new(ends.1, ends.0, segment));
        verdict != Verdict::Drop
    };
    assert!(passes(Segment::SYN));
    set_ingress_rules(rig, family, 2, RuleListId::CLOSED);
    assert!(!passes(Segment::SYN));
    assert!(passes(Segment::ACK));
    set_ingress_rules(rig, family, 2, RuleListId::OPEN);
}

/// The rules change behind the flow's back, so it is denied exactly when it is evaluated again.
fn only_the_flows_that_a_change_concerns_are_checked(rig: &Rig, family: Family) {
    let (client, service) = (outside_ip(family), frontend(family, 8));
    let backend = at(pod_ip(family, 2), 8080);
    rig.serve(service, Protocol::TCP, &[backend], ChoiceFlags::NONE);
    let port = |number| Subject::port(Protocol::TCP, Port::new(number));
    let concerned = [
        client.into(),
        service.ip().into(),
        backend.ip().into(),
        port(80),
        port(8080),
        Subject::ALL_FLOWS,
    ];
    for (source_port, subject) in (46_010..).zip(concerned) {
        let ends = (at(client, source_port), service);
        rig.connect(At::FromNetwork, ends, At::FromPod(2));
        set_ingress_rules(rig, family, 2, RuleListId::CLOSED);
        let generation = &rig.maps().generation;
        generation
            .raise([pod_ip(family, 1).into(), port(81)])
            .unwrap();
        rig.send(At::FromNetwork, ends, Segment::ACK);
        // A later change to something else does not hide it.
        generation.raise([subject]).unwrap();
        generation.raise([port(81)]).unwrap();
        for _ in 0..2 {
            let reason = rig.refusal(At::FromNetwork, &Frame::new(ends.0, ends.1, Segment::ACK));
            assert_eq!(reason, DropReason::IngressPolicy);
        }
        set_ingress_rules(rig, family, 2, RuleListId::OPEN);
    }
}

fn idle_flows_expire(rig: &Rig, family: Family) {
    let ends = (at(pod_ip(family, 0), 47_000), at(outside_ip(family), 123));
    let seen = rig.send(At::FromPod(0), ends, Segment::Udp).ends();
    let reply = || {
        rig.send(At::FromNetwork, reversed(seen), Segment::Udp)
            .destination
    };
    assert_eq!(reply(), ends.0);
    let mut usual = 0;
    rig.change_settings(|settings| usual = std::mem::replace(&mut settings.timeouts.datagram, 1));
    rig.age_flows(2);
    assert_eq!(reply(), seen.0);
    rig.change_settings(|settings| settings.timeouts.datagram = usual);

    // Only the sweep frees the room of an established flow that gets no more packets.
    let confirmed = rig.maps().counter(Counter::FlowsConfirmed).unwrap();
    let seen = rig.send(At::FromPod(0), ends, Segment::Udp).ends();
    rig.send(At::FromNetwork, reversed(seen), Segment::Udp);
    rig.send(At::FromPod(0), ends, Segment::Udp);
    assert_eq!(
        rig.maps().counter(Counter::FlowsConfirmed).unwrap(),
        confirmed + 1
    );
    rig.sweep();
    assert!(flow_of(rig, ends).is_assured);
    rig.change_settings(|it| usual = std::mem::replace(&mut it.timeouts.datagram_stream, 1));
    rig.age_flows(3);
    assert_eq!(rig.sweep().removed, 1);
    assert!(rig.flows().iter().all(|it| it.original != ends));
    rig.change_settings(|settings| settings.timeouts.datagram_stream = usual);
}
