//! The requests and responses on the agent's socket.

use serde::{Deserialize, Serialize};

use crate::cni;
use crate::explain::{ExplainRequest, Explanation};
use crate::flow::{Filter, FlowEvent, FlowInfo, Verdict};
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
    /// The answer is complete. Without this line it was truncated.
    Done,
    Failed {
        message: String,
    },
}
