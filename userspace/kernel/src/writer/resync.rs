//! Repairs what others have done to a writer's maps, in steps short enough to fit between updates.

use std::collections::VecDeque;
use std::time::Instant;

use bytemuck::{Pod, bytes_of};

use super::diff::WriteStats;
use crate::error::Result;
use crate::generation::GenerationHandle;
use crate::table::Table;

/// The entries that one step checks: about a millisecond's worth.
const STEP: usize = 512;

/// The periodic work of a writer. It has no timers: the caller decides when each part runs.
pub trait MapWriter: Sized + 'static {
    /// When [`Self::release`] next has work.
    fn next_release(&self) -> Option<Instant>;

    /// Frees the replaced entries whose grace period is over at `now`.
    fn release(&mut self, now: Instant) -> Result<()>;

    fn start_resync(&self) -> Resync<Self>;
}

/// Checks some entries and returns how many, or None when it has checked all.
type Phase<W> = Box<dyn FnMut(&W, &mut WriteStats) -> Option<usize> + Send>;

/// One pass over the maps of a writer `W`. Its desired state may change between the steps, so
/// each step asks for it again.
pub struct Resync<W> {
    phases: VecDeque<Phase<W>>,
    generation: GenerationHandle,
    repaired: u64,
}

impl<W: 'static> Resync<W> {
    pub(crate) fn new(generation: &GenerationHandle) -> Self {
        Self {
            phases: VecDeque::new(),
            generation: generation.clone(),
            repaired: 0,
        }
    }

    /// The entries that were wrong, missing or not ours, so far.
    pub fn repaired(&self) -> u64 {
        self.repaired
    }

    /// Returns whether the pass is over. It can go on after an error.
    pub fn step(&mut self, writer: &W) -> Result<bool> {
        let (mut stats, mut checked) = (WriteStats::default(), 0);
        while let Some(phase) = self.phases.front_mut().filter(|_| checked < STEP) {
            match phase(writer, &mut stats) {
                Some(entries) => checked += entries,
                None => drop(self.phases.pop_front()),
            }
        }
        self.repaired += stats.changes;
        if stats.changes > 0 {
            // A wrong entry may have admitted flows, or sent them to a wrong backend.
            self.generation.raise_for_all()?;
        }
        let first_error = stats.failures.into_iter().next();
        first_error.map_or(Ok(self.phases.is_empty()), Err)
    }

    /// Adds a phase that removes the entries of `table` that are not desired.
    pub(crate) fn prune<K: Pod + Send, V: Pod + Send>(
        mut self,
        table: &Table<K, V>,
        is_desired: fn(&W, &K) -> bool,
    ) -> Self {
        let (table, mut actual) = (table.clone(), table.entries());
        self.phases.push_back(Box::new(move |writer, stats| {
            let prune = |(key, _)| Ok(!is_desired(writer, &key) && table.remove(&key)?);
            stats.record(actual.next()?.and_then(prune));
            Some(1)
        }));
        self
    }

    /// Adds a phase that writes each group's desired entries where they are missing or different.
    /// A group that has gone meanwhile has no entries.
    pub(crate) fn restore<G: Send + 'static, K: Pod + Send, V: Pod + Send>(
        self,
        table: &Table<K, V>,
        groups: impl Iterator<Item = G>,
        desired: fn(&W, G) -> Vec<(K, V)>,
    ) -> Self {
        let whole = move |writer: &W, group| (desired(writer, group), None);
        self.restore_in_parts(table, groups, whole, |a, b| bytes_of(a) == bytes_of(b))
    }

    /// Like [`Self::restore`], for groups too large for one step: `desired` also returns the rest
    /// of the group. `is_same` gets the actual value, then the desired one.
    pub(crate) fn restore_in_parts<G: Send + 'static, K: Pod + Send, V: Pod + Send>(
        mut self,
        table: &Table<K, V>,
        groups: impl Iterator<Item = G>,
        desired: impl Fn(&W, G) -> (Vec<(K, V)>, Option<G>) + Send + 'static,
        is_same: fn(&V, &V) -> bool,
    ) -> Self {
        let (table, mut groups) = (table.clone(), Vec::from_iter(groups));
        self.phases.push_back(Box::new(move |writer, stats| {
            let (entries, rest) = desired(writer, groups.pop()?);
            groups.extend(rest);
            for (key, value) in &entries {
                stats.record(table.ensure_by(key, value, is_same));
            }
            Some(entries.len().max(1))
        }));
        self
    }
}
