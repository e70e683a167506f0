//! The commands that ask the agent of this node.

use std::io::{self, BufRead, Read, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fairlead_api::{
    Client, ExplainRequest, Filter, FlowInfo, MAX_REQUEST_BYTES, ObjectName, Request, Response,
};
use fairlead_commands::flows::Monitor;
use fairlead_commands::history::{History, SuggestArguments};
use fairlead_commands::output::Output;
use fairlead_commands::targets::MonitorArguments;
use fairlead_commands::{explain, service, status};

/// The first `explain` waits for the kernel to verify the programs, and `flows` for a walk of the
/// flow table.
const LONG_TIMEOUT: Duration = Duration::from_secs(120);

/// The answer's lines of one kind.
macro_rules! answers {
    ($agent:expr, $request:expr, $kind:ident) => {
        ($agent.stream(&$request)?)
            .filter(|it| !matches!(it, Ok(Response::Listening)))
            .map(|response| match response? {
                Response::$kind(it) => Ok(*it),
                _ => bail!("the agent's answer is not what was asked for"),
            })
    };
}

pub fn status(agent: &Client, out: &mut Output) -> Result<()> {
    status::print(&agent.status()?, out)
}

pub fn explain(agent: &Client, request: ExplainRequest, out: &mut Output) -> Result<()> {
    let agent = agent.clone().with_timeout(LONG_TIMEOUT);
    let mut answers = answers!(agent, Request::Explain(request), Explanation);
    explain::print(
        &answers.next().context("the agent's answer is empty")??,
        out,
    )
}

pub fn monitor(
    agent: &Client,
    watch: &MonitorArguments,
    filter: Filter,
    out: &mut Output,
) -> Result<()> {
    let request = Request::Monitor {
        filter,
        verdicts: watch.verdicts.verdict.clone(),
        audited: watch.verdicts.audited,
    };
    let mut monitor = Monitor::new(watch);
    for response in agent.stream(&request)? {
        if monitor.show(response?, out)?.is_break() {
            break;
        }
    }
    Ok(())
}

pub fn services(agent: &Client, namespace: Option<String>, out: &mut Output) -> Result<()> {
    out.list(answers!(
        agent,
        Request::ListServices { namespace },
        Service
    ))
}

pub fn service(
    agent: &Client,
    name: &str,
    namespace: Option<&str>,
    out: &mut Output,
) -> Result<()> {
    let (namespace, name) =
        (name.split_once('/')).unwrap_or((namespace.unwrap_or("default"), name));
    let wanted = ObjectName {
        namespace: namespace.into(),
        name: name.into(),
    };
    let found = answers!(agent, Request::GetService(wanted.clone()), Service).next();
    service::print(
        &found.with_context(|| format!("this node knows no Service {wanted}"))??,
        out,
    )
}

pub fn pods(agent: &Client, namespace: Option<String>, out: &mut Output) -> Result<()> {
    out.list(answers!(agent, Request::ListPods { namespace }, Pod))
}

pub fn policies(agent: &Client, namespace: Option<String>, out: &mut Output) -> Result<()> {
    out.list(answers!(agent, Request::ListPolicies { namespace }, Policy))
}

pub fn open_flows(
    agent: &Client,
    filter: Filter,
) -> Result<impl Iterator<Item = Result<FlowInfo>> + use<>> {
    Ok(answers!(agent, Request::ListFlows(filter), Flow))
}

pub fn history(agent: &Client, request: &Request) -> Result<History> {
    let mut history = History::default();
    for response in agent.clone().with_timeout(LONG_TIMEOUT).stream(request)? {
        history.add(response?)?;
    }
    Ok(history)
}

pub fn suggest(
    agent: &Client,
    arguments: &SuggestArguments,
    namespace: &str,
    out: &mut Output,
) -> Result<ExitCode> {
    let mut found = history(agent, &arguments.request(namespace))?;
    found.workloads = history(agent, &SuggestArguments::second_request(&found))?.workloads;
    SuggestArguments::show(&found, namespace, out)
}

pub fn log_level(agent: &Client, verbosity: Option<u8>, out: &mut Output) -> Result<()> {
    let Response::LogLevel { verbosity } = agent.call(&Request::LogLevel { verbosity })? else {
        bail!("the agent's answer is not a log level");
    };
    out.one(&serde_json::json!({ "verbosity": verbosity }), |text, _| {
        writeln!(text, "{verbosity}")
    })
}

pub fn rotate_key(agent: &Client, out: &mut Output) -> Result<()> {
    let Response::PublicKey(key) = agent.call(&Request::RotateKey)? else {
        bail!("the agent's answer is not a key");
    };
    out.one(&serde_json::json!({ "publicKey": key }), |text, _| {
        writeln!(text, "{key}")
    })
}

/// `fairlead query`: passes one request from standard input to the agent, and its answer back.
pub fn relay(agent: &Client) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let mut send = |response: &Response| {
        let line = serde_json::to_string(response)? + "\n";
        anyhow::Ok(stdout.write_all(line.as_bytes())?)
    };
    // At once, so that the plugin can tell a slow answer from a dead node.
    send(&Response::Listening)?;
    let mut forward = || {
        let mut line = String::new();
        io::stdin()
            .lock()
            .take(MAX_REQUEST_BYTES as u64)
            .read_line(&mut line)?;
        let request: Request = serde_json::from_str(&line).context(concat!(
            "fairlead ",
            env!("CARGO_PKG_VERSION"),
            " does not understand this request"
        ))?;
        ensure!(request.is_read_only(), "this request would change the node");
        if matches!(request, Request::Monitor { .. }) {
            // A container runtime leaves the process running when its client goes, and only closes this.
            std::thread::spawn(|| {
                let _ = io::copy(&mut io::stdin(), &mut io::sink());
                std::process::exit(0)
            });
        }
        let mut responses = agent.clone().with_timeout(LONG_TIMEOUT).stream(&request)?;
        responses.try_for_each(|response| send(&response?))
    };
    let last = forward().map_or_else(
        |error| Response::Failed {
            message: format!("{error:#}"),
        },
        |()| Response::Done,
    );
    send(&last)
}
