//! Answers the debug commands. All of it runs beside the socket: the reconcile loop and the policy
//! thread are only asked for names, a batch at a time.

pub mod causes;
mod conntrack;
mod explain;
mod monitor;
mod names;
mod resolve;
mod workloads;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use fairlead_kernel::events::EventSource;
use fairlead_kernel::{Datapath, Maps};

use crate::options::{Mode, Options};
use crate::policy::Enforcer;
use crate::socket::Queries;

pub(crate) struct Debugger {
    node: String,
    mode: Mode,
    bpffs: PathBuf,
    maps: Maps,
    events: EventSource,
    policy: Enforcer,
    queries: Queries,
    stage: Arc<explain::Stage>,
    audience: Arc<monitor::Audience>,
}

impl Debugger {
    pub fn new(options: &Options, datapath: &Datapath, policy: Enforcer, queries: Queries) -> Self {
        Self {
            node: options.node_name.clone(),
            mode: options.mode,
            bpffs: options.bpffs.clone(),
            maps: datapath.maps().clone(),
            events: datapath.events().clone(),
            policy,
            queries,
            stage: Arc::default(),
            audience: Arc::default(),
        }
    }
}

/// Keeps work on the kernel off the thread that answers probes.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> fairlead_kernel::Result<T> + Send + 'static,
) -> Result<T> {
    Ok(tokio::task::spawn_blocking(work).await??)
}

/// The name of a value of an open enumeration, in lower case.
pub fn label<T: PartialEq>(names: &[(T, &str)], value: T) -> String {
    let found = names.iter().find(|(known, _)| *known == value);
    found.map_or("unknown".into(), |(_, name)| name.to_lowercase())
}

/// `TCP` and the like, or a number.
pub fn protocol_label(protocol: fairlead_abi::Protocol) -> String {
    let found = (fairlead_abi::Protocol::NAMES.iter()).find(|(known, _)| *known == protocol);
    found.map_or_else(|| protocol.0.to_string(), |(_, name)| (*name).into())
}
