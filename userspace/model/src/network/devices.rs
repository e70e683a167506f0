//! Which devices get the programs, and what the programs know about each.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use fairlead_abi::{Device, DeviceFlags, FamilyAddresses, IfIndex, Uplink};

use super::host::{Link, LinkKind};
use super::inputs::{Inputs, PodDetection};
use super::names::is_pod_device;
use super::own::{HOST_PEER, TUNNEL_DEVICE};
use super::wireguard::WIREGUARD_DEVICE;
use crate::address::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The node's own traffic leaves here: the host device and `lo`.
    Host,
    /// It holds a primary address or a default route, so outside traffic is expected.
    Uplink,
    /// Any other device with addresses or routes, or another CNI's veth.
    Network,
    Tunnel,
}

fn source_ips(source: FamilyAddresses) -> impl Iterator<Item = IpAddr> {
    [source.v4.ip(), source.v6.ip()]
        .into_iter()
        .filter(|ip| !ip.is_unspecified())
}

impl Inputs<'_> {
    pub(super) fn roles(&self, host_device: IfIndex) -> BTreeMap<IfIndex, Role> {
        let primary = self.primary_addresses().into_iter();
        let uplinks: Vec<_> = (primary
            .filter_map(|ip| Some(self.host.link_with_address(ip)?.index)))
        .chain(self.host.routing.defaults.iter().map(|&(_, device)| device))
        .collect();
        let role = |link: &Link| {
            if link.index == host_device || link.index == IfIndex::LOOPBACK {
                Some(Role::Host)
            } else if link.name == TUNNEL_DEVICE || link.name == WIREGUARD_DEVICE {
                Some(Role::Tunnel)
            } else if link.kind == LinkKind::Dummy
                || link.name == HOST_PEER
                || is_pod_device(&link.name)
            {
                None
            } else if uplinks.contains(&link.index) {
                Some(Role::Uplink)
            } else {
                self.gets_programs(link, &uplinks).then_some(Role::Network)
            }
        };
        let links = self.host.links.values();
        links
            .filter_map(|link| Some((link.index, role(link)?)))
            .collect()
    }

    /// Whether to attach the programs to this device. In a stack of devices, such as a bond and its
    /// slaves, only the top one gets them. The exception is another CNI's bridge: its ports get
    /// them, because traffic between pods never reaches the bridge device.
    fn gets_programs(&self, link: &Link, uplinks: &[IfIndex]) -> bool {
        let proxy_mode = self.config.proxy_mode;
        if let Some(master) = link.master {
            return proxy_mode && self.bridge_of(link).is_some() && !uplinks.contains(&master);
        }
        match link.kind {
            LinkKind::Bridge if proxy_mode => false,
            LinkKind::Veth if proxy_mode => true,
            _ => {
                self.host.routing.devices.contains(&link.index)
                    || self
                        .host
                        .usable_addresses()
                        .any(|address| address.device == link.index)
            }
        }
    }

    fn bridge_of(&self, port: &Link) -> Option<&Link> {
        let master = self.host.links.get(&port.master?)?;
        (master.kind == LinkKind::Bridge).then_some(master)
    }

    pub(super) fn device_table(&self, roles: &BTreeMap<IfIndex, Role>) -> HashMap<IfIndex, Device> {
        let primary = self.primary_addresses();
        let mut table = HashMap::new();
        for link in roles.keys().filter_map(|index| self.host.links.get(index)) {
            let top = self.bridge_of(link).unwrap_or(link);
            let (source, flags) = match roles[&link.index] {
                Role::Host => continue,
                Role::Tunnel => (
                    self.gateways().into_iter().collect(),
                    DeviceFlags::TUNNEL.with(DeviceFlags::ENCRYPTED, link.name == WIREGUARD_DEVICE),
                ),
                Role::Uplink | Role::Network => (
                    self.sources_on(top.index, &primary),
                    if self.carries_pods(top) {
                        DeviceFlags::PODS
                    } else {
                        let is_inner =
                            link.kind == LinkKind::Veth && roles[&link.index] == Role::Network;
                        DeviceFlags::NONE
                            .with(DeviceFlags::CONTAINER, self.config.proxy_mode && is_inner)
                    },
                ),
            };
            let outward = (source_ips(source)
                .filter_map(|ip| self.host.public_address(top.index, ip)))
            .collect();
            for link in [link, top] {
                let mtu = u16::try_from(link.mtu).unwrap_or(u16::MAX);
                let flags = flags.with(DeviceFlags::BRIDGE_PORT, link.index != top.index);
                let flags = flags
                    .with(
                        DeviceFlags::MULTIPOINT,
                        !link.ethernet && !link.point_to_point,
                    )
                    .with(DeviceFlags::OTHER_HEADER, link.other_header);
                table.insert(
                    link.index,
                    Device {
                        source,
                        outward,
                        mtu,
                        flags,
                    },
                );
            }
        }
        table
    }

    /// The first `N` uplinks. On any others XDP creates no flows, and leaves that to TC.
    pub(super) fn uplinks<const N: usize>(&self, roles: &BTreeMap<IfIndex, Role>) -> [Uplink; N] {
        let mut uplinks = (self.host.links.values())
            .filter(|link| roles.get(&link.index) == Some(&Role::Uplink))
            .map(|link| Uplink {
                device: link.index,
                mac: link.mac,
                reserved: 0,
            });
        std::array::from_fn(|_| uplinks.next().unwrap_or_default())
    }

    fn sources_on(&self, device: IfIndex, primary: &[IpAddr]) -> FamilyAddresses {
        let here = |&ip: &IpAddr| {
            self.host
                .link_with_address(ip)
                .is_some_and(|link| link.index == device)
        };
        let others = Family::ALL.map(|family| self.host.best_address(device, family));
        primary
            .iter()
            .copied()
            .filter(here)
            .chain(others.into_iter().flatten())
            .collect()
    }

    fn carries_pods(&self, link: &Link) -> bool {
        match &self.config.pod_detection {
            PodDetection::Bridge(name) => link.name == *name,
            PodDetection::DevicePrefix(prefix) => link.name.starts_with(prefix),
            PodDetection::ClusterRanges | PodDetection::NodeRanges => false,
        }
    }
}
