//! `kubectl fairlead`: asks every agent through the API server's `exec`, and joins the answers.
//! So it needs no port or certificate of its own, and RBAC decides who may ask.

mod arguments;
mod bugreport;
mod cluster;
mod connectivity;
mod doctor;
mod exec;
pub mod explain;
mod history;
mod monitor;
mod progress;
mod run;
mod status;

pub use arguments::Arguments;
pub use run::run;
