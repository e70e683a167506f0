//! The Fairlead node agent.
