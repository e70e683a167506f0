//! Connections, as `monitor`, `conntrack list` and `explain` show them.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Forward,
    /// Only from `explain`: it is up to a node that was not asked.
    Unknown,
    /// Answered with a reset or an ICMP error.
    Reject,
    Drop,
}

impl Verdict {
    pub const fn label(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Unknown => "unknown",
            Self::Reject => "reject",
            Self::Drop => "drop",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Transport {
    Tcp,
    Udp,
    Sctp,
}

/// One end of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FlowEndpoint {
    pub address: IpAddr,
    pub port: Option<u16>,
    /// `namespace/name`.
    pub pod: Option<String>,
    /// The node that has the address, or the pod range that holds it.
    pub node: Option<String>,
    /// It is that node's own address in its pod range, from which it sends through the tunnel.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub gateway: bool,
    /// The entry of `domainNames` that admitted the connection, or the name that `explain` was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl FlowEndpoint {
    pub fn socket_address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address, self.port?))
    }
}

/// The address alone.
impl fmt::Display for FlowEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.socket_address() {
            Some(address) => address.fmt(f),
            None => self.address.fmt(f),
        }
    }
}

/// The verdict of one pod's policies on a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyDecision {
    /// `egress` or `ingress`.
    pub direction: String,
    pub allowed: bool,
    /// A denial is only reported.
    pub audited: bool,
    /// The pod is on another node, so this comes from the objects and not from a program.
    pub modelled: bool,
    /// The one that decided, or those that isolate the pod, as `KIND NAME`.
    pub policies: Vec<String>,
    /// Such as `ingress[0]`.
    pub rule: Option<String>,
    pub why: String,
    /// From `explain`, if no rule matched: what kept each from matching.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mismatches: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
    /// A name such as `TCP`, or a number.
    pub protocol: String,
    pub source: FlowEndpoint,
    pub destination: FlowEndpoint,
    /// `namespace/name`.
    pub service: Option<String>,
    pub backend: Option<FlowEndpoint>,
    /// The address that the source is translated to.
    pub snat: Option<IpAddr>,
    /// The port that the source's is translated to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snat_port: Option<u16>,
}

/// A new flow or a dropped packet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FlowEvent {
    /// When the agent read it, in RFC 3339.
    pub time: String,
    pub verdict: Verdict,
    /// As in the metrics. None for `forward`.
    pub reason: Option<String>,
    #[serde(flatten)]
    pub connection: Connection,
    /// The packet came from the server's end of the connection.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reply: bool,
    pub device: String,
    /// The nodes that reported it, from `kubectl fairlead`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    pub policy: Vec<PolicyDecision>,
}

/// An entry of the flow table, in its client's direction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FlowInfo {
    #[serde(flatten)]
    pub connection: Connection,
    pub state: String,
    /// Where its packets enter the data path: `pod`, `network` or `stack`.
    pub side: String,
    pub idle_seconds: u32,
    pub problems: Vec<String>,
}

/// A connection must match every part that is given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Filter {
    /// Of any of its pods, or of its Service.
    pub namespace: Option<String>,
    /// `namespace/name`.
    pub pod: Option<String>,
    pub service: Option<String>,
    pub port: Option<u16>,
}

impl Filter {
    pub fn admits(&self, connection: &Connection) -> bool {
        let Connection {
            source,
            destination,
            backend,
            service,
            ..
        } = connection;
        let endpoints = || [source, destination].into_iter().chain(backend);
        let pods = || endpoints().filter_map(|endpoint| endpoint.pod.as_ref());
        let is_in = |namespace: &String| {
            let mut names = pods()
                .chain(service)
                .filter_map(|name| name.split_once('/'));
            names.any(|(own, _)| own == namespace)
        };
        self.namespace.as_ref().is_none_or(is_in)
            && (self.pod.as_ref()).is_none_or(|pod| pods().any(|it| it == pod))
            && (self.service.is_none() || self.service == *service)
            && (self.port.is_none() || endpoints().any(|endpoint| endpoint.port == self.port))
    }
}
