//! Moves the flows to tables of another size while packets keep coming.
//!
//! Hooks are swapped one at a time, so each step must work beside the one before. The new tables
//! are pinned in a directory whose name tells the next agent where to go on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use fairlead_abi::maps as names;

use crate::bpf::Map;
use crate::datapath::{Loader, Programs};
use crate::error::{Doing, Error, Result};
use crate::maps::{FlowTables, Maps};
use crate::netlink::Netlink;
use crate::pins::{self, Pins};
use crate::{flows, hooks};

pub(crate) const TABLES: [&str; 4] = [
    names::FLOWS_V4,
    names::FLOWS_V6,
    names::PENDING_V4,
    names::PENDING_V6,
];

/// Hooks are learning to read the new tables. None writes them, so they can be thrown away.
const PREPARING: &str = "resize-preparing";
/// Every hook reads both, and some write the new ones. There is no way back.
const MOVING: &str = "resize-moving";
/// Every hook writes the new tables, and they hold every flow.
const MOVED: &str = "resize-moved";

/// Neither a swap nor a copy waits for runs of a program, which take microseconds.
const STRAGGLERS: Duration = Duration::from_millis(100);

pub(crate) struct Resize<'a> {
    pub object: &'a [u8],
    pub bpffs: &'a Path,
    pub max_flows: u32,
}

impl Resize<'_> {
    /// Finishes what an earlier agent began, then gives the pinned tables the wanted size.
    pub(crate) fn run(&self) -> Result<()> {
        self.discard()?;
        if self.stage(MOVING).exists() {
            tracing::info!("finishing an interrupted resize of the flow tables");
            self.move_flows(&self.writers(MOVING)?)?;
        }
        self.switch_pins()?;

        // Loading creates the maps that are missing, and reports those that are damaged.
        let Ok(maps) = Maps::open_pinned(self.bpffs) else {
            return Ok(());
        };
        let (from, to) = (maps.max_flows(), self.max_flows);
        if maps.flows_v4.confirmed.capacity() == names::confirmed_entries(to) {
            return Ok(());
        }
        match self.prepare(&maps) {
            Ok(writers) => {
                rename(&self.stage(PREPARING), &self.stage(MOVING))?;
                self.move_flows(&writers)?;
                tracing::info!(from, to, "resized the flow tables");
                self.switch_pins()
            }
            Err(error) => {
                tracing::warn!(
                    "keeping the flow tables of {from} flows until a later start, in spite of \
                     --max-flows {to}: {error}"
                );
                self.discard()
            }
        }
    }

    fn pins(&self) -> Pins {
        Pins::at(self.bpffs)
    }

    fn stage(&self, name: &str) -> PathBuf {
        self.pins().maps().join(name)
    }

    fn discard(&self) -> Result<()> {
        let unused = self.stage(PREPARING);
        if !unused.exists() {
            return Ok(());
        }
        fs::remove_dir_all(&unused).doing(|| format!("remove {}", unused.display()))
    }

    fn programs(&self, written: &Path, also_read: &Path) -> Result<Programs> {
        Loader::new(self.max_flows, None)
            .pinned(&self.pins().maps())?
            .resizing(written, also_read)
            .load_lazily(self.object)
    }

    fn writers(&self, stage: &str) -> Result<Programs> {
        self.programs(&self.stage(stage), &self.pins().maps())
    }

    /// Returns the programs that only read the new tables, and those that write them.
    pub(crate) fn create_tables(&self) -> Result<[Programs; 2]> {
        let new = self.stage(PREPARING);
        pins::create_private(&new)?;
        let writers = self.writers(PREPARING)?;
        Ok([self.programs(&self.pins().maps(), &new)?, writers])
    }

    /// Does all that can be undone, and returns the programs for the next step, verified.
    fn prepare(&self, maps: &Maps) -> Result<Programs> {
        flows::reclaim_idle(maps)?;
        let capacity = names::confirmed_entries(self.max_flows);
        let entries = (maps.flows_v4.confirmed.count()?).max(maps.flows_v6.confirmed.count()?);
        if entries > capacity as usize {
            return Err(Error::TooManyFlows(entries / 2));
        }
        let [readers, writers] = self.create_tables()?;
        for name in self.swap_in(&readers)? {
            writers.fd(name)?;
        }
        Ok(writers)
    }

    fn swap_in(&self, programs: &Programs) -> Result<Vec<&'static str>> {
        let used = hooks::swap_all(&mut Netlink::open()?, &self.pins(), programs)?;
        thread::sleep(STRAGGLERS);
        Ok(used)
    }

    fn move_flows(&self, writers: &Programs) -> Result<()> {
        self.swap_in(writers)?;
        let (current, moving) = (self.pins().maps(), self.stage(MOVING));
        let old = Maps::open_pinned(self.bpffs)?;
        let new = Maps::collect(&moving, |name| {
            let directory = if TABLES.contains(&name) {
                &moving
            } else {
                &current
            };
            Map::open(&directory.join(name))
        })?;
        old.flows_v4.move_to(&new.flows_v4)?;
        old.flows_v6.move_to(&new.flows_v6)?;
        rename(&moving, &self.stage(MOVED))
    }

    /// The old tables go with the last program that reads them, once the plain ones are attached.
    fn switch_pins(&self) -> Result<()> {
        let moved = self.stage(MOVED);
        if !moved.exists() {
            return Ok(());
        }
        for name in TABLES.into_iter().filter(|name| moved.join(name).exists()) {
            rename(&moved.join(name), &self.pins().maps().join(name))?;
        }
        fs::remove_dir(&moved).doing(|| format!("remove {}", moved.display()))
    }
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).doing(|| format!("rename {} to {}", from.display(), to.display()))
}

