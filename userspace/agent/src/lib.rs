//! The Fairlead node agent.

mod config;
mod documents;
pub mod health;
pub mod http;
pub mod logging;
pub mod metrics;
pub mod options;
pub mod socket;
pub mod source;
pub mod surface;
