//! A BGP speaker that only announces (RFC 4271), with no I/O and no clock. It dials out, and
//! installs nothing that it receives.

mod config;
mod decode;
mod encode;
pub mod properties;
mod routes;
mod session;
#[cfg(test)]
mod tests;
mod wire;

pub use config::{Community, Config, Peer};
pub use routes::{Announcements, Routes};
pub use session::{Parameters, Session, State};
