//! The requests and responses on the agent's socket.

use serde::{Deserialize, Serialize};

use crate::cni;
use crate::explain::{ExplainRequest, Explanation};
use crate::flow::{Filter, FlowEvent, FlowInfo, Verdict};
use crate::history::{Coverage, HistoryRequest, Manifest, Peer, PolicyChange, Record};
use crate::policy::{PodInfo, PolicyInfo};
use crate::service::{ObjectName, ServiceInfo};
use crate::status::Status;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    /// Answered by one `Cni`.
    Cni(cni::CniRequest),
    /// Answered by one `Status`.
    Status,
    /// Answered by one `Service` each, in order of namespace and name.
    ListServices { namespace: Option<String> },
    /// Answered by one `Service`.
    GetService(ObjectName),
    /// Answered by one `Pod` each.
    ListPods { namespace: Option<String> },
    /// Answered by one `Policy` each, in the order of evaluation.
    ListPolicies { namespace: Option<String> },
    /// Answered by one `Flow` each, among lines of `Listening`.
    ListFlows(Filter),
    /// Answered by one `Explanation`.
    Explain(ExplainRequest),
    /// Answered by one `Node` where the connection first meets the programs, or none if any will do.
    Locate(ExplainRequest),
    /// Answered by one `Node` each.
    ListNodes,
    /// Answered by one `Record` each, and then `Coverage`.
    History(HistoryRequest),
    /// Answered by `Warning`s, one `Change` for each record that has one, and then `Coverage`.
    TestPolicy {
        history: HistoryRequest,
        manifests: Vec<Manifest>,
    },
    /// Answered by one `Workload` for each set of labels that a pod has.
    ListWorkloads { namespaces: Vec<String> },
    /// Answered by `Listening`, then by `Warning`, `Event`, `Lost` and `Listening` until the client
    /// disconnects. No verdicts means all.
    Monitor {
        filter: Filter,
        verdicts: Vec<Verdict>,
        /// Only what audit mode lets through.
        #[serde(default)]
        audited: bool,
    },
    /// Sets the verbosity of the log if one is given. Answered by the one now in force.
    LogLevel { verbosity: Option<u8> },
    /// Gives the node a new WireGuard key. Answered by its public half.
    RotateKey,
}

impl Request {
    pub fn is_read_only(&self) -> bool {
        match self {
            Self::Cni(_) | Self::RotateKey => false,
            Self::LogLevel { verbosity } => verbosity.is_none(),
            Self::Status
            | Self::ListServices { .. }
            | Self::GetService(_)
            | Self::ListPods { .. }
            | Self::ListPolicies { .. }
            | Self::ListFlows(_)
            | Self::Explain(_)
            | Self::Locate(_)
            | Self::ListNodes
            | Self::History(_)
            | Self::TestPolicy { .. }
            | Self::ListWorkloads { .. }
            | Self::Monitor { .. } => true,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Response {
    Cni(cni::CniResponse),
    Status(Box<Status>),
    Service(Box<ServiceInfo>),
    Pod(Box<PodInfo>),
    Policy(Box<PolicyInfo>),
    Flow(Box<FlowInfo>),
    Explanation(Box<Explanation>),
    Event(Box<FlowEvent>),
    Node(String),
    Record(Box<Record>),
    Change {
        record: Box<Record>,
        change: PolicyChange,
    },
    Coverage(Coverage),
    Workload(Peer),
    /// This many events, of any kind, were dropped because a buffer was full.
    Lost {
        events: u64,
    },
    Warning {
        message: String,
    },
    /// A keepalive.
    Listening,
    LogLevel {
        verbosity: u8,
    },
    PublicKey(String),
    /// The answer is complete. Without this line it was truncated.
    Done,
    Failed {
        message: String,
    },
}
