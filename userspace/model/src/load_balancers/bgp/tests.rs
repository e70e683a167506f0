use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::decode::{self, Message, counted};
use super::properties::{check, parameters};
use super::wire::{Notification, kind};
use super::*;
use crate::address::Family;

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    encode::message(&mut out, kind, body);
    out
}

/// The OPEN of a router in AS 64513 that has no capabilities at all.
fn old_open() -> Vec<u8> {
    message(kind::OPEN, &[4, 0xfc, 0x01, 0, 90, 10, 0, 0, 1, 0])
}

fn open(asn: u32) -> Vec<u8> {
    let mut out = Vec::new();
    encode::open(&mut out, &parameters(asn, 0));
    out
}

fn routes(prefixes: &[&str]) -> Arc<Routes> {
    Arc::new(
        prefixes
            .iter()
            .map(|it| (it.parse().unwrap(), Vec::new()))
            .collect(),
    )
}

/// The session, and what it sent once it was established.
fn establish(
    ours: Parameters,
    open: &[u8],
    routes: Arc<Routes>,
    now: Instant,
) -> (Session, Vec<u8>) {
    let mut session = Session::new(ours, routes, now);
    session.receive(open, now);
    session.poll(now);
    session.receive(&message(kind::KEEPALIVE, &[]), now);
    assert_eq!(*session.state(), State::Established);
    let output = session.poll(now);
    (session, output)
}

fn messages(mut bytes: &[u8]) -> Vec<Message<'_>> {
    std::iter::from_fn(|| decode::next(&mut bytes).unwrap()).collect()
}

/// Those of the first UPDATE, by type.
fn attributes(bytes: &[u8]) -> BTreeMap<u8, Vec<u8>> {
    let Message::Update(mut body) = messages(bytes).remove(0) else {
        panic!("no UPDATE");
    };
    counted(&mut body, true);
    let mut rest = counted(&mut body, true).unwrap();
    let next = || {
        let head = rest.split_off(..2)?;
        Some((head[1], counted(&mut rest, head[0] & 0x10 != 0)?.to_vec()))
    };
    std::iter::from_fn(next).collect()
}

fn sent_to(asn: u32, peer_asn: u32, open: &[u8]) -> BTreeMap<u8, Vec<u8>> {
    let routes = routes(&["198.51.100.1/32"]);
    attributes(&establish(parameters(asn, peer_asn), open, routes, Instant::now()).1)
}

#[test]
fn a_router_with_two_byte_asns_gets_its_path_in_that_width() {
    let [as_path, as4_path] = [encode::AS_PATH[1], encode::AS4_PATH[1]];
    let small = sent_to(64512, 64513, &old_open());
    assert_eq!(small[&as_path], [2, 1, 0xfc, 0x00]);
    assert!(!small.contains_key(&as4_path));
    let large = sent_to(4_200_000_000, 64513, &old_open());
    assert_eq!(large[&as_path], [2, 1, 0x5b, 0xa0]);
    assert_eq!(large[&as4_path], [2, 1, 0xfa, 0x56, 0xea, 0x00]);
    assert_eq!(
        sent_to(64512, 64513, &open(64513))[&as_path],
        [2, 1, 0, 0, 0xfc, 0x00]
    );
}

#[test]
fn only_an_internal_peer_gets_local_pref() {
    let [as_path, local_pref] = [encode::AS_PATH[1], encode::LOCAL_PREF[1]];
    assert!(!sent_to(64512, 64513, &open(64513)).contains_key(&local_pref));
    let internal = sent_to(64512, 64512, &open(64512));
    assert_eq!(internal[&local_pref], [0, 0, 0, 100]);
    assert!(internal[&as_path].is_empty());
}

#[test]
fn graceful_restart_says_what_happened_and_has_no_n_bit() {
    for (has_restarted, kept_forwarding, expected) in [
        (
            true,
            true,
            [64, 10, 0x80, 120, 0, 1, 1, 0x80, 0, 2, 1, 0x80],
        ),
        (true, false, [64, 10, 0x80, 120, 0, 1, 1, 0, 0, 2, 1, 0]),
        (false, true, [64, 10, 0, 120, 0, 1, 1, 0x80, 0, 2, 1, 0x80]),
    ] {
        let ours = Parameters {
            has_restarted,
            kept_forwarding,
            ..parameters(1, 2)
        };
        let now = Instant::now();
        let sent = Session::new(ours, Arc::default(), now).poll(now);
        assert!(sent.windows(12).any(|it| it == expected), "{sent:?}");
    }
}

#[test]
fn routes_precede_end_of_rib_and_only_changes_follow() {
    let (now, first) = (
        Instant::now(),
        routes(&["198.51.100.1/32", "10.1.0.0/23", "2001:db8::/64"]),
    );
    let (mut session, sent) = establish(parameters(1, 64513), &old_open(), first.clone(), now);
    let [Message::Update(update), Message::Update([0, 0, 0, 0])] = messages(&sent)[..] else {
        panic!("{sent:?}");
    };
    assert!(update.ends_with(&[23, 10, 1, 0, 32, 198, 51, 100, 1]));
    assert_eq!(session.route_count(), 2);
    assert!(!Family::ALL.iter().all(|&it| session.carries(it)));
    session.set_routes(first);
    assert!(session.poll(now).is_empty());
    session.set_routes(routes(&["198.51.100.1/32"]));
    assert_eq!(
        session.poll(now),
        message(kind::UPDATE, &[0, 4, 23, 10, 1, 0, 0, 0])
    );
    session.receive(&message(kind::ROUTE_REFRESH, &[0, 1, 0, 1]).repeat(9), now);
    assert_eq!(messages(&session.poll(now)).len(), 1);
}

