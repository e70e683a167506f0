//! Collects every node's history.

use anyhow::{Result, anyhow};
use fairlead_api::Request;
use fairlead_commands::history::History;
use fairlead_commands::output::note;

use crate::cluster::{AT_ONCE, Agent, Cluster};

pub async fn collect(cluster: &Cluster, request: &Request) -> Result<History> {
    let (mut history, mut failures) = (History::default(), Vec::new());
    let ask = async |agent| cluster.ask(agent, request).await;
    let add = |Agent { node, .. }: &Agent, outcome: Result<Vec<_>>| match outcome {
        Ok(responses) => responses.into_iter().try_for_each(|it| history.add(it)),
        Err(error) => {
            failures.push((node.clone(), format!("{error:#}")));
            Ok(())
        }
    };
    cluster.for_each(AT_ONCE, ask, add).await?;
    failures.sort();
    // A fault in a file fails on every node alike.
    if let Some((_, error)) = failures.first().filter(|_| history.coverage.is_empty()) {
        return Err(anyhow!("{error}"));
    }
    for (node, error) in failures {
        note(&format!("warning: {node}: {error}"));
        history.missing.push(node);
    }
    Ok(history)
}
