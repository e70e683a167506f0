//! This node's pods, and the policies that it knows.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PodInfo {
    pub namespace: String,
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// The node's end of its veth.
    pub device: Option<String>,
    /// In the order of evaluation, as `KIND NAME`.
    pub ingress_policies: Vec<String>,
    pub egress_policies: Vec<String>,
    pub audit: bool,
    /// Where the kernel differs from the desired state.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PolicyInfo {
    pub kind: String,
    /// Empty for a cluster-scoped policy.
    pub namespace: String,
    pub name: String,
    /// `Admin`, `NetworkPolicy` or `Baseline`.
    pub tier: String,
    pub priority: Option<u16>,
    pub subject: String,
    /// The pods of this node that it applies to.
    pub pods: Vec<String>,
    /// None if it does not apply to that direction.
    pub ingress: Option<Vec<RuleInfo>>,
    pub egress: Option<Vec<RuleInfo>>,
    pub problems: Vec<String>,
    /// Its selectors that match no pod in the cluster.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RuleInfo {
    pub name: Option<String>,
    /// `Accept`, `Deny` or `Pass`.
    pub action: String,
    pub peers: Vec<String>,
    pub ports: Vec<String>,
}
