//! Runs the packet logic on the host, and checks what must hold for any packets at all.
//!
//! [`check`] takes arbitrary bytes, from a seeded test here or from the fuzzer in `fuzz/`.

pub mod answers;
mod arrays;
mod frames;
mod node;
mod packet;
mod tables;

use fairlead_datapath::{Hook, Outcome};

use frames::{ACK, Choices, Ends, SYN, TCP};
use node::{HOST_DEVICE, Node, OPEN_POD, Party, Place, SHUT_POD, TUNNEL_PORT, UPLINK};
use packet::{ETHERNET, Frame};

const BYSTANDER_PORT: u16 = 0xabcd;
const FROM_OPEN_POD: Place = Place(Hook::FromPod, OPEN_POD);
const FROM_SHUT_POD: Place = Place(Hook::FromPod, SHUT_POD);
const FROM_NETWORK: Place = Place(Hook::FromNetwork, UPLINK);
const XDP: Place = Place(Hook::Xdp, UPLINK);
const TO_NETWORK: Place = Place(Hook::ToNetwork, UPLINK);

/// How often each property was put to the test.
#[derive(Debug, Default)]
pub struct Seen {
    pub delivered: u32,
    pub denied: u32,
    pub truncated: u32,
    pub foreign: u32,
}

/// Panics if the logic does, or if a property fails.
pub fn check(input: &[u8], seen: &mut Seen) {
    let choices = &mut Choices(input);
    let (mut node, mut quiet_node) = (Node::new(), Node::new());
    let ipv6 = choices.pick(&[false, true]);
    let bystander = Bystander::connect(&mut node, ipv6);
    let mut port_was_named = false;
    while !choices.0.is_empty() {
        if choices.byte() % 4 == 3 {
            foreign_traffic_is_untouched(choices, &mut quiet_node, seen);
            continue;
        }
        let (place, frame) = any_frame(choices);
        port_was_named |= holds(&frame, BYSTANDER_PORT) || holds(&frame, bystander.seen_port);
        let mut queue = vec![frame];
        while let Some(frame) = queue.pop() {
            let out = run_and_check(&mut node, place, &frame, seen);
            queue.extend(out.requeued.into_iter().rev());
        }
    }
    if !port_was_named {
        bystander.is_unharmed(&mut node);
    }
}

fn holds(frame: &[u8], port: u16) -> bool {
    frame.windows(2).any(|pair| pair == port.to_be_bytes())
}

fn any_frame(choices: &mut Choices<'_>) -> (Place, Vec<u8>) {
    use Party::*;
    let far = &[Stranger, RemotePod, OtherNode, OpenPod][..];
    let (place, senders) = choices.pick(&[
        (FROM_OPEN_POD, &[OpenPod][..]),
        (FROM_SHUT_POD, &[ShutPod, ShutPod, OpenPod]),
        (FROM_NETWORK, far),
        (XDP, far),
        (Place(Hook::ToPod, OPEN_POD), far),
        (Place(Hook::ToPod, SHUT_POD), far),
        (TO_NETWORK, &[Node]),
        (Place(Hook::FromHost, HOST_DEVICE), &[Node]),
    ]);
    let receivers = [
        Service,
        ShutService,
        EmptyService,
        OpenPod,
        ShutPod,
        RemotePod,
        Node,
        Stranger,
    ];
    // Policy lets the node itself reach any pod, and the pod answer.
    let receivers = match place.0 {
        Hook::ToNetwork | Hook::FromHost => &[Service, EmptyService, RemotePod, Stranger][..],
        _ => &receivers,
    };
    let ends = frames::ends(choices, senders, receivers);
    let frame = frames::sound(choices, ends);
    let mut frame = frames::perhaps_wrapped(choices, frame, ends.ipv6);
    frames::damage(choices, &mut frame);
    let is_from_node = matches!(place.0, Hook::ToNetwork | Hook::FromHost);
    let shut = [ShutPod, ShutService].map(|party| party as u16);
    if is_from_node && shut.into_iter().any(|tail| holds(&frame, tail)) {
        frame.truncate(ETHERNET);
    }
    (place, frame)
}

fn run_and_check(node: &mut Node, place: Place, frame: &[u8], seen: &mut Seen) -> Frame {
    let before = is_truncated(frame).then(|| node.memory.flow_slots());
    let (outcome, out) = node.run(place, frame);
    let fault = |what| format!("{what}: {place:?} gave {outcome:?} for {frame:02x?}");
    if let Some(before) = before {
        seen.truncated += 1;
        assert!(
            node.memory.flow_slots() == before,
            "{}",
            fault("a flow changed")
        );
        assert!(outcome != Outcome::Redirected, "{}", fault("forwarded"));
    }
    if place == XDP && outcome == Outcome::Pass {
        assert!(out.bytes == frame, "{}", fault("changed, and left to TC"));
    }

    let target = out.redirected_to.filter(|_| outcome == Outcome::Redirected);
    let breaks_policy = match place {
        // It may be told that its packet got nowhere.
        FROM_SHUT_POD if outcome == Outcome::Pass => !is_neighbour_discovery(frame),
        FROM_SHUT_POD => target.is_some_and(|device| device != SHUT_POD),
        // The stack forwards nothing but IP.
        Place(Hook::ToPod, SHUT_POD) => outcome == Outcome::Pass && ip_length(frame).is_some(),
        _ => target == Some(SHUT_POD),
    };
    assert!(!breaks_policy, "{}", fault("policy was passed"));
    seen.delivered += u32::from(target == Some(OPEN_POD));
    seen.denied += u32::from(matches!(
        outcome,
        Outcome::Drop(
            fairlead_abi::DropReason::IngressPolicy | fairlead_abi::DropReason::EgressPolicy
        )
    ));
    out
}

