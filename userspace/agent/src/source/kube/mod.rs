//! Objects from the API server, and Events back to it.

mod api;
mod events;
mod failure;
mod pods;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;

use fairlead_model::objects::Kind;

use super::{Update, Updates};
use crate::health::Health;
use crate::metrics::Metrics;
use crate::options::{DetectLocal, Mode, Options};
use api::{Api, Credentials};
pub use events::{Event, Events};
use failure::Outage;
pub use pods::PodReader;
use watch::Watcher;

/// Starts following the cluster. It fails only if the credentials or URLs are unusable: an API
/// server that does not answer is tried for as long as it takes.
pub async fn spawn(
    options: &Options,
    has_rules: bool,
    updates: Updates,
    health: Health,
    metrics: Metrics,
) -> anyhow::Result<(Events, PodReader)> {
    let credentials = match &options.kubeconfig {
        Some(path) => Credentials::Kubeconfig(path.clone()),
        None => Credentials::ServiceAccount,
    };
    let api = Arc::new(Api::new(credentials, &options.api_servers).await?);
    let outage = Arc::new(Outage::new(health));
    let mut watchers = Vec::new();
    for &kind in Kind::ALL {
        let is_given = kind == Kind::ServiceCidr && !options.service_cidrs.is_empty();
        if is_given || (kind.is_for_policy() && options.mode == Mode::Proxy) {
            updates.send(Update::none_of(kind)).await?;
            continue;
        }
        let watcher = Watcher {
            kind,
            selector: selector(kind, options),
            has_rules,
            api: api.clone(),
            outage: outage.clone(),
            updates: updates.clone(),
            metrics: metrics.clone(),
        };
        watchers.push(watcher.run());
    }
    // One task, so that if it dies the channel closes and the agent does not run on half blind.
    tokio::spawn(futures::future::join_all(watchers));
    let events = Events::spawn(api.clone(), options.node_name.clone());
    Ok((events, PodReader::new(api)))
}

/// Spares the API server from sending what would not be used.
fn selector(kind: Kind, options: &Options) -> Option<(&'static str, String)> {
    let needs_other_nodes = options.mode == Mode::Full
        || (options.detect_local == DetectLocal::ClusterCidr && options.cluster_cidrs.is_empty());
    match kind {
        Kind::EndpointSlice => Some(("labelSelector", "!service.kubernetes.io/headless".into())),
        Kind::Node if !needs_other_nodes => {
            let name = &options.node_name;
            Some(("fieldSelector", format!("metadata.name={name}")))
        }
        Kind::Pod => Some((
            "fieldSelector",
            "status.phase!=Succeeded,status.phase!=Failed".into(),
        )),
        _ => None,
    }
}
