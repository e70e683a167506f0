//! From the programs' addresses to workloads, and from the table's rows to records.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use fairlead_abi::{DropReason, FrontendKey, HistoryFlags, HistoryKey, NameId, Port, Protocol};
use fairlead_api::{Peer, Record};
use fairlead_model::address::Family;
use fairlead_model::objects::{Name, ObjectKey};
use fairlead_model::policy::NamedPod;

use super::series::{Series, Time};
use super::table::{End, Key, Path, Row};
use crate::debug::{Nodes, candidate_frontends, protocol_label, verdict_of};
use crate::queries::Queries;

/// Controllers give each revision or run other values of these, so they would split a workload's rows.
const PASSING_LABELS: [&str; 6] = [
    "batch.kubernetes.io/controller-uid",
    "controller-revision-hash",
    "controller-uid",
    "pod-template-generation",
    "pod-template-hash",
    "rollouts-pod-template-hash",
];
const JOB_LABELS: [&str; 2] = ["batch.kubernetes.io/job-name", "job-name"];

pub fn workload_of(pod: &NamedPod) -> End {
    let profile = pod.profile.as_deref();
    let name = (profile.and_then(|it| it.workload.as_deref()))
        .map_or_else(|| format!("pod/{}", pod.key.name), Into::into);
    let is_passing = |key: &str| {
        PASSING_LABELS.contains(&key) || (JOB_LABELS.contains(&key) && name.starts_with("cronjob/"))
    };
    let labels = profile.into_iter().flat_map(|it| it.labels.pairs());
    let ports = profile.into_iter().flat_map(|it| &it.ports);
    End::Workload {
        namespace: pod.key.namespace.to_string(),
        labels: (labels.filter(|(key, _)| !is_passing(key)))
            .map(|(key, value)| (key.into(), value.into()))
            .collect(),
        ports: (ports.map(|it| (it.name.to_string(), it.protocol.0, it.number))).collect(),
        name,
    }
}

/// The objects behind some of the programs' keys.
pub struct Names {
    ends: HashMap<IpAddr, (Arc<End>, Option<Name>)>,
    services: HashMap<FrontendKey, Arc<str>>,
    domains: HashMap<NameId, Arc<str>>,
    /// The count of released addresses when they were looked up.
    pub released: u64,
}

fn frontends(key: &HistoryKey) -> impl Iterator<Item = FrontendKey> + use<> {
    let is_service = key.flags.has(HistoryFlags::SERVICE);
    // A ClusterIP has one more frontend, for the ports that its Service lacks.
    let other_ports = candidate_frontends(key.frontend, Port::NONE, Protocol::ANY).take(1);
    let exact = candidate_frontends(key.frontend, key.frontend_port, key.protocol);
    exact.chain(other_ports).filter(move |_| is_service)
}

impl Names {
    /// An address that no pod has is taken for that of the pod which gave it up after `released`.
    pub async fn look_up(
        queries: &Queries,
        node: &str,
        keys: &[(HistoryKey, NameId)],
        released: u64,
    ) -> Result<Self> {
        let addresses = keys
            .iter()
            .flat_map(|(it, _)| [it.client.ip(), it.server.ip()]);
        let addresses = Vec::from_iter(HashSet::<IpAddr>::from_iter(addresses));
        let wanted = HashSet::<FrontendKey>::from_iter(keys.iter().flat_map(|it| frontends(&it.0)));
        let ids =
            HashSet::<_>::from_iter(keys.iter().map(|it| it.1).filter(|&id| id != NameId::NONE));
        let mut domains = HashMap::new();
        if !ids.is_empty() {
            let named = queries.policy_tables(move |tables| {
                let domain = |id| Some((id, tables.names().name(id)?.to_string().into()));
                ids.into_iter().filter_map(domain).collect()
            });
            domains = named.await?;
        }
        let mut pods = HashMap::new();
        // A few at a time, since the driver waits meanwhile.
        for batch in addresses.chunks(1024).map(<[_]>::to_vec) {
            let found = queries.core(move |core| {
                let pod = |ip| Some((ip, core.policies().named_pod(ip)?));
                Vec::from_iter(batch.into_iter().filter_map(pod))
            });
            pods.extend(found.await?);
        }
        // After the pods, so that none that goes meanwhile is missed.
        let rest = queries.core(move |core| {
            let owner = |key| Some((key, core.services().owner(&key)?.clone()));
            let gone = core.policies().released();
            (
                HashMap::<_, _>::from_iter(gone.since(released).cloned()),
                gone.total(),
                Vec::<(_, ObjectKey)>::from_iter(wanted.into_iter().filter_map(owner)),
                Vec::from_iter(core.store().nodes().cloned()),
            )
        });
        let (gone, released, services, nodes) = rest.await?;
        // An `ipBlock` with the primary address admits the gateway too, whichever way packets come.
        let primaries = nodes.iter().flat_map(|node| {
            (node.gateways()).filter_map(|ip| Some((ip, node.primary_ip(Family::of(ip))?)))
        });
        let primaries = HashMap::<_, _>::from_iter(primaries);
        let nodes = Nodes::of(&nodes);
        let mut shared = HashSet::<Arc<End>>::new();
        let end = |ip: IpAddr| {
            let pod = pods.get(&ip).or(gone.get(&ip));
            let end = Arc::new(match (pod, nodes.node_at(ip)) {
                (Some(pod), _) => workload_of(pod),
                (None, Some(node)) if nodes.is_nodes_own(ip) => {
                    End::Node(node.to_string(), *primaries.get(&ip).unwrap_or(&ip))
                }
                (None, Some(_)) => End::Cluster(ip),
                _ if is_this_node(ip) => End::Node(node.into(), ip),
                _ => End::Outside(ip),
            });
            let end = shared.get(&end).cloned().unwrap_or(end);
            shared.insert(end.clone());
            (ip, (end, pod.map(|it| it.key.name.clone())))
        };
        Ok(Self {
            ends: addresses.into_iter().map(end).collect(),
            services: (services.into_iter())
                .map(|(frontend, key)| (frontend, format!("{}/{}", key.namespace, key.name).into()))
                .collect(),
            domains,
            released,
        })
    }

