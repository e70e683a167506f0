//! What the HTTP servers and `fairlead status` answer from. None of it needs the driver to run.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use fairlead_api::{DatapathStatus, Status};
use fairlead_kernel::Counting;
use jiff::Timestamp;
use tokio::sync::Mutex;

use crate::health::Health;
use crate::metrics::Metrics;
use crate::options::{Options, spelling};

/// Reads attachments, maps and counters. It may block.
pub type ReadDatapath = Arc<dyn Fn(Counting) -> DatapathStatus + Send + Sync>;

pub struct Observer {
    pub options: Options,
    pub health: Health,
    pub metrics: Metrics,
    pub load_balancers: crate::load_balancers::SharedStatus,
    pub started: Instant,
    /// Set once the data path is open.
    pub read_datapath: OnceLock<ReadDatapath>,
    /// One for each way of counting, so that `fairlead status` delays no scrape.
    read_locks: [Arc<Mutex<()>>; 2],
}

impl Observer {
    pub fn new(options: &Options) -> Self {
        Self {
            options: options.clone(),
            health: Health::new(options.sync_period),
            metrics: Metrics::default(),
            load_balancers: Default::default(),
            started: Instant::now(),
            read_datapath: OnceLock::new(),
            read_locks: Default::default(),
        }
    }

    pub async fn datapath(&self, counting: Counting) -> DatapathStatus {
        let Some(read) = self.read_datapath.get().cloned() else {
            return DatapathStatus::default();
        };
        // The guard moves into the read, which runs on even if its client leaves.
        let guard = self.read_locks[counting as usize]
            .clone()
            .lock_owned()
            .await;
        let status = tokio::task::spawn_blocking(move || (read(counting), drop(guard)).0).await;
        status.unwrap_or_default()
    }

    pub async fn status(&self) -> Status {
        let (options, report) = (&self.options, self.health.report());
        let age = |time: Timestamp| Timestamp::now().duration_since(time).as_secs().max(0) as u64;
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            node: options.node_name.clone(),
            mode: spelling(options.mode),
            source: match &options.manifests {
                Some(path) => format!("manifests at {}", path.display()),
                None => "API server".into(),
            },
            uptime_seconds: self.started.elapsed().as_secs(),
            ready: report.ready,
            healthy: report.healthy,
            seconds_since_sync: report.last_sync.map(age),
            seconds_since_api_server_heard: (self.metrics.since_api_server_heard())
                .map(|silence| silence.as_secs()),
            objects: self.metrics.objects(),
            host_stack: self.health.host_stack(),
            encryption: self.health.encryption(),
            load_balancers: (options.load_balancers.config.is_on())
                .then(|| self.load_balancers.status(&options.node_name)),
            problems: (self.health.problems().into_iter())
                .chain(self.load_balancers.problem())
                .collect(),
            datapath: self.datapath(Counting::Exact).await,
        }
    }
}
