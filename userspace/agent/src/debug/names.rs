//! Looks up the Kubernetes objects behind addresses, frontends and policy verdicts.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use fairlead_abi::{
    Addr, Address, FrontendKey, NameId, Origin, PolicyVerdict, Port, Protocol, RuleAction,
    RuleListId, Scope, Tuple, V4, V6,
};
use fairlead_api::{Connection, FlowEndpoint, PolicyDecision};
use fairlead_model::objects::{Direction, Name, Node, ObjectKey};
use fairlead_model::policy::Reason;
use ipnet::IpNet;

use super::debugger::Debugger;
use super::labels::protocol_label;

/// What to look up.
#[derive(Default)]
pub struct NameQuery {
    pub addresses: HashSet<IpAddr>,
    pub frontends: HashSet<FrontendKey>,
    verdicts: HashSet<(RuleListId, Origin)>,
    domains: HashSet<NameId>,
}

impl NameQuery {
    pub fn tuple(&mut self, tuple: &Tuple<V6>) {
        self.addresses
            .extend([tuple.source.ip(), tuple.destination.ip()]);
    }

    pub fn verdict(&mut self, verdict: &PolicyVerdict) {
        self.verdicts.insert((verdict.list, verdict.origin));
    }
}

pub struct Names {
    pods: HashMap<IpAddr, ObjectKey>,
    services: HashMap<FrontendKey, ObjectKey>,
    reasons: HashMap<(RuleListId, Origin), Reason>,
    domains: HashMap<NameId, String>,
    nodes: Nodes,
}

/// Nodes by their addresses and pod ranges.
#[derive(Default)]
pub struct Nodes {
    by_range: HashMap<IpNet, Name>,
    prefixes: HashSet<u8>,
    gateways: HashSet<IpAddr>,
}

impl Nodes {
    pub fn of(nodes: &[Arc<Node>]) -> Self {
        let mut index = Self::default();
        for node in nodes {
            index.gateways.extend(node.gateways());
            let addresses = node.addresses.iter().map(|&ip| IpNet::from(ip));
            for range in addresses.chain(node.pod_cidrs.iter().map(IpNet::trunc)) {
                index.prefixes.insert(range.prefix_len());
                index.by_range.insert(range, node.name.clone());
            }
        }
        index
    }

    /// Whether it is one of a node's addresses or gateways, and not a pod's.
    pub fn is_nodes_own(&self, ip: IpAddr) -> bool {
        self.gateways.contains(&ip) || self.by_range.contains_key(&ip.into())
    }

    pub fn node_at(&self, ip: IpAddr) -> Option<&Name> {
        let mut ranges = self
            .prefixes
            .iter()
            .filter_map(|&bits| IpNet::new(ip, bits).ok());
        ranges.find_map(|range| self.by_range.get(&range.trunc()))
    }
}

impl Debugger {
    pub(super) async fn names(&self, wanted: NameQuery) -> Result<Names> {
        let NameQuery {
            addresses,
            frontends,
            verdicts,
            domains,
        } = wanted;
        let from_tables = self.queries.policy_tables(move |tables| {
            let reason = |(list, origin)| {
                let verdict = PolicyVerdict {
                    list,
                    origin,
                    ..PolicyVerdict::default()
                };
                Some(((list, origin), tables.reason(&verdict)?))
            };
            let domain = |id| Some((id, tables.names().name(id)?.to_string()));
            (
                verdicts.into_iter().filter_map(reason).collect(),
                domains.into_iter().filter_map(domain).collect(),
            )
        });
        let from_core = self.queries.core(move |core| {
            let pod = |ip| {
                Some((
                    ip,
                    core.policies()
                        .pod_at(ip)
                        .filter(|it| !it.name.is_empty())?,
                ))
            };
            let owner = |key| Some((key, core.services().owner(&key)?.clone()));
            let pods = addresses.into_iter().filter_map(pod).collect();
            let owners = frontends.into_iter().filter_map(owner).collect();
            (pods, owners, Vec::from_iter(core.store().nodes().cloned()))
        });
        let ((reasons, domains), (pods, services, nodes)) =
            tokio::try_join!(from_tables, from_core)?;
        Ok(Names {
            pods,
            services,
            reasons,
            domains,
            nodes: Nodes::of(&nodes),
        })
    }
}

impl Names {
    pub fn endpoint(&self, address: IpAddr, port: Option<u16>) -> FlowEndpoint {
        FlowEndpoint {
            address,
            port,
            pod: self.pods.get(&address).map(ToString::to_string),
            node: self.nodes.node_at(address).map(ToString::to_string),
            gateway: self.nodes.gateways.contains(&address),
            name: None,
        }
    }

    pub fn domain(&self, id: NameId) -> Option<String> {
        self.domains.get(&id).cloned()
    }

