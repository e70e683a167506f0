//! Which link each address is on, and which nodes may answer for it there.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use fairlead_abi::{IfIndex, Mac};
use ipnet::IpNet;

use crate::address::Family;
use crate::load_balancers::{Eligible, View};
use crate::network::{HostAddress, Link};
use crate::objects::Node;

/// This node's place on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub device: IfIndex,
    pub mac: Mac,
    /// The node's own address, from which it asks.
    pub source: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub attachment: Attachment,
    pub eligible: Eligible,
    /// Otherwise some of them may not be on the link.
    pub are_all_on_link: bool,
}

/// The addresses that are on one of this node's running links. `links` has only the devices that
/// have our programs.
pub fn targets(
    view: &View,
    node: &str,
    links: &BTreeMap<IfIndex, Link>,
    addresses: &[HostAddress],
) -> BTreeMap<IpAddr, Target> {
    let Some(own) = view.nodes.get(node) else {
        return BTreeMap::new();
    };
    let is_ethernet = |device| links.get(device).is_some_and(|it| it.ethernet && it.arp);
    let subnets = addresses
        .iter()
        .filter(|it| it.usable && is_ethernet(&it.device));
    let subnets = Vec::from_iter(subnets);
    // An address of no subnet can only be meant for the link that most nodes are on.
    let primary = Family::ALL.map(|family| {
        let primary = own.primary_ip(family)?;
        subnets.iter().copied().find(|it| it.ip() == primary)
    });
    let has_most = |subnet: &&HostAddress| {
        let nodes = view.nodes.values();
        let all = nodes.filter_map(|it| it.primary_ip(Family::of(subnet.ip())));
        2 * all.filter(|ip| subnet.net.contains(ip)).count() > view.nodes.len()
    };
    let common = Vec::from_iter(primary.into_iter().flatten().filter(has_most));
    // Either family can show that, since DHCPv6 gives addresses without a subnet.
    let common = primary.map(|own| {
        let own = own?;
        Some((own, common.iter().find(|it| it.device == own.device)?.net))
    });
    // Most addresses share one set of nodes, which may be large.
    let mut on_link = HashMap::new();
    let announced = view.addresses.iter().filter(|(_, it)| it.by.l2);
    let targets = announced.filter_map(|(&ip, announced)| {
        let matching = subnets.iter().copied().filter(|it| it.net.contains(&ip));
        let subnet = matching.max_by_key(|it| (it.net.prefix_len(), it.preferred));
        let (subnet, net) = (subnet.map(|it| (it, it.net))).or(common[Family::of(ip) as usize])?;
        let link = links.get(&subnet.device).filter(|link| link.running)?;
        let eligible = &announced.eligible;
        let eligible = (on_link.entry((net, Eligible::as_ptr(eligible))))
            .or_insert_with(|| narrow(view, own, eligible, net));
        let target = Target {
            attachment: Attachment {
                device: link.index,
                mac: link.mac,
                source: subnet.ip(),
            },
            eligible: eligible.as_ref().unwrap_or(&announced.eligible).clone(),
            are_all_on_link: eligible.is_some(),
        };
        // Not every address of a node is in its Node.
        (addresses.iter().all(|it| it.ip() != ip)).then_some((ip, target))
    });
    targets.collect()
}

/// Leaves out the nodes that are not in the subnet. Nodes need not list the addresses of a second
/// NIC: then there is no telling.
fn narrow(view: &View, own: &Node, eligible: &Eligible, subnet: IpNet) -> Option<Eligible> {
    let is_inside = |node: &Node| node.addresses.iter().any(|ip| subnet.contains(ip));
    if !is_inside(own) {
        return None;
    }
    let inside =
        (eligible.iter()).filter(|&name| view.nodes.get(name).is_some_and(|it| is_inside(it)));
    Some(BTreeSet::from_iter(inside.cloned()).into())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::load_balancers::{Announce, Announced};

    /// The device and the eligible nodes that `a` finds, with a second NIC that no Node lists.
    fn place(address: &str, address_of_b: &str) -> Option<(u32, usize)> {
        let nodes = [
            ("a", "10.0.1.1 fd00::1"),
            ("b", address_of_b),
            ("remote", "172.16.0.1"),
        ];
        let nodes = nodes.map(|(name, ips)| {
            let node = Node {
                addresses: ips.split(' ').map(|it| it.parse().unwrap()).collect(),
                ..Node::default()
            };
            (name.into(), Arc::new(node))
        });
        let announced = Announced {
            pool: "main".into(),
            by: Announce::parse("l2").unwrap(),
            services: Vec::new(),
            eligible: Arc::new(["a".into(), "b".into()].into()),
            is_served: true,
        };
        let view = View {
            addresses: [(address.parse().unwrap(), announced)].into(),
            nodes: nodes.into(),
            ..View::default()
        };
        let own = [(2, "10.0.1.1/24"), (2, "fd00::1/128"), (3, "192.0.2.1/24")];
        let own = own.map(|(index, net)| HostAddress {
            device: IfIndex(index),
            net: net.parse().unwrap(),
            usable: true,
            preferred: true,
        });
        let links = own.map(|HostAddress { device, .. }| {
            let link = Link {
                index: device,
                ethernet: true,
                arp: true,
                running: true,
                ..Link::default()
            };
            (device, link)
        });
        let (_, target) = targets(&view, "a", &links.into(), &own).pop_first()?;
        Some((target.attachment.device.0, target.eligible.len()))
    }

    #[test]
    fn an_address_is_on_the_link_of_its_subnet() {
        assert_eq!(place("10.0.1.9", "10.0.1.2"), Some((2, 2)));
        assert_eq!(place("10.0.1.9", "10.0.2.2"), Some((2, 1)));
        assert_eq!(place("10.0.2.9", "10.0.2.2"), None);
        assert_eq!(place("192.0.2.9", "10.0.2.2"), Some((3, 2)));
        assert_eq!(place("192.0.2.1", "10.0.1.2"), None);
        assert_eq!(place("198.51.100.9", "10.0.1.2"), Some((2, 2)));
        assert_eq!(place("fd00::9", "10.0.1.2 fd00::2"), Some((2, 2)));
    }
}
