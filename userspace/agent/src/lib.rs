//! The Fairlead node agent.

mod allocator;
mod config;
pub mod debug;
pub mod doctor;
mod documents;
pub mod health;
pub mod http;
pub mod logging;
pub mod metrics;
pub mod node;
pub mod options;
mod pods;
pub mod policy;
mod reconcile;
mod run;
pub mod socket;
pub mod source;
pub mod surface;

pub use run::run;
