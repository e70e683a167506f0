//! Load-balancer addresses and BGP sessions, in `status` and `service show`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use fairlead_api::{Announcement, L2Announcement, LoadBalancerStatus, PoolStatus};
use ipnet::IpNet;

use crate::service::joined;
use crate::status::{age, section};

/// How many nodes or addresses are listed without `-o wide`.
const MAX_SHOWN: usize = 5;

/// Labelled lines for one address of a Service.
pub fn describe(announcement: &Announcement) -> Vec<[String; 2]> {
    let Announcement {
        address,
        pool,
        l2,
        bgp,
    } = announcement;
    let mut lines = vec![("Address:", format!("{address} from pool {pool}"))];
    lines.extend(l2.iter().map(|l2| ("  L2:", holder(l2))));
    if let Some(bgp) = bgp {
        let nodes = match bgp.nodes[..] {
            [] => "no node: none is eligible and has a peer, or no endpoint serves".into(),
            _ => joined(&bgp.nodes, MAX_SHOWN),
        };
        lines.push(("  BGP:", format!("announced by {nodes}")));
        lines.extend(bgp.sessions.iter().map(|it| ("  Session:", it.to_string())));
    }
    (lines.into_iter().map(|(label, text)| [label.into(), text])).collect()
}

fn holder(l2: &L2Announcement) -> String {
    match (&l2.node, &l2.mac) {
        (Some(node), Some(mac)) => format!("{node} answers, from {mac}"),
        (_, Some(mac)) => format!("{mac} answers, which is no node of this cluster"),
        _ if l2.on_link => "no node answers".into(),
        _ => "not on a link of this node".into(),
    }
}

/// Tables of what these nodes say, each after a blank line.
pub fn write(
    nodes: &[(&str, &LoadBalancerStatus)],
    text: &mut dyn Write,
    wide: bool,
) -> io::Result<()> {
    // Every node knows the pools, and the leader knows best.
    let leader = nodes
        .iter()
        .find(|(node, it)| it.leader.as_deref() == Some(node));
    if let Some((_, status)) = leader.or(nodes.first()) {
        let pools = status.pools.iter().map(|pool| {
            let PoolStatus { used, free, .. } = *pool;
            let free = if free > u32::MAX.into() {
                "many".into()
            } else {
                free.to_string()
            };
            let leader = status.leader.clone().unwrap_or_default();
            [
                pool.name.clone(),
                pool.family.clone(),
                used.to_string(),
                free,
                leader,
            ]
        });
        section(text, ["POOL", "FAMILY", "USED", "FREE", "LEADER"], pools)?;
    }
    let mut announcers = BTreeMap::<_, Vec<_>>::new();
    for &(node, status) in nodes {
        let l2 = status.l2.iter().map(|&ip| (IpNet::from(ip), "L2"));
        let bgp = status.routes.iter().map(|&it| (it, "BGP"));
        l2.chain(bgp)
            .for_each(|it| announcers.entry(it).or_default().push(node));
    }
    let most = if wide { usize::MAX } else { MAX_SHOWN };
    let addresses = announcers.iter().map(|((prefix, by), nodes)| {
        let address = match prefix.prefix_len() == prefix.max_prefix_len() {
            true => prefix.addr().to_string(),
            false => prefix.to_string(),
        };
        [address, by.to_string(), joined(nodes, most)]
    });
    section(text, ["ADDRESS", "BY", "ANNOUNCED FROM"], addresses)?;
    let sessions = nodes.iter().flat_map(|(node, status)| {
        status.sessions.iter().map(move |it| {
            [
                node.to_string(),
                it.peer.to_string(),
                it.asn.to_string(),
                format!("{:?}", it.state),
                age(it.seconds),
                it.routes.to_string(),
            ]
        })
    });
    section(
        text,
        ["NODE", "BGP PEER", "AS", "STATE", "FOR", "ROUTES"],
        sessions,
    )
}
