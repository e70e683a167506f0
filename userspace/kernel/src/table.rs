//! Typed handles to maps.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};

use crate::bpf::{Cursor, Map};
use crate::error::{Doing, Error, Result};

/// The memory that a walk over a table holds at a time.
const BATCH_BYTES: usize = 256 << 10;

/// A hash, LRU, trie or array. Clones share the map, and any thread may use them.
///
/// An array's key is its `u32` index. On a trie, [`Self::get`] finds the longest match.
#[derive(Clone, Debug)]
pub struct Table<K, V> {
    name: &'static str,
    map: Arc<Map>,
    entry: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> Table<K, V> {
    pub(crate) fn new(name: &'static str, map: Map) -> Self {
        Self {
            name,
            map: Arc::new(map),
            entry: PhantomData,
        }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn capacity(&self) -> u32 {
        self.map.capacity()
    }

    pub fn get(&self, key: &K) -> Result<Option<V>> {
        let mut value = V::zeroed();
        let found = self.found(self.map.lookup(bytes_of(key), bytes_of_mut(&mut value)))?;
        Ok(found.then_some(value))
    }

    /// Adds or replaces an entry. Without room it fails with [`Error::TableFull`].
    pub fn insert(&self, key: &K, value: &V) -> Result<()> {
        self.written(self.map.update(bytes_of(key), bytes_of(value)))
    }

    /// Like [`Self::insert`], but leaves an entry that is there as it is.
    pub fn insert_new(&self, key: &K, value: &V) -> Result<()> {
        match self.map.create(bytes_of(key), bytes_of(value)) {
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => Ok(()),
            outcome => self.written(outcome),
        }
    }

    /// Inserts each key with its value, in order and in one call. After an error, some are in.
    pub fn insert_all(&self, keys: &[K], values: &[V]) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        self.written(self.map.update_batch(cast_slice(keys), cast_slice(values)))
    }

    /// Writes those of `entries` that are missing or differ, and counts them.
    pub fn restore(&self, entries: impl IntoIterator<Item = (K, V)>) -> Result<u64> {
        let mut restored = 0;
        for (key, value) in entries {
            if self.get(&key)?.as_ref().map(bytes_of) != Some(bytes_of(&value)) {
                self.insert(&key, &value)?;
                restored += 1;
            }
        }
        Ok(restored)
    }

    /// Returns whether the entry was there.
    pub fn remove(&self, key: &K) -> Result<bool> {
        self.found(self.map.delete(bytes_of(key)))
    }

    /// Walks the table in batches, in bounded memory. A hash may be changed meanwhile.
    pub fn entries(&self) -> Entries<K, V> {
        Entries {
            table: self.clone(),
            cursor: Some(Cursor::default()),
            keys: Vec::new(),
            values: Vec::new(),
            unread: 0..0,
        }
    }

    /// Counts the entries, by walking them.
    pub fn count(&self) -> Result<usize> {
        self.entries()
            .try_fold(0, |count, entry| entry.map(|_| count + 1))
    }

    fn found(&self, outcome: std::io::Result<()>) -> Result<bool> {
        match outcome {
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(false),
            outcome => outcome
                .map(|()| true)
                .doing(|| format!("access the {} table", self.name)),
        }
    }

    fn written(&self, outcome: std::io::Result<()>) -> Result<()> {
        match outcome {
            Err(error) if matches!(error.raw_os_error(), Some(libc::E2BIG | libc::ENOSPC)) => {
                Err(Error::TableFull {
                    map: self.name,
                    capacity: self.capacity(),
                })
            }
            outcome => outcome.doing(|| format!("write to the {} table", self.name)),
        }
    }
}

impl<K, V> AsFd for Table<K, V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}

/// A walk over a [`Table`].
pub struct Entries<K, V> {
    table: Table<K, V>,
    /// None once the last batch is read.
    cursor: Option<Cursor>,
    keys: Vec<K>,
    values: Vec<V>,
    unread: std::ops::Range<usize>,
}

impl<K: Pod, V: Pod> Entries<K, V> {
    fn read_batch(&mut self, mut cursor: Cursor) -> Result<()> {
        // Most tables are nearly empty, so start small.
        let most = (BATCH_BYTES / size_of::<(K, V)>()).max(64);
        let room = (self.keys.len() * 4).clamp(64, most);
        self.keys.resize(room, K::zeroed());
        self.values.resize(room, V::zeroed());
        let (keys, values) = (
            cast_slice_mut(&mut self.keys),
            cast_slice_mut(&mut self.values),
        );
        let (count, last) = (self.table.map)
            .lookup_batch(&mut cursor, keys, values)
            .doing(|| format!("read the {} table", self.table.name))?;
        self.unread = 0..count;
        self.cursor = (!last).then_some(cursor);
        Ok(())
    }
}

impl<K: Pod, V: Pod> Iterator for Entries<K, V> {
    type Item = Result<(K, V)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(index) = self.unread.next() {
                return Some(Ok((self.keys[index], self.values[index])));
            }
            let cursor = self.cursor.take()?;
            if let Err(error) = self.read_batch(cursor) {
                return Some(Err(error));
            }
        }
    }
}

/// A per-CPU array of counts.
#[derive(Clone, Debug)]
pub struct Counters {
    name: &'static str,
    map: Arc<Map>,
}

impl Counters {
    pub(crate) fn new(name: &'static str, map: Map) -> Self {
        Self {
            name,
            map: Arc::new(map),
        }
    }

    /// The sum over all CPUs.
    pub fn total(&self, slot: u32) -> Result<u64> {
        let mut counts = vec![0_u64; self.map.value_bytes() / size_of::<u64>()];
        self.map
            .lookup(bytes_of(&slot), cast_slice_mut(&mut counts))
            .doing(|| format!("read the {} table", self.name))?;
        Ok(counts.into_iter().fold(0, u64::wrapping_add))
    }
}
