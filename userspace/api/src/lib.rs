//! Wire types between the Fairlead agent and its clients.
