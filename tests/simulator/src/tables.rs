//! [`Tables`] in ordinary memory. Only the flow tables fill up.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU32;

use bytemuck::{Pod, bytes_of, cast_slice_mut, from_bytes_mut};
use fairlead_abi::{DnsKey, DnsValue, Event, IfIndex, Tick, V4, V6};
use fairlead_datapath::flow_table::{FlowStore, FlowTable};
use fairlead_datapath::{Insert, Table, TableId, Tables};

use crate::arrays::{Array, Arrays, Element};

/// Values are kept in words, so that any type is aligned.
type Entries = BTreeMap<Vec<u8>, Vec<u64>>;

pub struct Memory {
    tables: BTreeMap<u8, Entries>,
    /// The elements of other arrays, each made when it is first used.
    elements: BTreeMap<(u8, u32), Array<AtomicU32>>,
    flows: [Arrays<AtomicU32>; 2],
    /// The pods that have a table.
    pub dns: HashMap<IfIndex, HashMap<DnsKey, DnsValue>>,
    pub now: Tick,
    random: u32,
}

impl Memory {
    pub fn new() -> Self {
        Self {
            tables: BTreeMap::new(),
            elements: BTreeMap::new(),
            flows: [Arrays::new::<V4>(48, 64, 32), Arrays::new::<V6>(48, 64, 32)],
            dns: HashMap::new(),
            now: Tick(1000),
            random: 0,
        }
    }

    fn entries(&mut self, table: TableId) -> &mut Entries {
        self.tables.entry(table as u8).or_default()
    }

    pub fn flow_slots(&self) -> [Vec<u32>; 2] {
        self.flows.each_ref().map(|it| it.0.slots.contents())
    }

    pub fn put<K: Pod, V: Pod>(&mut self, table: TableId, key: K, value: V) {
        let mut words = vec![0; size_of::<V>().div_ceil(8)];
        cast_slice_mut(&mut words)[..size_of::<V>()].copy_from_slice(bytes_of(&value));
        self.entries(table).insert(bytes_of(&key).to_vec(), words);
    }
}

/// A trie's key is a count of bits, then the bits.
fn split(key: &[u8]) -> (usize, &[u8]) {
    let (length, bits) = key.split_first_chunk().expect("a trie's key");
    (u32::from_ne_bytes(*length) as usize, bits)
}

fn covers(prefix: &[u8], key: &[u8]) -> bool {
    let ((length, prefix), (known, key)) = (split(prefix), split(key));
    let (bytes, bits) = (length / 8, length % 8);
    length <= known
        && prefix[..bytes] == key[..bytes]
        && (bits == 0 || (prefix[bytes] ^ key[bytes]) >> (8 - bits) == 0)
}

impl Tables for Memory {
    type Words = Element<AtomicU32>;
    type FlowArrays<const N: usize> = Arrays<AtomicU32>;

    fn words<V>(&mut self, table: Table<u32, V>, index: u32) -> Option<Self::Words> {
        let element = self.elements.entry((table.id() as u8, index));
        (element
            .or_insert_with(|| Array::new(1, size_of::<V>()))
            .element(0))
        .filter(|_| index < table.spec().size.entries(0))
    }

    fn flow_arrays<const N: usize>(&mut self) -> Option<Arrays<AtomicU32>> {
        Some(self.flows[usize::from(N == V6)].clone())
    }

    fn flows<const N: usize>(&mut self) -> impl FlowStore<N> {
        FlowTable(self.flows[usize::from(N == V6)].clone())
    }

    fn get<K: Pod, V: Pod>(&mut self, table: Table<K, V>, key: &K) -> Option<&mut V> {
        let (entries, key) = (self.entries(table.id()), bytes_of(key));
        let words = match table.id() {
            TableId::Ranges | TableId::RouteSources | TableId::SourceRanges | TableId::Peers => {
                let matches = entries.iter_mut().filter(|(it, _)| covers(it, key));
                matches.max_by_key(|(it, _)| split(it).0)?.1
            }
            _ => entries.get_mut(key)?,
        };
        Some(from_bytes_mut(&mut cast_slice_mut(words)[..size_of::<V>()]))
    }

    fn insert<K: Pod, V: Pod>(
        &mut self,
        table: Table<K, V>,
        key: &K,
        value: &V,
        how: Insert,
    ) -> bool {
        let id = table.id();
        let is_present = self.entries(id).contains_key(bytes_of(key));
        let allowed = how == Insert::OrReplace || !is_present;
        if allowed {
            self.put(id, *key, *value);
        }
        allowed
    }

    fn remove<K: Pod, V: Pod>(&mut self, table: Table<K, V>, key: &K) {
        self.entries(table.id()).remove(bytes_of(key));
    }

    fn get_dns(&mut self, pod: &IfIndex, key: &DnsKey) -> Option<&mut DnsValue> {
        self.dns.get_mut(pod)?.get_mut(key)
    }

    fn insert_dns(&mut self, pod: &IfIndex, key: &DnsKey, value: &DnsValue, how: Insert) -> bool {
        let table = self.dns.get_mut(pod);
        let table = table.filter(|it| how == Insert::OrReplace || !it.contains_key(key));
        table.map(|it| it.insert(*key, *value)).is_some()
    }

    fn remove_dns(&mut self, pod: &IfIndex, key: &DnsKey) {
        self.dns.get_mut(pod).map(|table| table.remove(key));
    }

    fn now(&mut self) -> Tick {
        self.now
    }

    /// The same numbers in every run, so that an input always does the same.
    fn random(&mut self) -> u32 {
        self.random = self.random.wrapping_add(0x9e37_79b9);
        self.random
    }

    fn repeat(&mut self, times: u32, mut step: impl FnMut(&mut Self, u32) -> bool) {
        (0..times).all(|turn| step(self, turn));
    }

    fn publish(&mut self, _: &Event) -> bool {
        true
    }
}
