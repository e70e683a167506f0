//! What allocation, L2 and BGP need to know of the cluster, as one value.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::pool::{Announce, Config, Pool, Range};
use crate::address::Family;
use crate::objects::{Endpoint, Name, Node, Service, TrafficPolicy};
use crate::services::Services;
use crate::store::Store;

const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// The nodes that may announce an address.
pub type Eligible = Arc<BTreeSet<Name>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub addresses: BTreeMap<IpAddr, Announced>,
    pub nodes: BTreeMap<Name, Arc<Node>>,
    pub reserved: Reserved,
    pub usage: Vec<PoolUsage>,
    /// Our Services that have no address.
    pub pending: usize,
}

/// An address of a pool that a Service has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Announced {
    pub pool: Name,
    pub by: Announce,
    pub services: Vec<Arc<Service>>,
    pub eligible: Eligible,
    /// Some endpoint of its Services takes new connections.
    pub is_served: bool,
}

/// The parts of pools that are never given out or announced: pod and Service ranges, and the
/// addresses of Nodes, API servers and BGP peers. Each comes with what it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reserved(pub Vec<(Range, String)>);

impl Reserved {
    pub fn find(&self, ip: IpAddr) -> Option<&(Range, String)> {
        self.0.iter().find(|(range, _)| range.contains(ip))
    }

    fn of(config: &Config, store: &Store, service_ranges: &[IpNet]) -> Self {
        let mut reserved = Vec::new();
        let mut add = |net: IpNet, what: &dyn Fn() -> String| {
            if config.pools.iter().any(|pool| pool.overlaps(net.into())) {
                reserved.push((net.into(), what()));
            }
        };
        for &range in service_ranges {
            add(range, &|| format!("the Service range {range}"));
        }
        for &ip in &config.needed_hosts {
            add(ip.into(), &|| format!("the API server or BGP peer {ip}"));
        }
        for node in store.nodes() {
            let name = node.name.escape_debug();
            for &range in &node.pod_cidrs {
                add(range, &|| format!("the pod range {range} of Node {name}"));
            }
            for &ip in &node.addresses {
                add(ip.into(), &|| format!("the address {ip} of Node {name}"));
            }
        }
        Self(reserved)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolUsage {
    pub pool: Name,
    pub family: Family,
    pub used: u64,
    /// It stops at `u64::MAX`.
    pub free: u64,
}

impl View {
    pub fn of(config: &Config, store: &Store, services: &Services, ranges: &[IpNet]) -> Self {
        let mut view = Self {
            nodes: (store.nodes().map(|it| (it.name.clone(), it.clone()))).collect(),
            reserved: Reserved::of(config, store, ranges),
            ..Self::default()
        };
        let included = store.nodes().filter(|node| !is_excluded(node));
        let included = Eligible::new(included.map(|node| node.name.clone()).collect());
        let (mut used, mut sharers) = (BTreeSet::new(), BTreeMap::<_, (_, Vec<_>)>::new());
        for service in store.services() {
            used.extend(service.load_balancer.iter().flat_map(|it| &it.assigned));
            let request = config.request_of(service);
            view.pending += usize::from(request.is_some_and(|it| it.assigned.is_empty()));
            for (ip, pool) in config.addresses_of(service) {
                let (_, sharers) = sharers.entry(ip).or_insert((pool, Vec::new()));
                sharers.push(service.clone());
            }
        }
        used.retain(|&ip| view.reserved.find(ip).is_none());
        sharers.retain(|ip, _| used.contains(ip));
        for (ip, (pool, sharers)) in sharers {
            let endpoints = Endpoints(services, Family::of(ip));
            let announced = Announced {
                pool: pool.name.clone(),
                by: config.announce(pool),
                eligible: endpoints.eligible(&sharers, &included),
                is_served: (sharers.iter()).any(|it| endpoints.of(it).any(takes_connections)),
                services: sharers,
            };
            view.addresses.insert(ip, announced);
        }
        for pool in &config.pools {
            let usage = Family::ALL.map(|family| usage(pool, family, &used, &view.reserved));
            view.usage.extend(usage.into_iter().flatten());
        }
        view
    }
}

fn is_excluded(node: &Node) -> bool {
    node.labels.get(EXCLUSION_LABEL).is_some()
}

fn takes_connections(endpoint: &Endpoint) -> bool {
    endpoint.ready || (endpoint.serving && endpoint.terminating)
}

struct Endpoints<'a>(&'a Services, Family);

impl Endpoints<'_> {
    fn of(&self, service: &Service) -> impl Iterator<Item = &Endpoint> {
        (self.0.slices(&service.key).iter())
            .filter(|slice| slice.family == Some(self.1))
            .flat_map(|slice| &slice.endpoints)
    }

    /// Under `Local`, the nodes with a ready endpoint of every sharer, or else a draining one.
    fn eligible(&self, sharers: &[Arc<Service>], included: &Eligible) -> Eligible {
        let with = |is_usable: fn(&Endpoint) -> bool| {
            let local = sharers.iter();
            let local = local.filter(|it| it.external_policy == TrafficPolicy::Local);
            let nodes = local.map(|service| {
                let usable = self.of(service).filter(|it| is_usable(it));
                let nodes = usable.filter_map(|it| it.topology.node.clone());
                BTreeSet::from_iter(nodes.filter(|node| included.contains(node)))
            });
            nodes.reduce(|all, these| &all & &these)
        };
        match with(|endpoint| endpoint.ready) {
            None => included.clone(),
            Some(nodes) if nodes.is_empty() => with(takes_connections).unwrap_or_default().into(),
            Some(nodes) => nodes.into(),
        }
    }
}

fn usage(
    pool: &Pool,
    family: Family,
    used: &BTreeSet<IpAddr>,
    reserved: &Reserved,
) -> Option<PoolUsage> {
    pool.ranges_of(family).next()?;
    let (mut in_use, mut free) = (0, 0_u128);
    for range in pool.ranges_of(family) {
        let count = used.range(range.first..=range.last).count();
        let overlaps = reserved.0.iter().filter(|(it, _)| it.overlaps(range));
        let overlaps = BTreeSet::from_iter(overlaps.map(|(it, _)| Range {
            first: it.first.max(range.first),
            last: it.last.min(range.last),
        }));
        let left = (overlaps.iter()).fold(range.size(), |left, it| left.saturating_sub(it.size()));
        in_use += count as u64;
        free = free.saturating_add(left.saturating_sub(count as u128));
    }
    Some(PoolUsage {
        pool: pool.name.clone(),
        family,
        used: in_use,
        free: free.try_into().unwrap_or(u64::MAX),
    })
}
