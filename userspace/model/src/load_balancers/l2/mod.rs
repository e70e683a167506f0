//! Decides which node answers ARP and neighbour discovery for each address.
//!
//! The protocol is ARP and neighbour discovery themselves, so it needs no port and no API server.
//! A holder's kernel answers, also while its agent is down. The first standbys send it a unicast
//! request as a heartbeat. If that goes unanswered they ask the whole link, and then claim in order
//! of rank.

mod claim;
mod claims;
mod message;
mod placement;
mod rank;
#[cfg(test)]
mod tests;

pub use claims::Claims;
pub use message::{Action, Heard, Holder, NodeId, Tag};
pub use placement::{Attachment, Target, targets};
pub use rank::rank;
