//! What one Service should look like in this node's kernel.

use std::collections::{BTreeMap, HashSet};
use std::hash::Hasher;
use std::net::SocketAddr;
use std::sync::Arc;

use fairlead_abi::{MemberFlags, Protocol, ServicePortId};
use ipnet::IpNet;
use siphasher::sip::SipHasher13;

use super::claims::{Addresses, FrontendKind, Target, Warning};
use super::index::Services;
use super::matrix::{Matrix, Verdict, Verdicts};
use super::quota;
use super::selection::{List, Selection, candidates, select};
use crate::address::Family;
use crate::network::ExternalPort;
use crate::objects::{
    Algorithm, EndpointSlice, Forwarding, ObjectKey, Service, ServicePort, TrafficPolicy,
};

const MAX_WARNINGS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub service: Arc<Service>,
    /// Each port in each family, and after each family's ports its catch-all.
    pub ports: Vec<PortPlan>,
    pub health_check: Option<HealthCheck>,
    pub algorithm: Algorithm,
    pub forwarding: Forwarding,
    /// The first few frontends that the Service asks for and does not get.
    pub warnings: Vec<Warning>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortPlan {
    pub id: ServicePortId,
    pub family: Family,
    /// `None` for the catch-all, which rejects whatever else is sent to the ClusterIP or to an
    /// address from our pools.
    pub port: Option<ServicePort>,
    pub selection: Selection,
    pub algorithm: Algorithm,
    pub frontends: Vec<FrontendPlan>,
    pub affinity_seconds: u32,
    /// The backends that may keep their UDP flows and session affinity, and the lists they are in.
    pub members: BTreeMap<SocketAddr, MemberFlags>,
    /// Who may connect to the `restricted` frontends.
    pub source_ranges: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrontendPlan {
    pub target: Target,
    pub verdicts: Verdicts,
    pub restricted: bool,
    /// Backends on other nodes answer outside clients themselves.
    pub direct_return: bool,
    /// This node's pods get no SNAT if their backend is another pod, whatever `verdicts` says.
    pub keeps_pod_source: bool,
    /// Drops connections from other nodes and their pods, which could otherwise evade a `Deny`.
    pub refuses_detours: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub port: u16,
    /// The distinct ready addresses on this node, for each of the Service's families.
    pub local_endpoints: Vec<(Family, usize)>,
}

impl Plan {
    /// Its ports on external and load-balancer IPs. A narrowed IP is listed without a port, because
    /// the node's own connections to it are not translated.
    pub fn external_frontends(&self) -> Vec<ExternalPort> {
        let frontends = self.ports.iter().flat_map(|port| &port.frontends);
        let external = frontends.filter_map(|FrontendPlan { target, .. }| match target.kind {
            FrontendKind::ClusterIp | FrontendKind::NodePort => None,
            _ if target.is_narrowed => Some(ExternalPort::address_only(target.address.ip())),
            _ => Some(ExternalPort {
                address: target.address,
                protocol: target.protocol,
            }),
        });
        external.collect()
    }

    fn warn(&mut self, warning: Warning) {
        if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

impl PortPlan {
    pub fn uses(&self, list: List) -> bool {
        self.frontends.iter().any(|it| it.verdicts.uses(list))
    }

    fn find_members(&self) -> BTreeMap<SocketAddr, MemberFlags> {
        let mut members = BTreeMap::new();
        let is_udp = matches!(&self.port, Some(port) if port.protocol == Protocol::UDP);
        if is_udp {
            let serving = self.selection.serving.iter();
            members.extend(serving.map(|&backend| (backend, MemberFlags::NONE)));
        } else if self.affinity_seconds == 0 {
            return members;
        }
        let lists = [
            (List::Cluster, MemberFlags::CLUSTER_LIST),
            (List::Local, MemberFlags::LOCAL_LIST),
        ];
        for (list, flag) in lists.into_iter().filter(|&(list, _)| self.uses(list)) {
            for &backend in self.selection.list(list) {
                let flags = members.entry(backend).or_default();
                *flags = *flags | flag;
            }
        }
        members
    }
}

impl Services {
    /// `None` if there is no such Service.
    pub fn plan(&self, key: &ObjectKey) -> Option<Plan> {
        let entry = self.entries.get(key)?;
        Some(self.plan_service(entry.service.as_ref()?, &entry.slices))
    }

    fn plan_service(&self, service: &Arc<Service>, slices: &[Arc<EndpointSlice>]) -> Plan {
        let addresses = Addresses::of(service, &self.config);
        let mut plan = Plan {
            service: service.clone(),
            ports: Vec::new(),
            health_check: self.health_check(service, slices),
            algorithm: self.algorithm(service),
            forwarding: self.forwarding(service),
            warnings: (addresses.refused.iter().take(MAX_WARNINGS).cloned()).collect(),
        };
        if service.forwarding.is_some_and(|it| it != plan.forwarding) {
            plan.warn(Warning::NoDirectReturn);
        }
        let is_cluster_address = |ip| self.ranges.contains(ip);
        if addresses.narrowed().any(|ip| !is_cluster_address(ip)) {
            plan.warn(Warning::ExternalIpsNarrowed);
        }
        for ip in addresses.narrowed().filter(|&ip| is_cluster_address(ip)) {
            plan.warn(Warning::InClusterRange(ip));
        }
        let mut asked = HashSet::new();
        for &cluster_ip in &service.cluster_ips {
            let family = Family::of(cluster_ip);
            let source_ranges = self.source_ranges(family, &mut plan);
            for port in &service.ports {
                let targets = (addresses.targets(port, family))
                    .filter(|target| asked.insert(target.key()) && self.wins(target, &mut plan))
                    .filter(|target| {
                        !(target.is_narrowed && is_cluster_address(target.address.ip()))
                    })
                    .collect();
                let selection = self.selection(slices, port, family, &mut plan);
                let port =
                    self.plan_port(service, port, family, selection, targets, &source_ranges);
                plan.ports.push(port);
            }
            let own = Some(Target::catch_all(cluster_ip)).filter(|it| self.wins(it, &mut plan));
            let targets = own.into_iter().chain(self.pool_catch_alls(service, family));
            plan.ports.extend(catch_all(&service.key, family, targets));
        }
        plan
    }

    /// Of the Services that share an address, the oldest has its catch-all.
    fn pool_catch_alls(&self, service: &Service, family: Family) -> impl Iterator<Item = Target> {
        Target::pool_catch_alls(service, &self.config).filter(move |target| {
            let ip = target.address.ip();
            Family::of(ip) == family
                && self.claims.winner(target) == Some(&service.key)
                && !(self.nodes_in_pools.contains(&ip) || self.ranges.contains(ip))
                && !service.cluster_ips.contains(&ip)
                && !self.config.load_balancers.needed_hosts.contains(&ip)
        })
    }

    fn algorithm(&self, service: &Service) -> Algorithm {
        service.algorithm.unwrap_or(self.config.algorithm)
    }

    fn forwarding(&self, service: &Service) -> Forwarding {
        if self.config.proxy_mode {
            return Forwarding::Snat;
        }
        service.forwarding.unwrap_or(self.config.forwarding)
    }

    fn wins(&self, target: &Target, plan: &mut Plan) -> bool {
        let winner = self.claims.winner(target);
        let Some(winner) = winner.filter(|&winner| *winner != plan.service.key) else {
            return true;
        };
        plan.warn(Warning::Conflict {
            target: *target,
            winner: winner.clone(),
        });
        false
    }

    fn selection(
        &self,
        slices: &[Arc<EndpointSlice>],
        port: &ServicePort,
        family: Family,
        plan: &mut Plan,
    ) -> Selection {
        let node = &*self.config.node_name;
        let candidates = candidates(slices, port, family, node);
        let mut selection = select(&candidates, node, self.local_node.zone.as_deref());
        let has_members = port.protocol == Protocol::UDP || plan.service.affinity_seconds != 0;
        let served = quota::max_backends(port_count(&plan.service), has_members);
        if quota::limit(&mut selection, served) {
            plan.warn(Warning::TooManyBackends { served });
        }
        selection
    }

    fn plan_port(
        &self,
        service: &Service,
        port: &ServicePort,
        family: Family,
        selection: Selection,
        targets: Vec<Target>,
        source_ranges: &[IpNet],
    ) -> PortPlan {
        let matrix = Matrix {
            selection: &selection,
            detects_pods: self.local_node.detects_pods.contains(&family),
            masquerade_all: self.config.masquerade_all,
        };
        let keeps_pod_source = !self.config.proxy_mode && !self.config.masquerade_all;
        let direct_return = self.forwarding(service) == Forwarding::DirectReturn
            && service.external_policy == TrafficPolicy::Cluster;
        let frontends: Vec<_> = (targets.into_iter())
            .map(|target| FrontendPlan {
                target,
                verdicts: match target.kind {
                    FrontendKind::ClusterIp => matrix.cluster_ip(service.internal_policy),
                    _ => matrix.external(service.external_policy, direct_return),
                },
                restricted: target.kind == FrontendKind::LoadBalancer && !source_ranges.is_empty(),
                direct_return: direct_return && target.kind != FrontendKind::ClusterIp,
                keeps_pod_source: keeps_pod_source && target.kind != FrontendKind::ClusterIp,
                refuses_detours: self.denies_pods
                    && (target.is_narrowed || target.kind == FrontendKind::NodePort),
            })
            .collect();
        let source_ranges = match frontends.iter().any(|frontend| frontend.restricted) {
            true => source_ranges.to_vec(),
            false => Vec::new(),
        };
        let mut plan = PortPlan {
            id: port_id(&service.key, &port.name, port.protocol, family),
            family,
            port: Some(port.clone()),
            selection,
            algorithm: self.algorithm(service),
            frontends,
            affinity_seconds: service.affinity_seconds,
            members: BTreeMap::new(),
            source_ranges,
        };
        plan.members = plan.find_members();
        plan
    }

    /// Empty if every source may connect.
    fn source_ranges(&self, family: Family, plan: &mut Plan) -> Vec<IpNet> {
        let service = &plan.service;
        let mut ranges = service.source_ranges.to_vec();
        ranges.retain(|range| Family::of(range.addr()) == family);
        if ranges.iter().any(|range| range.prefix_len() == 0) {
            return Vec::new();
        }
        // Some balancers assign their address to the node, which then uses it as its source.
        let admits = |ip| ranges.iter().any(|range| range.contains(ip));
        if self.local_node.primary_ips.iter().any(admits) {
            let ips = service.load_balancer_ips.iter().copied();
            ranges.extend(ips.filter(|&ip| Family::of(ip) == family).map(IpNet::from));
        }
        ranges.sort_unstable();
        ranges.dedup();
        let served = quota::max_source_ranges(port_count(service));
        if ranges.len() > served {
            ranges.truncate(served);
            plan.warn(Warning::TooManySourceRanges { served });
        }
        ranges
    }

    fn health_check(
        &self,
        service: &Service,
        slices: &[Arc<EndpointSlice>],
    ) -> Option<HealthCheck> {
        let port = service.health_check_port?;
        let ready_here: HashSet<_> = (slices.iter())
            .filter(|slice| !slice.ports.is_empty())
            .flat_map(|slice| &slice.endpoints)
            .filter(|it| it.ready && it.is_on(&self.config.node_name))
            .map(|it| it.address)
            .collect();
        let count = |family| {
            let of_family = ready_here.iter().filter(|&&ip| Family::of(ip) == family);
            (family, of_family.count())
        };
        let families = service.cluster_ips.iter().map(|&ip| Family::of(ip));
        service.not_proxied.is_none().then(|| HealthCheck {
            port,
            local_endpoints: families.map(count).collect(),
        })
    }
}

fn port_count(service: &Service) -> usize {
    service.ports.len() * service.cluster_ips.len()
}

fn catch_all(
    service: &ObjectKey,
    family: Family,
    targets: impl Iterator<Item = Target>,
) -> Option<PortPlan> {
    let frontends = Vec::from_iter(targets.map(|target| FrontendPlan {
        target,
        verdicts: Verdicts::same(Verdict::Reject),
        restricted: false,
        direct_return: false,
        keeps_pod_source: false,
        refuses_detours: false,
    }));
    (!frontends.is_empty()).then(|| PortPlan {
        id: port_id(service, "", Protocol::ANY, family),
        family,
        port: None,
        selection: Selection::default(),
        algorithm: Algorithm::default(),
        frontends,
        affinity_seconds: 0,
        members: BTreeMap::new(),
        source_ranges: Vec::new(),
    })
}

/// Ids are pinned in the kernel: a change here would end all affinity at an upgrade.
fn port_id(service: &ObjectKey, port: &str, protocol: Protocol, family: Family) -> ServicePortId {
    let mut hasher = SipHasher13::new();
    for part in [&*service.namespace, &*service.name, port, family.label()] {
        hasher.write(part.as_bytes());
        // Never part of UTF-8.
        hasher.write(&[0xff]);
    }
    hasher.write(&[protocol.0]);
    ServicePortId(hasher.finish())
}
