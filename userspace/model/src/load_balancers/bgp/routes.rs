//! What this node announces, and to whom.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::config::{Community, Peer};
use crate::load_balancers::{self, View};
use crate::objects::Node;

pub type Routes = BTreeMap<IpNet, Vec<Community>>;

/// It is stored on the node, so that an agent that starts without the API server withdraws nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcements {
    /// Those that select this node.
    pub peers: BTreeSet<SocketAddr>,
    pub routes: Arc<Routes>,
}

impl Announcements {
    pub fn of(view: &View, config: &load_balancers::Config, peers: &[Peer], own: &Node) -> Self {
        let addresses = (view.addresses.iter())
            .filter(|(_, it)| it.by.bgp && it.is_served && it.eligible.contains(&own.name))
            .filter_map(|(&ip, _)| Some((ip.into(), config.pool_of(ip)?.communities.clone())));
        let pods = own.pod_cidrs.iter().filter(|_| config.announces_pods);
        let peers = peers.iter().filter(|peer| peer.selects(own));
        Self {
            peers: peers.map(|peer| peer.address).collect(),
            routes: Arc::new(addresses.chain(pods.map(|&it| (it, Vec::new()))).collect()),
        }
    }
}
