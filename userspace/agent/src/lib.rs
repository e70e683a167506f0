//! The Fairlead node agent.

pub mod source;