#[test]
fn many_routes_take_several_updates() {
    let address = |n| IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, n]).into();
    let communities = Vec::from_iter((0..64).map(|n| Community::Large([n, n, n])));
    let many = Routes::from_iter((0..1000).map(|n| (address(n), communities.clone())));
    let (_, sent) = establish(parameters(1, 2), &open(2), many.into(), Instant::now());
    assert_eq!(messages(&sent).len(), 6 + 2);
}

#[test]
fn keepalives_are_sent_and_silence_ends_the_session() {
    let start = Instant::now();
    let (mut session, _) = establish(parameters(1, 64513), &old_open(), Arc::default(), start);
    let expired = Message::Notification(Notification::HOLD_TIMER_EXPIRED);
    for (seconds, expected) in [
        (3, Message::Keepalive),
        (6, Message::Keepalive),
        (9, expired),
    ] {
        let at = start + Duration::from_secs(seconds);
        assert_eq!(session.next_deadline(), Some(at));
        assert_eq!(messages(&session.poll(at)), [expected]);
    }
    assert!(matches!(session.state(), State::Closed(_)));
}

#[test]
fn a_bad_message_is_answered_with_its_error() {
    let with = |mut bytes: Vec<u8>, at: usize, byte| {
        bytes[at] = byte;
        bytes
    };
    for (bytes, error) in [
        (with(old_open(), 0, 0), Notification::NOT_SYNCHRONIZED),
        (with(old_open(), 16, 0x20), Notification::BAD_LENGTH),
        (with(old_open(), 17, 18), Notification::BAD_LENGTH),
        (with(old_open(), 18, 9), Notification::BAD_TYPE),
        (with(old_open(), 19, 3), Notification::BAD_VERSION),
        (with(old_open(), 21, 2), Notification::BAD_PEER_AS),
        (with(old_open(), 23, 2), Notification::BAD_HOLD_TIME),
        (with(old_open(), 28, 7), Notification::MALFORMED_OPEN),
        (
            message(kind::UPDATE, &[0, 9, 0, 0]),
            Notification::MALFORMED_ATTRIBUTES,
        ),
        (
            message(kind::KEEPALIVE, &[]),
            Notification::UNEXPECTED_MESSAGE,
        ),
    ] {
        let now = Instant::now();
        let mut session = Session::new(parameters(1, 64513), Arc::default(), now);
        session.poll(now);
        session.receive(&bytes, now);
        assert_eq!(messages(&session.poll(now)), [Message::Notification(error)]);
        assert!(matches!(session.state(), State::Closed(_)));
    }
}

#[test]
fn damaged_messages_break_no_property() {
    let samples = [
        old_open(),
        open(64513),
        message(
            kind::OPEN,
            &[4, 0xfc, 1, 0, 9, 1, 1, 1, 1, 255, 255, 0, 5, 2, 0, 2, 2, 0],
        ),
        message(kind::KEEPALIVE, &[]),
        message(kind::UPDATE, &[0, 2, 8, 10, 0, 4, 0x40, 1, 1, 0, 8, 11]),
        message(kind::ROUTE_REFRESH, &[0, 2, 0, 1]),
        message(kind::NOTIFICATION, &[6, 2, 1, b'x']),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let mut input = vec![random.u8(..)];
        for _ in 0..random.u8(1..4) {
            let mut sample = samples[random.usize(..samples.len())].clone();
            for _ in 0..random.u8(..3) {
                let at = random.usize(15..sample.len());
                sample[at] = [random.u8(..), random.u8(..8), 255][random.usize(..3)];
            }
            input.extend(sample);
        }
        check(&input);
    }
}

#[test]
fn peers_and_communities_are_read() {
    let text = "64512@192.0.2.1,node=rack=a,password-file=/key,4200000000@[2001:db8::1]:1179";
    let peers = Peer::parse_list(text).unwrap();
    assert_eq!(peers[0].address.port(), 179);
    assert_eq!(peers[0].node_labels, [("rack".into(), "a".into())]);
    assert_eq!(
        (peers[1].asn, peers[1].address.port()),
        (4_200_000_000, 1179)
    );
    for text in [
        "192.0.2.1",
        "0@192.0.2.1",
        "1@router",
        "node=a=b",
        "1@192.0.2.1,node=a",
    ] {
        assert!(Peer::parse_list(text).is_err(), "{text}");
    }
    assert_eq!("large:1:2:3".parse(), Ok(Community::Large([1, 2, 3])));
    assert_eq!("1:2".parse(), Ok(Community::Standard([1, 2])));
}
