//! The `--config` file of a running agent: shown at `/configz`, and watched for edits.

mod configz;

use std::time::Duration;

pub(crate) use configz::{PROXY_MODE, configz};

use crate::disk;
use crate::health::Health;
use crate::options::Options;

/// The file is usually behind the symbolic links of a ConfigMap volume, where an inotify watch on
/// it sees nothing, so it is polled.
const PERIOD: Duration = Duration::from_secs(1);

/// Returns once the file holds other settings. The agent then exits as kube-proxy does, to be
/// started again with them. It would not start with a bad file, so that is only reported.
pub(crate) async fn until_changed(options: &Options, health: &Health) -> anyhow::Error {
    let Some(file) = &options.config else {
        return std::future::pending().await;
    };
    let (mut seen, mut checked) = (None, None);
    loop {
        tokio::time::sleep(PERIOD).await;
        let version = Some(disk::version(std::fs::metadata(&file.path)));
        let is_stable = std::mem::replace(&mut seen, version) == version;
        if !is_stable || checked == version || disk::is_being_written(&file.path) {
            continue;
        }
        checked = version;
        let problem = match file.has_changed() {
            Ok(true) => {
                let path = file.path.display();
                return anyhow::anyhow!("{path} has changed: exiting, to be started again with it");
            }
            Ok(false) => None,
            Err(error) => Some(format!("{error:#}; the earlier settings stay")),
        };
        if let Some(problem) = &problem {
            tracing::warn!("{problem}");
        }
        health.set_problem("config", problem);
    }
}
