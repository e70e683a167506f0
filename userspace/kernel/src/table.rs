//! Handles to maps.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut, pod_read_unaligned};
use fairlead_abi::maps::{Kind, Spec};
use parking_lot::{Mutex, MutexGuard};

use crate::bpf::Map;
use crate::error::{Context, Error, Result};
use crate::growth::{self, Outer};
use crate::walk::Walk;

/// A table with fewer entries than this is cheap to count.
const SMALL_TABLE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counting {
    /// Walks the whole table.
    Exact,
    /// Returns the last count. Only a small table that this process has written since is counted
    /// again, so the cost does not grow with the entries.
    Recent,
}

/// A map of the registry, without its Rust types.
#[derive(Debug)]
pub struct RawTable {
    pub spec: &'static Spec,
    /// Writes hold the lock, so that none is lost to a map that is being replaced.
    map: Mutex<Arc<Map>>,
    outer: Option<Outer>,
    last_count: AtomicUsize,
    written_since_count: AtomicBool,
}

impl RawTable {
    pub fn new(spec: &'static Spec, map: Map, outer: Option<Outer>) -> Arc<Self> {
        Arc::new(Self {
            spec,
            map: Mutex::new(Arc::new(map)),
            outer,
            last_count: AtomicUsize::new(0),
            written_since_count: AtomicBool::new(false),
        })
    }

    /// The map that the programs use now.
    pub fn map(&self) -> Arc<Map> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Arc<Map>> {
        let mut map = self.map.lock();
        if let Some(newer) = self.outer.as_ref().and_then(|it| it.replacement(&map)) {
            *map = Arc::new(newer);
        }
        map
    }

    /// How many entries it can hold, once it has grown.
    pub fn capacity(&self) -> u32 {
        growth::limit(self.spec, &self.map())
    }

    pub fn count(&self, counting: Counting) -> Result<usize> {
        let last = self.last_count.load(Relaxed);
        let limit = match counting {
            Counting::Exact => usize::MAX,
            _ if last < SMALL_TABLE && self.written_since_count.load(Relaxed) => SMALL_TABLE,
            Counting::Recent => return Ok(last),
        };
        self.written_since_count.store(false, Relaxed);
        let (mut walk, mut count) = (Walk::new(self.map(), self.spec.name), 0);
        while count < limit
            && let Some((keys, _)) = walk.next_batch().transpose()?
        {
            count = limit.min(count + keys.len() / self.spec.key_bytes);
        }
        self.last_count.store(count, Relaxed);
        Ok(count)
    }

    fn found(&self, outcome: io::Result<()>) -> Result<bool> {
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            outcome => {
                (outcome.map(|()| true)).context(|| format!("access the {} table", self.spec.name))
            }
        }
    }

    /// `write` is repeated after the map has grown.
    fn write(&self, write: impl Fn(&Map) -> io::Result<()>) -> Result<()> {
        self.written_since_count.store(true, Relaxed);
        let (mut map, name) = (self.lock(), self.spec.name);
        loop {
            match write(&map) {
                Err(error) if matches!(error.raw_os_error(), Some(libc::E2BIG | libc::ENOSPC)) => {}
                outcome => return outcome.context(|| format!("write to the {name} table")),
            }
            let capacity = map.capacity();
            match &self.outer {
                Some(outer) if outer.is_owner && capacity < growth::limit(self.spec, &map) => {
                    *map = Arc::new(outer.grow(self.spec, &map)?);
                }
                _ => {
                    return Err(Error::TableFull {
                        map: name,
                        capacity,
                    });
                }
            }
        }
    }
}

/// A typed map. Clones share the map, and any thread may use them.
///
/// An array's key is its `u32` index. On a trie, [`Self::get`] finds the longest match.
#[derive(Clone, Debug)]
pub struct Table<K, V>(Arc<RawTable>, PhantomData<(K, V)>);

impl<K: Pod, V: Pod> Table<K, V> {
    pub(crate) fn new(raw: Arc<RawTable>) -> Self {
        Self(raw, PhantomData)
    }

    pub fn capacity(&self) -> u32 {
        self.0.capacity()
    }

    pub fn is_array(&self) -> bool {
        matches!(self.0.spec.kind, Kind::Array | Kind::AlignedArray)
    }

    pub fn get(&self, key: &K) -> Result<Option<V>> {
        let mut value = V::zeroed();
        let outcome = self.0.map().lookup(bytes_of(key), bytes_of_mut(&mut value));
        Ok(self.0.found(outcome)?.then_some(value))
    }

    /// Adds or replaces an entry. Without room it fails with [`Error::TableFull`].
    pub fn insert(&self, key: &K, value: &V) -> Result<()> {
        self.0
            .write(|map| map.update(bytes_of(key), bytes_of(value)))
    }

    /// Inserts each key with its value, in order and in one call. After an error, some are in.
    pub fn insert_all(&self, keys: &[K], values: &[V]) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        self.0
            .write(|map| map.update_batch(cast_slice(keys), cast_slice(values)))
    }

    /// Writes an entry unless an equal one is there. Returns whether it wrote.
    pub(crate) fn ensure(&self, key: &K, value: &V) -> Result<bool> {
        self.ensure_by(key, value, |a, b| bytes_of(a) == bytes_of(b))
    }

    /// Like [`Self::ensure`]. `is_same` gets the actual value, then the desired one.
    pub(crate) fn ensure_by(
        &self,
        key: &K,
        value: &V,
        is_same: fn(&V, &V) -> bool,
    ) -> Result<bool> {
        if self.get(key)?.is_some_and(|actual| is_same(&actual, value)) {
            return Ok(false);
        }
        self.insert(key, value).map(|()| true)
    }

    /// Returns whether the entry was there.
    pub fn remove(&self, key: &K) -> Result<bool> {
        let outcome = self.0.lock().delete(bytes_of(key));
        self.0.written_since_count.store(true, Relaxed);
        self.0.found(outcome)
    }

    pub(crate) fn clear(&self) -> Result<()> {
        (self.entries()).try_for_each(|entry| self.remove(&entry?.0).map(drop))
    }

    /// Walks the table in batches, in bounded memory. A hash may be changed meanwhile.
    pub fn entries(&self) -> Entries<K, V> {
        Entries(Walk::new(self.0.map(), self.0.spec.name), PhantomData)
    }

    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.0.map().as_fd().try_clone_to_owned()
    }

    /// Counts the entries, by walking them.
    pub fn count(&self) -> Result<usize> {
        self.0.count(Counting::Exact)
    }
}

impl Table<u32, u64> {
    /// The sum of a per-CPU counter over all CPUs.
    pub(crate) fn total(&self, slot: u32) -> Result<u64> {
        let map = self.0.map();
        let mut counts = vec![0_u64; map.value_bytes() / size_of::<u64>()];
        let outcome = map.lookup(bytes_of(&slot), cast_slice_mut(&mut counts));
        outcome.context(|| format!("read the {} table", self.0.spec.name))?;
        Ok(counts.into_iter().fold(0, u64::wrapping_add))
    }
}

/// A walk over a [`Table`].
pub struct Entries<K, V>(Walk, PhantomData<(K, V)>);

impl<K: Pod, V: Pod> Iterator for Entries<K, V> {
    type Item = Result<(K, V)>;

    fn next(&mut self) -> Option<Self::Item> {
        let entry = self.0.next_entry()?;
        Some(entry.map(|(key, value)| (pod_read_unaligned(key), pod_read_unaligned(value))))
    }
}
