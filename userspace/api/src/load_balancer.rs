//! One node's part in giving out and announcing load-balancer addresses.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LoadBalancerStatus {
    /// The node that gives addresses out, as the Lease last said.
    pub leader: Option<String>,
    pub pools: Vec<PoolStatus>,
    /// Services that have no address.
    pub pending: u64,
    /// The addresses for which this node answers ARP and neighbour discovery.
    pub l2: Vec<IpAddr>,
    /// What this node announces in some established session.
    pub routes: Vec<IpNet>,
    pub sessions: Vec<BgpSession>,
}

/// One family of a pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PoolStatus {
    pub name: String,
    pub family: String,
    pub used: u64,
    pub free: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BgpSession {
    pub peer: SocketAddr,
    pub asn: u32,
    pub state: BgpState,
    /// Since it was established, or since it last was.
    pub seconds: u64,
    pub routes: u64,
    /// The peer has said that it keeps routes through a restart.
    pub graceful_restart: bool,
    /// Why the last attempt failed, until one succeeds.
    pub error: Option<String>,
}

/// The states of RFC 4271.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BgpState {
    Idle,
    Connect,
    OpenSent,
    OpenConfirm,
    Established,
}

impl fmt::Display for BgpSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in AS {}: {:?}", self.peer, self.asn, self.state)?;
        match (self.state, &self.error) {
            (BgpState::Established, _) if self.graceful_restart => {
                write!(f, ", {} routes", self.routes)
            }
            (BgpState::Established, _) => {
                write!(f, ", {} routes, no graceful restart", self.routes)
            }
            (_, Some(error)) => write!(f, ", {error}"),
            _ => Ok(()),
        }
    }
}

/// How one of a Service's addresses is announced, as this node sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Announcement {
    pub address: IpAddr,
    pub pool: String,
    /// None unless the pool is announced so.
    pub l2: Option<L2Announcement>,
    pub bgp: Option<BgpAnnouncement>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct L2Announcement {
    /// The address is on one of this node's links, so it can hear who answers.
    pub on_link: bool,
    /// Who answers, if anyone does.
    pub mac: Option<String>,
    pub node: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct BgpAnnouncement {
    /// The nodes that announce it to their peers.
    pub nodes: Vec<String>,
    /// This node's.
    pub sessions: Vec<BgpSession>,
}
