//! `policy suggest`: NetworkPolicies that admit a namespace's recorded connections and no others.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use fairlead_api::{HistoryRequest, Peer, Record, Request, Verdict, printable};
use ipnet::IpNet;
use serde::Serialize;
use serde_json::json;

use super::collected::{History, Period};
use super::domains;
use super::merge::merge;
use super::selectors::{Labels, Workloads};
use crate::output::{Format, Output, ignore_closed_pipe, note};

/// A rule for more outside addresses than this would serve none of the next ones.
const MAX_ADDRESSES: usize = 32;
const DNS_NAMESPACE: &str = "kube-system";

#[derive(Debug, Args)]
pub struct SuggestArguments {
    #[command(flatten)]
    period: Period,
}

impl SuggestArguments {
    pub fn request(&self, namespace: &str) -> Request {
        Request::History(HistoryRequest {
            namespace: Some(namespace.into()),
            ..self.period.request()
        })
    }

    /// For any one agent, once the history is in: a selector must not match a workload that was silent.
    pub fn second_request(history: &History) -> Request {
        let peers = history
            .records
            .iter()
            .flat_map(|it| [&it.source, &it.destination]);
        let namespaces = BTreeSet::from_iter(peers.filter_map(|it| it.namespace.clone()));
        Request::ListWorkloads {
            namespaces: namespaces.into_iter().collect(),
        }
    }

