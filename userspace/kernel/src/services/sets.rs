//! Backend sets: immutable, found by their contents, and freed a while after their last use.
//!
//! Finding sets by contents is what lets a new agent adopt them with no stored state.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_abi::{Backend, BackendKey, BackendSetId, Frontend};

use crate::{Result, Table};

/// A packet may have read a frontend just before it was switched, and still need the old set.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct SetRef {
    pub id: BackendSetId,
    pub count: u32,
}

impl SetRef {
    pub const NONE: Self = Self {
        id: BackendSetId::NONE,
        count: 0,
    };
}

struct Set {
    backends: Arc<[Backend]>,
    /// How many choices of frontends name it.
    uses: u32,
    /// How often it is in the queue of the retired. Only its last turn there frees it.
    turns: u32,
}

pub struct BackendSets {
    table: Table<BackendKey, Backend>,
    sets: HashMap<BackendSetId, Set>,
    by_contents: HashMap<Arc<[Backend]>, BackendSetId>,
    retired: VecDeque<(Instant, BackendSetId)>,
    last_id: BackendSetId,
}

impl BackendSets {
    pub fn adopt<'a>(
        table: Table<BackendKey, Backend>,
        frontends: impl Iterator<Item = &'a Frontend>,
    ) -> Result<Self> {
        let mut slots: Vec<_> = table.entries().collect::<Result<_>>()?;
        slots.sort_unstable_by_key(|(key, _)| (key.set, key.slot));
        let mut this = Self {
            table,
            sets: HashMap::new(),
            by_contents: HashMap::new(),
            retired: VecDeque::new(),
            last_id: slots.last().map_or(BackendSetId::NONE, |(key, _)| key.set),
        };
        for set in slots.chunk_by(|a, b| a.0.set == b.0.set) {
            // A set with a gap is not adopted: its frontends get a new one.
            let is_whole = (0..).zip(set).all(|(slot, (key, _))| key.slot == slot);
            if is_whole && set[0].0.set != BackendSetId::NONE {
                this.add(set[0].0.set, set.iter().map(|slot| slot.1).collect());
            }
        }
        for frontend in frontends {
            this.hold(frontend);
            // A new set must not take an id that a frontend names already.
            this.last_id = sets_of(frontend).into_iter().fold(this.last_id, Ord::max);
        }
        Ok(this)
    }

    /// A set that no frontend goes on to hold is freed in due course.
    pub fn find_or_write(&mut self, backends: &[Backend]) -> Result<SetRef> {
        let count = backends.len() as u32;
        if let Some(&id) = self.by_contents.get(backends) {
            return Ok(SetRef { id, count });
        }
        let id = self.unused_id();
        let keys: Vec<_> = slots(id, backends).map(|(key, _)| key).collect();
        if let Err(error) = self.table.insert_all(&keys, backends) {
            // They went in in order. Whatever stays behind is removed by the next resync.
            for key in &keys {
                if !self.table.remove(key).unwrap_or(false) {
                    break;
                }
            }
            return Err(error);
        }
        self.add(id, backends.into());
        Ok(SetRef { id, count })
    }

    pub fn hold(&mut self, frontend: &Frontend) {
        for id in sets_of(frontend) {
            if let Some(set) = self.sets.get_mut(&id) {
                set.uses += 1;
            }
        }
    }

    pub fn release(&mut self, frontend: &Frontend) {
        for id in sets_of(frontend) {
            let Some(set) = self.sets.get_mut(&id) else {
                continue;
            };
            set.uses = set.uses.saturating_sub(1);
            if set.uses == 0 {
                set.turns += 1;
                self.retired.push_back((Instant::now() + GRACE, id));
            }
        }
    }

    pub fn next_retirement(&self) -> Option<Instant> {
        self.retired.front().map(|&(due, _)| due)
    }

    pub fn free_retired(&mut self, now: Instant) -> Result<()> {
        while let Some((_, id)) = self.retired.pop_front_if(|&mut (due, _)| due <= now) {
            let Some(set) = self.sets.get_mut(&id) else {
                continue;
            };
            set.turns -= 1;
            if set.turns > 0 || set.uses > 0 {
                continue;
            }
            let backends = set.backends.clone();
            self.sets.remove(&id);
            if self.by_contents.get(&backends) == Some(&id) {
                self.by_contents.remove(&backends);
            }
            for (key, _) in slots(id, &backends) {
                self.table.remove(&key)?;
            }
        }
        if self.retired.is_empty() {
            self.retired.shrink_to(64);
        }
        Ok(())
    }

    pub fn ids(&self) -> impl Iterator<Item = BackendSetId> {
        self.sets.keys().copied()
    }

    /// Empty if there is no such set.
    pub fn backends(&self, id: BackendSetId) -> &[Backend] {
        self.sets.get(&id).map_or(&[], |set| &set.backends)
    }

    fn add(&mut self, id: BackendSetId, backends: Arc<[Backend]>) {
        self.by_contents.insert(backends.clone(), id);
        let (uses, turns) = (0, 1);
        let set = Set {
            backends,
            uses,
            turns,
        };
        self.sets.insert(id, set);
        self.retired.push_back((Instant::now() + GRACE, id));
    }

    fn unused_id(&mut self) -> BackendSetId {
        loop {
            self.last_id.0 = self.last_id.0.wrapping_add(1);
            if self.last_id != BackendSetId::NONE && !self.sets.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }
}

pub fn slots(
    set: BackendSetId,
    backends: &[Backend],
) -> impl Iterator<Item = (BackendKey, Backend)> {
    let numbered = (0..).zip(backends);
    numbered.map(move |(slot, &backend)| (BackendKey { set, slot }, backend))
}

fn sets_of(frontend: &Frontend) -> [BackendSetId; 3] {
    [frontend.pod.set, frontend.node.set, frontend.outside.set]
}
