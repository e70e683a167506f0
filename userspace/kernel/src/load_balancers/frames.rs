//! The frames of the claim protocol: ARP and neighbour discovery, with the sender's tag.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{EtherType, Ethernet2Header, Icmpv6Slice, Icmpv6Type, IpNumber, Ipv6Header};
use fairlead_abi::{IfIndex, Mac, NodeTag};
use fairlead_model::load_balancers::l2::{Attachment, Heard, NodeId, Tag};

const BROADCAST: Mac = Mac([0xff; 6]);
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
pub const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

/// The hardware and protocol types of Ethernet and IPv4, and the lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;
const SOLICITATION: u8 = 135;
pub const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
const ON_LINK: u8 = 255;

pub fn wire_tag(Tag { node, flags }: Tag) -> NodeTag {
    let (magic, node) = (NodeTag::MAGIC, node.0);
    NodeTag { magic, flags, node }
}

/// The group to which solicitations for the address are sent.
pub fn solicited_node_group(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(SOLICITED_NODES.to_bits() | (address.to_bits() & 0xff_ffff))
}

fn group_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    Mac([0x33, 0x33, a, b, c, d])
}

/// Asks one MAC, or else the whole link, who has the address.
pub fn request(address: IpAddr, from: Attachment, to: Option<Mac>, tag: Tag) -> Option<Vec<u8>> {
    match (address, from.source) {
        (IpAddr::V4(target), IpAddr::V4(source)) => {
            let macs = [to.unwrap_or(BROADCAST), from.mac];
            Some(arp(macs, ARP_REQUEST, [source, target], tag))
        }
        (IpAddr::V6(target), IpAddr::V6(source)) => {
            let group = solicited_node_group(target);
            let (mac, destination) = to.map_or((group_mac(group), group), |mac| (mac, target));
            discovery(
                [mac, from.mac],
                [source, destination],
                SOLICITATION,
                target,
                tag,
            )
        }
        _ => None,
    }
}

/// Some hosts heed only a gratuitous request, and others only a reply.
pub fn announcements(address: IpAddr, mac: Mac, to: Option<Mac>, tag: Tag) -> Vec<Vec<u8>> {
    match address {
        IpAddr::V4(ip) => Vec::from(
            [ARP_REQUEST, ARP_REPLY]
                .map(|it| arp([to.unwrap_or(BROADCAST), mac], it, [ip, ip], tag)),
        ),
        IpAddr::V6(ip) => {
            let macs = [to.unwrap_or(group_mac(ALL_NODES)), mac];
            Vec::from_iter(discovery(macs, [ip, ALL_NODES], ADVERTISEMENT, ip, tag))
        }
    }
}

fn ethernet([Mac(destination), Mac(source)]: [Mac; 2], ether_type: EtherType) -> [u8; 14] {
    let header = Ethernet2Header {
        source,
        destination,
        ether_type,
    };
    header.to_bytes()
}

fn arp(macs: [Mac; 2], operation: u8, [sender, target]: [Ipv4Addr; 2], tag: Tag) -> Vec<u8> {
    // Linux takes a reply for gratuitous only if it has the same MAC twice.
    let target_mac = if operation == ARP_REPLY {
        macs[1]
    } else {
        Mac::default()
    };
    [
        &ethernet(macs, EtherType::ARP)[..],
        &ARP_FORMAT,
        &[0, operation],
        &macs[1].0,
        &sender.octets(),
        &target_mac.0,
        &target.octets(),
        bytemuck::bytes_of(&wire_tag(tag)),
    ]
    .concat()
}

fn discovery(
    macs: [Mac; 2],
    [source, destination]: [Ipv6Addr; 2],
    kind: u8,
    target: Ipv6Addr,
    tag: Tag,
) -> Option<Vec<u8>> {
    let (flags, option) = match kind {
        SOLICITATION => (0, SOURCE_MAC_OPTION),
        _ => (OVERRIDE, TARGET_MAC_OPTION),
    };
    let tag = wire_tag(tag);
    let body = [
        &target.octets()[..],
        &[option, 1],
        &macs[1].0,
        bytemuck::bytes_of(&tag),
    ]
    .concat();
    let icmp = Icmpv6Type::Unknown {
        type_u8: kind,
        code_u8: 0,
        bytes5to8: [flags, 0, 0, 0],
    };
    let (source, destination) = (source.octets(), destination.octets());
    let icmp = icmp.to_header(source, destination, &body).ok()?.to_bytes();
    let ip = Ipv6Header {
        payload_length: (icmp.len() + body.len()) as u16,
        next_header: IpNumber::IPV6_ICMP,
        hop_limit: ON_LINK,
        source,
        destination,
        ..Ipv6Header::default()
    };
    Some(
        [
            &ethernet(macs, EtherType::IPV6)[..],
            &ip.to_bytes(),
            &icmp,
            &body,
        ]
        .concat(),
    )
}

