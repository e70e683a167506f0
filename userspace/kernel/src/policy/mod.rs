//! The writer of the policy maps: rules, peers and domain names.

mod names;
mod peers;
mod rules;
mod tables;
#[cfg(test)]
mod tests;

pub use names::DomainNames;
pub use tables::PolicyTables;
