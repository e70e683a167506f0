//! Reads a ClusterNetworkPolicy, or one of the two kinds that it succeeds.

use fairlead_abi::Protocol;
use serde::Deserialize;
use serde_json::Value;

use super::types::{
    Block, Direction, PodSelector, Policy, PolicyAction, PolicyId, PolicyPeer, PolicyPort,
    PolicyRule, PortName, PortRange, Tier,
};
use super::wire::{Faults, Identity, WireProtocol, entries, parse, protocol};
use crate::objects::labels::Selector;
use crate::objects::wire::List;
use crate::objects::{Kind, Name, ObjectKey};

/// After every priority that can be written.
const LAST: u16 = 1001;

pub(super) fn read(kind: Kind, identity: Identity, spec: &Value) -> Policy {
    let mut faults = Faults::default();
    let consequence = "the policy accepts nothing, and its other rules deny";
    let tier = match kind {
        Kind::AdminNetworkPolicy => Some(Tier::Admin),
        Kind::BaselineAdminNetworkPolicy => Some(Tier::Baseline),
        _ => faults
            .check("spec.tier", consequence, parse(&spec["tier"]))
            .map(WireTier::into),
    };
    let priority = match kind {
        Kind::BaselineAdminNetworkPolicy => Some(LAST),
        _ => faults.check("spec.priority", consequence, parse(&spec["priority"])),
    };
    let subject = parse::<WireSubject>(&spec["subject"]).map(PodSelector::from);
    let subject = faults.check(
        "spec.subject",
        &format!("{consequence} for all pods"),
        subject,
    );
    let is_placed = tier.is_some() && priority.is_some() && subject.is_some();
    let [ingress, egress] = Direction::BOTH.map(|direction| {
        let mut rules = rules(spec, direction, tier, &mut faults);
        if !is_placed {
            rules.iter_mut().for_each(deny_at_most);
        }
        (!rules.is_empty()).then_some(rules)
    });
    Policy {
        id: PolicyId {
            key: ObjectKey::cluster_scoped(identity.name),
            kind,
        },
        uid: identity.uid,
        tier: tier.unwrap_or(Tier::Admin),
        priority: priority.unwrap_or(0),
        subject: subject.unwrap_or_default(),
        ingress,
        egress,
        faults: faults.0,
    }
}

fn deny_at_most(rule: &mut PolicyRule) {
    match rule.action {
        PolicyAction::Accept => rule.peers.clear(),
        PolicyAction::Deny | PolicyAction::Pass => rule.action = PolicyAction::Deny,
    }
}

/// What stands in for a rule that cannot be read.
fn closed(rule: &Value) -> PolicyRule {
    let mut closed = PolicyRule {
        name: rule["name"].as_str().map(Name::from),
        action: parse(&rule["action"]).unwrap_or(PolicyAction::Deny),
        peers: vec![PolicyPeer::Anyone],
        ports: vec![PolicyPort::Range(PortRange::EVERYTHING)],
    };
    deny_at_most(&mut closed);
    closed
}

fn rules(
    spec: &Value,
    direction: Direction,
    tier: Option<Tier>,
    faults: &mut Faults,
) -> Vec<PolicyRule> {
    let field = format!("spec.{direction}");
    let rules = entries(&spec[direction.to_string()]);
    let Some(rules) = faults.check(&field, "it denies everything", rules) else {
        return vec![closed(&Value::Null)];
    };
    Vec::from_iter(rules.iter().enumerate().map(|(index, entry)| {
        let (field, closed) = (format!("{field}[{index}]"), closed(entry));
        let consequence = match closed.action {
            PolicyAction::Accept => "it accepts nothing",
            _ => "it denies everything",
        };
        let mut names = Vec::new();
        let Some(mut rule) = faults.check(&field, consequence, rule(entry, direction, &mut names)) else {
            return closed;
        };
        let is_accept = closed.action == PolicyAction::Accept;
        let has_named_port = (rule.ports.iter()).any(|it| matches!(it, PolicyPort::Named(_)));
        if !names.is_empty() && (!is_accept || tier == Some(Tier::Baseline) || has_named_port) {
            let consequence = if is_accept { "they match nothing" } else { consequence };
            let message = format!(
                "{field}: domainNames need an Accept rule of the Admin tier without named ports, so {consequence}"
            );
            faults.add("DomainNamesUnsupported", message);
            return if is_accept { rule } else { closed };
        }
        let field = format!("an entry of {field}'s domainNames");
        let names = names.iter().filter_map(|name| faults.check(&field, "it matches nothing", name.parse()));
        rule.peers.extend(names.map(PolicyPeer::DomainName));
        rule
    }))
}

