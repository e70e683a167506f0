//! `kubectl fairlead status`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fairlead_api::{Request, Response, Status, printable};
use fairlead_commands::encryption;
use fairlead_commands::output::Output;
use fairlead_commands::service::joined;
use fairlead_commands::status::age;
use fairlead_commands::table::Table;
use serde::Serialize;

use crate::cluster::{AT_ONCE, Agent, Cluster};

/// Once others have answered, a node gets this many times as long as the slowest of them.
const SLOWNESS: u32 = 4;
const LEAST_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default, Serialize)]
struct Report {
    nodes: Vec<NodeStatus>,
    /// The nodes that run each version.
    versions: BTreeMap<String, Vec<String>>,
    problems: Vec<Problem>,
    #[serde(skip_serializing_if = "Option::is_none")]
    encryption: Option<encryption::Rollout>,
}

#[derive(Serialize)]
struct NodeStatus {
    node: String,
    /// `ready`, `starting`, `behind`, `no-answer` or `no-agent`.
    state: &'static str,
    pod: Option<String>,
    status: Option<Status>,
    error: Option<String>,
}

#[derive(Serialize)]
struct Problem {
    problem: String,
    nodes: Vec<String>,
}

pub async fn of(cluster: &Cluster, agent: &Agent) -> Result<Status> {
    // Not `query`, which the earlier release lacks.
    let mut process = cluster
        .start(agent, &["status", "-o", "json"], None)
        .await?;
    serde_json::from_slice(&process.finish().await?.successful()?)
        .context("cannot understand its status")
}

