//! The paths that are tried, and why one has failed.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use fairlead_api::{
    Destination, ExplainRequest, Explanation, ObjectName, Source, Transport, Verdict,
};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use serde::Serialize;

use super::fixture::{PORT, SERVICE, Started, TestPod, wait_for};
use crate::cluster::{Cluster, within};
use crate::exec::{Process, described, is_refusal};
use crate::{explain, status};

const AT_ONCE: usize = 6;
/// For the agents to learn of the new objects.
const SYNC_TIME: Duration = Duration::from_secs(20);
const PROBE_TIME: Duration = Duration::from_secs(45);

#[derive(Serialize)]
pub struct Outcome {
    pub check: &'static str,
    pub from: String,
    pub to: String,
    pub passed: bool,
    pub explanation: Vec<String>,
}

#[derive(Clone, Copy)]
struct Check<'a> {
    name: &'static str,
    from: &'a TestPod,
    /// The client is that pod's node, and not the pod.
    is_from_node: bool,
    to: SocketAddr,
    /// A subcommand of `fairlead probe`.
    probe: &'static str,
    expected: Verdict,
}

pub async fn run(cluster: &Cluster, pods: &Started, egress: &[SocketAddr]) -> Result<Vec<Outcome>> {
    let egress = match egress {
        [] => api_servers(cluster)
            .await
            .context("cannot find the API server's addresses; give --egress")?,
        given => given.to_vec(),
    };
    let checks = plan(pods, &egress);
    // Each path is tried once, so first wait until the nodes have the Service and the policy.
    for check in checks.iter().filter(|it| {
        matches!(
            it.name,
            "ClusterIP, TCP" | "NodePort, from a node" | "policy admits"
        )
    }) {
        let is_known = async || {
            let verdict = check.explain(cluster).await.map(|it| it.verdict);
            Ok(if verdict.is_ok_and(|it| it == check.expected) {
                Ok(())
            } else {
                Err(String::new())
            })
        };
        if wait_for(SYNC_TIME, is_known).await.is_err() {
            break;
        }
    }
    let outcomes = stream::iter(checks)
        .map(|check| check.run(cluster))
        .buffered(AT_ONCE);
    let mut outcomes: Vec<_> = outcomes.try_collect().await?;
    outcomes.push(resolve(cluster, pods).await?);
    Ok(outcomes)
}

fn plan<'a>(pods: &'a Started, egress: &[SocketAddr]) -> Vec<Check<'a>> {
    let mut checks = Vec::new();
    for own in &pods.client.ips {
        let at = |ips: &[IpAddr], port| {
            ips.iter()
                .find(|ip| ip.is_ipv4() == own.is_ipv4())
                .map(|&ip| SocketAddr::new(ip, port))
        };
        let (server, guarded) = (at(&pods.server.ips, PORT), at(&pods.guarded.ips, PORT));
        let cluster_ip = at(&pods.cluster_ips, PORT);
        let node_port = |pod: &TestPod| cluster_ip.and(at(&pod.node_ips, pods.node_port));
        let outside = egress
            .iter()
            .copied()
            .find(|it| it.is_ipv4() == own.is_ipv4());
        let (client, forward) = (&pods.client, Verdict::Forward);
        for (name, from, is_from_node, to, probe, expected) in [
            (
                "pod, same node",
                client,
                false,
                at(&pods.stranger.ips, PORT),
                "tcp",
                forward,
            ),
            (
                "pod, other node, TCP",
                client,
                false,
                server,
                "tcp",
                forward,
            ),
            (
                "pod, other node, UDP",
                client,
                false,
                server,
                "udp",
                forward,
            ),
            (
                "full-size packets",
                client,
                false,
                server,
                "full-size",
                forward,
            ),
            ("ClusterIP, TCP", client, false, cluster_ip, "tcp", forward),
            ("ClusterIP, UDP", client, false, cluster_ip, "udp", forward),
            (
                "NodePort, from a pod",
                client,
                false,
                node_port(&pods.server),
                "tcp",
                forward,
            ),
            // It enters at the node that has no backend, as an outside client's may.
            (
                "NodePort, from a node",
                &pods.server,
                true,
                node_port(client),
                "tcp",
                forward,
            ),
            ("egress", client, false, outside, "connect", forward),
            ("policy admits", client, false, guarded, "tcp", forward),
            (
                "policy denies",
                &pods.stranger,
                false,
                guarded,
                "tcp",
                Verdict::Drop,
            ),
        ] {
            let has_other_node = client.node != pods.server.node;
            let to = to.filter(|_| has_other_node || !name.contains("other node"));
            checks.extend(to.map(|to| Check {
                name,
                from,
                is_from_node,
                to,
                probe,
                expected,
            }));
        }
    }
    checks
}

async fn api_servers(cluster: &Cluster) -> Result<Vec<SocketAddr>> {
    let slices = Api::<EndpointSlice>::namespaced(cluster.client.clone(), "default");
    let slice = serde_json::to_value(slices.get("kubernetes").await.map_err(described)?)?;
    let ip = slice["endpoints"][0]["addresses"][0]
        .as_str()
        .and_then(|it| it.parse().ok());
    let port = slice["ports"][0]["port"]
        .as_u64()
        .and_then(|it| it.try_into().ok());
    let (ip, port) = ip.zip(port).context("its EndpointSlice is empty")?;
    Ok(vec![SocketAddr::new(ip, port)])
}