/// Its domain names go to `names`, unread.
fn rule(
    entry: &Value,
    direction: Direction,
    names: &mut Vec<String>,
) -> Result<PolicyRule, String> {
    let wire: WireRule = parse(entry)?;
    let given = match (direction, wire.from, wire.to) {
        (Direction::Ingress, Some(peers), None) | (Direction::Egress, None, Some(peers)) => peers,
        _ => Vec::new(),
    };
    if given.is_empty() {
        return Err(format!(
            "it needs peers under `{}`",
            direction.preposition()
        ));
    }
    let mut peers = Vec::new();
    for peer in given {
        match peer {
            WirePeer::Namespaces(it) => {
                peers.push(PolicyPeer::Pods(WireSubject::Namespaces(it).into()))
            }
            WirePeer::Pods(it) => peers.push(PolicyPeer::Pods(WireSubject::Pods(it).into())),
            _ if direction == Direction::Ingress => {
                return Err("only namespaces and pods can be ingress peers".into());
            }
            WirePeer::Nodes(selector) => peers.push(PolicyPeer::Nodes(selector)),
            WirePeer::Networks(cidrs) => {
                for cidr in cidrs {
                    peers.push(PolicyPeer::Block(Block::parse(&cidr, &[])?));
                }
            }
            WirePeer::DomainNames(given) => names.extend(given),
        }
    }
    let ports = match wire.protocols.unwrap_or_default() {
        none if none.is_empty() => vec![PolicyPort::Range(PortRange::EVERYTHING)],
        ports => ports
            .into_iter()
            .map(WirePort::read)
            .collect::<Result<_, _>>()?,
    };
    Ok(PolicyRule {
        name: wire.name,
        action: wire.action,
        peers,
        ports,
    })
}

#[derive(Deserialize)]
enum WireTier {
    Admin,
    Baseline,
}

impl From<WireTier> for Tier {
    fn from(wire: WireTier) -> Self {
        match wire {
            WireTier::Admin => Self::Admin,
            WireTier::Baseline => Self::Baseline,
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum WireSubject {
    Namespaces(Selector),
    Pods(WirePods),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct WirePods {
    namespace_selector: Option<Selector>,
    pod_selector: Selector,
}

impl From<WireSubject> for PodSelector {
    fn from(wire: WireSubject) -> Self {
        match wire {
            WireSubject::Namespaces(namespaces) => Self {
                namespaces,
                ..Self::default()
            },
            WireSubject::Pods(both) => Self {
                namespaces: both.namespace_selector.unwrap_or_default(),
                pods: both.pod_selector,
            },
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WireRule {
    name: Option<Name>,
    action: PolicyAction,
    from: List<WirePeer>,
    to: List<WirePeer>,
    #[serde(alias = "ports")]
    protocols: List<WirePort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum WirePeer {
    Namespaces(Selector),
    Pods(WirePods),
    Nodes(Selector),
    Networks(Vec<String>),
    DomainNames(Vec<String>),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
enum WirePort {
    Tcp(Transport),
    Udp(Transport),
    Sctp(Transport),
    #[serde(alias = "namedPort")]
    DestinationNamedPort(Name),
    /// This and the next are `v1alpha1`.
    PortNumber {
        protocol: Option<WireProtocol>,
        port: u16,
    },
    PortRange {
        protocol: Option<WireProtocol>,
        start: u16,
        end: u16,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Transport {
    destination_port: Option<DestinationPort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum DestinationPort {
    Number(u16),
    Range { start: u16, end: u16 },
}

impl WirePort {
    fn read(self) -> Result<PolicyPort, String> {
        let of = |protocol, transport: Transport| match transport.destination_port {
            None => Ok(PolicyPort::Range(PortRange::all_of(protocol))),
            Some(DestinationPort::Number(port)) => PortRange::checked(protocol, port, port),
            Some(DestinationPort::Range { start, end }) => PortRange::checked(protocol, start, end),
        };
        match self {
            Self::Tcp(transport) => of(Protocol::TCP, transport),
            Self::Udp(transport) => of(Protocol::UDP, transport),
            Self::Sctp(transport) => of(Protocol::SCTP, transport),
            Self::DestinationNamedPort(name) => Ok(PolicyPort::Named(PortName {
                name,
                protocol: Protocol::ANY,
            })),
            Self::PortNumber {
                protocol: wire,
                port,
            } => PortRange::checked(protocol(wire), port, port),
            Self::PortRange {
                protocol: wire,
                start,
                end,
            } => PortRange::checked(protocol(wire), start, end),
        }
    }
}
