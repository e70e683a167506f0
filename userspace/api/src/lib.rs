//! Wire types between the Fairlead agent and its clients.
//!
//! A client connects to the agent's socket and sends one [`Request`] as a line of JSON. The agent
//! answers with lines of [`Response`], the last of which is `Done` or `Failed`, and closes.
//! What the responses carry is also the CLI's JSON: add fields, never rename them.

#[cfg(unix)]
mod client;
pub mod cni;
mod doctor;
mod encryption;
mod explain;
mod flow;
mod history;
mod host_stack;
mod load_balancer;
mod message;
mod policy;
mod service;
mod status;
mod text;

use std::path::{Path, PathBuf};

#[cfg(unix)]
pub use client::{Client, ClientError, Responses};
pub use doctor::*;
pub use encryption::EncryptionStatus;
pub use explain::*;
pub use flow::*;
pub use history::*;
pub use host_stack::*;
pub use load_balancer::*;
pub use message::{Request, Response};
pub use policy::*;
pub use service::*;
pub use status::*;
pub use text::printable;

pub const DEFAULT_STATE_DIR: &str = "/var/run/fairlead";
pub const DEFAULT_BPFFS: &str = "/sys/fs/bpf/fairlead";
pub const DEFAULT_SYSCTL_DIR: &str = "/proc/sys/net";
pub const DEFAULT_CNI_CONF_DIR: &str = "/etc/cni/net.d";

/// The longest request line that the agent reads.
pub const MAX_REQUEST_BYTES: usize = 1 << 20;

pub fn socket_path(state_dir: &Path) -> PathBuf {
    state_dir.join("agent.sock")
}