    pub fn endpoint_at(&self, address: SocketAddr) -> FlowEndpoint {
        self.endpoint(address.ip(), Some(address.port()))
    }

    pub fn is_nodes_own(&self, ip: IpAddr) -> bool {
        self.nodes.is_nodes_own(ip)
    }

    pub fn service(&self, frontend: &FrontendKey) -> Option<&ObjectKey> {
        self.services.get(frontend)
    }

    pub fn connection(&self, seen: &ObservedFlow) -> Connection {
        let has_ports = matches!(
            seen.protocol,
            Protocol::TCP | Protocol::UDP | Protocol::SCTP
        );
        let endpoint =
            |ip: Address, port: Port| self.endpoint(ip.ip(), has_ports.then(|| port.number()));
        let ObservedFlow {
            arrived,
            translated,
            ..
        } = seen;
        let backend = seen
            .is_balanced
            .then(|| endpoint(translated.destination, translated.destination_port));
        Connection {
            protocol: protocol_label(seen.protocol),
            source: endpoint(arrived.source, arrived.source_port),
            destination: FlowEndpoint {
                name: self.domain(seen.name),
                ..endpoint(arrived.destination, arrived.destination_port)
            },
            service: (seen.frontends().find_map(|it| self.service(&it))).map(ToString::to_string),
            backend,
            snat: (translated.source != arrived.source).then(|| translated.source.ip()),
            snat_port: (has_ports && translated.source_port != arrived.source_port)
                .then(|| translated.source_port.number()),
        }
    }

    pub fn decision(&self, direction: Direction, verdict: &PolicyVerdict) -> PolicyDecision {
        let allowed = verdict.list == RuleListId::OPEN || verdict.action == RuleAction::ALLOW;
        let reason = self.reasons.get(&(verdict.list, verdict.origin));
        PolicyDecision {
            audited: verdict.audited != 0,
            ..decision(direction, allowed, reason)
        }
    }
}

/// A connection as the programs hold it.
pub struct ObservedFlow {
    pub protocol: Protocol,
    pub arrived: Tuple<V6>,
    pub translated: Tuple<V6>,
    pub frontend: Option<FrontendKey>,
    /// The translated destination is a backend.
    pub is_balanced: bool,
    pub name: NameId,
}

impl ObservedFlow {
    pub fn add_names_to(&self, wanted: &mut NameQuery) {
        wanted.tuple(&self.arrived);
        wanted.tuple(&self.translated);
        wanted.frontends.extend(self.frontends());
        wanted.domains.insert(self.name);
    }

    /// Its frontend or, since a flow does not record that, those that it may have matched.
    pub fn frontends(&self) -> impl Iterator<Item = FrontendKey> {
        let (original, port) = (self.arrived.destination, self.arrived.destination_port);
        let is_unknown = self.is_balanced && self.frontend.is_none();
        let candidates = candidate_frontends(original, port, self.protocol);
        (self.frontend.into_iter()).chain(candidates.filter(move |_| is_unknown))
    }
}

/// The frontends that a connection to this address may have matched, the most specific first.
pub fn candidate_frontends(
    address: Address,
    port: Port,
    protocol: Protocol,
) -> impl Iterator<Item = FrontendKey> {
    let any = match address.ip() {
        IpAddr::V4(_) => Addr::<V4>::UNSPECIFIED.widen(),
        IpAddr::V6(_) => Addr::<V6>::UNSPECIFIED,
    };
    let candidates = [
        (address, Scope::ADDRESS),
        (any, Scope::NODE_PORT),
        (any, Scope::HOST_PORT),
        (address, Scope::REMOTE_HOST_PORT),
        (address, Scope::EXTERNAL_IP),
    ];
    candidates
        .into_iter()
        .map(move |(address, scope)| FrontendKey {
            address,
            port,
            protocol,
            scope,
        })
}

pub fn decision(direction: Direction, allowed: bool, reason: Option<&Reason>) -> PolicyDecision {
    let (policies, rule) = match reason {
        Some(Reason::Rule(rule) | Reason::UnknownPeer(rule) | Reason::DomainName(rule, _)) => {
            let name = format!("{}[{}]", rule.direction, rule.index);
            (std::slice::from_ref(&rule.policy), Some(name))
        }
        Some(Reason::Isolated(policies)) => (&policies[..], None),
        _ => (&[][..], None),
    };
    PolicyDecision {
        direction: direction.to_string(),
        allowed,
        audited: false,
        modelled: false,
        mismatches: Vec::new(),
        policies: policies.iter().map(ToString::to_string).collect(),
        rule,
        why: reason.map_or(
            "rules that have since been replaced".into(),
            ToString::to_string,
        ),
    }
}
