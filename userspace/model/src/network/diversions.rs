//! The node's own connections to external frontends meet the programs as they leave a device, but
//! only once the kernel has found a next hop. For an address on the node's link there may be none:
//! the node that announces a load balancer's address does not answer itself. Such ports are routed
//! to the host device instead, one by one, so that the address's other ports are left alone.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use fairlead_abi::{IfIndex, Protocol};
use ipnet::IpNet;

use super::{Inputs, Route};
use crate::address::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diversion {
    pub address: SocketAddr,
    pub protocol: Protocol,
}

impl Inputs<'_> {
    pub(super) fn diversions(&self) -> BTreeSet<Diversion> {
        let families = self.families();
        let lacks_next_hop = |diversion: &Diversion| {
            let ip = diversion.address.ip();
            let family = Family::of(ip);
            let has_default = self
                .host
                .routing
                .defaults
                .iter()
                .any(|&(of, _)| of == family);
            families.contains(&family)
                && self.host.holder_of(ip).is_none()
                && (!has_default || self.host.link_to(ip).is_some())
        };
        let all = self.cluster.external_frontends.values().flatten().copied();
        all.filter(lacks_next_hop).collect()
    }

    /// The routing table that diverted traffic is looked up in.
    pub(super) fn diverted_routes(&self, device: IfIndex) -> HashMap<IpNet, Route> {
        let everything = |family: Family| {
            let route = Route {
                source: self.source(family),
                ..Route::on(device)
            };
            (IpNet::new_assert(family.unspecified(), 0), route)
        };
        self.families().into_iter().map(everything).collect()
    }
}
