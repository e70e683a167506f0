//! Half way through a resize, a flow's two directions meet hooks that write different tables.

use fairlead_abi::maps::programs;
use fairlead_abi::{ChoiceFlags, Protocol, Timeouts};
use fairlead_kernel::{Programs, flows};
use fairlead_lab::rig::{At, Rig, Segment, pod_ip, remote_pod_ip};
use fairlead_lab::{Family, wait_until};

use super::{MAX_FLOWS, at, frontend, reversed};

#[test]
fn hooks_agree_while_flows_move() {
    Rig::mid_resize(1, MAX_FLOWS, |rig, [old, new]| {
        // They load on first use, which on a slow machine would let a flow expire.
        for name in [programs::FROM_POD, programs::FROM_NETWORK] {
            assert_ne!(old.id(name).unwrap(), new.id(name).unwrap());
        }
        for family in Family::BOTH {
            an_expired_flows_port_serves_the_next(rig, family, 40_000, [&old, &new]);
            an_expired_flows_port_serves_the_next(rig, family, 40_001, [&new, &old]);
        }
    });
}

/// The replies' hook looks first in the table that held the expired flow.
fn an_expired_flows_port_serves_the_next(
    rig: &Rig,
    family: Family,
    port: u16,
    [replies, requests]: [&Programs; 2],
) {
    let (client, backend) = (
        at(pod_ip(family, 0), port),
        at(remote_pod_ip(family, 0), 53),
    );
    let ask = |programs, service| {
        rig.serve(service, Protocol::UDP, &[backend], ChoiceFlags::NONE);
        rig.switch_to(programs);
        let seen = rig.send(At::FromPod(0), (client, service), Segment::Udp);
        assert_eq!(seen.ends(), (client, backend));
    };
    let answered_by = || {
        rig.switch_to(replies);
        let reply = rig.send(At::FromNetwork, reversed((client, backend)), Segment::Udp);
        reply.source
    };
    let [expired, next] = [0, 1].map(|n| frontend(family, n));
    ask(replies, expired);
    assert_eq!(answered_by(), expired);

    rig.change_settings(|settings| settings.timeouts.datagram = 0);
    // The programs' clock is coarse, and may be a moment behind.
    let last_seen = flows::now().unwrap();
    wait_until("the flow to expire", || {
        flows::now().unwrap().since(last_seen) > 1
    });
    ask(requests, next);
    rig.change_settings(|settings| settings.timeouts = Timeouts::DEFAULT);
    assert_eq!(answered_by(), next);
}
