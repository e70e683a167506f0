//! Which frontends a Service may ask for, and who gets one that several ask for.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use fairlead_abi::{FrontendKey, Port, Protocol, Scope};

use super::config::{AllowList, Config};
use crate::address::Family;
use crate::objects::{ObjectKey, Service, ServicePort, protocol_name};

/// The most frontends one Service gets from its external IPs, and from its load-balancer IPs.
/// Addresses times ports would otherwise let one object fill the node's table.
const MAX_EXTERNAL_FRONTENDS: usize = 1 << 15;

/// In order of precedence within one Service: a load-balancer IP that is also an external IP
/// keeps its source ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrontendKind {
    ClusterIp,
    LoadBalancer,
    ExternalIp,
    NodePort,
}

impl FrontendKind {
    pub const fn label(self) -> &'static str {
        match self {
            Self::ClusterIp => "ClusterIP",
            Self::LoadBalancer => "LoadBalancer",
            Self::ExternalIp => "ExternalIP",
            Self::NodePort => "NodePort",
        }
    }
}

/// A frontend: the address, port and protocol that clients connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub kind: FrontendKind,
    /// For a NodePort, the family's unspecified address.
    pub address: SocketAddr,
    pub protocol: Protocol,
    /// An external IP that is on no allow-list. It may be anyone's address, so it is served only in
    /// part.
    pub is_narrowed: bool,
}

impl Target {
    /// Whatever is sent to a ClusterIP and matches none of its ports.
    pub(super) const fn catch_all(cluster_ip: IpAddr) -> Self {
        Self {
            kind: FrontendKind::ClusterIp,
            address: SocketAddr::new(cluster_ip, 0),
            protocol: Protocol::ANY,
            is_narrowed: false,
        }
    }

    /// The same for each address that the Service has from our pools. The stack would route such a
    /// packet back to the network.
    pub(super) fn pool_catch_alls(
        service: &Service,
        config: &Config,
    ) -> impl Iterator<Item = Self> {
        let addresses = config.load_balancers.addresses_of(service);
        addresses.take(Family::ALL.len()).map(|(ip, _)| Self {
            kind: FrontendKind::LoadBalancer,
            ..Self::catch_all(ip)
        })
    }

    pub fn key(&self) -> FrontendKey {
        FrontendKey {
            address: self.address.ip().into(),
            port: Port::new(self.address.port()),
            protocol: self.protocol,
            scope: match self.kind {
                FrontendKind::NodePort => Scope::NODE_PORT,
                _ if self.is_narrowed => Scope::EXTERNAL_IP,
                _ => Scope::ADDRESS,
            },
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, address) = (self.kind.label(), self.address);
        match self.protocol {
            Protocol::ANY => write!(f, "{kind} {}", address.ip()),
            protocol => write!(f, "{kind} {address}/{}", protocol_name(protocol)),
        }
    }
}

/// Why a Service does not get something that it asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Warning {
    Conflict { target: Target, winner: ObjectKey },
    NotAllowed { kind: FrontendKind, ip: IpAddr },
    ExternalIpsOff,
    ExternalIpsNarrowed,
    InClusterRange(IpAddr),
    TooManyBackends { served: usize },
    TooManySourceRanges { served: usize },
    TooManyFrontends { kind: FrontendKind, served: usize },
    NoDirectReturn,
}

