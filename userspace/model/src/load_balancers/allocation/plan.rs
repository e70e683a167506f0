//! Decides every Service's addresses, from scratch.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;

use super::bookings::Bookings;
use super::{Entry, Outcome};
use crate::address::Family;
use crate::load_balancers::{Config, Pool, Reserved};
use crate::objects::{LoadBalancerRequest, Service};

#[derive(Debug, Default)]
pub struct Plan {
    pub writes: Vec<Write>,
    pub warnings: Vec<Warning>,
}

/// The addresses for a Service's status, if it is still at this version.
#[derive(Clone, Debug)]
pub struct Write {
    pub service: Arc<Service>,
    pub addresses: Vec<IpAddr>,
}

/// For an Event on the Service.
#[derive(Debug)]
pub struct Warning {
    pub service: Arc<Service>,
    pub reason: &'static str,
    pub message: String,
}

/// A Service of ours, with the addresses that it may keep.
struct Applicant<'a> {
    service: &'a Arc<Service>,
    request: &'a LoadBalancerRequest,
    kept: Vec<IpAddr>,
    has_new_pool: bool,
}

struct Planner<'a> {
    config: &'a Config,
    reserved: &'a Reserved,
    bookings: Bookings<'a>,
    plan: Plan,
}

pub(super) fn make<'a>(
    config: &'a Config,
    reserved: &'a Reserved,
    entries: impl Iterator<Item = &'a Entry>,
    freed: &'a VecDeque<IpAddr>,
) -> Plan {
    let mut planner = Planner {
        config,
        reserved,
        bookings: Bookings::new(reserved, freed),
        plan: Plan::default(),
    };
    // An edit costs no other Service its address. Then oldest first, as frontends are ranked, and
    // the entries come in order of name.
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|entry| {
        let created = entry.service.created;
        (entry.sharing_edit, created.is_none(), created)
    });
    let mut applicants = Vec::from_iter(entries.into_iter().filter_map(|it| planner.book(it)));
    // So that no address that one asks for goes to one that would take any.
    applicants.sort_by_key(|it| it.request.addresses.as_deref().is_ok_and(<[_]>::is_empty));
    for applicant in &applicants {
        planner.serve(applicant);
    }
    planner.plan
}

