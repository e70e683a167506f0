//! Whose DNS answers teach `domainNames`.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use fairlead_abi::ResolverFlags;

use crate::objects::{ObjectKey, Service};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resolver {
    Service(ObjectKey),
    Address(IpAddr),
}

#[derive(Clone, Debug, Default)]
pub struct DnsConfig {
    pub resolvers: Vec<Resolver>,
    /// How long past its TTL an address admits new connections.
    pub grace: Duration,
}

/// What the programs need of that.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dns {
    pub resolvers: BTreeMap<IpAddr, ResolverFlags>,
    pub grace: Duration,
}

pub struct Resolvers {
    config: DnsConfig,
    cluster_ips: BTreeMap<ObjectKey, Vec<IpAddr>>,
    taken: Option<Dns>,
}

impl Resolvers {
    pub fn new(config: DnsConfig) -> Self {
        Self {
            config,
            cluster_ips: BTreeMap::new(),
            taken: None,
        }
    }

    /// Returns whether it is a resolver's.
    pub fn service_changed(&mut self, key: &ObjectKey, new: Option<&Service>) -> bool {
        let is_it = |it: &Resolver| matches!(it, Resolver::Service(listed) if listed == key);
        let is_listed = self.config.resolvers.iter().any(is_it);
        if is_listed {
            let ips = new.iter().flat_map(|it| it.cluster_ips.iter().copied());
            self.cluster_ips.insert(key.clone(), ips.collect());
        }
        is_listed
    }

    pub fn current(&self) -> Dns {
        let listed = self.config.resolvers.iter().filter_map(|it| match it {
            Resolver::Address(ip) => Some((*ip, ResolverFlags::NONE)),
            Resolver::Service(_) => None,
        });
        let served = (self.cluster_ips.values().flatten()).map(|&ip| (ip, ResolverFlags::SERVICE));
        Dns {
            resolvers: listed.chain(served).collect(),
            grace: self.config.grace,
        }
    }

    /// None if nothing has changed since the last call.
    pub fn take_change(&mut self) -> Option<Dns> {
        let current = self.current();
        (self.taken.replace(current.clone()).as_ref() != Some(&current)).then_some(current)
    }

    pub fn listed(&self) -> &[Resolver] {
        &self.config.resolvers
    }
}

impl fmt::Display for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(key) => key.fmt(f),
            Self::Address(ip) => ip.fmt(f),
        }
    }
}
