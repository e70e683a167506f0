//! `kubectl fairlead explain`: hands the packet from each node's programs to the next's.

use anyhow::{Context, Result, bail, ensure};
use fairlead_api::{
    ExplainRequest, Explanation, Hop, NextNode, PacketPath, Request, Response, Source, Verdict,
};
use futures::{StreamExt, stream};

use crate::cluster::Cluster;

/// A connection crosses at most three nodes, so more are a loop.
const MAX_HOPS: usize = 4;
const AT_ONCE: usize = 32;

pub(crate) async fn across(cluster: &Cluster, request: ExplainRequest) -> Result<Explanation> {
    ensure!(
        cluster.named.len() < 2,
        "a connection starts at one node: give --node once"
    );
    let first = match cluster.named.first() {
        Some(node) => node.clone(),
        None if request.from == Source::Node => {
            bail!("say which node `--from node` means, with --node")
        }
        None => match cluster.ask_any(&Request::Locate(request.clone())).await? {
            (_, ref answer) if let [Response::Node(node)] = &answer[..] => node.clone(),
            (agent, _) => {
                let mut explanation = from_node(cluster, &agent.node, request).await?;
                let note = format!(
                    "it is taken to enter the cluster at {}: --node chooses another",
                    agent.node
                );
                explanation.notes.push(note);
                return Ok(explanation);
            }
        },
    };
    from_node(cluster, &first, request).await
}

pub(crate) async fn from_node(
    cluster: &Cluster,
    node: &str,
    request: ExplainRequest,
) -> Result<Explanation> {
    let ask = async |node: &str, request| match cluster
        .ask(cluster.agent(node)?, &Request::Explain(request))
        .await?
        .pop()
    {
        Some(Response::Explanation(explanation)) => Ok(*explanation),
        _ => bail!("its answer is not an explanation"),
    };
    follow(&ask, node, request).await
}

/// `ask` has one node run its programs.
pub async fn follow(
    ask: &impl AsyncFn(&str, ExplainRequest) -> Result<Explanation>,
    node: &str,
    request: ExplainRequest,
) -> Result<Explanation> {
    let request = ExplainRequest {
        is_followed: true,
        ..request
    };
    let mut whole = ask(node, request)
        .await
        .with_context(|| format!("on {node}"))?;
    let mut unfinished = std::mem::take(&mut whole.paths);
    for _ in 0..MAX_HOPS {
        let asked = stream::iter(std::mem::take(&mut unfinished)).map(|path| async {
            let answer = match &path.next {
                Some(NextNode { node, request }) => {
                    Some((node.clone(), ask(node, request.clone()).await))
                }
                None => None,
            };
            (path, answer)
        });
        for (path, answer) in asked.buffered(AT_ONCE).collect::<Vec<_>>().await {
            match answer {
                None => whole.paths.push(path),
                Some((_, Ok(rest))) => unfinished.extend(extend(&mut whole, &path, rest)),
                Some((node, Err(error))) => {
                    add_note(&mut whole, format!("{node} was not asked: {error:#}"));
                    whole.paths.push(PacketPath {
                        verdict: Verdict::Unknown,
                        ..path
                    });
                }
            }
        }
    }
    (whole.paths).extend(unfinished.into_iter().map(|path| PacketPath {
        verdict: Verdict::Unknown,
        ..path
    }));
    whole.paths.sort_by_key(PacketPath::backend_address);
    whole.conclude();
    Ok(whole)
}

/// The paths that `start` becomes on the next node.
fn extend(whole: &mut Explanation, start: &PacketPath, rest: Explanation) -> Vec<PacketPath> {
    whole.frontend = whole.frontend.take().or(rest.frontend);
    for note in rest.notes {
        if !whole.notes.contains(&note) {
            add_note(whole, format!("on {}: {note}", rest.node));
        }
    }
    let join = |end: PacketPath| {
        let mut path = start.clone();
        path.policy.extend(end.policy);
        path.hops.push(Hop {
            node: rest.node.clone(),
            snat: end.snat,
            hooks: end.hooks,
            exit: end.exit,
        });
        PacketPath {
            verdict: end.verdict,
            backend: end.backend.or(path.backend),
            failure: end.failure,
            listening: end.listening,
            next: end.next,
            ..path
        }
    };
    rest.paths.into_iter().map(join).collect()
}

fn add_note(whole: &mut Explanation, note: String) {
    if !whole.notes.contains(&note) {
        whole.notes.push(note);
    }
}
