//! What a policy of any kind is made of.

use fairlead_abi::Protocol;
use ipnet::IpNet;
use serde::Deserialize;

use super::domain_name::DomainName;
use crate::address::parse_cidr;
use crate::objects::key::{Name, ObjectKey};
use crate::objects::kind::Kind;
use crate::objects::labels::Selector;
use crate::objects::pod::{Namespace, PodAttributes};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyId {
    pub key: ObjectKey,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub id: PolicyId,
    pub uid: Option<Box<str>>,
    pub tier: Tier,
    /// Lower goes first.
    pub priority: u16,
    pub subject: PodSelector,
    /// None if the policy says nothing about this direction.
    pub ingress: Option<Vec<PolicyRule>>,
    pub egress: Option<Vec<PolicyRule>>,
    pub faults: Vec<Fault>,
}

/// In the order of evaluation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    Admin,
    NetworkPolicy,
    Baseline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

/// Matches what one of its peers and one of its ports match, so nothing if either list is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyRule {
    pub name: Option<Name>,
    pub action: PolicyAction,
    pub peers: Vec<PolicyPeer>,
    pub ports: Vec<PolicyPort>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum PolicyAction {
    #[serde(alias = "Allow")]
    Accept,
    Deny,
    /// Leaves the tier.
    Pass,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PolicyPeer {
    Anyone,
    Pods(PodSelector),
    Nodes(Selector),
    Block(Block),
    /// Only in an `Accept` rule of the Admin tier.
    DomainName(DomainName),
}

/// The default matches every pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodSelector {
    pub namespaces: Selector,
    pub pods: Selector,
}

impl PodSelector {
    pub fn matches(&self, pod: &PodAttributes, namespace: &Namespace) -> bool {
        self.pods.matches(&pod.labels) && self.namespaces.matches(&namespace.labels)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Block {
    pub cidr: IpNet,
    pub except: Box<[IpNet]>,
}

impl Block {
    pub fn contains(&self, ip: std::net::IpAddr) -> bool {
        self.cidr.contains(&ip) && !self.except.iter().any(|except| except.contains(&ip))
    }

    pub(super) fn parse(cidr: &str, except: &[String]) -> Result<Self, String> {
        let parse = |text: &str| parse_cidr(text).ok_or_else(|| format!("{text} is not a CIDR"));
        Ok(Self {
            cidr: parse(cidr)?,
            except: except
                .iter()
                .map(|text| parse(text))
                .collect::<Result<_, _>>()?,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PolicyPort {
    Range(PortRange),
    Named(PortName),
}

/// A container port of the destination pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PortName {
    pub name: Name,
    /// `ANY` if the pod's own choice counts.
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortRange {
    pub protocol: Protocol,
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    /// Also the protocols that have no ports.
    pub const EVERYTHING: Self = Self::all_of(Protocol::ANY);

    pub const fn all_of(protocol: Protocol) -> Self {
        Self {
            protocol,
            first: 0,
            last: u16::MAX,
        }
    }

    pub fn contains(&self, protocol: Protocol, port: u16) -> bool {
        self.protocol == Protocol::ANY
            || (self.protocol == protocol && (self.first..=self.last).contains(&port))
    }

    pub(super) fn checked(protocol: Protocol, first: u16, last: u16) -> Result<PolicyPort, String> {
        if first == 0 || last < first {
            return Err(format!("{first} to {last} is not a range of ports"));
        }
        Ok(PolicyPort::Range(Self {
            protocol,
            first,
            last,
        }))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// For an Event.
    pub reason: &'static str,
    /// Says what is enforced instead. The object's own text is escaped.
    pub message: String,
}

impl Policy {
    pub fn rules(&self, direction: Direction) -> Option<&[PolicyRule]> {
        match direction {
            Direction::Ingress => self.ingress.as_deref(),
            Direction::Egress => self.egress.as_deref(),
        }
    }

    /// The pods that its `Deny` rules select as peers.
    pub fn denied_pods(&self, direction: Direction) -> impl Iterator<Item = &PodSelector> {
        let rules = self.rules(direction).into_iter().flatten();
        let denials = rules.filter(|rule| rule.action == PolicyAction::Deny);
        (denials.flat_map(|rule| &rule.peers)).filter_map(|peer| match peer {
            PolicyPeer::Pods(selector) => Some(selector),
            _ => None,
        })
    }

    pub fn denies_pods(&self) -> bool {
        (Direction::BOTH.iter()).any(|&direction| self.denied_pods(direction).next().is_some())
    }
}
