//! What must hold whatever a peer sends. The fuzzer and a seeded test both check it.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Instant;

use ipnet::IpNet;

use super::config::Community;
use super::session::{Parameters, Session, State};
use super::wire::kind;
use super::{Routes, decode, encode};

pub(super) fn parameters(asn: u32, peer_asn: u32) -> Parameters {
    let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
    Parameters {
        asn,
        peer_asn,
        identifier: 1,
        hold_seconds: 9,
        restart_seconds: 120,
        has_restarted: true,
        kept_forwarding: true,
        next_hops: vec![Ipv4Addr::new(192, 0, 2, 1).into(), v6.into()],
    }
}

/// Panics if a session does, if it sends what cannot be read, or if what it does depends on how TCP
/// cuts the bytes up. The first byte says how far the session is when the rest arrive.
pub fn check(input: &[u8]) {
    let Some((&first, input)) = input.split_first() else {
        return;
    };
    let mut bytes = Vec::new();
    if first & 1 != 0 {
        encode::open(&mut bytes, &parameters(64513, 64512));
    }
    if first & 2 != 0 {
        encode::message(&mut bytes, kind::KEEPALIVE, &[]);
    }
    bytes.extend(input);
    let run = |piece: usize| {
        let (ours, now) = (parameters(64512, 64513), Instant::now());
        let route = |&ip| (IpNet::from(ip), vec![Community::Large([1, 2, 3])]);
        let routes = Arc::new(Routes::from_iter(ours.next_hops.iter().map(route)));
        let mut session = Session::new(ours, routes, now);
        (bytes.chunks(piece)).for_each(|piece| session.receive(piece, now));
        let output = session.poll(now);
        let mut rest = &output[..];
        while let Ok(Some(_)) = decode::next(&mut rest) {}
        assert!(rest.is_empty(), "it sent a malformed message");
        let is_closed = matches!(session.state(), State::Closed(_));
        assert!(!is_closed || session.next_deadline().is_none());
        session.state().clone()
    };
    assert_eq!(run(usize::MAX), run(1 + usize::from(first >> 2)));
}
