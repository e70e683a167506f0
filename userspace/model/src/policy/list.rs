//! One pod's rules for one direction, as the programs walk them, and why each is there.

use std::fmt;
use std::sync::Arc;

use fairlead_abi::LocalFlags;

use super::sets::SetId;
use crate::objects::{Direction, DomainName, Name, PolicyId, PortRange};

/// The first step that matches decides, or jumps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct RuleList {
    pub steps: Vec<Step>,
    pub reasons: Vec<Reason>,
    /// The policies that it was made from, in the order of evaluation.
    pub policies: Vec<PolicyId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    pub ports: PortRange,
    pub peers: Peers,
    pub then: StepAction,
    /// Its place in `reasons`, to which the peer's `Membership` is added.
    pub reason: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Peers {
    Anyone,
    /// The pod itself, through a Service.
    Itself,
    In(SetId),
    /// The addresses in pod ranges that are not in this set.
    Unknown(SetId),
    /// The addresses that the pod has got for one of these domain names.
    Names(SetId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StepAction {
    Allow,
    Deny,
    /// Reported as a denial, and let through.
    Audit,
    Jump(u32),
}

impl Peers {
    pub const fn set(self) -> Option<SetId> {
        match self {
            Self::In(set) | Self::Unknown(set) | Self::Names(set) => Some(set),
            Self::Anyone | Self::Itself => None,
        }
    }
}

impl RuleList {
    pub fn sets(&self) -> impl Iterator<Item = SetId> {
        self.steps.iter().filter_map(|step| step.peers.set())
    }

    /// The sets that deny or pass. A missing member of one could allow too much.
    pub fn restricting_sets(&self) -> impl Iterator<Item = SetId> {
        self.steps.iter().filter_map(|step| match step.peers {
            Peers::In(set) if step.then != StepAction::Allow => Some(set),
            _ => None,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RuleId {
    pub policy: PolicyId,
    pub direction: Direction,
    /// From 0, as in `spec.ingress[0]`.
    pub index: usize,
    pub name: Option<Name>,
}

/// Why a connection was allowed or denied.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    Rule(RuleId),
    /// The pod got the address for this name of that rule.
    DomainName(RuleId, DomainName),
    /// This rule denies some pods, and it is not yet known whether the peer is one.
    UnknownPeer(RuleId),
    /// These NetworkPolicies select the pod, and none of their rules matched.
    Isolated(Vec<PolicyId>),
    /// NetworkPolicy lets a pod reach itself.
    Itself,
    /// Nothing isolates the pod, and no rule decided.
    NotIsolated,
    /// A policy may select the pod, whose Pod or Namespace object has not been seen.
    AwaitingObject,
    /// The pod's rules are not in the kernel.
    NotProgrammed,
}

impl fmt::Display for RuleId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}[{}]", self.policy, self.direction, self.index)?;
        self.name.iter().try_for_each(|name| write!(f, " {name:?}"))
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(rule) => rule.fmt(f),
            Self::DomainName(rule, name) => write!(f, "{rule}, for {name}"),
            Self::UnknownPeer(rule) => write!(f, "{rule}, as the peer is a pod not yet known"),
            Self::Isolated(policies) => {
                let names = Vec::from_iter(policies.iter().map(|id| id.key.to_string()));
                write!(
                    f,
                    "isolated by NetworkPolicy {}, and no rule matches",
                    names.join(", ")
                )
            }
            Self::Itself => f.write_str("a pod may reach itself"),
            Self::NotIsolated => f.write_str("no policy isolates the pod, and no rule decides"),
            Self::AwaitingObject => {
                f.write_str("a policy may select the pod, whose Pod or Namespace is not yet known")
            }
            Self::NotProgrammed => f.write_str("the pod's rules are not in the kernel"),
        }
    }
}

/// What is in force for one address of a local pod. Without a list, everything is allowed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Enforcement {
    pub ingress: Option<Arc<RuleList>>,
    pub egress: Option<Arc<RuleList>>,
    /// The pod's `AUDIT`, `KEEPS_SOURCE`, `PROTECTED`, `NO_DETOUR` and `DOMAIN_NAMES`.
    pub flags: LocalFlags,
}

impl Enforcement {
    pub fn lists(&self) -> impl Iterator<Item = &Arc<RuleList>> {
        self.ingress.iter().chain(&self.egress)
    }

    /// Whether some or all of what its rules deny is reported and let through.
    pub fn audits(&self) -> bool {
        let mut last_steps = self.lists().filter_map(|list| list.steps.last());
        self.flags.has(LocalFlags::AUDIT) || last_steps.any(|step| step.then == StepAction::Audit)
    }
}
