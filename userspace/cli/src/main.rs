//! `fairlead`: the node agent and its debug commands.

mod arguments;
mod bugreport;
mod connectivity;
mod decode;
mod pins;
mod queries;
#[cfg(test)]
mod snapshots;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use fairlead_agent::logging;
use fairlead_agent::options::Flags;
use fairlead_api::{Client, Request};
use fairlead_commands::doctor;
use fairlead_commands::history::TestArguments;
use fairlead_commands::output::{self, Format, Output};

use arguments::{
    Arguments, Command, Common, ConntrackCommand, ListCommand, MapCommand, PolicyCommand,
    ProgCommand, ServiceCommand,
};

fn main() -> ExitCode {
    output::exit_code(run(Arguments::parse().command))
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Agent(flags) => agent(*flags),
        Command::Status(common) => query(&common, queries::status),
        Command::Explain { request, common } => query(&common, |agent, out| {
            queries::explain(agent, request.into(), out)
        }),
        Command::Monitor {
            watch,
            scope,
            common,
        } => query(&common, |agent, out| {
            queries::monitor(
                agent,
                &watch,
                watch.selection.filter(scope.namespace()),
                out,
            )
        }),
        Command::Flows {
            flows,
            scope,
            common,
        } => output::print(common.output, |out| {
            let request = Request::History(flows.request(scope.namespace()));
            let history = queries::history(&client(&common), &request)?;
            flows
                .show(history, scope.namespace(), out)
                .map(|()| ExitCode::SUCCESS)
        }),
        Command::Service { command, common } => query(&common, |agent, out| match command {
            ServiceCommand::List(scope) => queries::services(agent, scope.namespace(), out),
            ServiceCommand::Show { name, namespace } => {
                queries::service(agent, &name, namespace.as_deref(), out)
            }
        }),
        Command::Pod {
            command: ListCommand::List(scope),
            common,
        } => query(&common, |agent, out| {
            queries::pods(agent, scope.namespace(), out)
        }),
        Command::Policy {
            command,
            scope,
            common,
        } => policy(command, scope.namespace(), &common),
        Command::Conntrack {
            command: ConntrackCommand::List { selection, scope },
            common,
        } => query(&common, |agent, out| {
            out.list(queries::open_flows(
                agent,
                selection.filter(scope.namespace()),
            )?)
        }),
        Command::Prog {
            command: ProgCommand::List,
            common,
        } => print(&common, |out| pins::programs(&common.bpffs, out)),
        Command::Map { command, common } => print(&common, |out| match command {
            MapCommand::List => pins::maps(&common.bpffs, out),
            MapCommand::Dump { name } => pins::dump(&common.bpffs, &name, out),
        }),
        Command::Doctor(arguments) => {
            let findings = fairlead_agent::doctor::run_checks(&arguments.target());
            print(&arguments.common, |out| doctor::show(&findings, out))?;
            Ok(doctor::exit_code(&findings))
        }
        Command::Bugreport { file, doctor } => print(&doctor.common, |out| {
            bugreport::write(&doctor.target(), file, out)
        }),
        Command::LogLevel { verbosity, common } => query(&common, |agent, out| {
            queries::log_level(agent, verbosity, out)
        }),
        Command::RotateKey(common) => query(&common, queries::rotate_key),
        Command::Cleanup(cleanup) => cleanup.run().map(|()| ExitCode::SUCCESS),
        Command::Query(common) => queries::relay(&client(&common)).map(|()| ExitCode::SUCCESS),
        Command::Probe(probe) => probe.run().map(|()| ExitCode::SUCCESS),
        Command::Completion { shell } => output::print(Format::Table, |out| {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "fairlead", &mut script);
            out.text(&String::from_utf8(script)?)
                .map(|()| ExitCode::SUCCESS)
        }),
    }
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

fn policy(command: PolicyCommand, namespace: Option<String>, common: &Common) -> Result<ExitCode> {
    common.output.check(false)?;
    let (agent, own) = (&client(common), namespace.as_deref().unwrap_or("default"));
    output::print(common.output, |out| match command {
        PolicyCommand::List => {
            queries::policies(agent, namespace.clone(), out).map(|()| ExitCode::SUCCESS)
        }
        PolicyCommand::Test(test) => {
            TestArguments::show(queries::history(agent, &test.request(own)?)?, out)
        }
        PolicyCommand::Suggest(suggest) => queries::suggest(agent, &suggest, own, out),
    })
}

fn client(common: &Common) -> Client {
    Client::new(fairlead_api::socket_path(&common.state_dir))
}

/// Runs a command that queries the agent and prints the response.
fn query(
    common: &Common,
    command: impl FnOnce(&Client, &mut Output) -> Result<()>,
) -> Result<ExitCode> {
    print(common, |out| command(&client(common), out))
}

fn print(common: &Common, command: impl FnOnce(&mut Output) -> Result<()>) -> Result<ExitCode> {
    common.output.check(false)?;
    output::print(common.output, |out| {
        command(out).map(|()| ExitCode::SUCCESS)
    })
}
