//! Which Services have each address, who may share one, and which are free.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::IpAddr;

use crate::address::Family;
use crate::load_balancers::{Pool, Range, Reserved};
use crate::objects::{Name, Service, TrafficPolicy, protocol_name};

pub struct Bookings<'a> {
    reserved: &'a Reserved,
    freed: &'a VecDeque<IpAddr>,
    users: HashMap<IpAddr, Vec<&'a Service>>,
    by_sharing_key: HashMap<&'a str, Vec<IpAddr>>,
    /// Given out only when a pool has nothing else.
    avoided: HashSet<IpAddr>,
    /// What is left to search of each pool, last range first.
    unsearched: HashMap<(Name, Family), Vec<Range>>,
}

impl<'a> Bookings<'a> {
    pub fn new(reserved: &'a Reserved, freed: &'a VecDeque<IpAddr>) -> Self {
        Self {
            reserved,
            freed,
            users: HashMap::new(),
            by_sharing_key: HashMap::new(),
            avoided: freed.iter().copied().collect(),
            unsearched: HashMap::new(),
        }
    }

    pub fn book(&mut self, ip: IpAddr, service: &'a Service) {
        let users = self.users.entry(ip).or_default();
        if let Some(key) = sharing_key(service).filter(|_| users.is_empty()) {
            self.by_sharing_key.entry(key).or_default().push(ip);
        }
        users.push(service);
    }

    /// Why the Service cannot have this address beside those that have it.
    pub fn conflict(&self, ip: IpAddr, service: &Service) -> Option<String> {
        let users = self.users.get(&ip)?.iter();
        users.filter(|it| it.key != service.key).find_map(|other| {
            let why = why_not_shared(service, other)?;
            Some(format!("Service {} has {ip}, and {why}", other.key))
        })
    }

    /// Whether a Service that has the address can keep it for now, although it could not get it.
    /// A new key or traffic policy reaches the sharers one at a time.
    pub fn tolerates(&self, ip: IpAddr, service: &Service) -> bool {
        (self.users.get(&ip).into_iter().flatten()).all(|other| {
            sharing_key(service).and(sharing_key(other)).is_some()
                && common_port(service, other).is_none()
        })
    }

    /// An address of these pools that the Service may share with those that have it.
    pub fn shared(&self, service: &Service, pools: &[&Pool], family: Family) -> Option<IpAddr> {
        let with_key = self.by_sharing_key.get(sharing_key(service)?)?;
        with_key.iter().copied().find(|&ip| {
            Family::of(ip) == family
                && pools.iter().any(|pool| pool.contains(ip))
                && self.reserved.find(ip).is_none()
                && self.conflict(ip, service).is_none()
        })
    }

    /// It stays free until it is booked.
    pub fn free(&mut self, pool: &Pool, family: Family) -> Option<IpAddr> {
        self.never_used(pool, family).or_else(|| {
            self.freed.iter().copied().find(|&ip| {
                Family::of(ip) == family
                    && pool.contains(ip)
                    && !self.users.contains_key(&ip)
                    && self.reserved.find(ip).is_none()
            })
        })
    }

    fn never_used(&mut self, pool: &Pool, family: Family) -> Option<IpAddr> {
        let ranges = self.unsearched.entry((pool.name.clone(), family));
        let ranges = ranges.or_insert_with(|| {
            let ranges = Vec::from_iter(pool.ranges_of(family));
            ranges.into_iter().rev().collect()
        });
        loop {
            let range = *ranges.last()?;
            let ip = range.first;
            let taken_up_to = match self.reserved.find(ip) {
                Some((reserved, _)) => reserved.last,
                None if self.users.contains_key(&ip) || self.avoided.contains(&ip) => ip,
                None => return Some(ip),
            };
            ranges.pop();
            ranges.extend(range.after(taken_up_to));
        }
    }
}

fn sharing_key(service: &Service) -> Option<&str> {
    service.load_balancer.as_ref()?.sharing_key.as_deref()
}

pub fn shares_alike(old: &Service, new: &Service) -> bool {
    sharing_key(old) == sharing_key(new) && old.ports == new.ports
}

fn common_port(one: &Service, other: &Service) -> Option<String> {
    let taken = HashSet::<_>::from_iter(other.ports.iter().map(|it| (it.port, it.protocol)));
    let port = (one.ports.iter()).find(|it| taken.contains(&(it.port, it.protocol)))?;
    Some(format!("{}/{}", port.port, protocol_name(port.protocol)))
}

fn why_not_shared(one: &Service, other: &Service) -> Option<String> {
    if sharing_key(one).is_none() || sharing_key(one) != sharing_key(other) {
        return Some("sharing needs the same metallb.io/allow-shared-ip on both".into());
    }
    if let Some(port) = common_port(one, other) {
        return Some(format!("both use the port {port}"));
    }
    let [mine, theirs] = [one, other].map(|service| {
        let request = service.load_balancer.as_ref();
        let is_local = service.external_policy == TrafficPolicy::Local;
        request.filter(|_| is_local).map(|it| &it.selector)
    });
    (mine != theirs).then(|| {
        "sharing under externalTrafficPolicy Local needs that policy and the same selector on both"
            .into()
    })
}
