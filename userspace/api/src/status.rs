//! What `fairlead status` shows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::host_stack::HostStackStatus;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    pub version: String,
    pub node: String,
    /// `full` or `proxy`.
    pub mode: String,
    /// Where objects come from.
    pub source: String,
    pub uptime_seconds: u64,
    /// The first full state is in the kernel.
    pub ready: bool,
    /// No change has waited too long to reach the kernel.
    pub healthy: bool,
    pub seconds_since_sync: Option<u64>,
    pub seconds_since_api_server_heard: Option<u64>,
    pub objects: ObjectCounts,
    /// None until the agent has looked at the node's rules.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_stack: Option<HostStackStatus>,
    /// None without a pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load_balancers: Option<crate::LoadBalancerStatus>,
    /// None if it is off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption: Option<crate::EncryptionStatus>,
    /// What is wrong at present.
    pub problems: Vec<String>,
    #[serde(flatten)]
    pub datapath: DatapathStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ObjectCounts {
    pub services: u64,
    pub endpoint_slices: u64,
    pub nodes: u64,
}

/// What the kernel holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DatapathStatus {
    /// Since the last packet that strict encryption would drop.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds_since_unencrypted: Option<u64>,
    pub attachments: Vec<Attachment>,
    /// The NICs that have no XDP program, each with the reason.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub without_xdp: BTreeMap<String, String>,
    pub maps: Vec<MapFill>,
    /// Summed over all CPUs, such as `xdp_forwarded` and `tc_forwarded`.
    pub counters: BTreeMap<String, u64>,
    /// Packets by the reason they were dropped for.
    pub drops: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Attachment {
    pub device: String,
    /// `ingress`, `egress` or `xdp`.
    pub hook: String,
    pub program: String,
    /// `tcx`, `clsact`, `native` or `generic`.
    pub mechanism: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MapFill {
    pub name: String,
    pub entries: u64,
    pub capacity: u64,
}
