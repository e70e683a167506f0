//! Undoes what others have done to the maps, in steps short enough to fit between changes.

use bytemuck::Pod;
use fairlead_abi::{BackendKey, BackendSetId, FrontendKey, MemberKey, ServicePortId};
use fairlead_abi::{Frontend, SourceRangeKey};

use super::{ServiceTables, encode, sets};
use crate::{Result, Table};

/// The checks in one step: about a millisecond's worth.
const STEP: usize = 512;

/// One pass over the maps. They may change between its steps.
pub struct Resync {
    checks: Box<dyn Iterator<Item = Result<Check>>>,
    repaired: u64,
}

impl Resync {
    /// The entries that were wrong, missing or not ours, so far.
    pub fn repaired(&self) -> u64 {
        self.repaired
    }
}

enum Check {
    // The kernel has this. Should it?
    FoundFrontend(FrontendKey),
    FoundBackend(BackendKey),
    FoundMember(MemberKey),
    FoundRange(SourceRangeKey),
    // The kernel should have this. Does it?
    Set(BackendSetId),
    Port(ServicePortId),
    Frontend(FrontendKey),
}

impl ServiceTables {
    pub fn start_resync(&self) -> Resync {
        fn found<K: Pod, V: Pod>(
            table: &Table<K, V>,
            check: fn(K) -> Check,
        ) -> impl Iterator<Item = Result<Check>> + use<K, V> {
            table.entries().map(move |entry| Ok(check(entry?.0)))
        }
        let sets = Vec::from_iter(self.sets.ids()).into_iter();
        let ports = Vec::from_iter(self.ports.ids()).into_iter();
        let frontends = Vec::from_iter(self.frontends.keys().copied()).into_iter();
        let expected = (sets.map(Check::Set))
            .chain(ports.map(Check::Port))
            .chain(frontends.map(Check::Frontend));
        // Strays go first, as they may be taking the room that repairs need.
        let checks = found(&self.maps.frontends, Check::FoundFrontend)
            .chain(found(&self.maps.backends, Check::FoundBackend))
            .chain(found(&self.maps.members, Check::FoundMember))
            .chain(found(&self.maps.source_ranges, Check::FoundRange))
            .chain(expected.map(Ok));
        Resync {
            checks: Box::new(checks),
            repaired: 0,
        }
    }

    /// Takes one step, and returns whether the pass is over. Commit after it.
    pub fn continue_resync(&mut self, resync: &mut Resync) -> Result<bool> {
        for _ in 0..STEP {
            let Some(check) = resync.checks.next() else {
                return Ok(true);
            };
            let repaired = self.repair(check?)?;
            resync.repaired += repaired;
            self.flows_are_stale |= repaired > 0;
        }
        Ok(false)
    }

    fn repair(&self, check: Check) -> Result<u64> {
        let maps = &self.maps;
        match check {
            Check::FoundFrontend(key) => {
                remove_unless(self.frontends.contains_key(&key), &maps.frontends, &key)
            }
            Check::FoundBackend(key) => {
                let known = (key.slot as usize) < self.sets.backends(key.set).len();
                remove_unless(known, &maps.backends, &key)
            }
            Check::FoundMember(key) => {
                let port = self.ports.get(key.service_port);
                let known = port.is_some_and(|port| port.members.contains_key(&key.backend));
                remove_unless(known, &maps.members, &key)
            }
            Check::FoundRange(key) => {
                let port = self.ports.get(encode::range_owner(&key));
                let known = port.is_some_and(|port| port.source_ranges.contains(&key));
                remove_unless(known, &maps.source_ranges, &key)
            }
            Check::Set(id) => maps
                .backends
                .restore(sets::slots(id, self.sets.backends(id))),
            Check::Port(id) => {
                let Some(port) = self.ports.get(id) else {
                    return Ok(0);
                };
                let members = port.members.iter();
                let members = members.map(|(&it, &member)| (encode::member_key(id, it), member));
                // A lookup in a trie also finds a wider range, and then nothing is amiss yet.
                let ranges = port.source_ranges.iter().map(|&key| (key, 0));
                Ok(maps.members.restore(members)? + maps.source_ranges.restore(ranges)?)
            }
            Check::Frontend(key) => {
                let frontend: Option<Frontend> = self.frontends.get(&key).copied();
                maps.frontends.restore(frontend.map(|value| (key, value)))
            }
        }
    }
}

fn remove_unless<K: Pod, V: Pod>(known: bool, table: &Table<K, V>, key: &K) -> Result<u64> {
    Ok(u64::from(!known && table.remove(key)?))
}
