//! Network policy: ordered lists of rules over sets of addresses.

use bytemuck::{Pod, Zeroable};

use crate::newtype::{flags, number, sizes};
use crate::{Address, NameId, Protocol, RuleListId};

number! {
    /// Names a set of addresses.
    PeerSetId(u32) {
        /// No set: every address matches.
        ANYONE = 0,
        /// Never has members.
        NOBODY = u32::MAX,
    }
}

number! {
    /// Numbers the changes to the sets' members. Each pod reads the sets as of its own revision, so that one
    /// write switches its lists and all their members together.
    Revision(u32) {
        NEVER = u32::MAX,
    }
}

number! {
    /// Names, within a list, the policy and rule behind a verdict.
    Origin(u32) {}
}

number! {
    RuleAction(u8) {
        DENY = 0,
        ALLOW = 1,
        /// Go on at `Rule::next`.
        PASS = 2,
    }
}

flags! {
    RuleFlags(u16) {
        /// Matches only a pod that reaches itself, through a Service.
        ONLY_SELF = 0,
        /// Matches, in place of the set, the addresses in pod ranges that are not in it.
        UNKNOWN_PODS = 1,
        /// What this rule allows is reported as a denial.
        AUDIT = 2,
        /// The set holds domain names. The rule matches the addresses that the pod got for them.
        DOMAIN_NAMES = 3,
    }
}

/// A list's rules have the indexes from 0 up. Running off its end denies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct RuleKey {
    pub list: RuleListId,
    pub index: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Rule {
    pub peers: PeerSetId,
    /// The destination ports, inclusive and in host order. Not read with `Protocol::ANY`.
    pub first_port: u16,
    pub last_port: u16,
    pub protocol: Protocol,
    pub action: RuleAction,
    pub flags: RuleFlags,
    pub next: u32,
    pub origin: Origin,
}

/// A key of the peers trie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct PeerKey {
    /// 32 for the set, plus the prefix of the widened address.
    pub prefix_bits: u32,
    pub set: PeerSetId,
    pub address: Address,
}

impl PeerKey {
    /// The `prefix_bits` of one address.
    pub const WHOLE: u32 = 32 + 128;
}

/// The longest prefix decides, so an exception is a longer prefix that is never a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Peer {
    /// A member in the revisions `since..until`.
    pub since: Revision,
    pub until: Revision,
    /// Added to the rule's origin: a merged rule has several.
    pub origin: Origin,
}

/// The result of one pod's rule list for a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PolicyVerdict {
    /// `OPEN` if no list was evaluated.
    pub list: RuleListId,
    pub index: u32,
    pub origin: Origin,
    pub action: RuleAction,
    /// Non-zero if a denial was only reported.
    pub audited: u8,
    /// The domain name that the rule matched, if any.
    pub name: NameId,
}

sizes!(
    RuleKey = 8,
    Rule = 20,
    PeerKey = 24,
    Peer = 12,
    PolicyVerdict = 16
);
