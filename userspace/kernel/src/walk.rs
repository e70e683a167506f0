//! Reads a whole map, in bounded memory. A hash may be changed meanwhile.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::bpf::{Cursor, Map};
use crate::error::{Context, Result};

/// The memory that a walk holds at a time.
const BATCH_BYTES: usize = 256 << 10;
/// So many elements of an array are a whole number of pages, of any size.
const MAPPED_ENTRIES: u32 = 8192;

pub struct Walk {
    map: Arc<Map>,
    name: &'static str,
    cursor: Cursor,
    /// The next element of an array that is read through a mapping.
    index: u32,
    keys: Vec<u8>,
    values: Vec<u8>,
    unread: Range<usize>,
    is_last: bool,
}

impl Walk {
    pub fn new(map: Arc<Map>, name: &'static str) -> Self {
        Self {
            map,
            name,
            cursor: Cursor::default(),
            index: 0,
            keys: Vec::new(),
            values: Vec::new(),
            unread: 0..0,
            is_last: false,
        }
    }

    /// The bytes of a key and its value. An error ends the walk.
    pub fn next_entry(&mut self) -> Option<Result<(&[u8], &[u8])>> {
        self.take(1)
    }

    /// The bytes of some keys, and of their values.
    pub fn next_batch(&mut self) -> Option<Result<(&[u8], &[u8])>> {
        self.take(usize::MAX)
    }

    fn take(&mut self, most: usize) -> Option<Result<(&[u8], &[u8])>> {
        while self.unread.is_empty() {
            if self.is_last {
                return None;
            }
            let outcome = match self.map.is_mappable() {
                true => self.read_mapped(),
                false => self.read_batch(),
            };
            self.is_last = !matches!(outcome, Ok((_, false)));
            match outcome.context(|| format!("read the {} table", self.name)) {
                Ok((count, _)) => self.unread = 0..count,
                Err(error) => return Some(Err(error)),
            }
        }
        let (first, count) = (self.unread.start, self.unread.len().min(most));
        self.unread.start += count;
        let part = |bytes| first * bytes..(first + count) * bytes;
        let (keys, values) = (part(self.map.key_bytes()), part(self.map.value_bytes()));
        Some(Ok((&self.keys[keys], &self.values[values])))
    }

    /// Both return how many entries came, and whether they were the last.
    fn read_batch(&mut self) -> io::Result<(usize, bool)> {
        let (key, value) = (self.map.key_bytes(), self.map.value_bytes());
        // Most tables are nearly empty, so start small.
        let most = (BATCH_BYTES / (key + value)).max(64);
        let room = (self.keys.len() / key * 4).clamp(64, most);
        self.keys.resize(room * key, 0);
        self.values.resize(room * value, 0);
        (self.map).lookup_batch(&mut self.cursor, &mut self.keys, &mut self.values)
    }

    fn read_mapped(&mut self) -> io::Result<(usize, bool)> {
        let (capacity, value) = (self.map.capacity(), self.map.value_bytes());
        let indexes = self.index..capacity.min(self.index.saturating_add(MAPPED_ENTRIES));
        self.values.resize(indexes.len() * value, 0);
        self.map
            .read_mapped(self.index as usize * value, &mut self.values)?;
        self.keys = indexes.clone().flat_map(u32::to_ne_bytes).collect();
        self.index = indexes.end;
        Ok((indexes.len(), self.index == capacity))
    }
}