/// What the probe printed, or why it failed. An error is one of running it.
async fn probe(process: impl Future<Output = Result<Process>>) -> Result<Result<String, String>> {
    let finished = within(PROBE_TIME, async { process.await?.finish().await }).await?;
    Ok(finished
        .failure
        .map_or(Ok(String::from_utf8_lossy(&finished.stdout).into()), Err))
}

impl Check<'_> {
    async fn run(self, cluster: &Cluster) -> Result<Outcome> {
        let (to, pod) = (self.to.to_string(), &self.from.container);
        let arguments = ["probe", self.probe, &to];
        let seen = match self.is_from_node {
            true => probe(cluster.start(cluster.agent(&self.from.node)?, &arguments, None)).await,
            false => probe(Process::start(&cluster.client, pod, &arguments, None)).await,
        };
        let failure = match (seen, self.expected) {
            (Err(error), _) if is_refusal(&error) => return Err(error),
            (Err(error), _) => Some(format!("the probe could not be run: {error:#}")),
            (Ok(Ok(_)), Verdict::Drop) => Some("the connection went through".into()),
            (Ok(Err(why)), Verdict::Drop) => (!why.contains("timed out")).then_some(why),
            (Ok(seen), _) => seen.err(),
        };
        let mut explanation = Vec::from_iter(failure);
        if !explanation.is_empty() {
            explanation.extend(diagnose(cluster, self.explain(cluster).await).await);
        }
        Ok(Outcome {
            check: self.name,
            from: match self.is_from_node {
                true => self.from.node.clone(),
                false => format!("{} on {}", pod.pod, self.from.node),
            },
            to,
            passed: explanation.is_empty(),
            explanation,
        })
    }

    async fn explain(&self, cluster: &Cluster) -> Result<Explanation> {
        let protocol = if self.probe == "udp" {
            Transport::Udp
        } else {
            Transport::Tcp
        };
        let from = if self.is_from_node {
            Source::Node
        } else {
            source(self.from)
        };
        let request = ExplainRequest::new(
            from,
            Destination::Address(self.to.ip()),
            self.to.port(),
            protocol,
        );
        explain::from_node(cluster, &self.from.node, request).await
    }
}

fn source(pod: &TestPod) -> Source {
    Source::Pod(ObjectName {
        namespace: pod.container.namespace.clone(),
        name: pod.container.pod.clone(),
    })
}

async fn resolve(cluster: &Cluster, pods: &Started) -> Result<Outcome> {
    let client = &pods.client;
    let answer = probe(Process::start(
        &cluster.client,
        &client.container,
        &["probe", "resolve", SERVICE],
        None,
    ))
    .await?;
    let failure = match answer {
        Ok(found)
            if pods
                .cluster_ips
                .iter()
                .any(|ip| found.lines().any(|it| it == ip.to_string())) =>
        {
            None
        }
        Ok(found) => Some(format!(
            "it resolves to {}, which is not its ClusterIP",
            found.trim().replace('\n', ", ")
        )),
        Err(why) => Some(why),
    };
    let mut explanation = Vec::from_iter(failure);
    if !explanation.is_empty() {
        let resolver = ObjectName {
            namespace: "kube-system".into(),
            name: "kube-dns".into(),
        };
        let request = ExplainRequest::new(
            source(client),
            Destination::Service(resolver),
            53,
            Transport::Udp,
        );
        explanation.extend(
            diagnose(
                cluster,
                explain::from_node(cluster, &client.node, request).await,
            )
            .await,
        );
    }
    Ok(Outcome {
        check: "DNS",
        from: format!("{} on {}", client.container.pod, client.node),
        to: format!("the name {SERVICE}"),
        passed: explanation.is_empty(),
        explanation,
    })
}

/// What the programs did with the first packet and, if they let it through, what their agents see wrong.
async fn diagnose(cluster: &Cluster, explanation: Result<Explanation>) -> Vec<String> {
    let explanation = match explanation {
        Ok(explanation) => explanation,
        Err(error) => return vec![format!("explain failed: {error:#}")],
    };
    let mut lines = Vec::new();
    for path in &explanation.paths {
        let denials = path.policy.iter().filter(|it| !it.allowed);
        lines.extend(denials.map(|it| {
            format!(
                "{} is denied{}: {}",
                it.direction,
                if it.audited { ", but only audited" } else { "" },
                it.why
            )
        }));
        lines.extend(
            (path.failure.iter()).map(|it| format!("{} ({}): {}", it.cause, it.reason, it.remedy)),
        );
    }
    if explanation.verdict == Verdict::Forward {
        lines.push("every node's programs forward the first packet, so look at the link between the nodes, their firewalls and the MTU".into());
        let later = explanation
            .paths
            .iter()
            .flat_map(|path| &path.hops)
            .map(|hop| &hop.node)
            .take(1);
        for agent in [&explanation.node]
            .into_iter()
            .chain(later)
            .filter_map(|node| cluster.agent(node).ok())
        {
            let problems = within(cluster.patience(), status::of(cluster, agent))
                .await
                .map(|it| it.problems);
            lines.extend(
                problems
                    .into_iter()
                    .flatten()
                    .map(|it| format!("{} reports: {it}", agent.node)),
            );
        }
    }
    lines.extend(explanation.notes);
    lines
}