/// The length that an IP packet claims, as far as it can be read.
fn ip_length(frame: &[u8]) -> Option<usize> {
    let word = |at: usize| {
        let pair = frame.get(ETHERNET + at..)?.first_chunk()?;
        Some(usize::from(u16::from_be_bytes(*pair)))
    };
    match frame[12..ETHERNET] {
        [0x08, 0x00] => Some(word(2).unwrap_or(0).max(20)),
        [0x86, 0xdd] => Some(word(4).unwrap_or(0) + 40),
        _ => None,
    }
}

fn is_truncated(frame: &[u8]) -> bool {
    ip_length(frame).is_some_and(|length| frame.len() < ETHERNET + length)
}

/// ARP, or ICMPv6 of the kinds that stay on a link, after any extension headers.
fn is_neighbour_discovery(frame: &[u8]) -> bool {
    if frame[12..ETHERNET] != [0x86, 0xdd] {
        return frame[12..ETHERNET] == [0x08, 0x06];
    }
    let (mut next, mut at) = (frame[ETHERNET + 6], ETHERNET + 40);
    while matches!(next, 0 | 43 | 44 | 60) {
        let more = if next == 44 { 0 } else { frame[at + 1] };
        (next, at) = (frame[at], at + 8 + 8 * usize::from(more));
    }
    next == 58 && matches!(frame[at], 130..=133 | 135 | 136 | 143)
}

/// Between the node and a stranger, whatever else is wrong with it.
fn foreign_traffic_is_untouched(choices: &mut Choices<'_>, node: &mut Node, seen: &mut Seen) {
    let place = choices.pick(&[FROM_NETWORK, XDP, TO_NETWORK]);
    let mut ends = frames::ends(choices, &[Party::Stranger], &[Party::Node]);
    if place == TO_NETWORK {
        ends = ends.reversed();
    }
    let sound = frames::sound(choices, ends);
    let mut frame = sound.clone();
    frames::damage(choices, &mut frame);
    for at in if ends.ipv6 { 22..54 } else { 26..34 }.chain(12..ETHERNET) {
        if let Some(byte) = frame.get_mut(at) {
            *byte = sound[at];
        }
    }
    if holds(&frame, TUNNEL_PORT) {
        return;
    }
    seen.foreign += 1;
    match node.run(place, &frame) {
        // A fragment waits for the first one, which tells whose it is.
        (Outcome::Consumed, _) if place == FROM_NETWORK => {}
        (outcome, out) => assert!(
            outcome == Outcome::Pass && out.bytes == frame,
            "{place:?} gave {outcome:?} and {:02x?} for {frame:02x?}",
            out.bytes
        ),
    }
}

/// A masqueraded connection that no other packet concerns.
struct Bystander {
    ends: Ends,
    seen_port: u16,
    answers: [Vec<u8>; 2],
}

impl Bystander {
    fn connect(node: &mut Node, ipv6: bool) -> Self {
        let ends = Ends {
            ipv6,
            from: (Party::OpenPod, BYSTANDER_PORT),
            to: (Party::Stranger, 8080),
        };
        let (_, syn) = node.run(FROM_OPEN_POD, &ends.frame(TCP, &ends.tcp(SYN, 0, 0)));
        let port = syn.bytes[syn.bytes.len() - 20..].first_chunk();
        let mut bystander = Self {
            ends,
            seen_port: u16::from_be_bytes(*port.expect("a TCP header")),
            answers: Default::default(),
        };
        bystander.round_trip(node, SYN | ACK);
        bystander.answers = bystander.round_trip(node, ACK);
        bystander
    }

    fn round_trip(&self, node: &mut Node, flags: u8) -> [Vec<u8>; 2] {
        let back = Ends {
            to: (Party::Node, self.seen_port),
            ..self.ends.reversed()
        };
        let sequence = u8::from(flags == ACK);
        [
            (FROM_NETWORK, back, back.tcp(flags, sequence, 1), OPEN_POD),
            (FROM_OPEN_POD, self.ends, self.ends.tcp(ACK, 1, 1), UPLINK),
        ]
        .map(|(place, ends, segment, device)| {
            let (outcome, out) = node.run(place, &ends.frame(TCP, &segment));
            assert_eq!(outcome, Outcome::Redirected);
            assert_eq!(out.redirected_to, Some(device));
            out.bytes
        })
    }

    fn is_unharmed(&self, node: &mut Node) {
        assert_eq!(self.round_trip(node, ACK), self.answers);
    }
}

#[test]
fn damaged_packets_harm_no_flow_and_pass_no_policy() {
    let (mut random, mut seen) = (fastrand::Rng::with_seed(1), Seen::default());
    for _ in 0..1500 {
        let mut input = [0; 600];
        random.fill(&mut input);
        check(&input, &mut seen);
    }
    let counts = [seen.delivered, seen.denied, seen.truncated, seen.foreign];
    assert!(counts.iter().all(|&count| count > 500), "{seen:?}");
}

#[test]
fn a_wrong_route_gives_no_pod_the_flow_of_another() {
    for ipv6 in [false, true] {
        let mut node = Node::new();
        let ends = Ends {
            ipv6,
            from: (Party::Stranger, 40_000),
            to: (Party::OpenPod, 8080),
        };
        let mut send = |device, flags| {
            let frame = ends.frame(TCP, &ends.tcp(flags, 0, 0));
            node.run(Place(Hook::ToPod, device), &frame).0
        };
        assert_eq!(send(OPEN_POD, SYN), Outcome::Pass);
        assert_ne!(send(SHUT_POD, ACK), Outcome::Pass);
        assert_eq!(send(OPEN_POD, ACK), Outcome::Pass);
    }
}
