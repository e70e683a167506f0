//! The request and the result of `fairlead explain`.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::flow::{FlowEndpoint, PolicyDecision, Transport, Verdict};
use crate::service::ObjectName;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExplainRequest {
    pub from: Source,
    pub to: Destination,
    pub port: u16,
    pub protocol: Transport,
    /// Otherwise the destination's first family that the source has too.
    pub ipv6: Option<bool>,
    /// The client asks each node on the path, so nothing is to be modelled.
    #[serde(default)]
    pub is_followed: bool,
    /// The packet arrives for direct server return.
    #[serde(default)]
    pub encapsulation: Option<Encapsulation>,
}

impl ExplainRequest {
    pub const fn new(from: Source, to: Destination, port: u16, protocol: Transport) -> Self {
        Self {
            from,
            to,
            port,
            protocol,
            ipv6: None,
            is_followed: false,
            encapsulation: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Encapsulation {
    /// The address of the node that sends it.
    pub node: IpAddr,
    pub backend: SocketAddr,
}

/// The node that a packet goes on to, and what to ask it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NextNode {
    pub node: String,
    pub request: ExplainRequest,
}

/// What a later node does with the packet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hop {
    pub node: String,
    pub snat: Option<IpAddr>,
    pub hooks: Vec<String>,
    pub exit: Option<PathExit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    Node,
    Pod(ObjectName),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Destination {
    Service(ObjectName),
    /// A domain name.
    Name(String),
    Pod(ObjectName),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// `forward` only if every path forwards.
    pub verdict: Verdict,
    /// The verdict depends on the backend that is selected.
    pub mixed: bool,
    /// The node that was asked.
    pub node: String,
    pub protocol: Transport,
    pub source: FlowEndpoint,
    pub destination: FlowEndpoint,
    pub frontend: Option<FrontendMatch>,
    /// One for each backend that may be selected, or else just one.
    pub paths: Vec<PacketPath>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FrontendMatch {
    /// A kind of frontend, or `HostPort`.
    pub kind: String,
    pub service: Option<String>,
    pub port_name: Option<String>,
    /// `pod`, `node` or `outside`, if the packet got that far.
    pub client: Option<String>,
    /// Why these backends were selected.
    pub selection: Option<String>,
}

/// The path of a connection to one backend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PacketPath {
    pub verdict: Verdict,
    pub backend: Option<FlowEndpoint>,
    /// The address that the source is translated to.
    pub snat: Option<IpAddr>,
    /// The programs that ran, as `PROGRAM@DEVICE`.
    pub hooks: Vec<String>,
    pub policy: Vec<PolicyDecision>,
    /// None if the packet is dropped or rejected on this node.
    pub exit: Option<PathExit>,
    /// None for `forward`.
    pub failure: Option<Failure>,
    /// Whether a socket takes the connection. None if that was not looked up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listening: Option<bool>,
    /// The nodes after the first, from `kubectl fairlead`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hops: Vec<Hop>,
    /// The node that has the rest of the way, and was not asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<NextNode>,
}

impl Explanation {
    /// Derives the overall verdict from the paths'.
    pub fn conclude(&mut self) {
        let verdicts = || self.paths.iter().map(|path| path.verdict);
        self.verdict = verdicts().max().unwrap_or(Verdict::Drop);
        self.mixed = verdicts().min() != verdicts().max();
    }
}

impl PacketPath {
    pub fn backend_address(&self) -> Option<SocketAddr> {
        self.backend.as_ref().and_then(FlowEndpoint::socket_address)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PathExit {
    pub kind: ExitKind,
    pub device: Option<String>,
    pub gateway: Option<IpAddr>,
    /// For a packet that leaves a node with encryption.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encrypted: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ExitKind {
    Pod,
    Node,
    Network,
    DirectReturn,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    /// As in the metrics, or `reply_bypasses_node` or `not_listening`.
    pub reason: String,
    pub cause: String,
    pub remedy: String,
    /// It would happen on another node, so no program was run to find it.
    pub modelled: bool,
}
