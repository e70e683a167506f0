//! Every map key, value and event that Fairlead's programs and agent share.
//!
//! These layouts are pinned in the kernel and outlive the agent. Changing one means raising
//! [`FORMAT_VERSION`] and shipping a migration. Adding a map, a flag or a counter does not.
//!
//! Values that come back from a map may hold any bits, so there are no Rust enums in them.

#![no_std]

mod address;
pub mod bench_floor;
mod counter;
mod dns;
mod event;
mod flow;
pub mod flow_table;
mod fragment;
mod generation;
mod history;
pub mod maps;
mod newtype;
mod next_hop;
mod node;
mod policy;
pub mod prerouting;
pub mod probe;
mod responder;
mod service;
mod socket_query;

pub use address::{Addr, Address, Mac, Port, Protocol, V4, V6};
pub use counter::{Counter, DropReason};
pub use dns::{
    DNS_PORT, DnsKey, DnsKind, DnsSettings, DnsValue, Learned, LearnedName, MAX_TTL, MapId, NameId,
    NameIds, ResolverFlags, WireName,
};
pub use event::{Event, EventFlags};
pub use flow::{
    Direction, Exit, Flow, FlowFlags, FlowKey, FlowState, FlowStatus, Half, Path, ProtocolState,
    Side, StatusFlags, Tick, Timeouts, Tuple,
};
pub use flow_table::{Bucket, FlowTableHeader};
pub use fragment::{Fragment, FragmentKey, PARKED_BYTES, ParkedFragment, ParkedKey};
pub use generation::{Generation, Subject};
pub use history::{HistoryCount, HistoryEpoch, HistoryFlags, HistoryKey};
pub use next_hop::{NEXT_HOP_SLOTS, NextHop, NextHopId};
pub use node::{
    DIRECT_RETURN_VNI, Device, DeviceFlags, FamilyAddresses, HANDLED_MARK, IfIndex,
    LOOPBACK_SOURCE, Local, LocalFlags, MASQUERADE_MARK, PodKey, RangeFlags, RangeKey, RouteSource,
    RuleListId, Settings, SettingsFlags, Uplink,
};
pub use policy::{
    Origin, Peer, PeerKey, PeerSetId, PolicyVerdict, Revision, Rule, RuleAction, RuleFlags, RuleKey,
};
pub use responder::{NodeTag, NodeTagFlags, Responder, ResponderKey};
pub use service::{
    Action, Affinity, AffinityKey, Backend, BackendKey, BackendSetId, Choice, ChoiceFlags, Client,
    FlowEpoch, Frontend, FrontendFlags, FrontendKey, Member, MemberFlags, MemberKey, Scope,
    ServicePortId, SourceRangeKey,
};
pub use socket_query::SocketQuery;

/// The version of the layouts in this crate.
pub const FORMAT_VERSION: u32 = 2;
