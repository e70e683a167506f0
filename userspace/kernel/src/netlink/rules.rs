//! Routing rules. Ours send single ports of the node's own traffic to our table.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use fairlead_abi::Protocol;
use fairlead_model::network::Diversion;
use ipnet::IpNet;
use rtnetlink::packet_route::RouteNetlinkMessage::{DelRule, GetRule, NewRule};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};

use super::routes::{DIVERTED_TABLE, PROTOCOL};
use super::{CREATE, Netlink, attribute, family, ip, unless};
use crate::error::Result;

const HEADER_BYTES: usize = 12;
const PRIORITY: u32 = 70;
const FRA_DST: u16 = 1;
const FRA_PROTOCOL: u16 = 21;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;

impl Netlink {
    pub fn diversions(&mut self) -> Result<BTreeSet<Diversion>> {
        let request = GetRule(RuleMessage::default());
        self.dump(request, "rules", |all: &mut BTreeSet<_>, payload| {
            all.extend(read(payload))
        })
    }

    pub fn add_diversion(&mut self, diversion: Diversion) -> Result<bool> {
        let action = || format!("add the routing rule for {}", diversion.address);
        unless(
            &[libc::EEXIST],
            self.change(NewRule(message(diversion)), CREATE, action),
        )
    }

    pub fn delete_diversion(&mut self, diversion: Diversion) -> Result<bool> {
        let action = || format!("delete the routing rule for {}", diversion.address);
        unless(
            &[libc::ENOENT],
            self.change(DelRule(message(diversion)), 0, action),
        )
    }
}

fn message(Diversion { address, protocol }: Diversion) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = family(address.ip());
    message.header.dst_len = IpNet::from(address.ip()).prefix_len();
    message.header.table = DIVERTED_TABLE;
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![
        RuleAttribute::Priority(PRIORITY),
        RuleAttribute::Protocol(PROTOCOL.into()),
        RuleAttribute::Iifname("lo".to_owned()),
        RuleAttribute::Destination(address.ip()),
        RuleAttribute::IpProtocol(protocol.0.into()),
        RuleAttribute::DestinationPortRange(RulePortRange {
            start: address.port(),
            end: address.port(),
        }),
    ];
    message
}

fn read(payload: &[u8]) -> Option<Diversion> {
    let value = |kind| attribute(payload, HEADER_BYTES, kind);
    if value(FRA_PROTOCOL)? != [PROTOCOL] {
        return None;
    }
    let port = u16::from_ne_bytes(*value(FRA_DPORT_RANGE)?.first_chunk()?);
    Some(Diversion {
        address: SocketAddr::new(ip(value(FRA_DST)?)?, port),
        protocol: Protocol(*value(FRA_IP_PROTO)?.first()?),
    })
}
