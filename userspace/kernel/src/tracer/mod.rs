//! Traces a test connection through the real programs and the live tables.
//!
//! It runs a second instance of the programs, which reads the pinned configuration and has its own
//! copy of every map that the programs write. So it leaves nothing behind.

pub(crate) mod frame;
mod listener;
mod search;
mod trace;
mod walk;

pub use search::Tracer;
pub use trace::{Connection, Encapsulation, Listener, Outcome, Step, Trace, TraceResult};
