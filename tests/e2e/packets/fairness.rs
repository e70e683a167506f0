//! A client that takes too much of the flow table hurts only itself.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use fairlead_abi::{ChoiceFlags, Protocol};
use fairlead_kernel::flows::Excess;
use fairlead_lab::Family;
use fairlead_lab::addresses::nth;
use fairlead_lab::rig::{At, Frame, Rig, Segment, outside_ip, pod_ip};

use super::{MAX_FLOWS, at, frontend, remote_backends, reversed};

type Ends = (SocketAddr, SocketAddr);

/// Each check has a table to itself, in one family or the other.
fn check(work: fn(&Rig, Family)) {
    Rig::with(2, MAX_FLOWS, |rig| {
        for family in Family::BOTH {
            for protocol in [Protocol::TCP, Protocol::UDP] {
                let backends = remote_backends(family, 0..16);
                rig.serve(frontend(family, 0), protocol, &backends, ChoiceFlags::SNAT);
            }
            work(rig, family);
        }
    });
}

/// Each is in a /64 of its own, or with `is_one_network` all are in one.
fn stranger(family: Family, n: u32, is_one_network: bool) -> IpAddr {
    match family {
        Family::V6 if !is_one_network => {
            [0x2001, 0xdb8, 0x64 + (n >> 16) as u16, n as u16, 0, 0, 0, 1].into()
        }
        _ => nth(
            family
                .pick("100.64.0.0/10", "2001:db8:99::/64")
                .parse()
                .unwrap(),
            1 + n,
        ),
    }
}

/// One packet of a flood with forged sources.
fn forge(rig: &Rig, family: Family, n: u32) {
    let segment = [Segment::SYN, Segment::Udp][n as usize % 2];
    let source = at(stranger(family, n, false), 9);
    rig.receive(At::Xdp, &Frame::new(source, frontend(family, 0), segment));
}

fn flood(rig: &Rig, family: Family) {
    (0..10 * MAX_FLOWS).for_each(|n| forge(rig, family, n));
}

fn is_alive(rig: &Rig, (ends, seen): (Ends, Ends)) -> bool {
    let (_, reply) = rig.receive(At::Xdp, &Frame::new(seen.1, seen.0, Segment::ACK));
    reply.read().ends() == reversed(ends)
}

fn connect_from_outside(rig: &Rig, family: Family, client: SocketAddr) -> (Ends, Ends) {
    let ends = (client, frontend(family, 0));
    (ends, rig.connect(At::Xdp, ends, At::Xdp))
}

#[test]
fn a_flood_spares_idle_connections_and_new_ones() {
    check(|rig, family| {
        let client = |port| at(outside_ip(family), port);
        let connect = |port| connect_from_outside(rig, family, client(port));
        let idle = Vec::from_iter((1000..3000).map(connect));

        // Each handshake takes as long as 200 packets of the flood.
        let (mut opening, mut opened, mut tried) = (VecDeque::new(), 0, 0);
        for n in 0..10 * MAX_FLOWS {
            forge(rig, family, n);
            if n % 40 != 0 {
                continue;
            }
            let ends = (client(4000 + (n / 40) as u16), frontend(family, 0));
            opening.push_back((ends, rig.send(At::Xdp, ends, Segment::SYN).ends()));
            if opening.len() > 5
                && let Some((ends, seen)) = opening.pop_front()
            {
                let answer = rig.send(At::Xdp, reversed(seen), Segment::SYN_ACK).ends();
                let is_open = answer == reversed(ends)
                    && rig.send(At::Xdp, ends, Segment::ACK).ends() == seen;
                (opened, tried) = (opened + u32::from(is_open), tried + 1);
            }
        }
        assert!(opened * 100 >= tried * 99, "{opened} of {tried}");
        assert!(idle.into_iter().all(|it| is_alive(rig, it)));

        // A client that never saw the answer cannot finish the handshake either.
        let forged = (client(999), frontend(family, 0));
        let seen = rig.send(At::Xdp, forged, Segment::SYN).ends();
        rig.send(At::Xdp, reversed(seen), Segment::SYN_ACK);
        rig.send(At::Xdp, forged, Segment::tcp(0x10, 1001, 1 << 31));
        assert!(
            rig.flows()
                .iter()
                .any(|it| it.original == forged && !it.is_assured)
        );
    });
}

