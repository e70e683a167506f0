//! The writer of the domain names' ids, the resolvers and the grace period.
//!
//! Flows and pods' tables hold ids, so a name keeps its id through restarts, and also while no rule
//! uses it.

use std::collections::{BTreeMap, HashMap, HashSet};

use fairlead_abi::{
    Address, DNS_PORT, DnsSettings, NameId, NameIds, Protocol, ResolverFlags, Subject, WireName,
};
use fairlead_model::objects::DomainName;
use fairlead_model::policy::{Dns, MemberChange, SetId};

use crate::error::{Error, Result};
use crate::maps::Maps;
use crate::writer::diff::WriteStats;

pub struct DomainNames {
    maps: Maps,
    ids: HashMap<DomainName, NameId>,
    names: BTreeMap<NameId, DomainName>,
    settings: DnsSettings,
    resolvers: HashMap<Address, ResolverFlags>,
    sets: HashMap<SetId, Vec<DomainName>>,
    /// The positions in each set whose names have no id yet, and why.
    waiting: HashMap<SetId, (Vec<u32>, String)>,
}

impl DomainNames {
    pub fn adopt(maps: &Maps) -> Result<Self> {
        let mut names = BTreeMap::new();
        for entry in maps.domain_names.entries() {
            let (wire, ids) = entry?;
            for (id, is_wildcard) in [(ids.exact, false), (ids.wildcard, true)] {
                let name = DomainName::from_wire(&wire, is_wildcard).filter(|_| id != NameId::NONE);
                names.extend(name.map(|name| (id, name)));
            }
        }
        Ok(Self {
            maps: maps.clone(),
            ids: names.iter().map(|(&id, name)| (name.clone(), id)).collect(),
            names,
            settings: maps.dns_settings.get(&0)?.unwrap_or_default(),
            resolvers: HashMap::new(),
            sets: HashMap::new(),
            waiting: HashMap::new(),
        })
    }

    pub fn name(&self, id: NameId) -> Option<&DomainName> {
        self.names.get(&id)
    }

    /// The ids that an answer for `name` is learned under.
    pub fn matching(&self, name: &DomainName) -> Vec<NameId> {
        let matching = self.names.iter().filter(|(_, it)| it.covers(name));
        matching.map(|(&id, _)| id).collect()
    }

    pub fn configure(&mut self, dns: Dns) -> Result<()> {
        self.settings.grace = dns.grace.as_secs().try_into().unwrap_or(u32::MAX);
        self.maps.dns_settings.insert(&0, &self.settings)?;
        self.resolvers =
            HashMap::from_iter(dns.resolvers.into_iter().map(|(ip, it)| (ip.into(), it)));
        let mut stats = WriteStats::default();
        let changed = stats.reconcile(&self.maps.resolvers, &self.resolvers, |_| true)?;
        // A socket that is already open may now lead to a trusted resolver.
        let questions = (!changed.is_empty()).then_some(Subject::port(Protocol::UDP, DNS_PORT));
        self.maps.generation.raise(questions)?;
        stats.failures.into_iter().next().map_or(Ok(()), Err)
    }

    pub fn create(&mut self, set: SetId, names: Vec<DomainName>) {
        (self.waiting).insert(set, ((0..names.len() as u32).collect(), String::new()));
        self.sets.insert(set, names);
    }

    pub fn discard(&mut self, set: SetId) {
        self.sets.remove(&set);
        self.waiting.remove(&set);
    }

    /// Why a set lacks some of its names, if it does.
    pub fn fault(&self, set: SetId) -> Option<&String> {
        self.waiting.get(&set).map(|(_, fault)| fault)
    }

    /// Gives the waiting names ids, and returns what the peers trie needs for them.
    pub fn write(&mut self) -> Vec<MemberChange> {
        let (mut members, mut unused) = (Vec::new(), None);
        for (set, (mut positions, mut fault)) in std::mem::take(&mut self.waiting) {
            positions.retain(|&position| {
                let name = self.sets[&set][position as usize].clone();
                let member = |id: NameId| MemberChange {
                    set,
                    address: id.address().ip(),
                    membership: Some(position),
                };
                match self.id_of(name, &mut unused) {
                    Ok(id) => members.push(member(id)),
                    Err(error) => {
                        fault = error.to_string();
                        return true;
                    }
                }
                false
            });
            if !positions.is_empty() {
                self.waiting.insert(set, (positions, fault));
            }
        }
        members
    }

    /// `unused` caches the ids that may give up their room.
    fn id_of(&mut self, name: DomainName, unused: &mut Option<Vec<NameId>>) -> Result<NameId> {
        if let Some(&id) = self.ids.get(&name) {
            return Ok(id);
        }
        let capacity = self.maps.domain_names.capacity();
        if self.names.len() >= capacity as usize {
            let map = fairlead_abi::maps::DOMAIN_NAMES.name();
            let victim = unused.get_or_insert_with(|| self.unused()).pop();
            let victim = victim.ok_or(Error::TableFull { map, capacity })?;
            if let Some(old) = self.names.remove(&victim) {
                self.ids.remove(&old);
                self.write_entry(&old)?;
            }
        }
        // Counting up, so that an id is used again as late as possible.
        let mut id = self.settings.last_name;
        while id == self.settings.last_name || id == NameId::NONE || self.names.contains_key(&id) {
            id.0 = id.0.wrapping_add(1);
        }
        self.settings.last_name = id;
        self.maps.dns_settings.insert(&0, &self.settings)?;
        self.ids.insert(name.clone(), id);
        if let Err(error) = self.write_entry(&name) {
            self.ids.remove(&name);
            return Err(error);
        }
        self.names.insert(id, name);
        Ok(id)
    }

    /// The lowest id comes last.
    fn unused(&self) -> Vec<NameId> {
        let used = HashSet::<_>::from_iter(self.sets.values().flatten());
        let unused = self.names.iter().filter(|(_, name)| !used.contains(name));
        unused.rev().map(|(&id, _)| id).collect()
    }

    fn write_entry(&self, name: &DomainName) -> Result<()> {
        match self.entry(name) {
            (wire, ids) if ids == NameIds::default() => {
                self.maps.domain_names.remove(&wire).map(drop)
            }
            (wire, ids) => self.maps.domain_names.insert(&wire, &ids),
        }
    }

    fn entry(&self, name: &DomainName) -> (WireName, NameIds) {
        let [exact, wildcard] = [false, true].map(|is_wildcard| {
            let mut name = name.clone();
            name.is_wildcard = is_wildcard;
            self.ids.get(&name).copied().unwrap_or(NameId::NONE)
        });
        (name.wire(), NameIds { exact, wildcard })
    }

    pub fn ids(&self) -> impl Iterator<Item = NameId> {
        self.names.keys().copied()
    }

    pub fn desired(&self, id: NameId) -> Vec<(WireName, NameIds)> {
        Vec::from_iter(self.name(id).map(|name| self.entry(name)))
    }

    pub fn desired_settings(&self) -> Vec<(u32, DnsSettings)> {
        vec![(0, self.settings)]
    }

    pub fn resolvers(&self) -> &HashMap<Address, ResolverFlags> {
        &self.resolvers
    }
}
