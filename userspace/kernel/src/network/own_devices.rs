//! The host device, the tunnels, and the sysctls that the programs depend on.

use std::net::IpAddr;

use fairlead_abi::{IfIndex, Mac};
use fairlead_model::address::Family;
use fairlead_model::network::{
    HOST_DEVICE, HOST_MAC, HOST_PEER, Host, Link, LinkKind, MIN_IPV6_MTU, OwnDevices, Plan, Role,
    TUNNEL_DEVICE, WIREGUARD_DEVICE,
};

use crate::error::{Error, Result};
use crate::netlink::{Netlink, VethEnd};
use crate::sysctl::Sysctls;
use crate::wireguard::{self, WireGuard};
use crate::writer::diff::WriteStats;

const PEER_MAC: Mac = Mac([0x02, 0x66, 0x61, 0x69, 0x72, 0x01]);

pub struct DeviceSetup<'a> {
    pub netlink: &'a mut Netlink,
    pub sysctls: &'a Sysctls,
    pub stats: &'a mut WriteStats,
}

impl DeviceSetup<'_> {
    /// Returns the host device.
    pub fn ensure_all(&mut self, own: &OwnDevices, host: &Host) -> Result<IfIndex> {
        let device = self.ensure_host_device(own)?;
        self.ensure_addresses(device, &own.host_addresses, host);
        // Nodes on the same link are still reached without it.
        let tunnel = self.ensure_tunnel(own, host);
        self.stats.failures.extend(tunnel.err());
        Ok(device)
    }

    fn ensure_addresses(&mut self, device: IfIndex, desired: &[IpAddr], host: &Host) {
        let held = || host.addresses.iter().filter(|held| held.device == device);
        for &ip in desired
            .iter()
            .filter(|&&ip| held().all(|held| held.ip() != ip))
        {
            self.stats.record(self.netlink.add_address(device, ip));
        }
        for held in held().filter(|held| !desired.contains(&held.ip())) {
            if !matches!(held.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()) {
                self.stats.record(self.netlink.delete_address(held));
            }
        }
    }

    fn ensure_host_device(&mut self, own: &OwnDevices) -> Result<IfIndex> {
        let ends = [(HOST_DEVICE, HOST_MAC), (HOST_PEER, PEER_MAC)];
        if self.netlink.link(HOST_DEVICE)?.is_none() || self.netlink.link(HOST_PEER)?.is_none() {
            self.netlink.delete_link(HOST_DEVICE)?;
            let ends = ends.map(|(name, mac)| VethEnd {
                name,
                mac,
                namespace: None,
            });
            self.netlink.add_veth(ends, own.mtu)?;
            self.stats.changes += 1;
        }
        // The peer first: a device that comes up without a carrier drops packets for a moment.
        for (name, mac) in ends.into_iter().rev() {
            let found = self.netlink.existing_link(name)?;
            let desired = Link {
                up: true,
                arp: false,
                mtu: own.mtu,
                mac,
                ..found.clone()
            };
            self.stats.changes += u64::from(self.netlink.update_link(&found, &desired)?);
        }
        self.set_sysctls(HOST_DEVICE, own)?;
        for name in ["accept_local", "route_localnet"] {
            let changed = self
                .sysctls
                .set(&format!("ipv4/conf/{HOST_DEVICE}/{name}"), "1")?;
            self.stats.changes += u64::from(changed);
        }
        Ok(self.netlink.existing_link(HOST_DEVICE)?.index)
    }

    fn ensure_tunnel(&mut self, own: &OwnDevices, host: &Host) -> Result<()> {
        let kind = self.netlink.link(TUNNEL_DEVICE)?.map(|link| link.kind);
        if kind != own.tunnel.map(|tunnel| LinkKind::Vxlan(tunnel.vxlan)) {
            self.netlink.delete_link(TUNNEL_DEVICE)?;
            self.stats.changes += 1;
            if let Some(tunnel) = &own.tunnel {
                self.netlink.add_vxlan(TUNNEL_DEVICE, tunnel, own.mtu)?;
            }
        }
        let Some(tunnel) = own.tunnel else {
            return Ok(());
        };
        let found = self.netlink.existing_link(TUNNEL_DEVICE)?;
        let desired = Link {
            up: true,
            arp: true,
            mtu: own.mtu,
            mac: tunnel.mac,
            ..found.clone()
        };
        self.stats.changes += u64::from(self.netlink.update_link(&found, &desired)?);
        self.finish_tunnel(&found, own, host)
    }

    fn finish_tunnel(&mut self, found: &Link, own: &OwnDevices, host: &Host) -> Result<()> {
        self.set_sysctls(&found.name, own)?;
        // With no IPv4 address of its own, it would fail even a loose reverse-path check
        // whenever the return route uses another device.
        let ipv4 = own.host_addresses.iter().copied().find(IpAddr::is_ipv4);
        self.ensure_addresses(found.index, ipv4.as_slice(), host);
        Ok(())
    }

    /// Returns the device's key and peers, or why the node cannot encrypt.
    pub fn ensure_wireguard(
        &mut self,
        own: &OwnDevices,
        host: &Host,
    ) -> Result<Option<(WireGuard, wireguard::Device)>, String> {
        let Some(mtu) = own.wireguard_mtu else {
            if host.link_named(WIREGUARD_DEVICE).is_some() {
                let deleted = self.netlink.delete_link(WIREGUARD_DEVICE);
                self.stats.record_write(deleted.map(drop));
            }
            return Ok(None);
        };
        if mtu < MIN_IPV6_MTU && own.families.contains(&Family::V6) {
            return Err(format!(
                "WireGuard leaves an MTU of {mtu}, and IPv6 needs {MIN_IPV6_MTU}: raise the network's MTU"
            ));
        }
        self.set_up_wireguard(mtu, own, host).map(Some).map_err(|error| match error.is(libc::EOPNOTSUPP) {
            true => "this kernel has no WireGuard: install its `wireguard` module, or use --encryption off".into(),
            false => error.to_string(),
        })
    }

    fn set_up_wireguard(
        &mut self,
        mtu: u32,
        own: &OwnDevices,
        host: &Host,
    ) -> Result<(WireGuard, wireguard::Device)> {
        if self.netlink.link(WIREGUARD_DEVICE)?.is_none() {
            self.netlink.add_wireguard(WIREGUARD_DEVICE)?;
            self.stats.changes += 1;
        }
        let mut control = WireGuard::open()?;
        let device = control.adopt()?;
        let found = self.netlink.existing_link(WIREGUARD_DEVICE)?;
        let desired = Link {
            up: true,
            mtu,
            ..found.clone()
        };
        self.stats.changes += u64::from(self.netlink.update_link(&found, &desired)?);
        self.finish_tunnel(&found, own, host)?;
        Ok((control, device))
    }

    /// Overrides whatever defaults the host gives to new devices.
    fn set_sysctls(&mut self, device: &str, own: &OwnDevices) -> Result<()> {
        let mut settings = vec![("ipv4", "rp_filter", "2"), ("ipv6", "accept_ra", "0")];
        if own.families.contains(&Family::V6) {
            settings.push(("ipv6", "disable_ipv6", "0"));
        }
        for (family, name, value) in settings {
            let changed = self
                .sysctls
                .set(&format!("{family}/conf/{device}/{name}"), value)?;
            self.stats.changes += u64::from(changed);
        }
        Ok(())
    }
}

