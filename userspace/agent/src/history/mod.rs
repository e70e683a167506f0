//! The history of connections: the programs count, and the agent names, sums and keeps the counts.

mod dry_run;
mod file;
mod naming;
mod open_flows;
mod recorder;
mod series;
mod table;
#[cfg(test)]
mod tests;

pub use file::FILE;
pub(crate) use recorder::Recorder;
