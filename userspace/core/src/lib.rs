//! The agent's decisions, as one state machine with no I/O, clock, thread or lock.
//!
//! The driver passes every event to [`Core::handle`], carries out [`Core::take_changes`] until
//! there are none, and sends [`Input::Tick`] no later than [`Core::next_deadline`]. The result of
//! each write comes back as another input.
//!
//! Objects are kept in one `Store`. Services, policy, the network and pods each derive their
//! desired state from it, and each has a `Schedule` that says when its writer runs.

pub mod change;
mod config;
pub mod input;
pub mod ipam;
mod load_balancers;
mod network;
pub mod pod_record;
pub mod pods;
mod policy;
mod schedule;
mod services;
mod state;
#[cfg(test)]
mod tests;

pub use config::Config;
pub use state::{Core, missing_node};
