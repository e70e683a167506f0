//! The Kubernetes objects that Fairlead reads, cut down to the fields that it uses.
//!
//! Each deserializes from the API's JSON or YAML form and applies the API's defaults. An entry
//! that makes no sense, such as a junk address, is left out and described in `skipped`; the
//! rest of the object stands. Only a missing name or a field of the wrong type is an error.

mod balancing;
mod common;
mod node;
mod service;
mod slice;
mod wire;

use std::fmt;
use std::sync::Arc;

use fairlead_abi::Protocol;
use serde::{Deserialize, Deserializer};

pub use balancing::{Algorithm, Forwarding, Keyword};
pub use node::{Node, ServiceCidr};
pub use service::{NotProxied, Service, ServicePort, ServiceType, TrafficPolicy};
pub use slice::{Endpoint, EndpointSlice, Hints, SlicePort};

/// Text from an object. It may hold any characters: escape it before showing it.
pub type Name = Arc<str>;

/// What was left out of an object and why, with the object's own text escaped.
pub type Skipped = Box<[String]>;

/// A port's protocol as the API writes it.
pub const fn protocol_name(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::TCP => "TCP",
        Protocol::UDP => "UDP",
        Protocol::SCTP => "SCTP",
        _ => "any",
    }
}

/// Names an object within its kind. The namespace of a cluster-scoped object is empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey {
    pub namespace: Name,
    pub name: Name,
}

impl ObjectKey {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    pub fn cluster_scoped(name: Name) -> Self {
        Self {
            namespace: Name::default(),
            name,
        }
    }
}

/// `namespace/name`, with control characters escaped.
impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.namespace.is_empty() {
            write!(f, "{}/", self.namespace.escape_debug())?;
        }
        write!(f, "{}", self.name.escape_debug())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Service,
    EndpointSlice,
    Node,
    ServiceCidr,
}

impl Kind {
    pub const ALL: &[Self] = &[
        Self::Service,
        Self::EndpointSlice,
        Self::Node,
        Self::ServiceCidr,
    ];

    /// The kind that a manifest's `apiVersion` and `kind` name, if Fairlead reads it. Any version
    /// of the right group will do.
    pub fn of(api_version: &str, kind: &str) -> Option<Self> {
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        let mut kinds = Self::ALL.iter().copied();
        kinds.find(|known| known.name() == kind && known.group() == group)
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::EndpointSlice => "EndpointSlice",
            Self::Node => "Node",
            Self::ServiceCidr => "ServiceCIDR",
        }
    }

    /// The API group, empty for the core group.
    pub const fn group(self) -> &'static str {
        match self {
            Self::Service | Self::Node => "",
            Self::EndpointSlice => "discovery.k8s.io",
            Self::ServiceCidr => "networking.k8s.io",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    Service(Arc<Service>),
    EndpointSlice(Arc<EndpointSlice>),
    Node(Arc<Node>),
    ServiceCidr(Arc<ServiceCidr>),
}

impl Object {
    /// Reads an object of a known kind. Its own `kind` field is not looked at.
    pub fn decode<'de, D: Deserializer<'de>>(kind: Kind, from: D) -> Result<Self, D::Error> {
        match kind {
            Kind::Service => Deserialize::deserialize(from).map(Self::Service),
            Kind::EndpointSlice => Deserialize::deserialize(from).map(Self::EndpointSlice),
            Kind::Node => Deserialize::deserialize(from).map(Self::Node),
            Kind::ServiceCidr => Deserialize::deserialize(from).map(Self::ServiceCidr),
        }
    }

    pub const fn kind(&self) -> Kind {
        match self {
            Self::Service(_) => Kind::Service,
            Self::EndpointSlice(_) => Kind::EndpointSlice,
            Self::Node(_) => Kind::Node,
            Self::ServiceCidr(_) => Kind::ServiceCidr,
        }
    }

    pub fn key(&self) -> ObjectKey {
        match self {
            Self::Service(service) => service.key.clone(),
            Self::EndpointSlice(slice) => slice.key.clone(),
            Self::Node(node) => ObjectKey::cluster_scoped(node.name.clone()),
            Self::ServiceCidr(range) => ObjectKey::cluster_scoped(range.name.clone()),
        }
    }

    pub fn skipped(&self) -> &[String] {
        match self {
            Self::Service(service) => &service.skipped,
            Self::EndpointSlice(slice) => &slice.skipped,
            Self::Node(node) => &node.skipped,
            Self::ServiceCidr(range) => &range.skipped,
        }
    }
}