pub async fn show(cluster: &Cluster, out: &mut Output<'_>) -> Result<()> {
    let slowest = Cell::new(None);
    let ask = async |agent| {
        let began = Instant::now();
        let limit = || match (cluster.timeout, slowest.get()) {
            (None, Some(slowest)) => LEAST_PATIENCE
                .max(SLOWNESS * slowest)
                .min(cluster.patience()),
            _ => cluster.patience(),
        };
        let overdue = async {
            while began.elapsed() < limit() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::select! {
            status = of(cluster, agent) => status.inspect(|_| slowest.set(slowest.get().max(Some(began.elapsed())))),
            () = overdue => bail!("no answer in time; --request-timeout waits longer"),
        }
    };
    let mut nodes = Vec::new();
    let note = |agent: &Agent, outcome: Result<Status>| {
        nodes.push(NodeStatus {
            node: agent.node.clone(),
            state: match &outcome {
                Ok(status) if !status.ready => "starting",
                Ok(status) if !status.healthy => "behind",
                Ok(_) => "ready",
                Err(_) => "no-answer",
            },
            pod: Some(agent.container.pod.clone()),
            error: outcome.as_ref().err().map(|error| format!("{error:#}")),
            status: outcome.ok(),
        });
        Ok(())
    };
    cluster.for_each(AT_ONCE, ask, note).await?;
    nodes.extend(without_agents(cluster, &nodes).await);
    nodes.sort_by(|one, other| one.node.cmp(&other.node));
    let report = Report::of(nodes);
    out.one(&report, |text, wide| report.write(text, wide))?;
    out.flush()?;
    ensure!(!report.versions.is_empty(), "no node answered");
    Ok(())
}

/// An agent knows every Node, so the user needs no right to list them.
async fn without_agents(cluster: &Cluster, asked: &[NodeStatus]) -> Vec<NodeStatus> {
    let is_current = |it: &&NodeStatus| {
        it.status
            .as_ref()
            .is_some_and(|it| it.ready && !it.version.starts_with("0.1."))
    };
    let agent = asked
        .iter()
        .find(is_current)
        .and_then(|it| cluster.agent(&it.node).ok());
    let Some(agent) = agent.filter(|_| cluster.named.is_empty()) else {
        return Vec::new();
    };
    let known = cluster
        .ask(agent, &Request::ListNodes)
        .await
        .unwrap_or_default();
    Vec::from_iter(known.into_iter().filter_map(|response| match response {
        Response::Node(node) if cluster.agent(&node).is_err() => Some(NodeStatus {
            node,
            state: "no-agent",
            pod: None,
            status: None,
            error: Some("no Fairlead pod is on the node: check the chart's nodeSelector and tolerations".into()),
        }),
        _ => None,
    }))
}

impl Report {
    fn of(nodes: Vec<NodeStatus>) -> Self {
        let mut report = Self::default();
        let mut problems = BTreeMap::<_, Vec<_>>::new();
        for NodeStatus {
            node,
            status,
            error,
            ..
        } in &nodes
        {
            for problem in status.iter().flat_map(|it| &it.problems).chain(error) {
                problems
                    .entry(problem.clone())
                    .or_default()
                    .push(node.clone());
            }
            if let Some(status) = status {
                report
                    .versions
                    .entry(status.version.clone())
                    .or_default()
                    .push(node.clone());
            }
        }
        report.problems = (problems
            .into_iter()
            .map(|(problem, nodes)| Problem { problem, nodes }))
        .collect();
        let agents = nodes.iter().filter(|it| it.pod.is_some());
        report.encryption = encryption::rollout(&Vec::from_iter(
            agents.map(|it| (&*it.node, it.status.as_ref())),
        ));
        Self { nodes, ..report }
    }

    fn write(&self, text: &mut dyn Write, wide: bool) -> io::Result<()> {
        let mut header = vec![
            "NODE", "STATE", "VERSION", "MODE", "UP", "SERVICES", "PROBLEMS",
        ];
        header.extend(["PATH", "XDP", "POD"].iter().filter(|_| wide));
        let mut table = Table::new(text, &header);
        for NodeStatus {
            node,
            state,
            pod,
            status,
            ..
        } in &self.nodes
        {
            let cell = |read: fn(&Status) -> String| status.as_ref().map(read).unwrap_or_default();
            let row = [
                node.clone(),
                (*state).into(),
                cell(|it| it.version.clone()),
                cell(|it| it.mode.clone()),
                cell(|it| age(it.uptime_seconds)),
                cell(|it| it.objects.services.to_string()),
                cell(|it| it.problems.len().to_string()),
                cell(|it| {
                    it.host_stack
                        .iter()
                        .map(|it| format!("{:?}", it.path).to_lowercase())
                        .collect()
                }),
                cell(|it| {
                    let with_xdp = it.datapath.attachments.iter().filter(|it| it.hook == "xdp");
                    joined(&Vec::from_iter(with_xdp.map(|it| &it.device)), 4)
                }),
                pod.clone().unwrap_or_default(),
            ];
            table.row(&row[..header.len()])?;
        }
        table.finish()?;
        let load_balancers = (self.nodes.iter())
            .filter_map(|it| Some((&*it.node, it.status.as_ref()?.load_balancers.as_ref()?)));
        fairlead_commands::load_balancers::write(&Vec::from_iter(load_balancers), text, wide)?;
        let most = if wide { usize::MAX } else { 5 };
        let ready = self.nodes.iter().filter(|it| it.state == "ready").count();
        writeln!(text, "\n{ready} of {} nodes are ready.", self.nodes.len())?;
        if self.versions.len() > 1 {
            let each = (self.versions.iter())
                .map(|(version, nodes)| format!("{version} on {}", joined(nodes, most)));
            writeln!(
                text,
                "Version skew: {}",
                printable(&Vec::from_iter(each).join("; "))
            )?;
        }
        if let Some(rollout) = &self.encryption {
            writeln!(text, "Encryption: {}", printable(&rollout.summary))?;
        }
        for Problem { problem, nodes } in &self.problems {
            writeln!(
                text,
                "{}",
                printable(&format!("Problem on {}: {problem}", joined(nodes, most)))
            )?;
        }
        Ok(())
    }
}