    pub fn show(history: &History, namespace: &str, out: &mut Output) -> Result<ExitCode> {
        let (policies, warnings) = suggest(history, namespace);
        let remarks = [history.basis()]
            .into_iter()
            .chain(warnings.iter().map(|it| format!("Warning: {it}")));
        let remarks = Vec::from_iter(remarks);
        let printed = if out.format == Format::Json {
            let list = json!({"apiVersion": "v1", "kind": "List", "items": policies});
            out.one(&list, |_, _| Ok(()))
        } else {
            let mut text =
                String::from_iter(remarks.iter().map(|it| format!("# {}\n", printable(it))));
            for policy in &policies {
                text += &format!("---\n{}", serde_saphyr::to_string(policy)?);
            }
            out.text(&text)
        };
        ignore_closed_pipe(printed.and_then(|()| out.flush()))?;
        remarks.iter().for_each(|it| note(it));
        Ok(if history.missing.is_empty() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
struct Selector {
    #[serde(skip_serializing_if = "Labels::is_empty")]
    match_labels: Labels,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all_fields = "camelCase", untagged)]
enum RulePeer {
    Pods {
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace_selector: Option<Selector>,
        pod_selector: Selector,
    },
    Block {
        ip_block: Block,
    },
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Block {
    cidr: IpNet,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Port {
    pub port: u16,
    pub protocol: String,
}

#[derive(Serialize)]
struct Rule {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    from: Vec<RulePeer>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    to: Vec<RulePeer>,
    ports: BTreeSet<Port>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Suggested {
    Namespaced(NetworkPolicy),
    Cluster(serde_json::Value),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkPolicy {
    api_version: &'static str,
    kind: &'static str,
    metadata: Metadata,
    spec: Spec,
}

#[derive(Serialize)]
struct Metadata {
    name: String,
    namespace: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    pod_selector: Selector,
    policy_types: [&'static str; 2],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ingress: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    egress: Vec<Rule>,
}

/// The peers of one subject in one direction, by port.
type Admitted = BTreeMap<Port, BTreeSet<RulePeer>>;

#[derive(Default)]
struct Subject {
    name: String,
    ingress: Admitted,
    egress: Admitted,
    domains: BTreeMap<String, BTreeSet<Port>>,
}

struct Suggestion<'a> {
    namespace: &'a str,
    workloads: Workloads,
    subjects: BTreeMap<Selector, Subject>,
    resolvers: Admitted,
    warnings: BTreeSet<String>,
}

pub fn suggest(history: &History, namespace: &str) -> (Vec<Suggested>, BTreeSet<String>) {
    let mut suggestion = Suggestion {
        namespace,
        workloads: Workloads::default(),
        subjects: BTreeMap::new(),
        resolvers: Admitted::new(),
        warnings: BTreeSet::new(),
    };
    let recorded = history
        .records
        .iter()
        .flat_map(|it| [&it.source, &it.destination]);
    (recorded.chain(&history.workloads)).for_each(|peer| suggestion.workloads.add(peer));
    let is_own = |peer: &Peer| peer.namespace.as_deref() == Some(namespace);
    // Ingress rules see the source that the server's node did, which SNAT may have changed.
    for record in history
        .records
        .iter()
        .filter(|it| it.verdict == Verdict::Forward)
    {
        if record.is_delivered && !record.is_from_node && is_own(&record.destination) {
            suggestion.add_ingress(record);
        }
    }
    for record in merge(history.records.iter().cloned()) {
        if record.verdict != Verdict::Forward {
            continue;
        }
        if is_own(&record.source) {
            suggestion.add_egress(&record);
        }
        // The server's node may have lost its own record, as by a reboot.
        if is_own(&record.destination) && !record.is_delivered {
            suggestion.add_undelivered(&record);
        }
    }
    suggestion.finish()
}

impl Suggestion<'_> {
    fn add_ingress(&mut self, record: &Record) {
        if let Some((port, peer)) = self.port(record).zip(self.peer(&record.source)) {
            let subject = self.subject(&record.destination);
            subject.ingress.entry(port).or_default().insert(peer);
        }
    }

    fn add_undelivered(&mut self, record: &Record) {
        if record.snat_node.is_none() && record.source.workload.is_some() {
            return self.add_ingress(record);
        }
        let port = self.port(record);
        let admitted = &self.subject(&record.destination).ingress;
        if port.is_some_and(|port| !admitted.contains_key(&port)) {
            self.warnings.insert(format!(
                "the node of {} has no record of the source that it saw for {}, so no rule admits that.",
                record.destination, record.source
            ));
        }
    }

    fn add_egress(&mut self, record: &Record) {
        let Some((port, peer)) = self.port(record).zip(self.peer(&record.destination)) else {
            return;
        };
        if let Some(name) = &record.destination.name {
            self.warnings.insert(
                "of several domain names with one address, only one is recorded. Check that none is missing.".into(),
            );
            let domains = &mut self.subject(&record.source).domains;
            domains.entry(name.clone()).or_default().insert(port);
            return;
        }
        let is_link_local =
            matches!(record.destination.address, Some(IpAddr::V4(ip)) if ip.is_link_local());
        let is_clusters =
            is_link_local || record.destination.namespace.as_deref() == Some(DNS_NAMESPACE);
        if is_clusters && record.service_port.unwrap_or(port.port) == 53 {
            return self.add_resolver(peer, port.port);
        }
        self.subject(&record.source)
            .egress
            .entry(port)
            .or_default()
            .insert(peer);
    }

    /// A large answer comes by TCP, which may not have happened yet.
    fn add_resolver(&mut self, peer: RulePeer, port: u16) {
        for protocol in ["TCP", "UDP"].map(String::from) {
            let peers = self.resolvers.entry(Port { port, protocol }).or_default();
            peers.insert(peer.clone());
        }
    }

    fn port(&mut self, record: &Record) -> Option<Port> {
        let protocol = record.protocol.clone();
        if record.port.is_none() {
            self.warnings.insert(format!(
                "a NetworkPolicy cannot name the protocol {protocol}, so it is denied from {} to {}.",
                record.source, record.destination
            ));
        }
        Some(Port {
            port: record.port?,
            protocol,
        })
    }

    fn selector(&mut self, peer: &Peer) -> Option<Selector> {
        let (namespace, workload) = (peer.namespace.as_ref()?, peer.workload.as_ref()?);
        let (match_labels, others) = self.workloads.selector(namespace, workload);
        // Pods without a controller that have the same labels are replicas in all but name.
        let is_replica = |other: &&str| {
            other.starts_with("pod/")
                && workload.starts_with("pod/")
                && self.workloads.labels(namespace, other)
                    == self.workloads.labels(namespace, workload)
        };
        let others = Vec::from_iter(
            others
                .into_iter()
                .filter(|it| match_labels.is_empty() || !is_replica(it)),
        );
        if !others.is_empty() || match_labels.is_empty() {
            let others = if others.is_empty() {
                "any later pod".into()
            } else {
                crate::service::joined(&others, 3)
            };
            self.warnings.insert(format!(
                "no label tells {peer} from {others}, so its rules apply to both."
            ));
        }
        Some(Selector { match_labels })
    }

    fn pods(&self, namespace: &str, pod_selector: Selector) -> RulePeer {
        let match_labels = [("kubernetes.io/metadata.name".into(), namespace.into())].into();
        RulePeer::Pods {
            namespace_selector: (namespace != self.namespace).then_some(Selector { match_labels }),
            pod_selector,
        }
    }

    fn peer(&mut self, peer: &Peer) -> Option<RulePeer> {
        if let Some((selector, namespace)) = self.selector(peer).zip(peer.namespace.as_ref()) {
            return Some(self.pods(namespace, selector));
        }
        let address = peer.address?;
        if peer.unnamed {
            self.warnings.insert(format!(
                "{address} was a pod whose name is not known. Replace its ipBlock with a selector."
            ));
        }
        let cidr = if address.is_unspecified() {
            everything(address)
        } else {
            address.into()
        };
        Some(RulePeer::Block {
            ip_block: Block { cidr },
        })
    }

    fn subject(&mut self, peer: &Peer) -> &mut Subject {
        let selector = self.selector(peer).unwrap_or_default();
        self.subjects.entry(selector).or_insert_with(|| Subject {
            name: peer.workload.clone().unwrap_or_default(),
            ..Subject::default()
        })
    }

    fn finish(mut self) -> (Vec<Suggested>, BTreeSet<String>) {
        if !self
            .resolvers
            .values()
            .flatten()
            .any(|it| matches!(it, RulePeer::Pods { .. }))
        {
            let match_labels = [("k8s-app".into(), "kube-dns".into())].into();
            self.add_resolver(self.pods(DNS_NAMESPACE, Selector { match_labels }), 53);
        }
        let everyone = Subject {
            name: "dns-only".into(),
            egress: std::mem::take(&mut self.resolvers),
            ..Subject::default()
        };
        let subjects = [(Selector::default(), everyone)]
            .into_iter()
            .chain(std::mem::take(&mut self.subjects));
        let mut names = BTreeSet::new();
        let policies = Vec::from_iter(subjects.flat_map(|(pod_selector, subject)| {
            let short = subject.name.rsplit('/').next().unwrap_or_default();
            let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
            let short = format!("recorded-{:.160}", short.replace(|it| !is_plain(it), "-"));
            let short = short.trim_end_matches('-').to_owned();
            let numbered = (2..).map(|number| format!("{short}-{number}"));
            let name = [short.clone()]
                .into_iter()
                .chain(numbered)
                .find(|it| names.insert(it.clone()));
            let name = name.unwrap_or_default();
            let by_name = domains::policies(
                self.namespace,
                &name,
                &pod_selector.match_labels,
                subject.domains,
            );
            let ingress = self
                .rules(&subject.name, subject.ingress)
                .map(|(ports, from)| Rule {
                    from,
                    to: Vec::new(),
                    ports,
                });
            let egress = self
                .rules(&subject.name, subject.egress)
                .map(|(ports, to)| Rule {
                    from: Vec::new(),
                    to,
                    ports,
                });
            let policy = NetworkPolicy {
                api_version: "networking.k8s.io/v1",
                kind: "NetworkPolicy",
                metadata: Metadata {
                    name,
                    namespace: self.namespace.into(),
                },
                spec: Spec {
                    pod_selector,
                    policy_types: ["Ingress", "Egress"],
                    ingress: ingress.collect(),
                    egress: egress.collect(),
                },
            };
            [Suggested::Namespaced(policy)]
                .into_iter()
                .chain(by_name.into_iter().map(Suggested::Cluster))
        }));
        (policies, self.warnings)
    }

    /// One for each set of ports, with the peers that have exactly those.
    fn rules(
        &mut self,
        subject: &str,
        admitted: Admitted,
    ) -> impl Iterator<Item = (BTreeSet<Port>, Vec<RulePeer>)> + use<> {
        let mut ports_of = BTreeMap::<RulePeer, BTreeSet<Port>>::new();
        for (port, peers) in admitted {
            let (mut cidrs, mut kept) = (Vec::new(), Vec::new());
            for peer in peers {
                match peer {
                    RulePeer::Block { ip_block } => cidrs.push(ip_block.cidr),
                    pods => kept.push(pods),
                }
            }
            cidrs = IpNet::aggregate(&cidrs);
            if cidrs.len() > MAX_ADDRESSES {
                cidrs = IpNet::aggregate(&cidrs.iter().map(|it| everything(it.addr())).collect());
            }
            if cidrs.iter().any(|it| it.prefix_len() == 0) {
                self.warnings.insert(format!(
                    "{subject} has too many outside peers on port {} to list, so that rule admits any address.",
                    port.port
                ));
            }
            kept.extend(cidrs.into_iter().map(|cidr| RulePeer::Block {
                ip_block: Block { cidr },
            }));
            for peer in kept {
                ports_of.entry(peer).or_default().insert(port.clone());
            }
        }
        let mut rules = BTreeMap::<_, Vec<_>>::new();
        for (peer, ports) in ports_of {
            rules.entry(ports).or_default().push(peer);
        }
        rules.into_iter()
    }
}

fn everything(family_of: IpAddr) -> IpNet {
    match family_of {
        IpAddr::V4(_) => IpNet::V4(Default::default()),
        IpAddr::V6(_) => IpNet::V6(Default::default()),
    }
}
