//! All fragments of a datagram get one translation, in whatever order they come.

use std::net::SocketAddr;

use fairlead_abi::{ChoiceFlags, Counter, DropReason, Protocol};
use fairlead_lab::Family;
use fairlead_lab::rig::{At, Frame, Reading, Rig, Segment, outside_ip, pod_ip, remote_pod_ip};

use super::{at, check_all, frontend};

#[test]
fn fragments_stay_together() {
    check_all(&[
        later_fragments_follow_the_first,
        a_fragment_may_overtake_a_first_that_is_queued_again,
        a_later_tcp_fragment_opens_nothing,
    ]);
}

fn later_fragments_follow_the_first(rig: &Rig, family: Family) {
    let datagram = Datagram::for_a_service(rig, family, 0);
    let out = [0, 1, 2, 3].map(|index| rig.forward(At::Xdp, &datagram.pieces[index]));
    datagram.assert_arrives_as(out);
}

/// The copies go behind whatever has arrived meanwhile. Here no hook awaits them, so the test
/// hands them in itself.
fn a_fragment_may_overtake_a_first_that_is_queued_again(rig: &Rig, family: Family) {
    let datagram = Datagram::for_a_service(rig, family, 1);
    let released = || rig.maps().counter(Counter::FragmentsReleased).unwrap();
    let before = released();
    for index in [2, 0] {
        rig.receive(At::Xdp, &datagram.pieces[index]);
    }
    assert_eq!(released(), before + 1);
    let [fourth, second, first, third] =
        [3, 1, 0, 2].map(|index| rig.forward(At::Xdp, &datagram.pieces[index]));
    datagram.assert_arrives_as([first, second, third, fourth]);
}

/// It does not tell whether its segment is a SYN.
fn a_later_tcp_fragment_opens_nothing(rig: &Rig, family: Family) {
    let (from, to) = (at(pod_ip(family, 0), 45_000), at(outside_ip(family), 80));
    let pieces = Frame::with_payload(from, to, Segment::SYN, &[0; 3000]).fragments(3, 1200);
    for index in [2, 0] {
        rig.receive(At::FromPod(0), &pieces[index]);
    }
    assert_eq!(rig.refusal(At::FromPod(0), &pieces[1]), DropReason::NoFlow);
    for piece in &pieces {
        rig.forward(At::FromPod(0), piece);
    }
}

struct Datagram {
    payload: Vec<u8>,
    pieces: Vec<Frame>,
    backends: Vec<SocketAddr>,
}

impl Datagram {
    fn for_a_service(rig: &Rig, family: Family, n: u16) -> Self {
        let (from, to) = (at(outside_ip(family), 45_000), frontend(family, n.into()));
        let backends: Vec<_> = (0..8)
            .map(|pod| at(remote_pod_ip(family, pod), 53))
            .collect();
        rig.serve(to, Protocol::UDP, &backends, ChoiceFlags::SNAT);
        let payload: Vec<_> = (0..4000).map(|byte| byte as u8).collect();
        let pieces = Frame::with_payload(from, to, Segment::Udp, &payload).fragments(1 + n, 1200);
        Self {
            payload,
            pieces,
            backends,
        }
    }

    fn assert_arrives_as(&self, out: [Reading; 4]) {
        let (from, to) = out[0].ends();
        assert!(self.backends.contains(&to));
        for piece in &out {
            assert_eq!(
                (piece.source.ip(), piece.destination.ip()),
                (from.ip(), to.ip())
            );
        }
        let whole: Vec<_> = out.into_iter().flat_map(|piece| piece.transport).collect();
        let reassembled = Frame::ip(from.ip(), to.ip(), Protocol::UDP, &whole).read();
        assert_eq!(reassembled.transport[8..], self.payload);
    }
}
