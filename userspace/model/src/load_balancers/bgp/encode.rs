//! Writes messages.

use std::net::IpAddr;

use ipnet::IpNet;

use super::config::Community;
use super::session::Parameters;
use super::wire::{
    AS_TRANS, CAPABILITIES, HEADER_BYTES, MARKER, MAX_MESSAGE_BYTES, Notification, UNICAST,
    VERSION, afi, capability, kind,
};
use crate::address::Family;

const OPTIONAL: u8 = 0x80;
const TRANSITIVE: u8 = 0x40;
const EXTENDED_LENGTH: u8 = 0x10;

/// An attribute's flags and type.
type Attribute = [u8; 2];
pub const ORIGIN: Attribute = [TRANSITIVE, 1];
pub const AS_PATH: Attribute = [TRANSITIVE, 2];
pub const NEXT_HOP: Attribute = [TRANSITIVE, 3];
pub const LOCAL_PREF: Attribute = [TRANSITIVE, 5];
pub const COMMUNITIES: Attribute = [OPTIONAL | TRANSITIVE, 8];
pub const MP_REACH: Attribute = [OPTIONAL, 14];
pub const MP_UNREACH: Attribute = [OPTIONAL, 15];
pub const AS4_PATH: Attribute = [OPTIONAL | TRANSITIVE, 17];
pub const LARGE_COMMUNITIES: Attribute = [OPTIONAL | TRANSITIVE, 32];

const ORIGIN_IGP: u8 = 0;
/// The start of a path that is a sequence of one AS.
const ONE_AS: [u8; 2] = [2, 1];
const DEFAULT_PREFERENCE: u32 = 100;
const RESTARTED: u16 = 0x8000;
const FORWARDING_KEPT: u8 = 0x80;
/// An UPDATE's two lengths, and MP_REACH without its prefixes.
const UPDATE_OVERHEAD: usize = HEADER_BYTES + 4 + 25;

pub fn message(out: &mut Vec<u8>, kind: u8, body: &[u8]) {
    out.extend(MARKER);
    out.extend(((HEADER_BYTES + body.len()) as u16).to_be_bytes());
    out.push(kind);
    out.extend(body);
}

pub fn notification(out: &mut Vec<u8>, Notification(code, subcode): Notification) {
    message(out, kind::NOTIFICATION, &[code, subcode]);
}

pub fn open(out: &mut Vec<u8>, ours: &Parameters) {
    let mut capabilities = Vec::new();
    let mut offer = |code, value: &[u8]| {
        capabilities.extend([code, value.len() as u8]);
        capabilities.extend(value);
    };
    // Without RFC 8538's N bit, so that a router drops a dead node's routes at the hold time.
    let restarted = if ours.has_restarted { RESTARTED } else { 0 };
    let mut restart = Vec::from((restarted | ours.restart_seconds).to_be_bytes());
    for &next_hop in &ours.next_hops {
        let [high, low] = afi(Family::of(next_hop));
        offer(capability::MULTIPROTOCOL, &[high, low, 0, UNICAST]);
        let flags = if ours.kept_forwarding {
            FORWARDING_KEPT
        } else {
            0
        };
        restart.extend([high, low, UNICAST, flags]);
    }
    offer(capability::ROUTE_REFRESH, &[]);
    if ours.restart_seconds != 0 {
        offer(capability::GRACEFUL_RESTART, &restart);
    }
    offer(capability::FOUR_BYTE_ASN, &ours.asn.to_be_bytes());
    let length = capabilities.len() as u8;
    let body = [
        &[VERSION][..],
        &two_bytes(ours.asn),
        &ours.hold_seconds.to_be_bytes(),
        &ours.identifier.to_be_bytes(),
        &[length + 2, CAPABILITIES, length],
        &capabilities,
    ];
    message(out, kind::OPEN, &body.concat());
}

fn two_bytes(asn: u32) -> [u8; 2] {
    u16::try_from(asn).unwrap_or(AS_TRANS).to_be_bytes()
}

/// What the routes of one UPDATE share.
pub struct Path<'a> {
    /// Our number, or None towards a peer that has the same.
    pub external_asn: Option<u32>,
    pub has_four_byte_asns: bool,
    pub next_hop: IpAddr,
    pub communities: &'a [Community],
}

