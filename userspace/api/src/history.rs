//! Recorded connections: what `flows`, `policy test` and `policy suggest` work on.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::flow::Verdict;

/// A record names at most this many pods at each end, the most recent last.
pub const MAX_NAMED_PODS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct HistoryRequest {
    /// None for all that is kept.
    pub since_seconds: Option<u64>,
    /// Only records with a pod or a Service in this namespace.
    pub namespace: Option<String>,
    /// `namespace/name`, for [`Coverage::pod_workload`].
    pub pod: Option<String>,
}

/// A workload or an address.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Peer {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Such as `deployment/web`, or `pod/NAME` for a pod without a controller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<String>,
    /// Unspecified for the outside addresses that there was no room to tell apart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// The node whose own address that is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// For an outside address, the entry of `domainNames` that admitted the connections.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The address is in the cluster's ranges, but no object was seen to have it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unnamed: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
    /// Without those that change with each revision.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name {
            let address = Self {
                name: None,
                ..self.clone()
            };
            return write!(f, "{name} ({address})");
        }
        match (&self.namespace, &self.workload, &self.node, self.address) {
            (Some(namespace), Some(workload), ..) => write!(f, "{namespace}/{workload}"),
            (_, _, Some(node), _) => write!(f, "node/{node}"),
            (.., Some(IpAddr::V4(ip))) if ip.is_unspecified() => write!(f, "0.0.0.0/0"),
            (.., Some(IpAddr::V6(ip))) if ip.is_unspecified() => write!(f, "::/0"),
            (.., Some(ip)) => ip.fmt(f),
            _ => write!(f, "unknown"),
        }
    }
}

/// Connections as one hook of one node saw them. A connection between nodes has a record on each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub source: Peer,
    /// The backend, for a connection to a Service that has one.
    pub destination: Peer,
    pub port: Option<u16>,
    pub protocol: String,
    /// `namespace/name`.
    pub service: Option<String>,
    pub service_port: Option<u16>,
    pub verdict: Verdict,
    pub reason: Option<String>,
    pub audited: bool,
    /// Those that were opened in the period.
    pub connections: u64,
    /// Those that are open now, whenever they began.
    pub open: u64,
    /// In seconds since 1970.
    pub last_seen: i64,
    /// No earlier hook has a record of them.
    pub is_first: bool,
    /// The server is a pod of this node. Its ingress rules saw `source`, unless that is the node.
    pub is_delivered: bool,
    pub is_from_node: bool,
    /// The next node sees them come from this one.
    pub snat_node: Option<String>,
}

/// What one node's records cover.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Coverage {
    pub node: String,
    /// For how long back the node has records.
    pub seconds: u64,
    /// Those of the period that began on this node or entered the cluster here.
    pub connections: u64,
    /// The connections and drops of the period that there was no room for.
    pub left_out: u64,
    /// The workload of the pod that the request named, if that still exists.
    pub pod_workload: Option<String>,
}

/// An object from a file, and where in the file it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub origin: String,
    pub object: serde_json::Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Admission {
    Allowed,
    /// Denied, and let through by audit mode.
    Audited,
    Denied,
}

/// How a change of policy would change a connection's fate.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyChange {
    pub before: Admission,
    pub after: Admission,
    /// `egress` or `ingress`.
    pub direction: String,
    /// The rule that would decide, or the policies that would isolate the pod.
    pub why: String,
}