impl Warning {
    /// The `reason` of the Event.
    pub const fn reason(&self) -> &'static str {
        match self {
            Self::Conflict { .. } => "FrontendConflict",
            Self::NotAllowed { .. } | Self::ExternalIpsOff | Self::InClusterRange(_) => {
                "AddressNotAllowed"
            }
            Self::ExternalIpsNarrowed => "ExternalIPsNarrowed",
            Self::TooManyBackends { .. } => "TooManyBackends",
            Self::TooManySourceRanges { .. } => "TooManySourceRanges",
            Self::TooManyFrontends { .. } => "TooManyFrontends",
            Self::NoDirectReturn => "DirectReturnUnavailable",
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Conflict { target, winner } => write!(
                f,
                "{target} is not served: Service {winner} holds it. Use another address or port"
            ),
            Self::NotAllowed { kind, ip } => write!(
                f,
                "{} {ip} is not served: it is outside the ranges that this cluster allows",
                kind.label()
            ),
            Self::NoDirectReturn => f.write_str(
                "fairlead.io/forwarding: dsr needs Fairlead as the CNI, so SNAT is used instead",
            ),
            Self::ExternalIpsOff => {
                f.write_str("externalIPs are not served: they are turned off in this cluster")
            }
            Self::ExternalIpsNarrowed => f.write_str(
                "externalIPs are served to packets from the network, but to a node's own pods and \
                 processes only if the address is that node's, and never on a port where the node \
                 listens. To serve them to all, list them in the chart value externalIPCIDRs \
                 (--external-ip-cidrs)",
            ),
            Self::InClusterRange(ip) => write!(
                f,
                "ExternalIP {ip} is not served: it is in a pod or Service range. Use another \
                 address, or list it in the chart value externalIPCIDRs (--external-ip-cidrs)"
            ),
            Self::TooManyBackends { served } => write!(
                f,
                "only {served} endpoints of each port are used: ports times endpoints exceed a \
                 Service's share of a node's tables. Split the Service"
            ),
            Self::TooManySourceRanges { served } => write!(
                f,
                "only {served} loadBalancerSourceRanges of each family are admitted: ports times \
                 ranges exceed a Service's share of a node's table. Merge ranges, or split the \
                 Service"
            ),
            Self::TooManyFrontends { kind, served } => write!(
                f,
                "only {served} {} addresses are served: addresses times ports may not exceed \
                 {MAX_EXTERNAL_FRONTENDS}. Split the Service",
                kind.label()
            ),
        }
    }
}

/// The addresses of a Service that the settings let it use.
pub(super) struct Addresses {
    admitted: Vec<(IpAddr, FrontendKind)>,
    narrows: bool,
    pub refused: Vec<Warning>,
}

impl Addresses {
    pub fn of(service: &Service, config: &Config) -> Self {
        let cluster_ips = service.cluster_ips.iter();
        let mut this = Self {
            admitted: (cluster_ips.map(|&ip| (ip, FrontendKind::ClusterIp))).collect(),
            narrows: matches!(config.external_ips, AllowList::Any),
            refused: Vec::new(),
        };
        let (ips, allowed) = (&service.load_balancer_ips, &config.load_balancer_ips);
        this.admit(service, FrontendKind::LoadBalancer, ips, allowed);
        let (ips, allowed) = (&service.external_ips, &config.external_ips);
        this.admit(service, FrontendKind::ExternalIp, ips, allowed);
        this.admitted.sort_unstable();
        this.admitted.dedup_by_key(|&mut (ip, _)| ip);
        this.admitted.sort_by_key(|&(_, kind)| kind);
        this
    }

    fn admit(&mut self, service: &Service, kind: FrontendKind, ips: &[IpAddr], list: &AllowList) {
        let served = MAX_EXTERNAL_FRONTENDS / service.ports.len().max(1);
        let mut room = served;
        let has_cluster_ip = |ip| {
            let mut cluster_ips = service.cluster_ips.iter();
            cluster_ips.any(|&it| Family::of(it) == Family::of(ip))
        };
        for ip in ips.iter().copied().filter(|&ip| has_cluster_ip(ip)) {
            if kind == FrontendKind::ExternalIp && matches!(list, AllowList::Off) {
                return self.refused.push(Warning::ExternalIpsOff);
            } else if !list.admits(ip) {
                self.refused.push(Warning::NotAllowed { kind, ip });
            } else if room == 0 {
                return self
                    .refused
                    .push(Warning::TooManyFrontends { kind, served });
            } else {
                room -= 1;
                self.admitted.push((ip, kind));
            }
        }
    }

    pub fn narrowed(&self) -> impl Iterator<Item = IpAddr> {
        let admitted = self.admitted.iter();
        let narrowed = admitted.filter(|it| self.narrows && it.1 == FrontendKind::ExternalIp);
        narrowed.map(|&(ip, _)| ip)
    }

