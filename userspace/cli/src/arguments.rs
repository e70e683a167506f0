//! The command line.

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Args, Parser, Subcommand};
use fairlead_agent::doctor::Target;
use fairlead_agent::options::{Flags, Mode};
use fairlead_api::{DEFAULT_BPFFS, DEFAULT_CNI_CONF_DIR, DEFAULT_STATE_DIR, DEFAULT_SYSCTL_DIR};
use fairlead_commands::history::{FlowsArguments, SuggestArguments, TestArguments};
use fairlead_commands::output::Format;
use fairlead_commands::targets::{ExplainArguments, MonitorArguments, Scope, Selection};

use crate::connectivity::Probe;

/// An eBPF data plane for Kubernetes: the node agent and its debug commands
#[derive(Debug, Parser)]
#[command(
    name = "fairlead",
    version,
    after_help = "Exit status: 0 done, 1 failed, 2 wrong usage, 3 `policy test` found a connection that would break.

Examples:
  fairlead agent --kubeconfig /etc/kubernetes/kubelet.conf
  fairlead status
  fairlead explain --from pod/shop/cart --to svc/shop/db:5432
  fairlead monitor --verdict drop,reject"
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run the node agent in the foreground
    #[command(after_help = "Every flag is also read from the environment: \
--node-name from FAIRLEAD_NODE_NAME, and so on.

Examples:
  fairlead agent --api-server https://192.0.2.1:6443
  fairlead agent --mode proxy --config /var/lib/kube-proxy/config.conf
  fairlead agent --manifests ./cluster --node-name node-1")]
    Agent(Box<Flags>),
    /// Show the agent's sync state, attachments, map fill and counters
    #[command(after_help = "Examples:
  fairlead status
  fairlead status -o json | jq .counters.xdp_forwarded")]
    Status(Common),
    /// Show what happens to one connection and why, by running the real programs
    #[command(after_help = "The exit status is 0 whatever the verdict.

Examples:
  fairlead explain --from pod/shop/cart --to svc/shop/db:5432
  fairlead explain --from node --to svc/kube-system/kube-dns:53 --protocol udp
  fairlead explain --from 198.51.100.7 --to 192.0.2.10:30080 -o json | jq .verdict")]
    Explain {
        #[command(flatten)]
        request: ExplainArguments,
        #[command(flatten)]
        common: Common,
    },
    /// Show new flows and drops as they happen
    #[command(after_help = "Examples:
  fairlead monitor --verdict drop,reject
  fairlead monitor -n shop --service db -o wide
  fairlead monitor --port 53 --count 10 -o json")]
    Monitor {
        #[command(flatten)]
        watch: MonitorArguments,
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        common: Common,
    },
    /// Show the connections that this node has seen, summed by workload
    #[command(after_help = "Examples:
  fairlead flows --since 1h
  fairlead flows -n shop --verdict drop,reject -o wide")]
    Flows {
        #[command(flatten)]
        flows: FlowsArguments,
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        common: Common,
    },
    /// Show Services as this node serves them
    #[command(visible_alias = "svc", alias = "services")]
    Service {
        #[command(subcommand)]
        command: ServiceCommand,
        #[command(flatten)]
        common: Common,
    },
    /// Show this node's pods and the policies that select them
    #[command(
        alias = "pods",
        after_help = "Examples:
  fairlead pod list
  fairlead pod list -n shop -o wide"
    )]
    Pod {
        #[command(subcommand)]
        command: ListCommand,
        #[command(flatten)]
        common: Common,
    },
    /// List network policies, try one on the recorded connections, or write one from them
    #[command(
        alias = "policies",
        after_help = "Examples:
  fairlead policy list
  fairlead policy test -f policies.yaml
  fairlead policy suggest -n shop"
    )]
    Policy {
        #[command(subcommand)]
        command: PolicyCommand,
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        common: Common,
    },
    /// Show the flow table
    #[command(
        visible_alias = "ct",
        after_help = "Examples:
  fairlead conntrack list --pod shop/cart
  fairlead conntrack list --port 53 -o wide"
    )]
    Conntrack {
        #[command(subcommand)]
        command: ConntrackCommand,
        #[command(flatten)]
        common: Common,
    },
    /// Show the attached programs; needs no agent
    #[command(after_help = "Examples:
  fairlead prog list -o wide")]
    Prog {
        #[command(subcommand)]
        command: ProgCommand,
        #[command(flatten)]
        common: Common,
    },
    /// Show the pinned maps, decoded; needs no agent
    #[command(after_help = "Examples:
  fairlead map list
  fairlead map dump frontends -o json")]
    Map {
        #[command(subcommand)]
        command: MapCommand,
        #[command(flatten)]
        common: Common,
    },
    /// Check whether this node can run Fairlead, and say what to change
    #[command(
        after_help = "The exit status is 1 if a check fails; warnings do not count.

