//! What the debug commands share.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use fairlead_kernel::events::EventSource;
use fairlead_kernel::{Datapath, Maps};

use super::subscribers::Subscribers;
use super::tracer::TracerCache;
use crate::history::Recorder;
use crate::options::{Mode, Options};
use crate::queries::Queries;

pub(crate) struct Debugger {
    pub(super) node: String,
    pub(super) mode: Mode,
    pub(super) bpffs: PathBuf,
    pub(super) maps: Maps,
    pub(super) events: EventSource,
    pub(super) has_api_server: bool,
    pub(super) queries: Queries,
    pub history: Recorder,
    pub(super) tracer: TracerCache,
    pub(super) subscribers: Arc<Subscribers>,
}

impl Debugger {
    pub fn new(
        options: &Options,
        datapath: &Datapath,
        queries: Queries,
        history: Recorder,
    ) -> Self {
        Self {
            node: options.node_name.clone(),
            mode: options.mode,
            bpffs: options.bpffs.clone(),
            maps: datapath.maps().clone(),
            events: datapath.events().clone(),
            has_api_server: options.manifests.is_none(),
            queries,
            history,
            tracer: TracerCache::default(),
            subscribers: Arc::default(),
        }
    }
}

/// Keeps work on the kernel off the thread that answers probes.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> fairlead_kernel::Result<T> + Send + 'static,
) -> Result<T> {
    Ok(tokio::task::spawn_blocking(work).await??)
}