impl<const N: usize> FlowTables<N> {
    /// Leaves nothing behind. The next programs remove from the new tables alone, and a hook that
    /// still reads both would then find the old entry.
    fn move_to(&self, new: &Self) -> Result<()> {
        self.copy_to(new)?;
        thread::sleep(STRAGGLERS);
        for table in [&self.pending, &self.confirmed] {
            for entry in table.entries() {
                table.remove(&entry?.0)?;
            }
        }
        Ok(())
    }

    /// What `new` has already is more recent. Each entry is read again just before it is copied,
    /// since the programs may have ended its flow after the batch was read.
    fn copy_to(&self, new: &Self) -> Result<()> {
        let oldest = self.oldest_pending_that_fits(new.pending.capacity())?;
        for entry in self.pending.entries() {
            let (key, listed) = entry?;
            if listed.last_seen.0 >= oldest
                && let Some(half) = self.pending.get(&key)?
            {
                new.pending.insert_new(&key, &half)?;
            }
        }
        for entry in self.confirmed.entries() {
            let (key, _) = entry?;
            let Some(half) = self.confirmed.get(&key)? else {
                continue;
            };
            match new.confirmed.insert_new(&key, &half) {
                // As the programs do with a flow that finds no room.
                Err(Error::TableFull { .. }) => new.pending.insert_new(&key, &half)?,
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// An LRU is mostly long-closed flows, which must not push handshakes out of a smaller one.
    fn oldest_pending_that_fits(&self, capacity: u32) -> Result<u32> {
        if capacity >= self.pending.capacity() {
            return Ok(0);
        }
        let mut by_second = BTreeMap::<u32, u32>::new();
        for entry in self.pending.entries() {
            *by_second.entry(entry?.1.last_seen.0).or_default() += 1;
        }
        let mut kept = 0;
        let last = by_second.into_iter().rev().find(|(_, entries)| {
            kept += entries;
            kept >= capacity / 2
        });
        Ok(last.map_or(0, |(second, _)| second))
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use fairlead_abi::{Flow, FlowKey, Port, V4, V6};

    use super::*;
    use crate::bpf::MapKind;
    use crate::scratch;

    fn moves_everything<const N: usize>() {
        let [old, new] = [8192, 16_384].map(|capacity| FlowTables::<N> {
            confirmed: scratch::table(MapKind::HASH, capacity),
            pending: scratch::table(MapKind::HASH, capacity),
        });
        for port in 0..8000 {
            let mut key = FlowKey::<N>::zeroed();
            key.tuple.source_port = Port::new(port);
            let table = if port < 5000 {
                &old.confirmed
            } else {
                &old.pending
            };
            table.insert(&key, &Flow::zeroed()).unwrap();
        }
        old.move_to(&new).unwrap();
        let counts = |it: FlowTables<N>| [it.confirmed, it.pending].map(|it| it.count().unwrap());
        assert_eq!([counts(old), counts(new)], [[0, 0], [5000, 3000]]);
    }

    #[test]
    fn moved_flows_are_in_the_new_tables_alone() {
        moves_everything::<V4>();
        moves_everything::<V6>();
    }
}
