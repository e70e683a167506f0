//! Small, real maps for tests. Nothing is pinned or attached.

use std::os::fd::AsFd;

use aya::maps::MapData;
use bytemuck::Pod;

use crate::Table;
use crate::bpf::{Map, MapKind};

pub fn table<K: Pod, V: Pod>(kind: MapKind, capacity: u32) -> Table<K, V> {
    const NO_PREALLOCATION: u32 = 1;
    let flags = if kind == MapKind::TRIE {
        NO_PREALLOCATION
    } else {
        0
    };
    let (key, value) = (size_of::<K>() as u32, size_of::<V>() as u32);
    let definition = aya_obj::Map::new_from_params(kind.0, key, value, capacity, flags);
    let map = MapData::create(definition, "scratch", None).expect("these tests need root");
    let fd = map.fd().as_fd().try_clone_to_owned().unwrap();
    Table::new("scratch", Map::new(fd).unwrap())
}