impl<'a> Planner<'a> {
    /// Books what the Service has. Returns it if it is for this plan to serve.
    fn book(&mut self, entry: &'a Entry) -> Option<Applicant<'a>> {
        let service = &entry.service;
        let request = self.config.request_of(service);
        if request.is_some_and(|it| it.has_hostname) {
            let message = "its status has a host name from another controller, and is left alone";
            self.warn(service, "AllocationFailed", message.into());
        }
        let Some(request) = request.filter(|it| !it.has_hostname && entry.in_flight.is_none())
        else {
            (entry.addresses()).for_each(|ip| self.bookings.book(ip, service));
            let repeated = (entry.in_flight.iter()).filter(|it| it.outcome == Outcome::Unknown);
            self.plan.writes.extend(repeated.map(|it| Write {
                service: service.clone(),
                addresses: it.addresses.clone(),
            }));
            return None;
        };
        let mut kept = Vec::new();
        for &ip in &request.assigned {
            if let Some(conflict) = self.bookings.conflict(ip, service) {
                let keeps = self.bookings.tolerates(ip, service);
                let result = if keeps { "still shares" } else { "loses" };
                let message = format!("it {result} an address: {conflict}");
                self.warn(service, "AddressConflict", message);
                if !keeps {
                    continue;
                }
            }
            self.bookings.book(ip, service);
            kept.push(ip);
        }
        Some(Applicant {
            service,
            request,
            kept,
            has_new_pool: entry.has_new_pool,
        })
    }

    fn serve(&mut self, applicant: &Applicant<'a>) {
        let Applicant {
            service, request, ..
        } = *applicant;
        let addresses = self.choose(applicant).unwrap_or_else(|why| {
            // A mistake in a request must not take a working address away.
            let message = match applicant.kept[..] {
                [] => format!("it gets no address: {why}"),
                _ => format!("it keeps the addresses that it has: {why}"),
            };
            self.warn(service, "AllocationFailed", message);
            applicant.kept.clone()
        });
        for &ip in &addresses {
            if !applicant.kept.contains(&ip) {
                self.bookings.book(ip, service);
            } else if self.config.pool_of(ip).is_none() {
                let message = format!("it keeps {ip}, which is in no pool and so is not announced");
                self.warn(service, "AddressOutsidePools", message);
            } else if let Some((_, what)) = self.reserved.find(ip) {
                let message = format!("{ip} is not announced, because of {what}");
                self.warn(service, "AddressConflict", message);
            }
        }
        let is_assigned = |ip| request.assigned.contains(ip);
        if addresses.len() != request.assigned.len() || !addresses.iter().all(is_assigned) {
            let service = service.clone();
            self.plan.writes.push(Write { service, addresses });
        }
    }

    /// One address for each family.
    fn choose(&mut self, applicant: &Applicant<'a>) -> Result<Vec<IpAddr>, String> {
        let request = applicant.request;
        let asked = request.addresses.clone()?;
        if let Some(ip) = (asked.iter()).find(|&&ip| !request.families.contains(&Family::of(ip))) {
            return Err(format!("{ip} is of a family that spec.ipFamilies lacks"));
        }
        let named = request.pool.as_deref().map(|name| {
            let pool = self.config.pools.iter().find(|pool| *pool.name == *name);
            pool.ok_or_else(|| format!("there is no pool {:.80}", format!("{name:?}")))
        });
        let named = named.transpose()?;
        let (mut chosen, mut shortage) = (Vec::new(), None);
        for &family in &request.families {
            let of_family =
                |ips: &[IpAddr]| ips.iter().copied().find(|&it| Family::of(it) == family);
            // One that is in no pool stays: during a rollout, agents have different pools.
            let is_in_other_pool = |&ip: &IpAddr| {
                let pool = self.config.pool_of(ip);
                named
                    .zip(pool)
                    .is_some_and(|(named, pool)| named.name != pool.name)
            };
            let mut kept = of_family(&applicant.kept);
            if let Some(ip) = kept.filter(is_in_other_pool) {
                // Otherwise it was the pools that changed, and that takes no address away.
                if applicant.has_new_pool {
                    kept = None;
                } else if of_family(&asked).is_none_or(|it| it == ip) {
                    let message = format!(
                        "it keeps {ip}, which is not in the pool that it names. To move it, \
                         remove the annotation and set it again"
                    );
                    self.warn(applicant.service, "AddressOutsidePools", message);
                }
            }
            match (of_family(&asked), kept) {
                (Some(ip), kept) if Some(ip) != kept => {
                    self.check_asked(ip, applicant.service, named)?;
                    chosen.push(ip);
                }
                (_, Some(ip)) => chosen.push(ip),
                (_, None) => match self.pick(applicant.service, named, family) {
                    Ok(ip) => chosen.push(ip),
                    Err(why) if of_family(&applicant.kept).is_some() => return Err(why),
                    Err(why) => shortage = shortage.or(Some(why)),
                },
            }
        }
        match shortage {
            Some(why) if chosen.is_empty() || !request.accepts_one_family => Err(why),
            _ => Ok(chosen),
        }
    }

    fn check_asked(
        &self,
        ip: IpAddr,
        service: &Service,
        named: Option<&Pool>,
    ) -> Result<(), String> {
        if let Some(pool) = named.filter(|pool| !pool.contains(ip)) {
            return Err(format!("{ip} is not in pool {}", pool.name));
        }
        if self.config.pool_of(ip).is_none() {
            return Err(format!("{ip} is in no pool"));
        }
        if let Some((_, what)) = self.reserved.find(ip) {
            return Err(format!("{ip} is reserved, because of {what}"));
        }
        self.bookings.conflict(ip, service).map_or(Ok(()), Err)
    }

    fn pick(
        &mut self,
        service: &Service,
        named: Option<&'a Pool>,
        family: Family,
    ) -> Result<IpAddr, String> {
        let mut pools = match named {
            Some(pool) => vec![pool],
            None => Vec::from_iter(self.config.pools.iter().filter(|it| it.auto_assign)),
        };
        pools.retain(|pool| pool.ranges_of(family).next().is_some());
        let shared = self.bookings.shared(service, &pools, family);
        let found = shared.or_else(|| pools.iter().find_map(|it| self.bookings.free(it, family)));
        found.ok_or_else(|| match (named, &pools[..]) {
            (Some(pool), []) => format!("pool {} has no {family} addresses", pool.name),
            (None, []) => format!("no pool assigns {family} addresses unasked"),
            _ => {
                let names = Vec::from_iter(pools.iter().map(|pool| &*pool.name)).join(", ");
                format!("no {family} address is free in pool {names}. Add addresses to it")
            }
        })
    }

    fn warn(&mut self, service: &Arc<Service>, reason: &'static str, message: String) {
        self.plan.warnings.push(Warning {
            service: service.clone(),
            reason,
            message,
        });
    }
}
