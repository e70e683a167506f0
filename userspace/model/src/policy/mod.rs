//! Compiles network policy into rule lists for this node's pods, and the address sets that they
//! use.
//!
//! Updates are incremental. A remote pod is tested only against selectors that name one of its
//! labels, and a policy recompiles only the local pods that it may select.

mod address_index;
mod blocks;
mod compile;
mod dry_run;
mod layout;
mod list;
mod locals;
mod mismatch;
mod named_ports;
mod policies;
mod quota;
mod released;
mod resolvers;
mod sets;
#[cfg(test)]
mod tests;

pub use blocks::Membership;
pub use compile::MAX_PAIRS;
pub use dry_run::{DryRun, Party, PolicyQuery, Prediction};
pub use list::{Enforcement, Peers, Reason, RuleId, RuleList, Step, StepAction};
pub use locals::LocalPod;
pub use policies::{Changes, Config, Policies};
pub use quota::{MAX_NAMESPACE_PEERS, MAX_NAMESPACE_RULES};
pub use released::{NamedPod, Released};
pub use resolvers::{Dns, DnsConfig, Resolver, Resolvers};
pub use sets::{Definition, MemberChange, SetId, Term};
