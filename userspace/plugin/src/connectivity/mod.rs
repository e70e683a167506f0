//! `kubectl fairlead connectivity`: starts test pods, tries every kind of path, and removes them.

mod checks;
mod fixture;

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Args;
use fairlead_api::printable;
use fairlead_commands::output::{Output, ignore_closed_pipe, note};
use fairlead_commands::table::Table;

use self::checks::Outcome;
use self::fixture::Fixture;
use crate::cluster::Cluster;

#[derive(Debug, Args)]
pub struct ConnectivityArguments {
    /// A TCP server outside the cluster, for the egress check [default: the API server's own addresses]
    #[arg(long, value_name = "ADDRESS:PORT")]
    egress: Vec<SocketAddr>,
}

pub async fn run(
    cluster: &Cluster,
    arguments: &ConnectivityArguments,
    out: &mut Output<'_>,
) -> Result<ExitCode> {
    // Before anything exists that would have to be removed.
    let interrupted = interruption()?;
    let fixture = Fixture::create(cluster).await?;
    let work = async { checks::run(cluster, &fixture.start().await?, &arguments.egress).await };
    let outcomes = tokio::select! {
        outcomes = work => outcomes,
        () = interrupted => Err(anyhow!("interrupted")),
    };
    let shown = outcomes.and_then(|outcomes| show(&outcomes, out));
    note(&format!("removing the namespace {}", fixture.namespace));
    let removed = fixture.remove().await;
    removed.and(shown)
}

fn show(outcomes: &[Outcome], out: &mut Output<'_>) -> Result<ExitCode> {
    let failures = || outcomes.iter().filter(|it| !it.passed);
    let printed = out.one(&outcomes, |text, _| {
        let mut table = Table::new(text, &["CHECK", "FROM", "TO", "RESULT"]);
        for it in outcomes {
            table.row([
                it.check,
                &it.from,
                &it.to,
                if it.passed { "ok" } else { "failed" },
            ])?;
        }
        table.finish()?;
        for it in failures() {
            writeln!(
                text,
                "\n{}",
                printable(&format!("{}, from {} to {}:", it.check, it.from, it.to))
            )?;
            (it.explanation.iter()).try_for_each(|line| writeln!(text, "  {}", printable(line)))?;
        }
        writeln!(
            text,
            "\n{} of {} checks passed.",
            outcomes.len() - failures().count(),
            outcomes.len()
        )
    });
    ignore_closed_pipe(printed.and_then(|()| out.flush()))?;
    Ok(if failures().count() == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

#[cfg(unix)]
fn interruption() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let kinds = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ];
    let mut signals = kinds
        .map(signal)
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    Ok(async move {
        drop(futures::future::select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))).await)
    })
}

#[cfg(windows)]
fn interruption() -> Result<impl Future<Output = ()>> {
    let mut signal = tokio::signal::windows::ctrl_c()?;
    Ok(async move { signal.recv().await.unwrap_or_default() })
}
