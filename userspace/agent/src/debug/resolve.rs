//! From the names in a request to addresses.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use fairlead_abi::Protocol;
use fairlead_api::{Destination, ExplainRequest, Filter, ObjectName, Source, Transport};
use fairlead_kernel::tracer::{Connection, Encapsulation};
use fairlead_model::objects::ObjectKey;

use super::debugger::Debugger;
use super::domains::Resolved;
use super::names::NameQuery;
use crate::options::Mode;

impl Debugger {
    pub(super) async fn resolve(
        &self,
        request: &ExplainRequest,
    ) -> Result<(Connection, Option<Resolved>)> {
        let sources = match &request.from {
            Source::Node => None,
            Source::Pod(name) => Some(self.pod_addresses(name).await?),
            Source::Address(ip) => Some(vec![ip.to_canonical()]),
        };
        let mut resolved = None;
        let destinations = match &request.to {
            Destination::Name(name) => resolved
                .insert(self.resolve_name(name).await?)
                .addresses
                .clone(),
            Destination::Service(name) => self.cluster_ips(name).await?,
            Destination::Pod(name) => self.pod_addresses(name).await?,
            Destination::Address(ip) => vec![ip.to_canonical()],
        };
        let pair = |&to: &IpAddr| match &sources {
            None => Some((None, to)),
            Some(all) => Some((
                Some(*all.iter().find(|it| it.is_ipv6() == to.is_ipv6())?),
                to,
            )),
        };
        let is_wanted = |to: &&IpAddr| request.ipv6.is_none_or(|ipv6| to.is_ipv6() == ipv6);
        let (source, to) = destinations.iter().filter(is_wanted).find_map(pair).with_context(|| {
            let asked = if request.ipv6.is_some() { "that" } else { "one" };
            let from = sources.iter().flatten().map(|ip| format!("; the source has {ip}"));
            format!(
                "the two ends have no addresses of {asked} family: the destination has {destinations:?}{}",
                String::from_iter(from)
            )
        })?;
        let connection = Connection {
            source,
            destination: SocketAddr::new(to, request.port),
            protocol: match request.protocol {
                Transport::Tcp => Protocol::TCP,
                Transport::Udp => Protocol::UDP,
                Transport::Sctp => Protocol::SCTP,
            },
            encapsulation: (request.encapsulation).map(|it| Encapsulation {
                node: it.node,
                backend: it.backend,
            }),
        };
        Ok((connection, resolved))
    }

    /// The node whose programs the connection meets first: its client's, or else its destination's.
    pub async fn locate(&self, request: &ExplainRequest) -> Result<Option<String>> {
        let (connection, _) = self.resolve(request).await?;
        let names = self.names(NameQuery::default()).await?;
        let mut ends = connection
            .source
            .into_iter()
            .chain([connection.destination.ip()]);
        Ok(ends.find_map(|ip| names.endpoint(ip, None).node))
    }

    /// What a filter names that this node does not know.
    pub(super) async fn unknown_names(&self, filter: &Filter) -> Vec<anyhow::Error> {
        let parse = |text: &Option<String>| {
            let (namespace, name) = text.as_ref()?.split_once('/')?;
            Some(ObjectName {
                namespace: namespace.into(),
                name: name.into(),
            })
        };
        let mut errors = Vec::new();
        if filter.pod.is_some() && self.mode == Mode::Proxy {
            errors.push(anyhow::anyhow!(
                "with --mode proxy the agent knows no pods, so --pod matches nothing"
            ));
        } else if let Some(name) = parse(&filter.pod) {
            errors.extend(self.pod_addresses(&name).await.err());
        }
        if let Some(name) = parse(&filter.service) {
            errors.extend(self.cluster_ips(&name).await.err());
        }
        errors
    }

    async fn pod_addresses(&self, name: &ObjectName) -> Result<Vec<IpAddr>> {
        ensure!(
            self.mode == Mode::Full,
            "with --mode proxy the agent knows no pods: give the address of {name} instead"
        );
        let key = ObjectKey::new(&name.namespace, &name.name);
        let found = self.queries.core(move |core| {
            let local = core.policies().local_pods().iter();
            let local = Vec::from_iter(local.filter(|(_, pod)| pod.key == key).map(|(&ip, _)| ip));
            match core.store().pod(&key) {
                _ if !local.is_empty() => Ok(local),
                Some(pod) => Ok(pod.addresses.to_vec()),
                None => {
                    let local = core
                        .policies()
                        .local_pods()
                        .values()
                        .map(|pod| pod.key.clone());
                    Err(local
                        .chain(core.store().pods().map(|pod| pod.key()))
                        .collect())
                }
            }
        });
        match found.await? {
            Ok(addresses) if addresses.is_empty() => bail!(
                "pod {name} has no address of its own. If it is on the host's network, use `node` \
                 or its node's address"
            ),
            Ok(addresses) => Ok(addresses),
            Err(known) => Err(unknown("pod", name, known).await),
        }
    }

    async fn cluster_ips(&self, name: &ObjectName) -> Result<Vec<IpAddr>> {
        let key = ObjectKey::new(&name.namespace, &name.name);
        let found = self
            .queries
            .core(move |core| core.services().service(&key).cloned());
        let Some(service) = found.await? else {
            return Err(self.unknown_service(name).await);
        };
        if let Some(why) = service.not_proxied {
            bail!("Service {name} is not served by any node: {why}");
        }
        Ok(service.cluster_ips.to_vec())
    }

    pub async fn unknown_service(&self, name: &ObjectName) -> anyhow::Error {
        let known = self.queries.core(|core| {
            let all = core.store().services();
            all.map(|service| service.key.clone()).collect()
        });
        unknown("Service", name, known.await.unwrap_or_default()).await
    }
}

async fn unknown(kind: &str, name: &ObjectName, known: Vec<ObjectKey>) -> anyhow::Error {
    let wanted = name.clone();
    let nearest = tokio::task::spawn_blocking(move || nearest(&wanted, known)).await;
    let hint = nearest
        .ok()
        .flatten()
        .map(|it| format!(": did you mean {it}?"));
    anyhow::anyhow!(
        "this node knows no {kind} {name}{}",
        hint.unwrap_or_default()
    )
}

/// The same name in another namespace, or else one that a typo would give.
fn nearest(wanted: &ObjectName, known: Vec<ObjectKey>) -> Option<ObjectKey> {
    const MAX_EDITS: usize = 2;
    let edits = |one: &str, other: &str| match one.len().abs_diff(other.len()) {
        0..=MAX_EDITS => strsim::osa_distance(one, other),
        more => more,
    };
    let scored = known.into_iter().filter_map(|key| {
        let in_name = edits(&key.name, &wanted.name);
        let is_near = in_name == 0 || (in_name <= MAX_EDITS && *key.namespace == wanted.namespace);
        is_near.then(|| (in_name, edits(&key.namespace, &wanted.namespace), key))
    });
    scored.min().map(|(.., key)| key)
}
