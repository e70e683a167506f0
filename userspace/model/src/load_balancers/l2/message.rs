//! What the claim protocol hears and does.

use std::net::IpAddr;

use fairlead_abi::{IfIndex, Mac, NodeTagFlags};
use sha2::{Digest, Sha256};

use super::placement::Attachment;
use crate::objects::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub [u8; 8]);

impl NodeId {
    pub fn of(name: &str) -> Self {
        let digest = Sha256::digest(name);
        Self(std::array::from_fn(|index| digest[index]))
    }
}

/// What a node's frames say about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub node: NodeId,
    pub flags: NodeTagFlags,
}

/// A frame that says where an address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heard {
    pub device: IfIndex,
    pub address: IpAddr,
    pub mac: Mac,
    /// None if it is not from a Fairlead node.
    pub tag: Option<Tag>,
    /// Nobody asked for it. From a node, that shows that its agent runs.
    pub is_announcement: bool,
}

/// Whoever answers for an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub mac: Mac,
    /// None if it is no node of this cluster.
    pub node: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Have the kernel answer for the address, and then tell the link.
    Announce(IpAddr, Attachment, Tag),
    /// Tell only this other holder, whose kernel then stops.
    Challenge(IpAddr, Attachment, Mac, Tag),
    /// Have the kernel stop.
    Release(IpAddr, IfIndex),
    /// Ask this MAC, or else the whole link, who has the address.
    Ask(IpAddr, Attachment, Option<Mac>),
    /// A host that is no node answers for the address.
    Conflict(IpAddr, Mac),
}
