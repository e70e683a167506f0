//! `kubectl fairlead monitor`.

mod joiner;

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use fairlead_api::{Filter, Request, Response, Verdict};
use fairlead_commands::flows::Monitor;
use fairlead_commands::output::{Output, note};
use fairlead_commands::targets::MonitorArguments;
use futures::{Stream, StreamExt, stream};

use self::joiner::Joiner;
use crate::cluster::{Agent, Cluster};
use crate::exec::{Answer, is_refusal};

const TICK: Duration = Duration::from_millis(100);

pub async fn show(
    cluster: &Cluster,
    watch: &MonitorArguments,
    namespace: Option<String>,
    out: &mut Output<'_>,
) -> Result<()> {
    // Each node takes a connection. One that finds no descriptor is named below.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let filter = watch.selection.filter(namespace);
    let request = request(watch, &filter);
    let each = cluster
        .chosen()
        .map(|agent| Box::pin(lines(cluster, agent, &request).map(move |it| (agent, it))));
    let mut all = stream::select_all(each);
    let mut awaited = Vec::from_iter(cluster.chosen().map(|it| &it.node));
    let (mut monitor, mut joiner) = (Monitor::new(watch), Joiner::default());
    let (mut ticks, mut last_error) = (tokio::time::interval(TICK), None);
    loop {
        let line: Option<(&Agent, Result<Response>)> = tokio::select! {
            line = all.next() => match line {
                Some(line) => Some(line),
                None => return Err(last_error.unwrap_or_else(|| anyhow!("no node answers"))),
            },
            _ = ticks.tick() => None,
        };
        let mut shown = Vec::new();
        if let Some((Agent { node, .. }, response)) = line {
            match response {
                Ok(Response::Event(event)) => joiner.add(node, *event, Instant::now()),
                Ok(Response::Listening) => {}
                Ok(other) => shown.push(other),
                Err(error) if is_refusal(&error) => return Err(error),
                Err(error) => {
                    note(&format!("warning: {node} is not shown: {error:#}"));
                    last_error = Some(error);
                }
            }
            if !awaited.is_empty() {
                awaited.retain(|it| *it != node);
                shown.extend(awaited.is_empty().then_some(Response::Listening));
            }
        }
        let due = joiner.take_due(Instant::now()).into_iter().filter(|event| {
            let is_audited = event.policy.iter().any(|it| it.audited);
            watch.verdicts.admits(event.verdict, is_audited) && filter.admits(&event.connection)
        });
        for response in shown
            .into_iter()
            .chain(due.map(|it| Response::Event(Box::new(it))))
        {
            if monitor.show(response, out)? == ControlFlow::Break(()) {
                return Ok(());
            }
        }
    }
}

/// One agent's answer. It ends with an error.
fn lines(
    cluster: &Cluster,
    agent: &Agent,
    request: &Request,
) -> impl Stream<Item = Result<Response>> {
    stream::try_unfold(None, move |answer: Option<Answer>| async move {
        let mut answer = match answer {
            Some(answer) => answer,
            None => cluster.stream(agent, request).await?,
        };
        let response = answer.next().await?.context("its agent has stopped")?;
        Ok(Some((response, Some(answer))))
    })
}

/// Only the first node knows the Service, and only the last the verdict. So each is asked for
/// whatever the other may need, and the whole filter is applied after joining.
fn request(watch: &MonitorArguments, filter: &Filter) -> Request {
    let wanted = &watch.verdicts.verdict;
    let needs_both = filter.service.is_some() || filter.port.is_some();
    let of_service = filter.service.as_ref().and_then(|it| it.split('/').next());
    Request::Monitor {
        filter: Filter {
            namespace: filter.namespace.clone().or(of_service.map(Into::into)),
            pod: filter.pod.clone(),
            ..Filter::default()
        },
        verdicts: if needs_both || wanted.contains(&Verdict::Forward) {
            Vec::new()
        } else {
            wanted.clone()
        },
        audited: watch.verdicts.audited && !needs_both,
    }
}