/// None unless it is an answer or an announcement.
pub fn read(device: IfIndex, frame: &[u8]) -> Option<Heard> {
    let (header, rest) = Ethernet2Header::from_slice(frame).ok()?;
    match header.ether_type {
        EtherType::ARP => read_arp(device, rest),
        EtherType::IPV6 => read_advertisement(device, Mac(header.source), rest),
        _ => None,
    }
}

fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}

fn read_arp(device: IfIndex, mut rest: &[u8]) -> Option<Heard> {
    let rest = &mut rest;
    let (format, operation, mac) = (take(rest)?, take::<2>(rest)?, take(rest)?);
    let (sender, _, target) = (take::<4>(rest)?, take::<6>(rest)?, take::<4>(rest)?);
    let is_announcement = sender == target;
    (ARP_FORMAT == format && (is_announcement || operation == [0, ARP_REPLY])).then(|| Heard {
        device,
        address: sender.into(),
        mac: Mac(mac),
        tag: read_tag(rest),
        is_announcement,
    })
}

fn read_advertisement(device: IfIndex, mut mac: Mac, packet: &[u8]) -> Option<Heard> {
    let (ip, rest) = Ipv6Header::from_slice(packet).ok()?;
    let icmp = Icmpv6Slice::from_slice(rest.get(..ip.payload_length.into())?).ok()?;
    let kind = (ip.next_header, ip.hop_limit, icmp.type_u8(), icmp.code_u8());
    if kind != (IpNumber::IPV6_ICMP, ON_LINK, ADVERTISEMENT, 0) {
        return None;
    }
    let (mut options, mut tag) = (icmp.payload(), None);
    let address = take::<16>(&mut options)?.into();
    while let &[_, units @ 1..=u8::MAX, ..] = options {
        match options.split_off(..usize::from(units) * 8)? {
            &[TARGET_MAC_OPTION, 1, a, b, c, d, e, f] => mac = Mac([a, b, c, d, e, f]),
            option => tag = tag.or(read_tag(option)),
        }
    }
    Some(Heard {
        device,
        address,
        mac,
        tag,
        is_announcement: icmp.bytes5to8()[0] & SOLICITED == 0,
    })
}

fn read_tag(bytes: &[u8]) -> Option<Tag> {
    let tag: NodeTag = bytemuck::pod_read_unaligned(bytes.get(..size_of::<NodeTag>())?);
    (tag.magic == NodeTag::MAGIC).then_some(Tag {
        node: NodeId(tag.node),
        flags: tag.flags,
    })
}

#[cfg(test)]
mod tests {
    use fairlead_abi::NodeTagFlags;

    use super::*;

    #[test]
    fn announcements_are_read_back_and_damage_causes_no_panic() {
        let (device, mac) = (IfIndex(2), Mac([2, 0, 0, 0, 0, 1]));
        let (node, flags) = (NodeId::of("node1"), NodeTagFlags::TAKEOVER);
        let (tag, mut random) = (Tag { node, flags }, fastrand::Rng::with_seed(1));
        for address in ["192.0.2.1", "2001:db8::1"].map(|it| it.parse().unwrap()) {
            for frame in announcements(address, mac, None, tag) {
                let expected = Heard {
                    device,
                    address,
                    mac,
                    tag: Some(tag),
                    is_announcement: true,
                };
                assert_eq!(read(device, &frame), Some(expected));
                for _ in 0..5000 {
                    let mut damaged = frame.clone();
                    damaged[random.usize(..frame.len())] = random.u8(..);
                    damaged.truncate(random.usize(..2 * frame.len()));
                    read(device, &damaged);
                }
            }
        }
    }
}
