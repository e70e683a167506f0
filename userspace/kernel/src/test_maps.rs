//! Small, real maps for tests. Nothing is pinned or attached.

use std::os::fd::AsFd;

use aya::maps::MapData;
use fairlead_abi::maps::{Kind, PINNED_SPECS, TableId};

use crate::bpf::{Layout, Map};
use crate::maps::Maps;
use crate::table::{Counting, RawTable};

/// Every pinned map, with the given capacities or else with 256 entries.
pub fn maps(capacities: &[(TableId, u32)]) -> Maps {
    let create = |definition, name: &str| {
        let map = MapData::create(definition, name, None).expect("these tests need root");
        Map::new(map.fd().as_fd().try_clone_to_owned()?)
    };
    let tables = PINNED_SPECS.iter().map(|spec| {
        let capacity = match capacities.iter().find(|(id, _)| *id == spec.id) {
            None if spec.id == TableId::Generation => spec.size.entries(0),
            capacity => capacity.map_or(256, |&(_, capacity)| capacity),
        };
        if spec.kind == Kind::HashOfMaps {
            let inner = Map::create("inner", Layout::DNS_TABLE, 1, None).unwrap();
            let map = Map::create(spec.name, Layout::of(spec), capacity, Some(&inner));
            return RawTable::new(spec, map.unwrap(), None);
        }
        let no_preallocation = matches!(spec.kind, Kind::Hash | Kind::LpmTrie);
        let definition = aya_obj::Map::new_from_params(
            spec.kind.number(),
            spec.key_bytes as u32,
            spec.value_bytes as u32,
            capacity,
            no_preallocation.into(),
        );
        RawTable::new(spec, create(definition, spec.name).unwrap(), None)
    });
    Maps::of_tables(tables.collect())
}

#[test]
fn only_a_small_table_is_counted_again_after_a_write() {
    let maps = maps(&[(TableId::Devices, 10_000)]);
    assert_eq!(maps.all().len(), PINNED_SPECS.len());
    let recent_count = || {
        let fill = maps.fill_by(Counting::Recent).unwrap();
        fill.iter().find(|it| it.name == "devices").unwrap().entries
    };
    let keys = Vec::from_iter((0..9000).map(fairlead_abi::IfIndex));
    let (table, values) = (&maps.devices, vec![bytemuck::Zeroable::zeroed(); 9000]);
    table.insert(&keys[0], &values[0]).unwrap();
    assert_eq!(recent_count(), 1);
    table.insert_all(&keys, &values).unwrap();
    assert_eq!(recent_count(), 4096);
    assert_eq!(table.count().unwrap(), 9000);
    table.remove(&keys[0]).unwrap();
    assert_eq!(recent_count(), 9000);
}
