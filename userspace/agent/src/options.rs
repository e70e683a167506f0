//! The agent's settings: flags, environment and `--config`, resolved and typed.

mod choices;
mod config_file;
mod flags;
mod load_balancers;
mod node_ports;
mod resolve;
mod settings;
#[cfg(test)]
mod tests;
mod values;

pub(crate) use choices::spelling;
pub use choices::{HostStack, LogFormat, Mode, PolicyMode, Routing, TcAttach, Xdp};
pub use flags::Flags;
pub use node_ports::NodePortAddresses;
pub use settings::{ConfigFile, FlowTimeouts, Options};
