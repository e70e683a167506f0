//! `flows`, `policy test` and `policy suggest`, from the records of any number of nodes.

mod collected;
mod domains;
mod files;
mod flows;
mod html;
mod merge;
mod selectors;
mod suggest;
mod test;
#[cfg(test)]
mod tests;

pub use collected::{History, Period};
pub use flows::FlowsArguments;
pub use suggest::SuggestArguments;
pub use test::TestArguments;
