//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use fairlead_commands::history::{FlowsArguments, SuggestArguments, TestArguments};
use fairlead_commands::output::Format;
use fairlead_commands::targets::{ExplainArguments, MonitorArguments, Scope};
use jiff::SignedDuration;

use crate::connectivity::ConnectivityArguments;

/// Ask Fairlead's agents about the whole cluster
#[derive(Debug, Parser)]
#[command(
    name = "kubectl-fairlead",
    bin_name = "kubectl fairlead",
    version,
    after_help = "Exit status: 0 done, 1 failed, 2 wrong usage, 3 `policy test` found a connection that would break.

Examples:
  kubectl fairlead status
  kubectl fairlead explain --from pod/shop/cart --to svc/shop/db:5432
  kubectl fairlead flows -n shop --since 1h
  kubectl fairlead flows -o html > flows.html
  kubectl fairlead policy suggest -n shop | kubectl fairlead policy test -f -"
)]
pub struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) access: Access,
    #[command(flatten)]
    pub(crate) scope: Scope,
    /// How to print
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "table"
    )]
    pub(crate) output: Format,
}

#[derive(Debug, Args)]
pub(crate) struct Access {
    /// The kubeconfig file [default: as kubectl finds it]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: the current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// Only these nodes. For `explain`, the node that the connection starts at
    #[arg(long, global = true, value_name = "NAME", value_delimiter = ',')]
    pub node: Vec<String>,
    /// Where Fairlead is installed [default: kube-system, else wherever its pods are]
    #[arg(long, global = true, value_name = "NAME", env = "FAIRLEAD_NAMESPACE")]
    pub agent_namespace: Option<String>,
    /// How long a node may take to begin its answer [default: 15s, and less for `status`]
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    pub request_timeout: Option<Duration>,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    // kubectl takes a bare number for seconds.
    let parsed =
        (text.parse().map(SignedDuration::from_secs)).or_else(|_| text.parse::<SignedDuration>());
    let duration = parsed.ok().and_then(|it| Duration::try_from(it).ok());
    (duration.filter(|it| !it.is_zero() && it.as_secs() <= 3600))
        .ok_or("give a duration up to 1h, such as 30s")
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Show every node's agent in one table, and each distinct problem once
    Status,
    /// Run `fairlead doctor` on every node
    Doctor,
    /// Write every node's `fairlead bugreport` into one archive
    Bugreport {
        /// A file that does not exist yet, or - for standard output [default: fairlead-bugreport-TIME.tar]
        #[arg(short, long)]
        file: Option<PathBuf>,
    },
    /// Follow one connection through the real programs of each node on its way
    Explain(ExplainArguments),
    /// Show new connections and drops on all nodes as they happen, each once
    Monitor(MonitorArguments),
    /// Show who has talked to whom, by workload. `-o html` draws it
    Flows(FlowsArguments),
    /// Try a network policy on the recorded connections, or write one from them
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Start test pods, try every kind of path between them, and remove them
    Connectivity(ConnectivityArguments),
}

#[derive(Debug, Subcommand)]
pub(crate) enum PolicyCommand {
    /// List the recorded connections that applying a file would break or newly admit
    Test(TestArguments),
    /// Write NetworkPolicies that admit a namespace's recorded connections and no others
    Suggest(SuggestArguments),
}
