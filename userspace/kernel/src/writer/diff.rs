//! Compares desired state with what the kernel holds, and writes the difference.

use std::collections::HashMap;
use std::hash::Hash;

use bytemuck::Pod;

use crate::error::{Error, Result};
use crate::table::Table;

/// The desired entries that are missing or different.
pub fn changed<'a, K: Eq + Hash, V: PartialEq>(
    desired: &'a HashMap<K, V>,
    actual: &'a HashMap<K, V>,
) -> impl Iterator<Item = (&'a K, &'a V)> {
    (desired.iter()).filter(|(key, value)| actual.get(key) != Some(value))
}

/// The actual entries that are not desired.
pub fn surplus<'a, K: Eq + Hash, V>(
    desired: &'a HashMap<K, V>,
    actual: &'a HashMap<K, V>,
) -> impl Iterator<Item = (&'a K, &'a V)> {
    actual.iter().filter(|(key, _)| !desired.contains_key(key))
}

/// Counts the changes of a pass, and collects its failures so that one does not block the rest.
#[derive(Default)]
pub struct WriteStats {
    pub changes: u64,
    pub failures: Vec<Error>,
}

impl WriteStats {
    pub fn record(&mut self, changed: Result<bool>) {
        match changed {
            Ok(changed) => self.changes += u64::from(changed),
            Err(error) => self.failures.push(error),
        }
    }

    pub fn record_many(&mut self, changes: Result<u64>) {
        match changes {
            Ok(changes) => self.changes += changes,
            Err(error) => self.failures.push(error),
        }
    }

    pub fn record_write(&mut self, outcome: Result<()>) {
        self.record(outcome.map(|()| true));
    }

    /// Makes the entries of `table` that are ours equal to `desired`, adding before it removes.
    /// It reads the whole map at once: a large one needs a resync in steps. Returns the keys that
    /// differed.
    pub fn reconcile<K: Pod + Eq + Hash, V: Pod + PartialEq>(
        &mut self,
        table: &Table<K, V>,
        desired: &HashMap<K, V>,
        is_ours: fn(&V) -> bool,
    ) -> Result<Vec<K>> {
        let (actual, mut keys) = (table.entries().collect::<Result<_>>()?, Vec::new());
        for (key, value) in changed(desired, &actual) {
            self.record_write(table.insert(key, value));
            keys.push(*key);
        }
        for (key, _) in surplus(desired, &actual).filter(|(_, value)| is_ours(value)) {
            self.record(table.remove(key));
            keys.push(*key);
        }
        Ok(keys)
    }
}
