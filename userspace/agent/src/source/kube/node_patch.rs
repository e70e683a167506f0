//! Keeps patching this node's Node until the watch shows the change.

use std::sync::Arc;
use std::time::Duration;

use hyper::Request;
use hyper::header::CONTENT_TYPE;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::api::Api;
use crate::health::Health;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// What a patch is for, in the log and among the problems.
pub(super) struct Purpose {
    pub topic: &'static str,
    pub success: &'static str,
    pub failure: &'static str,
}

/// A cheap handle that never waits. The default, for `--manifests`, writes nothing.
#[derive(Clone, Default)]
pub struct NodePatch(watch::Sender<Option<Value>>);

impl NodePatch {
    pub(super) fn spawn(api: Arc<Api>, node: String, health: Health, purpose: Purpose) -> Self {
        let (sender, mut wanted) = watch::channel(None);
        tokio::spawn(async move {
            while wanted.wait_for(Option::is_some).await.is_ok() {
                keep_patching(&api, &node, &health, &purpose, &mut wanted).await;
                health.set_problem(purpose.topic, None);
                // Avoids a busy loop against a controller that keeps undoing it.
                sleep(MIN_BACKOFF).await;
            }
        });
        Self(sender)
    }

    /// A strategic merge patch, or None once the Node needs none.
    pub fn set(&self, patch: Option<Value>) {
        self.0.send_replace(patch);
    }
}

/// Returns once another patch is wanted, or none.
async fn keep_patching(
    api: &Api,
    node: &str,
    health: &Health,
    purpose: &Purpose,
    wanted: &mut watch::Receiver<Option<Value>>,
) {
    let Some(patch) = wanted.borrow().clone() else {
        return;
    };
    let mut retry = MIN_BACKOFF;
    loop {
        let pause = match send(api, node, &patch).await {
            Ok(()) => {
                tracing::info!("{}", purpose.success);
                health.set_problem(purpose.topic, None);
                // Time for the watch to show it.
                MAX_BACKOFF
            }
            Err(cause) => {
                let problem = format!("{}: {cause}", purpose.failure);
                if retry == MIN_BACKOFF {
                    tracing::warn!("{problem}");
                }
                health.set_problem(purpose.topic, Some(problem));
                retry = MAX_BACKOFF.min(retry * 2);
                retry
            }
        };
        let replaced = wanted.wait_for(|it| it.as_ref() != Some(&patch));
        if timeout(pause, replaced).await.is_ok() {
            return;
        }
    }
}

async fn send(api: &Api, node: &str, patch: &Value) -> Result<(), String> {
    let request = Request::patch(format!("/api/v1/nodes/{node}/status"))
        .header(CONTENT_TYPE, "application/strategic-merge-patch+json");
    let via = api.connection().await;
    let outcome = (via.fetch(request, patch.to_string().into(), REQUEST_TIMEOUT)).await;
    outcome.map(drop).map_err(|it| it.explain(&via.url))
}