#[test]
fn a_pod_that_fills_the_table_hurts_only_itself() {
    check(|rig, family| {
        let connect = |pod, port| {
            let ends = (at(pod_ip(family, pod), port), at(outside_ip(family), 443));
            (ends, rig.connect(At::FromPod(pod), ends, At::FromNetwork))
        };
        for port in 0..MAX_FLOWS as u16 + 200 {
            connect(1, 10_000 + port);
        }
        let neighbours = Vec::from_iter((40_000..41_000).map(|port| connect(0, port)));
        let hogs = rig.sweep().hogs;
        let hog = hogs.iter().find(|it| it.client.addr() == pod_ip(family, 1));
        let expected = Excess::Flows {
            max_flows: MAX_FLOWS,
        };
        assert!(hog.is_some_and(|it| it.excess == expected), "{hogs:?}");
        assert!(
            !hogs.iter().any(|it| it.client.addr() == pod_ip(family, 0)),
            "{hogs:?}"
        );

        for port in 0..2 * MAX_FLOWS as u16 {
            connect(1, 20_000 + port);
        }
        flood(rig, family);
        assert!(neighbours.into_iter().all(|it| is_alive(rig, it)));
    });
}

#[test]
fn an_outside_client_cannot_hide_behind_its_networks_addresses() {
    check(|rig, family| {
        for n in 0..MAX_FLOWS + 200 {
            let address = stranger(family, family.pick(0, n), true);
            connect_from_outside(rig, family, at(address, 10_000 + n as u16));
        }
        let other = |port| connect_from_outside(rig, family, at(outside_ip(family), port));
        let others = Vec::from_iter((1000..1200).map(other));
        let hog = stranger(family, 0, true);
        assert!(rig.sweep().hogs.iter().any(|it| it.client.contains(&hog)));
        flood(rig, family);
        assert!(others.into_iter().all(|it| is_alive(rig, it)));
    });
}

#[test]
fn a_forged_handshake_takes_no_room_under_direct_return() {
    check(|rig, family| {
        let (service, backends) = (frontend(family, 1), remote_backends(family, 0..16));
        rig.serve(
            service,
            Protocol::TCP,
            &backends,
            ChoiceFlags::DIRECT_RETURN,
        );
        let send = |client, segment| rig.receive(At::Xdp, &Frame::new(client, service, segment));
        let open = |client, has_data: bool| {
            send(client, Segment::SYN);
            send(client, Segment::ACK);
            if has_data {
                send(client, Segment::tcp(0x10, 1001, 5500));
            }
        };
        let assured = || {
            let flows = rig.flows().into_iter().filter(|it| it.is_assured);
            Vec::from_iter(
                flows
                    .filter(|it| it.original.1 == service)
                    .map(|it| it.original.0),
            )
        };
        (0..2 * MAX_FLOWS).for_each(|n| open(at(stranger(family, n, false), 9), false));
        let live = at(outside_ip(family), 1000);
        open(live, true);
        assert_eq!(assured(), [live]);

        // Whoever forges more than that is still one client, whatever the sources.
        (0..2 * MAX_FLOWS).for_each(|n| open(at(stranger(family, n, false), 10), true));
        let other = |port| connect_from_outside(rig, family, at(outside_ip(family), port));
        let others = Vec::from_iter((2000..2200).map(other));
        flood(rig, family);
        assert!(others.into_iter().all(|it| is_alive(rig, it)));
    });
}

#[test]
fn slots_are_reused_in_turn_but_not_a_moved_connections() {
    check(|rig, family| {
        let (service, backends) = (frontend(family, 1), remote_backends(family, 0..16));
        let flags = ChoiceFlags::DIRECT_RETURN;
        rig.serve(service, Protocol::TCP, &backends, flags);
        let send = |client, segment| rig.receive(At::Xdp, &Frame::new(client, service, segment));
        let moved = at(outside_ip(family), 1000);
        send(moved, Segment::ACK);
        for n in 0..4 * MAX_FLOWS {
            let lap = 1 + (n / MAX_FLOWS) as u16;
            send(at(stranger(family, n, false), lap), Segment::SYN);
        }
        let clients = Vec::from_iter(rig.flows().into_iter().map(|it| it.original.0));
        assert!(clients.contains(&moved));
        assert!(clients.iter().all(|it| it.port() > 1));
    });
}
