//! `fairlead policy test`: recorded connections under the present policies, and under changed ones.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use fairlead_abi::{DropReason, HistoryFlags, Protocol};
use fairlead_api::{Admission, Manifest, PolicyChange, Record};
use fairlead_model::address::Family;
use fairlead_model::objects::{Direction, Kind, NamedPort, Node, Object, PodAttributes};
use fairlead_model::policy::{DryRun, Party, PolicyQuery, Prediction};

use super::naming::Entry;
use super::table::End;
use crate::queries::Queries;
use crate::source::files::decode_object;

pub fn decode(manifests: &[Manifest]) -> Result<Vec<Object>> {
    let objects = manifests.iter().filter_map(|Manifest { origin, object }| {
        decode_object(object)
            .map_err(|error| anyhow!("{origin}: {error}"))
            .transpose()
    });
    objects.collect()
}

/// What is wrong with the objects, or may not be as their author expects.
pub async fn warnings(objects: &[Object], queries: &Queries) -> Result<Vec<String>> {
    let objects = objects.to_vec();
    let warnings = queries.core(move |core| {
        let mut warnings = Vec::new();
        for policy in objects.iter().filter_map(Object::as_policy) {
            let faults = policy.faults.iter().map(|it| it.message.clone());
            let lines = faults.chain(core.policies().empty_selectors(policy));
            warnings.extend(lines.map(|line| format!("{}: {line}", policy.id)));
        }
        for (object, new) in objects
            .iter()
            .filter_map(|it| Some((it, it.as_namespace()?)))
        {
            let old = core.store().get(Kind::Namespace, &object.key());
            let old = old.and_then(Object::as_namespace).into_iter();
            let lost = old
                .flat_map(|it| it.labels.pairs())
                .filter(|it| new.labels.get(it.0).is_none());
            warnings.extend(lost.map(|(label, _)| {
                format!(
                    "Namespace {}: taken to lose its label {label}, which the file lacks",
                    new.name
                )
            }));
        }
        warnings
    });
    warnings.await
}

/// The node whose records they are.
pub struct OwnNode(pub Arc<Node>);

impl OwnNode {
    fn has_pod(&self, ip: IpAddr) -> bool {
        self.0.pod_cidrs.iter().any(|range| range.contains(&ip))
    }

    pub fn record(&self, entry: &Entry) -> Record {
        let has_snat = entry.leaves_with_snat(|ip| self.has_pod(ip));
        entry.record(has_snat.then_some(&self.0.name))
    }

    pub fn changes(
        &self,
        [mut before, mut after]: [DryRun; 2],
        objects: Vec<Object>,
        entries: &[Entry],
    ) -> Vec<(Record, PolicyChange)> {
        objects.into_iter().for_each(|object| after.apply(object));
        let met_policy = |entry: &&Entry| {
            let reason = DropReason::from_number(entry.key.path.drop_reason);
            matches!(
                reason,
                None | Some(DropReason::EgressPolicy | DropReason::IngressPolicy)
            )
        };
        let change = |entry: &Entry| {
            let [old, new] = [&mut before, &mut after].map(|model| self.verdicts(model, entry));
            let worst = |all: &[(Admission, _)]| all.iter().map(|it| it.0).max();
            let (before, after) = (worst(&old)?, worst(&new)?);
            // The end that now decides or, if neither denies, the one that no longer does.
            let (_, (_, (direction, verdict))) = old.iter().zip(&new).find(|(old, new)| {
                if after > before {
                    new.0 == after
                } else {
                    old.0 == before
                }
            })?;
            let change = PolicyChange {
                before,
                after,
                direction: direction.to_string(),
                why: verdict.reason.to_string(),
            };
            (before != after).then(|| (self.record(entry), change))
        };
        entries
            .iter()
            .filter(met_policy)
            .filter_map(change)
            .collect()
    }

    /// Those of the client's and the server's rules, whichever node enforces them.
    fn verdicts(
        &self,
        model: &mut DryRun,
        entry: &Entry,
    ) -> Vec<(Admission, (Direction, Prediction))> {
        let (path, ips) = (&entry.key.path, entry.row.addresses);
        let mut query = PolicyQuery {
            client: party(&entry.key.ends[0], ips[0]),
            server: party(&entry.key.ends[1], ips[1]),
            protocol: Protocol(path.protocol),
            port: path.port,
        };
        let egress = model.predict(Direction::Egress, &query);
        if entry.leaves_with_snat(|ip| self.has_pod(ip)) {
            let ip = self.0.primary_ip(Family::of(ips[0])).unwrap_or(ips[0]);
            query.client = Party { ip, pod: None };
        }
        let is_exempt = entry.has(HistoryFlags::FROM_NODE) && self.has_pod(ips[1]);
        let ingress = model
            .predict(Direction::Ingress, &query)
            .filter(|_| !is_exempt);
        let verdicts = [(Direction::Egress, egress), (Direction::Ingress, ingress)];
        let admission = |(direction, verdict): (_, Option<Prediction>)| {
            let verdict = verdict?;
            let admission = match (verdict.allowed, verdict.audited) {
                (true, _) => Admission::Allowed,
                (false, true) => Admission::Audited,
                (false, false) => Admission::Denied,
            };
            Some((admission, (direction, verdict)))
        };
        verdicts.into_iter().filter_map(admission).collect()
    }
}

fn party(end: &End, ip: IpAddr) -> Party {
    let End::Workload {
        namespace,
        labels,
        ports,
        ..
    } = end
    else {
        return Party { ip, pod: None };
    };
    let port = |(name, protocol, number): &(String, u8, u16)| NamedPort {
        name: name.as_str().into(),
        protocol: Protocol(*protocol),
        number: *number,
    };
    let pod = PodAttributes {
        namespace: namespace.as_str().into(),
        workload: None,
        labels: labels
            .iter()
            .map(|(key, value)| (&**key, &**value))
            .collect(),
        ports: ports.iter().map(port).collect(),
    };
    Party {
        ip,
        pod: Some(pod.intern()),
    }
}
