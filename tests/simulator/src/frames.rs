//! Turns any bytes into frames that are nearly right, which reach further than random ones.
//! Checksums are left wrong: the logic only ever adjusts them.

use std::net::IpAddr;

use fairlead_abi::DIRECT_RETURN_VNI;

use crate::node::{Party, SERVICE_PORT, TUNNEL_PORT};
use crate::packet::ETHERNET;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
const SCTP: u8 = 132;
pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;

/// A source of choices, which are all the first once it has run dry.
pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[usize::from(self.byte()) % options.len()]
    }

    fn one_in(&mut self, times: u8) -> bool {
        self.byte() % times == 1
    }
}

#[derive(Clone, Copy)]
pub struct Ends {
    pub ipv6: bool,
    pub from: (Party, u16),
    pub to: (Party, u16),
}

impl Ends {
    pub fn reversed(self) -> Self {
        Self {
            from: self.to,
            to: self.from,
            ..self
        }
    }

    fn ports(self) -> Vec<u8> {
        [self.from.1.to_be_bytes(), self.to.1.to_be_bytes()].concat()
    }

    pub fn tcp(self, flags: u8, sequence: u8, acknowledged: u8) -> Vec<u8> {
        let numbers = [0, 0, 0, sequence, 0, 0, 0, acknowledged];
        [
            &self.ports()[..],
            &numbers,
            &[0x50, flags, 9, 9, 1, 1, 0, 0],
        ]
        .concat()
    }

    pub fn udp(self, payload: &[u8]) -> Vec<u8> {
        let length = (8 + payload.len() as u16).to_be_bytes();
        [&self.ports()[..], &length, &[1, 1], payload].concat()
    }

    pub fn frame(self, protocol: u8, payload: &[u8]) -> Vec<u8> {
        let octets = |party: Party| match party.ip(self.ipv6) {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let [high, low] = (payload.len() as u16 + if self.ipv6 { 0 } else { 20 }).to_be_bytes();
        let head: &[u8] = match self.ipv6 {
            false => &[8, 0, 0x45, 0, high, low, 0, 7, 0, 0, 64, protocol, 1, 1],
            true => &[0x86, 0xdd, 0x60, 0, 0, 0, high, low, protocol, 64],
        };
        let (from, to) = (octets(self.from.0), octets(self.to.0));
        [&[2; 12], head, &from, &to, payload].concat()
    }

    fn fragment(self, protocol: u8, payload: &[u8], is_first: bool) -> Vec<u8> {
        self.fragment_at(protocol, payload, if is_first { 0 } else { 24 }, is_first)
    }

    pub fn fragment_at(self, protocol: u8, payload: &[u8], offset: u16, has_more: bool) -> Vec<u8> {
        if self.ipv6 {
            let [high, low] = (offset | u16::from(has_more)).to_be_bytes();
            return self.frame(
                44,
                &[&[protocol, 0, high, low, 0, 0, 0, 7], payload].concat(),
            );
        }
        let (mut frame, field) = (
            self.frame(protocol, payload),
            offset >> 3 | u16::from(has_more) << 13,
        );
        frame[ETHERNET + 6..][..2].copy_from_slice(&field.to_be_bytes());
        frame
    }

    fn with_options(self, protocol: u8, payload: &[u8]) -> Vec<u8> {
        if self.ipv6 {
            return self.frame(60, &[&[protocol, 0, 1, 4, 0, 0, 0, 0], payload].concat());
        }
        let mut frame = self.frame(protocol, &[&[1; 8], payload].concat());
        frame[ETHERNET] += 2;
        frame
    }
}

pub fn ends(choices: &mut Choices<'_>, from: &[Party], to: &[Party]) -> Ends {
    let ports = [SERVICE_PORT, SERVICE_PORT, 8080, 40_000];
    Ends {
        ipv6: choices.one_in(2),
        from: (choices.pick(from), choices.pick(&ports[1..])),
        to: (choices.pick(to), choices.pick(&ports)),
    }
}

pub fn sound(choices: &mut Choices<'_>, ends: Ends) -> Vec<u8> {
    let (icmp, echo, errors) = match ends.ipv6 {
        false => (1, [8, 0], [3, 11]),
        true => (58, [128, 129], [1, 2]),
    };
    let (protocol, payload) = match choices.byte() % 8 {
        0..3 => {
            let flags = choices.pick(&[SYN, SYN, SYN | ACK, ACK, ACK | 1, 4]);
            (TCP, ends.tcp(flags, choices.byte() % 3, choices.byte() % 3))
        }
        3 | 4 => (UDP, ends.udp(&[7; 16])),
        5 => (SCTP, [&ends.ports()[..], &[0; 8], &[1, 0, 0, 4]].concat()),
        6 => (icmp, vec![choices.pick(&echo), 0, 1, 1, 0, 9, 0, 1]),
        _ => {
            let cause = ends.reversed();
            let quote = cause.frame(UDP, &cause.udp(&[]));
            let header = [choices.pick(&errors), 3, 1, 1, 0, 0, 5, 0];
            (icmp, [&header, &quote[ETHERNET..]].concat())
        }
    };
    match choices.byte() % 8 {
        1 => ends.with_options(protocol, &payload),
        2 => ends.fragment(protocol, &payload, true),
        3 => ends.fragment(protocol, &payload, false),
        _ => ends.frame(protocol, &payload),
    }
}

/// Sometimes puts a frame in VXLAN from the other node, as for direct server return.
pub fn perhaps_wrapped(choices: &mut Choices<'_>, inner: Vec<u8>, ipv6: bool) -> Vec<u8> {
    if !choices.one_in(8) {
        return inner;
    }
    let outer = Ends {
        ipv6,
        from: (Party::OtherNode, 50_000),
        to: (Party::Node, TUNNEL_PORT),
    };
    let header = [8 << 24, DIRECT_RETURN_VNI << 8]
        .map(u32::to_be_bytes)
        .concat();
    outer.frame(UDP, &outer.udp(&[&header[..], &inner].concat()))
}

/// Overwrites a few bytes, and may cut the frame. The kernel never runs a program on less than
/// an Ethernet header.
pub fn damage(choices: &mut Choices<'_>, frame: &mut Vec<u8>) {
    for _ in 0..choices.pick(&[0, 0, 1, 1, 2, 6]) {
        let at = 12 + usize::from(choices.byte()) % (frame.len() - 12);
        frame[at] = choices.byte();
    }
    if choices.one_in(6) {
        frame.truncate(ETHERNET + usize::from(choices.byte()) % (frame.len() - ETHERNET));
    }
}
