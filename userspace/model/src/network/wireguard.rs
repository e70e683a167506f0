//! Encryption between nodes: the device, and which Node may use which addresses in it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::inputs::Inputs;
use super::peers::Peer;
use crate::address::Family;
use crate::objects::{Name, Node, PublicKey};

pub const WIREGUARD_DEVICE: &str = "fairlead-wg0";
/// Above the NodePorts and the ephemeral ports.
pub const WIREGUARD_PORT: u16 = 61820;

/// The steps between plain and encrypted. Nodes that are one step apart work together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encryption {
    #[default]
    Off,
    /// It has the device, and still sends plain packets.
    Accept,
    /// It encrypts to every peer that has a key.
    Send,
    Strict,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WireGuardPeer {
    pub endpoint: Option<SocketAddr>,
    pub allowed_ips: BTreeSet<IpNet>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct WireGuardPeers {
    pub by_key: HashMap<PublicKey, WireGuardPeer>,
    /// The Nodes with pod ranges that are no peers.
    pub without_key: BTreeSet<Name>,
    /// Why the node cannot encrypt as it should.
    pub failure: Option<String>,
}

impl Inputs<'_> {
    /// The family of WireGuard's own packets.
    fn wireguard_family(&self) -> Family {
        (self.primary_addresses().first()).map_or(Family::V4, |&ip| Family::of(ip))
    }

    /// Strict encryption would drop all of the node's own traffic for such a range.
    pub(super) fn would_cut_off(&self, range: &IpNet) -> bool {
        self.config.encryption != Encryption::Off
            && self.primary_addresses().iter().any(|ip| range.contains(ip))
    }

    /// WireGuard pads to a multiple of 16, up to an MTU that may be that of the packet's earlier route.
    pub(super) fn wireguard_mtu(&self, underlay: u32) -> Option<u32> {
        let overhead = match self.wireguard_family() {
            Family::V4 => 60,
            Family::V6 => 80,
        };
        let mtu = underlay.min(u16::MAX.into()).saturating_sub(overhead) / 16 * 16;
        (self.config.encryption != Encryption::Off).then_some(mtu)
    }

    /// Also says which of `peers` are sent to through the device. A key or an address belongs to one
    /// peer, and the kernel would give it to whichever is written last. So the older Node gets it.
    pub(super) fn wireguard_peers(
        &self,
        peers: &mut [Peer<'_>],
        problems: &mut Vec<String>,
    ) -> WireGuardPeers {
        let mut planned = WireGuardPeers::default();
        if self.config.encryption == Encryption::Off {
            return planned;
        }
        let given = self.config.cluster_ranges.iter().copied();
        let (unsafe_ranges, given): (Vec<_>, Vec<_>) = given.partition(|it| self.would_cut_off(it));
        planned.failure = unsafe_ranges.first().map(|range| {
            format!("--cluster-cidr {range} holds this node's address: give only the pods' ranges")
        });
        let mut nodes = BTreeMap::<_, (&Node, BTreeSet<IpNet>)>::new();
        for Peer { node, range, .. } in &*peers {
            let (_, ranges) = nodes
                .entry((node.created, &node.name))
                .or_insert((node, BTreeSet::new()));
            ranges.insert(*range);
        }
        let pod_ranges = (peers.iter().map(|peer| peer.range))
            .chain(self.served_pod_ranges())
            .chain(given);
        let pod_ranges = BTreeSet::from_iter(pod_ranges.map(|it| it.trunc()));
        let is_pods = |ip: IpAddr| {
            let mut holders = std::iter::successors(Some(IpNet::from(ip)), IpNet::supernet);
            holders.any(|it| pod_ranges.contains(&it.trunc()))
        };
        let (family, own_key) = (
            self.wireguard_family(),
            self.own_node().and_then(|it| it.wireguard_key),
        );
        let mut addresses = BTreeSet::new();
        for (node, ranges) in nodes.into_values() {
            let primary =
                Vec::from_iter(Family::ALL.into_iter().filter_map(|it| node.primary_ip(it)));
            let fault = match (node.wireguard_key, node.primary_ip(family)) {
                (None, _) => None,
                (_, None) => Some(format!("it has no {family} address")),
                (Some(key), _) if planned.by_key.contains_key(&key) || own_key == Some(key) => {
                    Some("another Node has the same key".into())
                }
                _ if primary.iter().any(|&ip| is_pods(ip)) => {
                    Some("its address is in a pod range".into())
                }
                (Some(key), Some(remote)) => {
                    // A Node that replaces a deleted machine may have its address, and still gets its pods.
                    let (own, taken): (Vec<_>, Vec<_>) =
                        primary.into_iter().partition(|&ip| addresses.insert(ip));
                    problems.extend(taken.first().map(|ip| {
                        let name = node.name.escape_debug();
                        format!("pods cannot reach Node {name} at {ip}: delete the older Node that has it too")
                    }));
                    let peer = WireGuardPeer {
                        endpoint: Some(SocketAddr::new(remote, WIREGUARD_PORT)),
                        allowed_ips: ranges
                            .iter()
                            .map(IpNet::trunc)
                            .chain(own.into_iter().map(IpNet::from))
                            .collect(),
                    };
                    planned.by_key.insert(key, peer);
                    continue;
                }
            };
            let name = node.name.escape_debug();
            problems.extend(fault.map(|it| format!("Node {name} is no WireGuard peer: {it}")));
            planned.without_key.insert(node.name.clone());
        }
        let has_device = self.host.link_named(WIREGUARD_DEVICE).is_some();
        for peer in peers {
            peer.is_encrypted = match self.config.encryption {
                Encryption::Strict => true,
                Encryption::Send => has_device && !planned.without_key.contains(&peer.node.name),
                Encryption::Off | Encryption::Accept => false,
            };
        }
        planned
    }
}