    pub fn targets(&self, port: &ServicePort, family: Family) -> impl Iterator<Item = Target> {
        let admitted = self.admitted.iter();
        let addresses = admitted.filter(move |(ip, _)| Family::of(*ip) == family);
        let node_port =
            (port.node_port).map(|number| (family.unspecified(), number, FrontendKind::NodePort));
        (addresses.map(|&(ip, kind)| (ip, port.port, kind)))
            .chain(node_port)
            .map(|(ip, number, kind)| Target {
                kind,
                address: SocketAddr::new(ip, number),
                protocol: port.protocol,
                is_narrowed: self.narrows && kind == FrontendKind::ExternalIp,
            })
    }
}

struct Claim {
    service: Arc<Service>,
    is_cluster_ip: bool,
    is_narrowed: bool,
}

impl Claim {
    /// The lowest wins. A Service of unknown age counts as the youngest.
    fn rank(&self) -> impl Ord {
        let Service { created, key, .. } = &*self.service;
        (
            !self.is_cluster_ip,
            self.is_narrowed,
            created.is_none(),
            created,
            key,
        )
    }
}

/// The Services that ask for each frontend.
#[derive(Default)]
pub(super) struct Claims {
    winners: HashMap<FrontendKey, Claim>,
    /// In order of rank. Few frontends have any.
    losers: HashMap<FrontendKey, Vec<Claim>>,
}

impl Claims {
    pub fn winner(&self, target: &Target) -> Option<&ObjectKey> {
        self.owner(&target.key())
    }

    pub fn owner(&self, frontend: &FrontendKey) -> Option<&ObjectKey> {
        Some(&self.winners.get(&claimed(*frontend))?.service.key)
    }

    /// Adds to `changed` the other Services whose plans this affects.
    pub fn add(
        &mut self,
        service: &Arc<Service>,
        config: &Config,
        changed: &mut BTreeSet<ObjectKey>,
    ) {
        for target in targets(service, config) {
            let claim = Claim {
                service: service.clone(),
                is_cluster_ip: target.kind == FrontendKind::ClusterIp,
                is_narrowed: target.is_narrowed,
            };
            self.edit(&target, |claims| {
                let place = claims.partition_point(|other| other.rank() < claim.rank());
                if place == 0 {
                    changed.extend(claims.iter().map(|loser| loser.service.key.clone()));
                }
                claims.insert(place, claim);
            });
        }
    }

    pub fn remove(
        &mut self,
        service: &Service,
        config: &Config,
        changed: &mut BTreeSet<ObjectKey>,
    ) {
        for target in targets(service, config) {
            let held = self.winner(&target) == Some(&service.key);
            self.edit(&target, |claims| {
                claims.retain(|claim| claim.service.key != service.key);
                if held {
                    changed.extend(claims.iter().map(|loser| loser.service.key.clone()));
                }
            });
        }
    }

    /// `change` gets all claims to the frontend, with the winner first.
    fn edit(&mut self, target: &Target, change: impl FnOnce(&mut Vec<Claim>)) {
        let key = claimed(target.key());
        let mut claims = self.losers.remove(&key).unwrap_or_default();
        claims.splice(..0, self.winners.remove(&key));
        change(&mut claims);
        if !claims.is_empty() {
            self.winners.insert(key, claims.remove(0));
        }
        if !claims.is_empty() {
            self.losers.insert(key, claims);
        }
    }
}

/// A narrowed external IP competes with whatever else has its address and port.
fn claimed(key: FrontendKey) -> FrontendKey {
    match key.scope {
        Scope::EXTERNAL_IP => FrontendKey {
            scope: Scope::ADDRESS,
            ..key
        },
        _ => key,
    }
}

fn targets(service: &Service, config: &Config) -> Vec<Target> {
    let addresses = Addresses::of(service, config);
    let mut targets = Vec::from_iter(Target::pool_catch_alls(service, config));
    for &ip in &service.cluster_ips {
        targets.push(Target::catch_all(ip));
        for port in &service.ports {
            targets.extend(addresses.targets(port, Family::of(ip)));
        }
    }
    targets
}
