//! The second instance of the programs, which `explain` runs made-up packets through.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use fairlead_abi::NameId;
use fairlead_kernel::objects::PROGRAMS;
use fairlead_kernel::tracer::{Connection, TraceResult, Tracer};
use tokio::sync::Mutex;

/// One question usually leads to another, and verifying the programs takes a while.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// The programs while they are loaded, and when they were last used.
#[derive(Default, Clone)]
pub struct TracerCache(Arc<Mutex<Option<(Tracer, Instant)>>>);

impl TracerCache {
    pub async fn trace(
        &self,
        bpffs: PathBuf,
        connection: Connection,
        names: Vec<NameId>,
    ) -> Result<TraceResult> {
        // Other questions wait here, where they hold no thread.
        let mut slot = self.0.clone().lock_owned().await;
        let result = tokio::task::spawn_blocking(move || {
            let mut tracer = match slot.take() {
                Some((tracer, _)) => tracer,
                None => Tracer::load(PROGRAMS, &bpffs)?,
            };
            let result = tracer.trace(connection, &names);
            *slot = Some((tracer, Instant::now()));
            result
        });
        let result = result.await;
        tokio::spawn(self.clone().unload_when_idle());
        Ok(result??)
    }

    async fn unload_when_idle(self) {
        tokio::time::sleep(IDLE_TIMEOUT).await;
        (self.0.lock().await).take_if(|(_, used)| used.elapsed() >= IDLE_TIMEOUT);
    }
}