Examples:
  fairlead doctor
  fairlead doctor --mode proxy --kubeconfig /etc/kubernetes/kubelet.conf"
    )]
    Doctor(Doctor),
    /// Write what the other commands show into one archive, without secrets
    #[command(after_help = "Examples:
  fairlead bugreport
  fairlead bugreport --file - > report.tar")]
    Bugreport {
        /// A file that does not exist yet, or - for standard output [default: fairlead-bugreport-TIME.tar]
        #[arg(short, long)]
        file: Option<PathBuf>,
        #[command(flatten)]
        doctor: Doctor,
    },
    /// Print a shell's completion script
    #[command(after_help = "Examples:
  source <(fairlead completion bash)")]
    Completion { shell: clap_complete::Shell },
    /// Show or change how much the running agent logs
    #[command(after_help = "Examples:
  fairlead log-level
  fairlead log-level 4")]
    LogLevel {
        /// 0 to 2 log info, 3 and 4 debug, 5 trace, 6 and up the libraries too
        verbosity: Option<u8>,
        #[command(flatten)]
        common: Common,
    },
    /// Give this node a new WireGuard key; its traffic with other nodes stops for a few seconds
    #[command(after_help = "Examples:
  fairlead rotate-key")]
    RotateKey(Common),
    /// Remove all that Fairlead put on this node; stop the agent first
    #[command(after_help = "Examples:
  fairlead cleanup
  fairlead cleanup --state-dir /run/fairlead-2 --bpffs /sys/fs/bpf/fairlead-2")]
    Cleanup(Cleanup),
    /// For `kubectl fairlead`: pass one read-only request from standard input to the agent
    #[command(hide = true)]
    Query(Common),
    /// For `kubectl fairlead connectivity`
    #[command(hide = true, subcommand)]
    Probe(Probe),
}

#[derive(Debug, Subcommand)]
pub enum PolicyCommand {
    /// List policies and their rules, in the order of evaluation
    #[command(visible_alias = "ls")]
    List,
    /// List the recorded connections that applying a file would break or newly admit
    Test(TestArguments),
    /// Write NetworkPolicies that admit a namespace's recorded connections and no others
    Suggest(SuggestArguments),
}

#[derive(Debug, Subcommand)]
pub enum ServiceCommand {
    /// List frontends and the backends in use from this node
    #[command(
        visible_alias = "ls",
        after_help = "Examples:
  fairlead service list
  fairlead service list -n kube-system -o wide"
    )]
    List(Scope),
    /// Show what one Service does with each kind of client, and why
    #[command(after_help = "Examples:
  fairlead service show kube-system/kube-dns
  fairlead service show web -n shop -o yaml")]
    Show {
        #[arg(value_name = "[NS/]NAME")]
        name: String,
        /// The namespace of a bare NAME [default: default]
        #[arg(short, long)]
        namespace: Option<String>,
    },
}

#[derive(Debug, Subcommand)]
pub enum ListCommand {
    /// List them, with any difference between the desired state and the kernel
    #[command(visible_alias = "ls")]
    List(Scope),
}

