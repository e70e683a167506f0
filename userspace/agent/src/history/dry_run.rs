//! `fairlead policy test`: recorded connections under the present policies, and under changed ones.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use fairlead_abi::{DropReason, HistoryFlags, Protocol};
use fairlead_api::{Admission, Manifest, PolicyChange, Record};
use fairlead_kernel::Maps;
use fairlead_model::address::Family;
use fairlead_model::objects::{
    Direction, DomainName, Kind, NamedPort, Node, Object, PodAttributes,
};
use fairlead_model::policy::{DryRun, Party, PolicyQuery, Prediction};
use futures::{StreamExt, stream};

use super::naming::Entry;
use super::table::End;
use crate::dns;
use crate::queries::Queries;
use crate::source::files::decode_object;

/// For a row without its addresses, so many are tried.
const MAX_SAMPLES: usize = 1024;
const RESOLVING_TIME: Duration = Duration::from_secs(5);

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
    let mut warnings = Vec::new();
    // One at a time, since the driver waits meanwhile.
    for policy in objects.iter().filter_map(Object::as_policy) {
        let copy = policy.clone();
        let empty = queries.core(move |core| core.policies().empty_selectors(&copy));
        let faults = policy.faults.iter().map(|it| it.message.clone());
        warnings.extend((faults.chain(empty.await?)).map(|line| format!("{}: {line}", policy.id)));
    }
    let objects = objects.to_vec();
    let warnings = queries.core(move |core| {
        for (object, new) in objects
            .iter()
            .filter_map(|it| Some((it, it.as_namespace()?)))
        {
            let old = core.store().get(Kind::Namespace, &object.key());
            let old = old.and_then(Object::as_namespace);
            if old.is_some_and(|it| it.audit) && !new.audit {
                warnings.push(format!(
                    "Namespace {}: taken to leave audit mode, which the file does not ask for",
                    new.name
                ));
            }
            let lost = old
                .into_iter()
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

pub type NamesByAddress = HashMap<IpAddr, Vec<DomainName>>;

/// A pod without a rule with names leaves records without any. So the rules' names are resolved
/// now, and matched by address. Also returns warnings.
pub async fn resolve_names(
    models: &[DryRun; 2],
    entries: &[Entry],
    maps: &Maps,
) -> Result<(NamesByAddress, Vec<String>)> {
    let (mut found, mut warnings) = (NamesByAddress::new(), Vec::new());
    let names = BTreeSet::from_iter(models.iter().flat_map(DryRun::domain_names).cloned());
    let goes_outside = |it: &Entry| {
        matches!(*it.key.ends[1], End::Outside(_)) && it.key.ends[0].namespace().is_some()
    };
    if names.is_empty() || !entries.iter().any(goes_outside) {
        return Ok((found, warnings));
    }
    warnings.push(
        "an address recorded without a name matches only the exact names that have it now, so a rule with domainNames may admit more than is shown".into(),
    );
    let resolvers = &dns::resolvers(maps)?;
    let exact = names.into_iter().filter(|it| !it.is_wildcard);
    let answers =
        stream::iter(exact).map(|name| async move { (dns::resolve(resolvers, &name).await, name) });
    let mut answers = pin!(
        answers
            .buffer_unordered(8)
            .take_until(tokio::time::sleep(RESOLVING_TIME))
    );
    while let Some((answer, name)) = answers.next().await {
        match answer {
            Ok((ips, _)) => ips
                .into_iter()
                .for_each(|ip| found.entry(ip).or_default().push(name.clone())),
            Err(error) => warnings.push(format!("{error:#}")),
        }
    }
    if answers.is_stopped() {
        warnings.push("there was no time to resolve every name".into());
    }
    let is_unnamed = |it: &&Entry| it.open > 0 && it.key.path.name.is_none() && goes_outside(it);
    for entry in entries.iter().filter(is_unnamed) {
        warnings.extend(found.get(&entry.row.addresses[1]).map(|names| {
            format!(
                "{} has open connections to {} that no name admitted. A Deny would cut them: apply the Accept first, and restart it",
                super::naming::peer(&entry.key.ends[0]),
                names[0]
            )
        }));
    }
    Ok((found, warnings))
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
        names: &NamesByAddress,
        entries: &[Entry],
    ) -> Vec<(Record, PolicyChange)> {
        let met_policy = |entry: &&Entry| {
            let reason = DropReason::from_number(entry.key.path.drop_reason);
            matches!(
                reason,
                None | Some(DropReason::EgressPolicy | DropReason::IngressPolicy)
            )
        };
        let mut samples = before.block_bounds();
        samples.extend(after.block_bounds());
        let change = |entry: &Entry| {
            let mut change_at = |ips| self.change([&mut before, &mut after], entry, ips, names);
            let ips = entry.row.addresses;
            let change = match ips.iter().position(IpAddr::is_unspecified) {
                None => change_at(ips),
                // The row sums outside addresses. It counts as broken if any of them could be.
                Some(end) => {
                    let same_family = samples
                        .iter()
                        .filter(|it| it.is_ipv6() == ips[end].is_ipv6());
                    let samples = [&ips[end]].into_iter().chain(same_family).take(MAX_SAMPLES);
                    let changes = samples.filter_map(|&sample| {
                        let mut ips = ips;
                        ips[end] = sample;
                        let mut change = change_at(ips)?;
                        change.why +=
                            &format!(" (for {sample}; this row's addresses were not kept)");
                        Some(change)
                    });
                    changes.max_by_key(|it| it.after)
                }
            };
            Some((self.record(entry), change?))
        };
        entries
            .iter()
            .filter(met_policy)
            .filter_map(change)
            .collect()
    }

    fn change(
        &self,
        models: [&mut DryRun; 2],
        entry: &Entry,
        ips: [IpAddr; 2],
        names: &NamesByAddress,
    ) -> Option<PolicyChange> {
        let [old, new] = models.map(|model| self.verdicts(model, entry, ips, names));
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
        (before != after).then(|| PolicyChange {
            before,
            after,
            direction: direction.to_string(),
            why: verdict.reason.to_string(),
        })
    }

    /// Those of the client's and the server's rules, whichever node enforces them.
    fn verdicts(
        &self,
        model: &mut DryRun,
        entry: &Entry,
        ips: [IpAddr; 2],
        names: &NamesByAddress,
    ) -> Vec<(Admission, (Direction, Prediction))> {
        let path = &entry.key.path;
        let mut query = PolicyQuery {
            client: party(&entry.key.ends[0], ips[0]),
            server: party(&entry.key.ends[1], ips[1]),
            protocol: Protocol(path.protocol),
            port: path.port,
        };
        let recorded = path.name.as_deref().and_then(|it| it.parse().ok());
        let resolved = names.get(&ips[1]).into_iter().flatten().cloned();
        query.server.names = recorded.into_iter().chain(resolved).collect();
        let egress = model.predict(Direction::Egress, &query);
        let mut clients = vec![query.client.clone()];
        if entry.leaves_with_snat(|ip| self.has_pod(ip)) {
            // Which of them the server saw depends on the route. Its own node's record tells.
            let own = self
                .0
                .gateways()
                .chain(self.0.primary_ip(Family::of(ips[0])));
            let own = own.filter(|ip| ip.is_ipv6() == ips[0].is_ipv6());
            clients = Vec::from_iter(own.map(|ip| Party::new(ip, None)));
        }
        let is_exempt = entry.has(HistoryFlags::FROM_NODE) && self.has_pod(ips[1]);
        let ingress = clients.into_iter().filter_map(|client| {
            query.client = client;
            model.predict(Direction::Ingress, &query)
        });
        let ingress = ingress.max_by_key(|it| it.allowed).filter(|_| !is_exempt);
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
        return Party::new(ip, None);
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
    Party::new(ip, Some(pod.intern()))
}
