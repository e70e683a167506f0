//! How each other node's pods are reached.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};

use fairlead_abi::{IfIndex, Mac};
use ipnet::IpNet;

use super::own::{can_hold_pods, tunnel_mac};
use super::{Inputs, Route, TUNNEL_DEVICE, Transport, TunnelPeers, gateway_of};
use crate::address::Family;
use crate::objects::Node;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    /// On our link, at this address.
    Neighbour(IfIndex, IpAddr),
    /// Wherever the host's own routes lead: the network knows the pod ranges.
    Fabric,
    /// Through the tunnel, to this address.
    Tunnel(IpAddr),
}

/// One pod range of another node.
pub(super) struct Peer<'a> {
    pub node: &'a Node,
    pub range: IpNet,
    pub path: Path,
}

impl<'a> Inputs<'a> {
    pub(super) fn peers(&self, problems: &mut Vec<String>) -> Vec<Peer<'a>> {
        if self.config.proxy_mode {
            return Vec::new();
        }
        let own_ranges = self.served_pod_ranges();
        let own_addresses = self.primary_addresses();
        let underlay = self.tunnel_source().map(Family::of);
        let mut owners = HashMap::<IpNet, &str>::new();
        let mut peers = Vec::new();
        let others = self
            .cluster
            .nodes
            .values()
            .filter(|node| node.name != self.config.node_name);
        // A node that has only just registered has no address yet.
        for node in others.filter(|node| !node.addresses.is_empty()) {
            for &range in &node.pod_cidrs {
                let overlaps = |own: &IpNet| own.contains(&range) || range.contains(own);
                let path = if !can_hold_pods(range) {
                    Err("it cannot hold pods".into())
                } else if own_ranges.iter().any(overlaps) {
                    Err("it overlaps this node's".into())
                } else if own_addresses.iter().any(|ip| range.contains(ip)) {
                    Err("it holds this node's address".into())
                } else if let Some(owner) = owners.get(&range) {
                    Err(format!("Node {} has it too", owner.escape_debug()))
                } else {
                    self.path_to(node, Family::of(range.addr()), underlay, &own_addresses)
                };
                match path {
                    Ok(path) => {
                        owners.insert(range, &*node.name);
                        peers.push(Peer { node, range, path });
                    }
                    Err(reason) => problems.push(format!(
                        "no route to the pod range {range} of Node {}: {reason}",
                        node.name.escape_debug()
                    )),
                }
            }
        }
        peers
    }

    fn path_to(
        &self,
        node: &Node,
        family: Family,
        underlay: Option<Family>,
        own_addresses: &[IpAddr],
    ) -> Result<Path, String> {
        if own_addresses
            .iter()
            .any(|&ip| node.primary_ip(Family::of(ip)) == Some(ip))
        {
            return Err("that Node has this node's address".into());
        }
        let neighbour = (node.primary_ip(family))
            // The other node must find us on its link too, or replies would take another way.
            .filter(|_| own_addresses.iter().any(|&ip| Family::of(ip) == family))
            .and_then(|ip| Some(Path::Neighbour(self.host.link_to(ip)?, ip)));
        match (self.config.transport, neighbour) {
            (Transport::Auto | Transport::Direct, Some(neighbour)) => Ok(neighbour),
            (Transport::Direct, None) => Ok(Path::Fabric),
            (Transport::Auto | Transport::Vxlan, _) => {
                let underlay = underlay.ok_or("this node has no address for the tunnel")?;
                let remote = node.primary_ip(underlay).map(Path::Tunnel);
                remote.ok_or_else(|| format!("it has no {underlay} address for the tunnel"))
            }
        }
    }

    pub(super) fn peer_routes(&self, peers: &[Peer<'_>]) -> (HashMap<IpNet, Route>, TunnelPeers) {
        let tunnel = self.host.link_named(TUNNEL_DEVICE).map(|link| link.index);
        let gateways = self.gateways();
        let mut routes = HashMap::new();
        let mut entries = TunnelPeers::default();
        for peer in peers {
            let route = match (peer.path, tunnel) {
                (Path::Neighbour(device, ip), _) => Route {
                    gateway: Some(ip),
                    ..Route::on(device)
                },
                (Path::Tunnel(remote), Some(device)) => {
                    let mac = tunnel_mac(&peer.node.name);
                    let gateway = tunnel_gateway(peer.range, mac);
                    entries.neighbours.insert(gateway, mac);
                    entries.remotes.insert(mac, remote);
                    // From an address in our pod range, so that replies take the tunnel too.
                    let source = gateways.iter().find(|ip| ip.is_ipv4() == gateway.is_ipv4());
                    Route {
                        gateway: Some(gateway),
                        source: source.copied(),
                        ..Route::on(device)
                    }
                }
                (Path::Fabric, _) | (Path::Tunnel(_), None) => continue,
            };
            routes.insert(peer.range, route);
        }
        (routes, entries)
    }
}

/// Only names a neighbour entry. Older kernels refuse an on-link IPv6 gateway that another route
/// covers, as the direct route being replaced does, so IPv6 takes a link-local one.
fn tunnel_gateway(range: IpNet, Mac([a, b, c, d, e, f]): Mac) -> IpAddr {
    match range {
        IpNet::V4(_) => gateway_of(range),
        IpNet::V6(_) => {
            Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d, e, f]).into()
        }
    }
}
