//! Addresses of devices. Ours are all single ones, without a subnet.

use std::net::IpAddr;

use fairlead_abi::IfIndex;
use fairlead_model::network::HostAddress;
use ipnet::IpNet;
use rtnetlink::packet_route::RouteNetlinkMessage::{DelAddress, GetAddress, NewAddress};
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeader, AddressHeaderFlags as Flags, AddressMessage,
    AddressScope,
};

use super::socket::{CREATE, Netlink};
use super::wire::{attribute, family, ip};
use crate::error::Result;

const HEADER_BYTES: usize = 8;

impl Netlink {
    pub fn addresses(&mut self) -> Result<Vec<HostAddress>> {
        let request = GetAddress(AddressMessage::default());
        self.list(request, "addresses", read)
    }

    /// Skips duplicate address detection. Returns whether the address is new.
    pub fn add_address(&mut self, device: IfIndex, ip: IpAddr) -> Result<bool> {
        let mut message = message(device, ip.into());
        match ip {
            IpAddr::V4(ip) if ip.is_link_local() => message.header.scope = AddressScope::Link,
            IpAddr::V4(_) => {}
            IpAddr::V6(_) => {
                let flags = AddressFlags::Nodad | AddressFlags::Noprefixroute;
                message.attributes.push(AddressAttribute::Flags(flags));
            }
        }
        let action = || format!("add the address {ip}");
        self.change_unless(&[libc::EEXIST], NewAddress(message), CREATE, action)
    }

    /// The kernel keeps this membership, where a socket's would end with the agent. Deleting the
    /// address leaves the group.
    pub fn join_group(&mut self, device: IfIndex, group: IpAddr) -> Result<()> {
        let mut message = message(device, group.into());
        let flags = AddressFlags::Mcautojoin | AddressFlags::Nodad | AddressFlags::Noprefixroute;
        message.attributes.push(AddressAttribute::Flags(flags));
        let action = || format!("join the multicast group {group}");
        (self.change_unless(&[libc::EEXIST], NewAddress(message), CREATE, action)).map(drop)
    }

    pub fn delete_address(&mut self, address: &HostAddress) -> Result<bool> {
        let request = DelAddress(message(address.device, address.net));
        let action = || format!("delete the address {}", address.net);
        self.change_unless(&[libc::EADDRNOTAVAIL], request, 0, action)
    }
}

fn message(device: IfIndex, net: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(net.addr());
    message.header.prefix_len = net.prefix_len();
    message.header.index = device.0;
    message.attributes = vec![AddressAttribute::Local(net.addr())];
    message
}

pub(super) fn read(payload: &[u8]) -> Option<HostAddress> {
    let header = AddressHeader::parse(payload).ok()?;
    let field = |kind| attribute(payload, HEADER_BYTES, kind);
    // Where there are both, the second is the far end of a point-to-point link.
    let address = ip(field(libc::IFA_LOCAL).or(field(libc::IFA_ADDRESS))?)?;
    Some(HostAddress {
        device: IfIndex(header.index),
        net: IpNet::new(address, header.prefix_len).ok()?,
        usable: matches!(header.scope, AddressScope::Universe | AddressScope::Site)
            && !header.flags.intersects(Flags::Tentative | Flags::Dadfailed),
        // For IPv6 the first of these flags means temporary.
        preferred: !header
            .flags
            .intersects(Flags::Secondary | Flags::Deprecated),
    })
}
