//! What `fairlead explain` says of domain names.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use fairlead_abi::{DNS_PORT, LocalFlags, NameId, Protocol};
use fairlead_kernel::flows;
use fairlead_kernel::tracer::{Connection, Outcome};
use fairlead_model::objects::DomainName;

use super::debugger::Debugger;
use crate::dns;

/// A destination that was given by name.
pub struct Resolved {
    pub name: DomainName,
    pub addresses: Vec<IpAddr>,
    /// Those that the pod would learn the addresses under.
    pub ids: Vec<NameId>,
    resolver: IpAddr,
}

impl Debugger {
    pub(super) async fn resolve_name(&self, text: &str) -> Result<Resolved> {
        let name: DomainName = text.parse().map_err(anyhow::Error::msg)?;
        ensure!(!name.is_wildcard, "give one name, not the wildcard {name}");
        let (addresses, resolver) = dns::resolve(&dns::resolvers(&self.maps)?, &name).await?;
        ensure!(
            !addresses.is_empty(),
            "the resolver at {resolver} has no address for {name}. Give the whole name, since no search domain is added"
        );
        let wanted = name.clone();
        let ids = (self.queries).policy_tables(move |tables| tables.names().matching(&wanted));
        Ok(Resolved {
            ids: ids.await?,
            name,
            addresses,
            resolver,
        })
    }

    pub(super) async fn domain_notes(
        &self,
        connection: Connection,
        resolved: Option<&Resolved>,
    ) -> Result<Vec<String>> {
        let to = connection.destination.ip();
        let mut notes = Vec::from_iter(resolved.map(|it| {
            let count = it.addresses.len();
            format!(
                "{} has {count} address(es) at {}, and {to} was tried",
                it.name, it.resolver
            )
        }));
        let local = connection.source.map(|ip| self.maps.locals.get(&ip.into()));
        let local = local.transpose()?.flatten();
        let Some(pod) = local.filter(|it| it.flags.has(LocalFlags::DOMAIN_NAMES)) else {
            return Ok(notes);
        };
        if resolved.is_some() {
            notes.push("the pod is taken to have asked for that name first".into());
            notes.extend(self.unreachable_resolver(connection).await?);
            return Ok(notes);
        }
        let table = self.maps.dns().open(pod.device)?;
        let (learned, now) = (
            table.map(|it| it.names_of(to)).unwrap_or_default(),
            flows::now()?,
        );
        let known = self.queries.policy_tables(move |tables| {
            Vec::from_iter(learned.into_iter().filter_map(|it| {
                let name = tables.names().name(it.name())?;
                Some(match now.since(it.until()) {
                    0 => format!(
                        "the pod got {to} for {name}, which holds for {} s more",
                        it.until().since(now)
                    ),
                    ago => format!("the pod got {to} for {name}, which expired {ago} s ago"),
                })
            }))
        });
        notes.extend(known.await?);
        if notes.is_empty()
            && self
                .names(Default::default())
                .await?
                .endpoint(to, None)
                .node
                .is_none()
        {
            notes.push(format!(
                "the pod has rules with domainNames, but no trusted resolver has given it {to} for one"
            ));
        }
        Ok(notes)
    }

    /// A rule with names does not open the way to the resolver.
    async fn unreachable_resolver(&self, connection: Connection) -> Result<Option<String>> {
        let is_ipv6 = connection.destination.is_ipv6();
        let mut denied = None;
        for resolver in dns::resolvers(&self.maps)?
            .into_iter()
            .filter(|it| it.is_ipv6() == is_ipv6)
        {
            let question = Connection {
                destination: SocketAddr::new(resolver, DNS_PORT.number()),
                protocol: Protocol::UDP,
                ..connection
            };
            let result = self
                .tracer
                .trace(self.bpffs.clone(), question, Vec::new())
                .await?;
            match result.traces.first().map(|it| &it.outcome) {
                Some(Outcome::Dropped { reason, .. }) => denied = Some((resolver, reason.label())),
                _ => return Ok(None),
            }
        }
        Ok(denied.map(|(resolver, reason)| {
            format!("but its questions to {resolver} are dropped ({reason}), so it cannot ask")
        }))
    }
}
