//! Runs the command that the arguments name.

use std::process::ExitCode;

use anyhow::{Context, Result};
use fairlead_api::Request;
use fairlead_commands::history::{SuggestArguments, TestArguments};
use fairlead_commands::output::{self, Output};

use crate::arguments::{Arguments, Command, PolicyCommand};
use crate::cluster::Cluster;
use crate::{bugreport, connectivity, doctor, explain, history, monitor, status};

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.context("cannot start")?;
    let draws = matches!(arguments.command, Command::Flows(_));
    arguments.output.check(draws)?;
    output::print(arguments.output, |out| {
        runtime.block_on(dispatch(arguments, out))
    })
}

async fn dispatch(arguments: Arguments, out: &mut Output<'_>) -> Result<ExitCode> {
    let cluster = &Cluster::find(&arguments.access).await?;
    let namespace = arguments.scope.namespace();
    let own_namespace = || {
        namespace
            .as_deref()
            .unwrap_or(cluster.client.default_namespace())
    };
    match arguments.command {
        Command::Status => status::show(cluster, out).await?,
        Command::Doctor => return doctor::show(cluster, out).await,
        Command::Bugreport { file } => bugreport::write(cluster, file).await?,
        Command::Explain(given) => {
            let explanation = explain::across(cluster, given.into()).await?;
            fairlead_commands::explain::print(&explanation, out)?;
        }
        Command::Monitor(watch) => monitor::show(cluster, &watch, namespace, out).await?,
        Command::Flows(flows) => {
            let request = Request::History(flows.request(namespace.clone()));
            flows.show(history::collect(cluster, &request).await?, namespace, out)?;
        }
        Command::Policy(PolicyCommand::Test(test)) => {
            let request = test.request(own_namespace())?;
            return TestArguments::show(history::collect(cluster, &request).await?, out);
        }
        Command::Policy(PolicyCommand::Suggest(suggest)) => {
            let mut found = history::collect(cluster, &suggest.request(own_namespace())).await?;
            for response in cluster
                .ask_any(&SuggestArguments::second_request(&found))
                .await?
                .1
            {
                found.add(response)?;
            }
            return SuggestArguments::show(&found, own_namespace(), out);
        }
        Command::Connectivity(given) => return connectivity::run(cluster, &given, out).await,
    }
    Ok(ExitCode::SUCCESS)
}
