//! The checks of the node's network.

use std::fs;
use std::path::Path;

use anyhow::Result;
use fairlead_abi::IfIndex;
use fairlead_kernel::netlink::{Netlink, diagnostics};
use fairlead_model::network::{
    HOST_DEVICE, Link, LinkKind, TUNNEL_DEVICE, WIREGUARD_DEVICE, is_pod_device,
};

use super::finding::{Outcome, failed, ok, warning};

const MIN_IPV6_MTU: u32 = 1280;

pub fn sysctls(root: &Path) -> Result<Outcome> {
    let forwarding = root.join("ipv4/ip_forward");
    let read = |name: &str| fs::read_to_string(root.join(name)).map(|it| it.trim().to_owned());
    if let Err(error) = fs::OpenOptions::new().write(true).open(&forwarding) {
        return Ok(failed(
            format!("cannot write {}: {error}", forwarding.display()),
            "run as root; in a container, mount the node's /proc/sys/net and name it with --sysctl-dir",
        ));
    }
    let mut netlink = Netlink::open()?;
    let Some(host_device) = netlink.link(HOST_DEVICE)? else {
        return Ok(ok("writable, and the agent sets those that it needs"));
    };
    let own = |name| format!("ipv4/conf/{HOST_DEVICE}/{name}");
    let mut desired = vec![
        (own("accept_local"), "1"),
        (own("route_localnet"), "1"),
        (own("rp_filter"), "2"),
    ];
    for (range, route) in netlink.routes()?.node {
        let name = if range.addr().is_ipv4() {
            "ipv4/ip_forward"
        } else {
            "ipv6/conf/all/forwarding"
        };
        if route.device == Some(host_device.index) && !desired.iter().any(|it| it.0 == name) {
            desired.push((name.into(), "1"));
        }
    }
    desired.retain(|(name, value)| read(name).is_ok_and(|found| found != *value));
    let wrong = Vec::from_iter(
        desired
            .iter()
            .map(|(name, value)| format!("net/{name} is not {value}")),
    );
    Ok(match wrong.is_empty() {
        true => ok("forwarding is on, and the sysctls of fairlead0 are right"),
        false => failed(
            wrong.join(", "),
            "the agent sets these again at each resync: find what changes them, such as /etc/sysctl.d",
        ),
    })
}

/// The devices of the default routes.
pub fn uplinks(netlink: &mut Netlink) -> Result<Vec<Link>> {
    let defaults = netlink.routes()?.foreign.defaults;
    let links = netlink.links()?.into_values();
    Ok(links
        .filter(|link| defaults.iter().any(|it| it.1 == link.index))
        .collect())
}

pub fn mtu(is_proxy: bool) -> Result<Outcome> {
    if is_proxy {
        return Ok(ok("pods' MTU is the other CNI's to choose"));
    }
    let mut netlink = Netlink::open()?;
    let (links, addresses) = (netlink.links()?, netlink.addresses()?);
    let named = |name| links.values().find(|link| link.name == name);
    let tunnel = named(TUNNEL_DEVICE).and_then(|link| match link.kind {
        LinkKind::Vxlan(vxlan) => vxlan.local,
        _ => None,
    });
    // Pods' traffic leaves by the device with the node's address, wherever the default route goes.
    let own = netlink
        .routes()?
        .node
        .into_values()
        .filter_map(|it| it.source);
    let own = Vec::from_iter(own.chain(tunnel));
    let devices_with_node_ip = (addresses.iter().filter(|it| own.contains(&it.ip())))
        .filter_map(|it| links.get(&it.device))
        .filter(|link| link.index != IfIndex::LOOPBACK && link.kind != LinkKind::Dummy)
        .filter(|link| ![HOST_DEVICE, TUNNEL_DEVICE, WIREGUARD_DEVICE].contains(&&*link.name));
    let uplinks = uplinks(&mut netlink)?;
    let underlay = devices_with_node_ip.min_by_key(|link| link.mtu);
    let Some(Link { name, mtu, .. }) = underlay.or(uplinks.iter().min_by_key(|it| it.mtu)) else {
        return Ok(ok("no default route to compare with"));
    };
    let Some(host_device) = named(HOST_DEVICE) else {
        return Ok(ok(format!(
            "{name} has MTU {mtu}. Pods will get 50 less for the tunnel (70 over IPv6), except \
             with --routing direct"
        )));
    };
    let overhead = tunnel.map_or(0, |ip| if ip.is_ipv4() { 50 } else { 70 });
    let room = mtu.saturating_sub(overhead);
    let detail = format!("{name} has MTU {mtu}, which leaves {room} for pods");
    let has_ipv6 = (addresses.iter())
        .any(|it| it.device == host_device.index && it.usable && it.ip().is_ipv6());
    let too_large =
        |link: &&Link| link.kind == LinkKind::Veth && is_pod_device(&link.name) && link.mtu > room;
    Ok(match links.values().filter(too_large).count() {
        _ if has_ipv6 && room < MIN_IPV6_MTU => warning(
            format!("{detail}: too little for IPv6"),
            format!("raise it to {} or more", MIN_IPV6_MTU + overhead),
        ),
        _ if host_device.mtu > room => warning(
            format!("{detail}, and new pods get {}", host_device.mtu),
            format!("unset --mtu or lower it to {room}, then recreate the pods"),
        ),
        0 => ok(detail),
        count => warning(
            format!("{detail}, and {count} of them have a larger MTU"),
            "recreate those pods: a pod keeps the MTU that it started with",
        ),
    })
}

pub fn kube_proxy() -> Result<Outcome> {
    let mut found = Vec::new();
    // A kernel without nftables refuses the request, and so has no such rules.
    let chains = match diagnostics::netfilter_chains() {
        Err(error) if !error.is(nix::libc::EPERM) => Vec::new(),
        chains => chains?,
    };
    if chains.iter().any(|(table, _)| table == "kube-proxy") {
        found.push("its nftables table");
    }
    if chains.iter().any(|(_, chain)| chain == "KUBE-SERVICES") {
        found.push("its iptables chains");
    }
    if Netlink::open()?.link("kube-ipvs0")?.is_some() {
        found.push("its IPVS device");
    }
    let has_nat = |file| {
        let tables = fs::read_to_string(format!("/proc/thread-self/net/{file}"));
        tables.is_ok_and(|tables| tables.lines().any(|table| table == "nat"))
    };
    Ok(if !found.is_empty() {
        warning(
            format!("found {}", found.join(" and ")),
            "once kube-proxy is stopped and its connections have ended, run `kube-proxy --cleanup` or reboot",
        )
    } else if has_nat("ip_tables_names") || has_nat("ip6_tables_names") {
        warning(
            "none in nftables; there is a legacy iptables nat table, which doctor cannot check",
            "look for KUBE-SERVICES in `iptables-legacy-save`",
        )
    } else {
        ok("none of its rules are left")
    })
}
