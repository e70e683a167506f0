//! The Fairlead node agent. `fairlead_core` decides, `driver` runs it, and `writers` change the node.

mod allocator;
mod answer;
mod config;
pub mod debug;
mod disk;
mod dns;
pub mod doctor;
mod driver;
mod encryption;
pub mod health;
mod history;
pub mod http;
mod load_balancers;
pub mod logging;
pub mod metrics;
pub mod node;
mod observer;
pub mod options;
mod pods;
mod queries;
mod run;
mod servers;
mod socket;
pub mod source;
mod threads;
mod writers;

pub use run::run;
