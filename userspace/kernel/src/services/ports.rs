//! What belongs to a Service port rather than to a frontend: its members and source ranges.
//!
//! New entries are added before the port's frontends are switched, and old ones are removed
//! afterwards, so that they suit both the old frontends and the new.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use fairlead_abi::{
    Backend, Member, MemberFlags, MemberKey, ServicePortId, SourceRangeKey, Subject,
};
use fairlead_model::services::PortPlan;

use super::encode;
use crate::error::Result;
use crate::maps::Maps;
use crate::table::Table;

#[derive(Default)]
struct PortEntries {
    members: HashMap<Backend, Member>,
    source_ranges: HashSet<SourceRangeKey>,
}

pub struct Ports {
    members: Table<MemberKey, Member>,
    source_ranges: Table<SourceRangeKey, u32>,
    /// Most ports have neither, and are not here.
    entries: HashMap<ServicePortId, PortEntries>,
    last_epoch: u32,
}

impl Ports {
    pub fn adopt(maps: &Maps) -> Result<Self> {
        let mut entries = HashMap::<_, PortEntries>::new();
        for entry in maps.members.entries() {
            let (key, member) = entry?;
            let port = entries.entry(key.service_port).or_default();
            port.members.insert(key.backend, member);
        }
        for entry in maps.source_ranges.entries() {
            let (key, _) = entry?;
            let port = entries.entry(encode::range_owner(&key)).or_default();
            port.source_ranges.insert(key);
        }
        Ok(Self {
            members: maps.members.clone(),
            source_ranges: maps.source_ranges.clone(),
            entries,
            // Affinity entries may hold any epoch that an earlier agent gave out.
            last_epoch: RandomState::new().hash_one(()) as u32,
        })
    }

    pub fn ids(&self) -> impl Iterator<Item = ServicePortId> {
        self.entries.keys().copied()
    }

    pub fn has_member(&self, key: &MemberKey) -> bool {
        let port = self.entries.get(&key.service_port);
        port.is_some_and(|port| port.members.contains_key(&key.backend))
    }

    pub fn has_range(&self, key: &SourceRangeKey) -> bool {
        let port = self.entries.get(&encode::range_owner(key));
        port.is_some_and(|port| port.source_ranges.contains(key))
    }

    pub fn members(&self, id: ServicePortId) -> Vec<(MemberKey, Member)> {
        let members = self.entries.get(&id).into_iter().flat_map(|it| &it.members);
        Vec::from_iter(members.map(|(&it, &member)| (encode::member_key(id, it), member)))
    }

    pub fn ranges(&self, id: ServicePortId) -> Vec<(SourceRangeKey, u32)> {
        let port = self.entries.get(&id).into_iter();
        Vec::from_iter(port.flat_map(|it| &it.source_ranges).map(|&key| (key, 0)))
    }

    pub fn add_entries(&mut self, plan: &PortPlan) -> Result<()> {
        if plan.members.is_empty() && plan.source_ranges.is_empty() {
            return Ok(());
        }
        let port = self.entries.entry(plan.id).or_default();
        for (&address, &flags) in &plan.members {
            let backend = encode::backend(address);
            let old = port.members.get(&backend).copied();
            let new = match old {
                Some(old) if old.flags != MemberFlags::NONE || flags == old.flags => Member {
                    flags: old.flags | flags,
                    ..old
                },
                Some(old) => Member {
                    flags,
                    backend_epoch: old.next_epoch(),
                },
                None => {
                    self.last_epoch = self.last_epoch.wrapping_add(1);
                    let backend_epoch = self.last_epoch;
                    Member {
                        flags,
                        backend_epoch,
                    }
                }
            };
            if old != Some(new) {
                (self.members).insert(&encode::member_key(plan.id, backend), &new)?;
                port.members.insert(backend, new);
            }
        }
        for range in &plan.source_ranges {
            let key = encode::source_range(plan.id, range);
            if !port.source_ranges.contains(&key) {
                self.source_ranges.insert(&key, &0)?;
                port.source_ranges.insert(key);
            }
        }
        Ok(())
    }

    pub fn prune_entries(&mut self, plan: &PortPlan, stale: &mut HashSet<Subject>) -> Result<()> {
        let ranges = plan.source_ranges.iter();
        let ranges = ranges.map(|range| encode::source_range(plan.id, range));
        let flags_of = |backend: &Backend| plan.members.get(&backend.socket_address()).copied();
        self.retain(plan.id, flags_of, &ranges.collect(), stale)
    }

    pub fn remove(&mut self, id: ServicePortId, stale: &mut HashSet<Subject>) -> Result<()> {
        self.retain(id, |_| None, &HashSet::new(), stale)
    }

    fn retain(
        &mut self,
        id: ServicePortId,
        flags_of: impl Fn(&Backend) -> Option<MemberFlags>,
        ranges: &HashSet<SourceRangeKey>,
        stale: &mut HashSet<Subject>,
    ) -> Result<()> {
        let Some(port) = self.entries.get_mut(&id) else {
            return Ok(());
        };
        let changes: Vec<_> = (port.members.iter())
            .map(|(backend, &old)| (*backend, old, flags_of(backend)))
            .filter(|&(_, old, flags)| flags != Some(old.flags))
            .collect();
        for (backend, old, flags) in changes {
            let key = encode::member_key(id, backend);
            if let Some(flags) = flags {
                let new = Member { flags, ..old };
                self.members.insert(&key, &new)?;
                port.members.insert(backend, new);
            } else {
                self.members.remove(&key)?;
                port.members.remove(&backend);
                stale.insert(backend.address.ip().into());
            }
        }
        for key in &port.source_ranges - ranges {
            self.source_ranges.remove(&key)?;
            port.source_ranges.remove(&key);
        }
        if port.members.is_empty() && port.source_ranges.is_empty() {
            self.entries.remove(&id);
        }
        Ok(())
    }
}