#[derive(Debug, Subcommand)]
pub enum ConntrackCommand {
    /// List live flows, in their clients' direction
    #[command(visible_alias = "ls")]
    List {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        scope: Scope,
    },
}

#[derive(Debug, Subcommand)]
pub enum ProgCommand {
    /// List the program on each hook
    #[command(visible_alias = "ls", alias = "show")]
    List,
}

#[derive(Debug, Subcommand)]
pub enum MapCommand {
    /// List the maps and their fill
    #[command(visible_alias = "ls", alias = "show")]
    List,
    /// Print every key and value of one map
    Dump {
        #[arg(value_parser = PossibleValuesParser::new(fairlead_abi::maps::PINNED))]
        name: String,
    },
}

/// The flags of every debug command.
#[derive(Debug, Args)]
pub struct Common {
    /// The agent's state directory
    #[arg(long, global = true, value_name = "DIR", env = "FAIRLEAD_STATE_DIR",
        default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
    /// Where the agent pins its maps and links
    #[arg(long, global = true, value_name = "DIR", env = "FAIRLEAD_BPFFS",
        default_value = DEFAULT_BPFFS)]
    pub bpffs: PathBuf,
    /// How to print
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "table"
    )]
    pub output: Format,
}

#[derive(Debug, Args)]
pub struct Cleanup {
    #[command(flatten)]
    pub common: Common,
    /// Where the agent put its CNI configuration
    #[arg(long, value_name = "DIR", env = "FAIRLEAD_CNI_CONF_DIR",
        default_value = DEFAULT_CNI_CONF_DIR)]
    pub cni_conf_dir: PathBuf,
    /// A writable mount of /proc/sys/net, for a container whose own is read-only
    #[arg(long, value_name = "DIR", env = "FAIRLEAD_SYSCTL_DIR",
        default_value = DEFAULT_SYSCTL_DIR)]
    pub sysctl_dir: PathBuf,
}

impl Cleanup {
    pub fn run(&self) -> anyhow::Result<()> {
        let Common {
            state_dir, bpffs, ..
        } = &self.common;
        fairlead_agent::node::cleanup(state_dir, bpffs, &self.cni_conf_dir, &self.sysctl_dir)
    }
}

#[derive(Debug, Args)]
pub struct Doctor {
    #[command(flatten)]
    pub common: Common,
    /// The mode to check for, if no agent is running
    #[arg(long, env = "FAIRLEAD_MODE", default_value = "full")]
    mode: Mode,
    /// How to reach the API server [default: ask the agent, else in-cluster]
    #[arg(long, value_name = "FILE", env = "FAIRLEAD_KUBECONFIG")]
    kubeconfig: Option<PathBuf>,
    /// The API server's addresses [default: from the kubeconfig]
    #[arg(
        long,
        value_name = "URLS",
        env = "FAIRLEAD_API_SERVER",
        value_delimiter = ','
    )]
    api_server: Vec<String>,
    /// A writable mount of /proc/sys/net, for a container whose own is read-only
    #[arg(long, value_name = "DIR", env = "FAIRLEAD_SYSCTL_DIR",
        default_value = DEFAULT_SYSCTL_DIR)]
    sysctl_dir: PathBuf,
    /// Where the container runtime looks for CNI configurations
    #[arg(long, value_name = "DIR", env = "FAIRLEAD_CNI_CONF_DIR",
        default_value = DEFAULT_CNI_CONF_DIR)]
    cni_conf_dir: PathBuf,
}

impl Doctor {
    pub fn target(&self) -> Target {
        Target {
            state_dir: self.common.state_dir.clone(),
            bpffs: self.common.bpffs.clone(),
            sysctl_dir: self.sysctl_dir.clone(),
            cni_conf_dir: self.cni_conf_dir.clone(),
            mode: self.mode,
            kubeconfig: self.kubeconfig.clone(),
            api_servers: self.api_server.clone(),
        }
    }
}
