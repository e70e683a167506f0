//! The settings that the core's decisions depend on.

use std::net::IpAddr;
use std::time::Duration;

use fairlead_model::address::Family;
use fairlead_model::network::PodDetection;
use fairlead_model::objects::Node;
use fairlead_model::policy::DnsConfig;
use fairlead_model::services::{self, LocalNode};
use ipnet::IpNet;

#[derive(Clone, Debug)]
pub struct Config {
    /// Also has the node's name and the mode.
    pub services: services::Config,
    /// Replaces the Node's primary address in its family.
    pub node_ip: Option<IpAddr>,
    /// Empty means the nodes' pod CIDRs.
    pub cluster_cidrs: Vec<IpNet>,
    /// Empty means the ServiceCIDR objects.
    pub service_cidrs: Vec<IpNet>,
    pub pod_detection: PodDetection,
    /// What policy denies is reported and let through.
    pub audit: bool,
    pub dns: DnsConfig,
    /// False if objects come from files.
    pub has_api_server: bool,
    pub sync_period: Duration,
}

impl Config {
    pub(crate) fn node_name(&self) -> &str {
        &self.services.node_name
    }

    pub(crate) fn is_proxy(&self) -> bool {
        self.services.proxy_mode
    }

    /// This node's Node, as the Service model needs it.
    pub(crate) fn local_node(&self, node: &Node) -> LocalNode {
        let primary_ip = |family| {
            let given = self.node_ip.filter(|&ip| Family::of(ip) == family);
            given.or_else(|| node.primary_ip(family))
        };
        let pod_ranges = match self.pod_detection {
            _ if !self.is_proxy() => None,
            PodDetection::Bridge(_) | PodDetection::DevicePrefix(_) => None,
            PodDetection::ClusterRanges if !self.cluster_cidrs.is_empty() => {
                Some(&*self.cluster_cidrs)
            }
            PodDetection::ClusterRanges | PodDetection::NodeRanges => Some(&*node.pod_cidrs),
        };
        let detects_pods = |&family: &Family| {
            pod_ranges.is_none_or(|ranges| ranges.iter().any(|it| Family::of(it.addr()) == family))
        };
        LocalNode {
            zone: node.zone.clone(),
            primary_ips: Family::ALL.into_iter().filter_map(primary_ip).collect(),
            detects_pods: Family::ALL.into_iter().filter(detects_pods).collect(),
        }
    }
}
