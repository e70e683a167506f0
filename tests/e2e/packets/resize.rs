//! At each step of a resize, a flow's two directions may meet different programs.

use fairlead_abi::{ChoiceFlags, Protocol};
use fairlead_kernel::Programs;
use fairlead_lab::rig::{At, Rig, Segment, outside_ip};
use fairlead_lab::{Family, SeenFlow};

use super::{MAX_FLOWS, at, frontend, remote_backends, reversed};

#[test]
fn hooks_agree_while_flows_move() {
    Rig::mid_resize(1, MAX_FLOWS, |rig, resize| {
        let (plain, moving) = (rig.datapath().programs(), resize.programs());
        let mut open = Vec::new();
        for family in Family::BOTH {
            let backends = remote_backends(family, 0..16);
            rig.serve(
                frontend(family, 0),
                Protocol::TCP,
                &backends,
                ChoiceFlags::SNAT,
            );
        }
        let send = |programs: &Programs, ends, segment| {
            rig.switch_to(programs);
            rig.send(At::FromNetwork, ends, segment).ends()
        };
        // Each call finishes the handshakes that the last one began.
        let mut step = |port, [requests, replies]: [&Programs; 2]| {
            for &(ends, seen) in &open {
                assert_eq!(
                    send(replies, reversed(seen), Segment::SYN_ACK),
                    reversed(ends)
                );
                assert_eq!(send(requests, ends, Segment::ACK), seen);
            }
            for family in Family::BOTH {
                let ends = (at(outside_ip(family), port), frontend(family, 0));
                open.push((ends, send(requests, ends, Segment::SYN)));
            }
        };
        step(1, [plain, moving]);
        step(2, [moving, plain]);
        step(3, [plain, moving]);
        assert_eq!(SeenFlow::all(resize.new_maps()), []);
        resize.take_new_flows().unwrap();
        step(4, [moving, moving]);
        assert_eq!(SeenFlow::all(resize.new_maps()).len(), 2);
        resize.move_flows(rig.maps()).unwrap();
        step(5, [moving, moving]);

        assert_eq!(rig.flows(), []);
        let moved = SeenFlow::all(resize.new_maps());
        assert_eq!(moved.iter().filter(|it| it.is_assured).count(), 8);
        assert_eq!(resize.new_maps().flows_v4.assured().unwrap(), 4);
    });
}
