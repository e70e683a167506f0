//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use fairlead_agent::options::Flags;
use fairlead_api::{DEFAULT_BPFFS, DEFAULT_CNI_CONF_DIR, DEFAULT_STATE_DIR, DEFAULT_SYSCTL_DIR};

use crate::output::Format;

/// An eBPF data plane for Kubernetes: the node agent and its debug commands
#[derive(Debug, Parser)]
#[command(
    name = "fairlead",
    version,
    after_help = "Exit status: 0 done, 1 failed, 2 wrong usage.

Examples:
  fairlead agent --kubeconfig /etc/kubernetes/kubelet.conf
  fairlead status
  fairlead service show kube-system/kube-dns"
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
    /// Show Services as this node serves them
    #[command(visible_alias = "svc", alias = "services")]
    Service {
        #[command(subcommand)]
        command: ServiceCommand,
        #[command(flatten)]
        common: Common,
    },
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
    /// Remove all that Fairlead put on this node; stop the agent first
    #[command(after_help = "Examples:
  fairlead cleanup
  fairlead cleanup --state-dir /run/fairlead-2 --bpffs /sys/fs/bpf/fairlead-2")]
    Cleanup(Cleanup),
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

/// Which namespaces a listing covers.
#[derive(Debug, Args)]
pub struct Scope {
    /// Only this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// Every namespace, which is the default
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

impl Scope {
    /// As in kubectl, `-A` beats `-n`.
    pub fn namespace(self) -> Option<String> {
        self.namespace.filter(|_| !self.all_namespaces)
    }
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
