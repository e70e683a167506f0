//! A Service as one node serves it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ServiceInfo {
    pub namespace: String,
    pub name: String,
    /// `ClusterIP`, `NodePort` or `LoadBalancer`.
    #[serde(rename = "type")]
    pub service_type: String,
    /// `Cluster` or `Local`.
    pub internal_traffic_policy: String,
    pub external_traffic_policy: String,
    /// `random` or `maglev`.
    pub algorithm: String,
    /// `snat` or `dsr`.
    pub forwarding: String,
    pub affinity_seconds: Option<u32>,
    pub health_check_node_port: Option<u16>,
    /// One for each port in each family.
    pub ports: Vec<PortInfo>,
    /// Its addresses from our pools. Only `service show` has them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub announcements: Vec<crate::Announcement>,
    /// What was left out, and why.
    pub problems: Vec<String>,
    /// Behaviour that is correct, but may surprise.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PortInfo {
    pub name: String,
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: String,
    /// `IPv4` or `IPv6`.
    pub family: String,
    pub frontends: Vec<FrontendInfo>,
    /// The backends in use from this node under a Cluster traffic policy.
    pub cluster_backends: Vec<SocketAddr>,
    /// Why those, as a phrase such as `same zone`.
    pub selection: String,
    /// The backends in use under a Local traffic policy.
    pub local_backends: Vec<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FrontendInfo {
    pub kind: FrontendKind,
    /// Unspecified for a NodePort.
    pub address: IpAddr,
    pub port: u16,
    /// Empty if any source may connect.
    pub source_ranges: Vec<IpNet>,
    pub from_pod: Handling,
    pub from_node: Handling,
    pub from_outside: Handling,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FrontendKind {
    ClusterIP,
    NodePort,
    ExternalIP,
    LoadBalancer,
}

/// What a frontend does with a new connection from one kind of client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "verdict", rename_all = "camelCase")]
pub enum Handling {
    Forward {
        backends: BackendList,
        snat: bool,
    },
    Drop,
    Reject,
    /// The connection goes to the address itself, as if there were no Service.
    Untranslated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BackendList {
    Cluster,
    Local,
}