impl Path<'_> {
    /// All but MP_REACH, in order of type.
    fn attributes(&self) -> Vec<u8> {
        let mut out = attribute(ORIGIN, &[ORIGIN_IGP]);
        let path = |asn: &[u8]| [&ONE_AS, asn].concat();
        let as_path = match self.external_asn {
            None => Vec::new(),
            Some(asn) if self.has_four_byte_asns => path(&asn.to_be_bytes()),
            Some(asn) => path(&two_bytes(asn)),
        };
        out.extend(attribute(AS_PATH, &as_path));
        if let IpAddr::V4(next_hop) = self.next_hop {
            out.extend(attribute(NEXT_HOP, &next_hop.octets()));
        }
        if self.external_asn.is_none() {
            out.extend(attribute(LOCAL_PREF, &DEFAULT_PREFERENCE.to_be_bytes()));
        }
        let (mut standard, mut large, mut as4_path) = (Vec::new(), Vec::new(), Vec::new());
        for community in self.communities {
            match community {
                Community::Standard(parts) => standard.extend(parts.map(u16::to_be_bytes).concat()),
                Community::Large(parts) => large.extend(parts.map(u32::to_be_bytes).concat()),
            }
        }
        if let Some(asn @ 0x1_0000..) = self.external_asn.filter(|_| !self.has_four_byte_asns) {
            as4_path = path(&asn.to_be_bytes());
        }
        let optional = [
            (COMMUNITIES, standard),
            (AS4_PATH, as4_path),
            (LARGE_COMMUNITIES, large),
        ];
        for (name, value) in optional.iter().filter(|(_, value)| !value.is_empty()) {
            out.extend(attribute(*name, value));
        }
        out
    }
}

/// As many UPDATEs as the prefixes need. They are of the next hop's family.
pub fn announce(out: &mut Vec<u8>, path: &Path<'_>, prefixes: &[IpNet]) {
    let attributes = path.attributes();
    for prefixes in packed(prefixes, attributes.len()) {
        match path.next_hop {
            IpAddr::V4(_) => update(out, &[], &attributes, &prefixes),
            IpAddr::V6(next_hop) => {
                let (family, next_hop) = (afi(Family::V6), next_hop.octets());
                let reach = [&family[..], &[UNICAST, 16], &next_hop, &[0], &prefixes].concat();
                // RFC 7606 wants it first.
                let all = [attribute(MP_REACH, &reach), attributes.clone()].concat();
                update(out, &[], &all, &[]);
            }
        }
    }
}

pub fn withdraw(out: &mut Vec<u8>, family: Family, prefixes: &[IpNet]) {
    for prefixes in packed(prefixes, 0) {
        withdrawal(out, family, &prefixes);
    }
}

/// It is a withdrawal of nothing (RFC 4724).
pub fn end_of_rib(out: &mut Vec<u8>, family: Family) {
    withdrawal(out, family, &[]);
}

fn withdrawal(out: &mut Vec<u8>, family: Family, prefixes: &[u8]) {
    match family {
        Family::V4 => update(out, prefixes, &[], &[]),
        Family::V6 => {
            let unreach = [&afi(family)[..], &[UNICAST], prefixes].concat();
            update(out, &[], &attribute(MP_UNREACH, &unreach), &[]);
        }
    }
}

fn update(out: &mut Vec<u8>, withdrawn: &[u8], attributes: &[u8], announced: &[u8]) {
    let length = |part: &[u8]| (part.len() as u16).to_be_bytes();
    let body = [
        &length(withdrawn),
        withdrawn,
        &length(attributes),
        attributes,
        announced,
    ];
    message(out, kind::UPDATE, &body.concat());
}

fn attribute([flags, code]: Attribute, value: &[u8]) -> Vec<u8> {
    match (value.len() as u16).to_be_bytes() {
        [0, length] => [&[flags, code, length], value].concat(),
        [high, low] => [&[flags | EXTENDED_LENGTH, code, high, low], value].concat(),
    }
}

/// The prefixes in their wire form, in runs that each fit in an UPDATE beside its attributes.
fn packed(prefixes: &[IpNet], attribute_bytes: usize) -> Vec<Vec<u8>> {
    let room = MAX_MESSAGE_BYTES.saturating_sub(UPDATE_OVERHEAD + attribute_bytes);
    let mut runs = Vec::<Vec<u8>>::new();
    for prefix in prefixes {
        let mut bytes = vec![prefix.prefix_len()];
        match prefix.network() {
            IpAddr::V4(ip) => bytes.extend(ip.octets()),
            IpAddr::V6(ip) => bytes.extend(ip.octets()),
        }
        bytes.truncate(1 + usize::from(prefix.prefix_len().div_ceil(8)));
        match runs.last_mut() {
            Some(run) if run.len() + bytes.len() <= room => run.extend(bytes),
            _ => runs.push(bytes),
        }
    }
    runs
}
