//! Gives Services their addresses. One agent does it: the one that holds the Lease.
//!
//! Services' status is the only record. So an [`Allocator`] lasts for one term, and starts from a
//! new list.

mod bookings;
mod election;
mod plan;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

pub use election::{Election, Lease};
pub use plan::{Plan, Warning, Write};

use self::bookings::shares_alike;
use super::pool::Config;
use super::view::Reserved;
use crate::objects::{Object, ObjectKey, Service};
use crate::store::Update;

/// Addresses that were freed before these count as never used.
const MAX_FREED: usize = 1 << 12;

#[derive(Default)]
pub struct Allocator {
    /// The LoadBalancers of every class.
    services: BTreeMap<ObjectKey, Entry>,
    is_listed: bool,
    /// What was in use at the last plan.
    in_use: BTreeSet<IpAddr>,
    /// Oldest first. Clients and DNS may still know them, so they are given out last.
    freed: VecDeque<IpAddr>,
    sharing_edits: u64,
}

struct Entry {
    service: Arc<Service>,
    /// What was written over this version. The watch has yet to show the next.
    in_flight: Option<InFlight>,
    /// The number of the last edit that bears on sharing its addresses. Zero if this term saw none.
    sharing_edit: u64,
    /// This term saw it ask for another pool.
    has_new_pool: bool,
}

struct InFlight {
    addresses: Vec<IpAddr>,
    outcome: Outcome,
}

/// How a write ended, unless it was refused for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It was stored, or a newer version was there. The watch will show which.
    Answered,
    /// It may yet be stored, so its addresses stay booked and the same write is repeated.
    Unknown,
}

impl Allocator {
    pub fn update(&mut self, update: Update) {
        match update {
            Update::Apply(object) => self.apply(&object),
            Update::Delete(_, key) => drop(self.services.remove(&key)),
            Update::Replace {
                objects,
                unreadable,
                ..
            } => {
                let listed = objects.iter().map(Object::key);
                let listed =
                    BTreeSet::from_iter(listed.chain(unreadable.into_iter().map(|it| it.1)));
                self.services.retain(|key, _| listed.contains(key));
                objects.iter().for_each(|object| self.apply(object));
                self.is_listed = true;
            }
        }
    }

    fn apply(&mut self, object: &Object) {
        let Some(service) = object.as_service().cloned() else {
            return;
        };
        if service.load_balancer.is_none() {
            self.services.remove(&service.key);
        } else if (self.services.get(&service.key)).is_none_or(|it| it.service != service) {
            let old = self.services.remove(&service.key);
            let old = old.filter(|it| it.service.uid == service.uid);
            let pool = |it: &Service| it.load_balancer.as_ref()?.pool.clone();
            let mut entry = Entry {
                service,
                in_flight: None,
                sharing_edit: 0,
                has_new_pool: false,
            };
            if let Some(old) = old {
                entry.has_new_pool = old.has_new_pool || pool(&old.service) != pool(&entry.service);
                entry.sharing_edit = old.sharing_edit;
                if old.addresses().next().is_some() && !shares_alike(&old.service, &entry.service) {
                    self.sharing_edits += 1;
                    entry.sharing_edit = self.sharing_edits;
                }
            }
            self.services.insert(entry.service.key.clone(), entry);
        }
    }

    /// The writes are independent: any may fail, and none relies on an address that another frees.
    pub fn plan(&mut self, config: &Config, reserved: &Reserved) -> Plan {
        if !self.is_listed {
            return Plan::default();
        }
        let in_use = BTreeSet::from_iter(self.services.values().flat_map(Entry::addresses));
        self.freed.retain(|ip| !in_use.contains(ip));
        self.freed.extend(self.in_use.difference(&in_use));
        (self.freed).drain(..self.freed.len().saturating_sub(MAX_FREED));
        self.in_use = in_use;
        plan::make(config, reserved, self.services.values(), &self.freed)
    }

    /// Call it before the next update.
    pub fn written(&mut self, write: &Write, outcome: Outcome) {
        if let Some(entry) = self.services.get_mut(&write.service.key) {
            let addresses = write.addresses.clone();
            entry.in_flight = Some(InFlight { addresses, outcome });
        }
    }
}

impl Entry {
    /// Those in its status, and those that may be by now.
    fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let assigned = (self.service.load_balancer.iter()).flat_map(|it| &it.assigned);
        let written = self.in_flight.iter().flat_map(|it| &it.addresses);
        assigned.chain(written).copied()
    }
}
