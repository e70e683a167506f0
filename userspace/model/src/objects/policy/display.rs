//! Policies in words, with control characters escaped.

use std::fmt::{Display, Formatter, Result};

use fairlead_abi::Protocol;

use super::types::{
    Block, Direction, PodSelector, PolicyId, PolicyPeer, PolicyPort, PortName, PortRange,
};
use crate::objects::wire::protocol_name;

impl Direction {
    /// The field that lists a rule's peers.
    pub const fn preposition(self) -> &'static str {
        match self {
            Self::Ingress => "from",
            Self::Egress => "to",
        }
    }
}

/// The field that lists a policy's rules.
impl Display for Direction {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.write_str(match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        })
    }
}

impl Display for PolicyId {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{} {}", self.kind, self.key)
    }
}

impl Display for PodSelector {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self.pods.is_everything() {
            true => write!(f, "all pods")?,
            false => write!(f, "pods [{}]", self.pods)?,
        }
        match self.namespaces.is_everything() {
            true => write!(f, " in all namespaces"),
            false => write!(f, " in namespaces [{}]", self.namespaces),
        }
    }
}

impl Display for Block {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}", self.cidr)?;
        self.except
            .iter()
            .try_for_each(|except| write!(f, " except {except}"))
    }
}

impl Display for PolicyPeer {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Anyone => write!(f, "anyone"),
            Self::Pods(pods) => pods.fmt(f),
            Self::Nodes(nodes) if nodes.is_everything() => write!(f, "all nodes"),
            Self::Nodes(nodes) => write!(f, "nodes [{nodes}]"),
            Self::Block(block) => block.fmt(f),
            Self::DomainName(name) => name.fmt(f),
        }
    }
}

impl Display for PolicyPort {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::Named(PortName { name, protocol }) => {
                write!(f, "{}/{}", protocol_name(*protocol), name.escape_debug())
            }
        }
    }
}

impl Display for PortRange {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let protocol = protocol_name(self.protocol);
        match (self.first, self.last) {
            _ if self.protocol == Protocol::ANY => write!(f, "any"),
            (0, u16::MAX) => write!(f, "{protocol}"),
            (first, last) if first == last => write!(f, "{protocol}/{first}"),
            (first, last) => write!(f, "{protocol}/{first}-{last}"),
        }
    }
}
