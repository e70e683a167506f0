//! `fairlead`: the node agent and its debug commands.

mod arguments;
mod output;
mod service;
mod status;
mod table;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use fairlead_agent::logging::{self, printable};
use fairlead_agent::options::Flags;
use fairlead_api::{Client, Request, Response};

use arguments::{Arguments, Command, Common, ServiceCommand};
use output::Output;

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Agent(flags) => agent(*flags),
        Command::Status(common) => ask(&common, status::show),
        Command::Service { command, common } => ask(&common, |agent, out| match command {
            ServiceCommand::List(scope) => service::list(agent, scope.namespace(), out),
            ServiceCommand::Show { name, namespace } => {
                service::show(agent, &name, namespace.as_deref(), out)
            }
        }),
        Command::LogLevel { verbosity, common } => {
            ask(&common, |agent, out| log_level(agent, verbosity, out))
        }
        Command::Cleanup(cleanup) => cleanup.run().map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        let mut stderr = io::stderr().lock();
        for line in format!("error: {error:#}").lines() {
            let _ = writeln!(stderr, "{}", printable(line));
        }
        ExitCode::FAILURE
    })
}

fn agent(flags: Flags) -> Result<ExitCode> {
    let options = flags.resolve()?;
    logging::init(options.log_format, options.verbosity)?;
    let Err(error) = fairlead_agent::run(options) else {
        return Ok(ExitCode::SUCCESS);
    };
    tracing::error!("{error:#}");
    Ok(ExitCode::FAILURE)
}

/// Runs a command that puts a question to the agent and prints the answer.
fn ask(
    common: &Common,
    command: impl FnOnce(&Client, &mut Output) -> Result<()>,
) -> Result<ExitCode> {
    let agent = Client::new(fairlead_api::socket_path(&common.state_dir));
    let mut stdout = BufWriter::new(io::stdout().lock());
    let outcome = command(&agent, &mut Output::new(common.output, &mut stdout));
    match outcome.and_then(|()| Ok(stdout.flush()?)) {
        Err(error) if !is_closed_pipe(&error) => Err(error),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// The reader, such as `head`, has seen enough.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<io::Error>();
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn log_level(agent: &Client, verbosity: Option<u8>, out: &mut Output) -> Result<()> {
    let Response::LogLevel { verbosity } = agent.call(&Request::LogLevel { verbosity })? else {
        bail!("the agent's answer is no log level");
    };
    out.one(&serde_json::json!({ "verbosity": verbosity }), |text, _| {
        writeln!(text, "{verbosity}")
    })
}
