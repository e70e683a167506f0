//! The addresses that the kernel answers for: their entries, and their multicast groups. Both
//! outlive the agent.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use fairlead_abi::{Device, DeviceFlags, IfIndex, Responder, ResponderKey};
use fairlead_model::load_balancers::l2::{Attachment, Tag};
use fairlead_model::network::{HostAddress, Link};

use super::frames::{SOLICITED_NODES, solicited_node_group, wire_tag};
use crate::netlink::Netlink;
use crate::{Maps, Result, Table};

pub struct Responders {
    table: Table<ResponderKey, Responder>,
    devices: Table<IfIndex, Device>,
    netlink: Netlink,
}

pub fn is_solicited_node_group(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.to_bits() >> 24 == SOLICITED_NODES.to_bits() >> 24)
}

fn key(address: IpAddr, device: IfIndex) -> ResponderKey {
    let address = address.into();
    ResponderKey { device, address }
}

impl Responders {
    pub fn open(maps: &Maps) -> Result<Self> {
        Ok(Self {
            table: maps.responder.clone(),
            devices: maps.devices.clone(),
            netlink: Netlink::open()?,
        })
    }

    /// For a node where L2 is off.
    pub fn remove_all(maps: &Maps) -> Result<()> {
        if maps.responder.count()? == 0 {
            return Ok(());
        }
        maps.responder.clear()?;
        Self::open(maps)?.sync_groups()
    }

    /// What an earlier agent left, but for what another node has taken since.
    pub fn adopt(&self) -> Result<Vec<(IpAddr, IfIndex)>> {
        let mut held = Vec::new();
        for (key, entry) in self.table.entries().collect::<Result<Vec<_>>>()? {
            match entry.is_replaced {
                0 => held.push((key.address.ip(), key.device)),
                _ => drop(self.table.remove(&key)?),
            }
        }
        Ok(held)
    }

    pub fn hold(&self, address: IpAddr, on: Attachment, tag: Tag) -> Result<()> {
        let entry = Responder {
            tag: wire_tag(tag),
            mac: on.mac,
            is_replaced: 0,
        };
        self.table
            .ensure(&key(address, on.device), &entry)
            .map(drop)
    }

    pub fn release(&self, address: IpAddr, device: IfIndex) -> Result<()> {
        self.table.remove(&key(address, device)).map(drop)
    }

    /// The devices on which the programs see the network's frames, and all the node's addresses.
    pub fn host(&mut self) -> Result<(BTreeMap<IfIndex, Link>, Vec<HostAddress>)> {
        let inner = DeviceFlags::TUNNEL | DeviceFlags::PODS | DeviceFlags::CONTAINER;
        let mut links = self.netlink.links()?;
        let devices = self.devices.entries().collect::<Result<BTreeMap<_, _>>>()?;
        links.retain(|index, _| devices.get(index).is_some_and(|it| !it.flags.has(inner)));
        Ok((links, self.netlink.addresses()?))
    }

    /// Joins the solicited-node groups of the held addresses, and leaves the others. Otherwise a
    /// NIC's filter or a snooping switch would keep solicitations away.
    pub fn sync_groups(&mut self) -> Result<()> {
        let mut wanted = HashSet::new();
        for entry in self.table.entries() {
            let (key, _) = entry?;
            if let IpAddr::V6(ip) = key.address.ip() {
                wanted.insert((key.device, IpAddr::V6(solicited_node_group(ip))));
            }
        }
        for address in self.netlink.addresses()? {
            let ip = address.ip();
            if is_solicited_node_group(ip) && !wanted.remove(&(address.device, ip)) {
                self.netlink.delete_address(&address)?;
            }
        }
        (wanted.into_iter()).try_for_each(|(device, group)| self.netlink.join_group(device, group))
    }
}
