//! Learns addresses from DNS answers, into the table of the pod that asked.

mod message;
mod reader;

pub(crate) use self::reader::Payload;
pub use self::reader::{Reader, read};