/// The node's own connections to Services come back by `lo`, and are routed there. Returns how many
/// sysctls it changed.
pub fn ensure_loopback(sysctls: &Sysctls) -> Result<u64> {
    let wanted = [
        ("accept_local", "1"),
        ("route_localnet", "1"),
        ("rp_filter", "2"),
    ];
    let set = |(name, value)| sysctls.set_on_host(&format!("ipv4/conf/lo/{name}"), value);
    wanted.into_iter().map(|it| set(it).map(u64::from)).sum()
}

pub fn ensure_forwarding(
    sysctls: &Sysctls,
    own: &OwnDevices,
    plan: &Plan,
    host: &Host,
    stats: &mut WriteStats,
) -> Result<()> {
    let uplinks = (plan.hooks.iter().filter(|(_, role)| **role == Role::Uplink))
        .filter_map(|(index, _)| Some(host.links.get(index)?.name.as_str()));
    let mut changes = Vec::new();
    if own.families.contains(&Family::V4) {
        changes.push(("ipv4/ip_forward".to_owned(), "1"));
        stats.changes += ensure_loopback(sysctls)?;
        let devices = uplinks
            .clone()
            .chain([HOST_DEVICE, TUNNEL_DEVICE, WIREGUARD_DEVICE]);
        changes.extend(devices.map(|name| (format!("ipv4/conf/{name}/forwarding"), "1")));
    }
    if own.families.contains(&Family::V6) {
        let is = |name: &str, value| Ok::<_, Error>(sysctls.get(name)?.as_deref() == Some(value));
        let is_nic = |link: &&Link| {
            link.kind != LinkKind::Veth || plan.hooks.get(&link.index) == Some(&Role::Uplink)
        };
        for Link { name, .. } in host.links.values().filter(is_nic) {
            // With forwarding on it would ignore router advertisements, and lose its routes and addresses.
            let accept_ra = format!("ipv6/conf/{name}/accept_ra");
            if is(&accept_ra, "1")? && is(&format!("ipv6/conf/{name}/forwarding"), "0")? {
                changes.push((accept_ra, "2"));
            }
        }
        let devices = ["all"].into_iter().chain(uplinks).chain([
            HOST_DEVICE,
            TUNNEL_DEVICE,
            WIREGUARD_DEVICE,
        ]);
        changes.extend(devices.map(|name| (format!("ipv6/conf/{name}/forwarding"), "1")));
    }
    for (name, value) in changes {
        stats.changes += u64::from(sysctls.set_on_host(&name, value)?);
    }
    Ok(())
}