    pub fn row(&self, key: &HistoryKey, name: NameId, time: Time, connections: u32) -> (Key, Row) {
        let addresses = [key.client.ip(), key.server.ip()];
        let unknown = |ip| (Arc::new(End::Outside(ip)), None);
        let [client, mut server] =
            addresses.map(|ip| self.ends.get(&ip).cloned().unwrap_or_else(|| unknown(ip)));
        let service = frontends(key).find_map(|it| self.services.get(&it));
        if service.is_some() && key.server == key.frontend && matches!(*server.0, End::Outside(_)) {
            server.0 = Arc::new(End::Cluster(addresses[1]));
        }
        let mut series = Series::default();
        series.add(time, connections);
        let path = Path {
            port: key.port.number(),
            protocol: key.protocol.0,
            service: service.map(|name| (name.clone(), key.frontend_port.number())),
            drop_reason: key.drop_reason,
            flags: key.flags.0,
            is_ipv6: addresses[0].is_ipv6(),
            is_hairpin: key.client == key.server,
            name: self.domains.get(&name).cloned(),
        };
        let row = Row {
            addresses,
            pods: [client.1, server.1].map(Vec::from_iter),
            connections: series,
        };
        let ends = [client.0, server.0];
        (Key { ends, path }, row)
    }
}

fn is_this_node(ip: IpAddr) -> bool {
    let own = fairlead_abi::LOOPBACK_SOURCE;
    ip.is_loopback() || [own.v4.ip(), own.v6.ip()].contains(&ip)
}

/// A row of the table, with what it amounts to in the period that was asked for.
pub struct Entry {
    pub key: Key,
    pub row: Row,
    pub connections: u64,
    pub open: u64,
}

impl Entry {
    pub fn has(&self, flag: HistoryFlags) -> bool {
        HistoryFlags(self.key.path.flags).has(flag)
    }

    /// Whether the server's node sees this node's address as the source.
    pub fn leaves_with_snat(&self, is_local: impl Fn(IpAddr) -> bool) -> bool {
        self.has(HistoryFlags::SNAT)
            && !self.has(HistoryFlags::TO_POD)
            && !matches!(*self.key.ends[1], End::Outside(_))
            && !is_local(self.row.addresses[1])
    }

    pub fn record(&self, snat_node: Option<&str>) -> Record {
        let (path, reason) = (
            &self.key.path,
            DropReason::from_number(self.key.path.drop_reason),
        );
        let [source, mut destination] = [0, 1].map(|at| Peer {
            pods: self.row.pods[at].iter().map(ToString::to_string).collect(),
            ..peer(&self.key.ends[at])
        });
        if matches!(*self.key.ends[1], End::Outside(_)) {
            destination.name = path.name.as_deref().map(Into::into);
        }
        Record {
            source,
            destination,
            port: (path.port != 0).then_some(path.port),
            protocol: protocol_label(Protocol(path.protocol)),
            service: path.service.as_ref().map(|it| it.0.to_string()),
            service_port: path.service.as_ref().map(|it| it.1),
            verdict: verdict_of(reason),
            reason: reason.map(|it| it.label().into()),
            audited: self.has(HistoryFlags::AUDITED),
            connections: self.connections,
            open: self.open,
            last_seen: self.row.connections.last().into(),
            is_first: self.has(HistoryFlags::FIRST),
            is_delivered: self.has(HistoryFlags::TO_POD),
            is_from_node: self.has(HistoryFlags::FROM_NODE),
            snat_node: snat_node.map(Into::into),
        }
    }
}

pub fn peer(end: &End) -> Peer {
    match end.clone() {
        End::Workload {
            namespace,
            name,
            labels,
            ..
        } => Peer {
            namespace: Some(namespace),
            workload: Some(name),
            labels,
            ..Peer::default()
        },
        End::Node(node, ip) => Peer {
            address: Some(ip),
            node: Some(node),
            ..Peer::default()
        },
        End::Cluster(ip) | End::Outside(ip) => Peer {
            address: Some(ip),
            unnamed: matches!(end, End::Cluster(_)),
            ..Peer::default()
        },
    }
}
