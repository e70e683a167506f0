//! `kubectl fairlead doctor`.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use fairlead_api::{Finding, Severity, printable};
use fairlead_commands::doctor;
use fairlead_commands::output::Output;
use fairlead_commands::service::joined;
use fairlead_commands::table::Table;
use serde::Serialize;

use crate::cluster::{AT_ONCE, Agent, Cluster, within};

/// Beside an agent that is not ready, it has the kernel verify the programs.
const CHECK_TIME: Duration = Duration::from_secs(45);

#[derive(Serialize)]
struct NodeFindings {
    node: String,
    findings: Vec<Finding>,
}

pub async fn show(cluster: &Cluster, out: &mut Output<'_>) -> Result<ExitCode> {
    let check = async |agent| {
        let run = async {
            cluster
                .start(agent, &["doctor", "-o", "json"], None)
                .await?
                .finish()
                .await
        };
        // A failed check fails the command too, but its findings are whole.
        let finished = within(cluster.patience() + CHECK_TIME, run).await?;
        let findings = serde_json::from_slice::<Vec<Finding>>(&finished.stdout);
        findings.map_err(|error| anyhow!(finished.failure.unwrap_or(error.to_string())))
    };
    let mut nodes = Vec::new();
    let note = |agent: &Agent, outcome: Result<_>| {
        let unasked = |error| Finding {
            check: "agent".into(),
            result: Severity::Failed,
            detail: format!("{error:#}"),
            remedy: Some("look at the node, and at the events and log of its Fairlead pod".into()),
        };
        let findings = outcome.unwrap_or_else(|error| vec![unasked(error)]);
        nodes.push(NodeFindings {
            node: agent.node.clone(),
            findings,
        });
        Ok(())
    };
    cluster.for_each(AT_ONCE, check, note).await?;
    nodes.sort_by(|one, other| one.node.cmp(&other.node));

    let palette = out.palette;
    let printed = out.one(&nodes, |text, wide| {
        let mut distinct = BTreeMap::<_, (&Finding, Vec<_>)>::new();
        let mut table = Table::new(text, &["NODE", "RESULT", "FAILED", "WARNINGS"]);
        for NodeFindings { node, findings } in &nodes {
            let with = |result| findings.iter().filter(move |it| it.result == result);
            let checks = |result| {
                joined(
                    &Vec::from_iter(with(result).map(|it| &it.check)),
                    usize::MAX,
                )
            };
            let worst = findings
                .iter()
                .map(|it| it.result)
                .max()
                .unwrap_or(Severity::Ok);
            let worst = format!("{worst:?}").to_lowercase();
            table.row([
                node,
                &worst,
                &checks(Severity::Failed),
                &checks(Severity::Warning),
            ])?;
            for it in with(Severity::Failed).chain(with(Severity::Warning)) {
                let key = (std::cmp::Reverse(it.result), &it.check, &it.detail);
                distinct.entry(key).or_insert((it, Vec::new())).1.push(node);
            }
        }
        table.finish()?;
        distinct.into_values().try_for_each(|(finding, nodes)| {
            let nodes = joined(&nodes, if wide { usize::MAX } else { 5 });
            writeln!(text, "\nOn {}:", printable(&nodes))?;
            doctor::write(finding, palette, text)
        })
    });
    fairlead_commands::output::ignore_closed_pipe(printed)?;
    Ok(doctor::exit_code(nodes.iter().flat_map(|it| &it.findings)))
}
