//! The settings, and the facts about this node, that shape plans.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::address::Family;
use crate::objects::{Algorithm, Forwarding, Name};

/// The settings that shape plans. They hold for the life of the agent.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub node_name: Name,
    pub masquerade_all: bool,
    pub algorithm: Algorithm,
    pub forwarding: Forwarding,
    /// Proxy mode, which has no direct server return.
    pub proxy_mode: bool,
    pub external_ips: AllowList,
    pub load_balancer_ips: AllowList,
    pub load_balancers: crate::load_balancers::Config,
}

/// The addresses that Services may claim.
#[derive(Clone, Debug, Default)]
pub enum AllowList {
    /// No list was given. External IPs are then narrowed.
    #[default]
    Any,
    Only(Vec<IpNet>),
    Off,
}

impl AllowList {
    pub(super) fn admits(&self, ip: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::Only(ranges) => ranges.iter().any(|range| range.contains(&ip)),
            Self::Off => false,
        }
    }
}

/// The facts about this node that shape plans and may change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalNode {
    pub zone: Option<Name>,
    pub primary_ips: Vec<IpAddr>,
    /// The families in which pod traffic can be told from other traffic.
    pub detects_pods: Vec<Family>,
}
