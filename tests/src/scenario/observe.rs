//! Turning checks into probes, and probes into what was seen.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;

use super::format::{Check, Difference, Target};
use super::{Cluster, Deployed, Scenario};
use crate::client::attempt;
use crate::host::silence;
use crate::{DataPlane, Family, Outcome, Protocol, patiently};

/// How one new connection fared. Files say `reject`, `drop`, `BACKEND` or `BACKEND from HOST`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "String")]
pub enum Seen {
    Backend {
        name: String,
        /// Whose address it saw, unless the client's.
        source: Option<String>,
    },
    Reject,
    Drop,
    Error(String),
}

impl From<String> for Seen {
    fn from(text: String) -> Self {
        match (text.as_str(), text.split_once(" from ")) {
            ("reject", _) => Self::Reject,
            ("drop", _) => Self::Drop,
            (_, Some((name, source))) => Self::Backend {
                name: name.to_owned(),
                source: Some(source.to_owned()),
            },
            (_, None) => Self::Backend {
                name: text,
                source: None,
            },
        }
    }
}

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backend { name, source: None } => write!(f, "{name}"),
            Self::Backend {
                name,
                source: Some(source),
            } => write!(f, "{name} from {source}"),
            Self::Reject => write!(f, "reject"),
            Self::Drop => write!(f, "drop"),
            Self::Error(error) => write!(f, "error: {error}"),
        }
    }
}

/// Everything that many new connections met.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observation(pub BTreeSet<Seen>);

impl fmt::Display for Observation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<_> = self.0.iter().map(Seen::to_string).collect();
        write!(f, "[{}]", items.join(", "))
    }
}

/// One client, one address and one protocol.
#[derive(Clone, Debug)]
pub struct Probe {
    /// The name of the scenario and of its step.
    pub scenario: String,
    pub from: String,
    pub to: SocketAddr,
    pub protocol: Protocol,
    /// What the file expects of this cluster's data plane.
    pub expected: Option<Observation>,
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {} from {} to {}",
            self.scenario, self.protocol, self.from, self.to
        )
    }
}

impl Cluster {
    /// The probes of one step of a scenario.
    pub fn probes(&self, deployed: &Deployed, scenario: &Scenario, step: usize) -> Vec<Probe> {
        let Some(current) = scenario.step(step) else {
            return Vec::new();
        };
        let name = if step == 0 {
            scenario.name.clone()
        } else {
            format!("{}, then {}", scenario.name, current.name)
        };
        let mut probes = Vec::new();
        for check in &current.checks {
            let variants = self
                .lab()
                .variants()
                .into_iter()
                .filter(|&(family, protocol)| {
                    check.family.is_none_or(|only| only == family)
                        && check.protocol.is_none_or(|only| only == protocol)
                });
            for (family, protocol) in variants {
                for to in self.addresses(deployed, check, family) {
                    probes.extend(check.from.all().iter().map(|from| Probe {
                        scenario: name.clone(),
                        from: from.clone(),
                        to,
                        protocol,
                        expected: self.expected(check, from),
                    }));
                }
            }
        }
        probes
    }

    fn addresses(
        &self,
        Deployed { service, .. }: &Deployed,
        check: &Check,
        family: Family,
    ) -> Vec<SocketAddr> {
        let node = match check.at.as_deref().unwrap_or("node1") {
            "loopback" => family.loopback(),
            "gateway" => self.lab().node(0).gateway(family),
            node => self.host(node).ip(family),
        };
        let node_port = SocketAddr::new(node, service.node_port());
        let (external, balancer) = (
            service.external_ip(family),
            service.load_balancer_ip(family),
        );
        let addresses = check.to.all().iter().flat_map(|target| match target {
            Target::ClusterIp => vec![service.cluster_ip(family)],
            Target::ExternalIp => vec![external],
            Target::LoadBalancerIp => vec![balancer],
            Target::NodePort => vec![node_port],
            Target::External => vec![external, balancer, node_port],
            Target::Outside => vec![self.lab().outside().address(family, external.port())],
        });
        addresses
            .map(|address| SocketAddr::new(address.ip(), check.port.unwrap_or(address.port())))
            .collect()
    }

    fn expected(&self, check: &Check, client: &str) -> Option<Observation> {
        let differs = |difference: &Difference| match self.lab().data_plane() {
            DataPlane::Fairlead => true,
            DataPlane::Proxy(_) => !difference.full_mode_only,
            DataPlane::KubeProxy => false,
        };
        let (items, usual_source) = match &check.fairlead {
            Some(difference) if differs(difference) => (&difference.expect, None),
            _ => (check.expect.as_ref()?, check.source.clone()),
        };
        let items = items.all().iter().cloned().map(|seen| match seen {
            Seen::Backend { name, source } => Seen::Backend {
                name,
                source: source
                    .or(usual_source.clone())
                    .filter(|source| source != client),
            },
            verdict => verdict,
        });
        Some(Observation(items.collect()))
    }

    /// Opens new connections until one goes unanswered, or more are unlikely to show anything new.
    /// Knowing what is `expected` changes only how many are opened and how long each may take.
    pub fn observe(&self, probe: &Probe, expected: Option<&Observation>) -> Observation {
        let answer_due = expected.is_some_and(|expected| !expected.0.contains(&Seen::Drop));
        let mut seen = BTreeSet::new();
        self.host(&probe.from).enter(|| {
            for count in 1.. {
                let limit = if answer_due || count > 1 {
                    patiently(Duration::from_secs(5))
                } else {
                    silence()
                };
                let outcome = attempt(probe.protocol, None, probe.to, limit);
                let answered = matches!(outcome, Outcome::Answered(_));
                seen.insert(self.name_outcome(outcome, &probe.from));
                // One backend too many escapes about one probe in five hundred. A check
                // has four probes at least, and an expected backend gets far longer to show.
                let complete = expected.is_none_or(|expected| seen.is_superset(&expected.0));
                if !answered || count >= (seen.len() + 1) * if complete { 6 } else { 30 } {
                    break;
                }
            }
        });
        Observation(seen)
    }

    fn name_outcome(&self, outcome: Outcome, client: &str) -> Seen {
        match outcome {
            Outcome::Answered(reply) => Seen::Backend {
                source: Some(self.owner(reply.source.ip())).filter(|owner| owner != client),
                name: reply.backend,
            },
            Outcome::Refused => Seen::Reject,
            Outcome::Silent => Seen::Drop,
            Outcome::Failed(error) => Seen::Error(error),
        }
    }
}
