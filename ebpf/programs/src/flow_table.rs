//! The flow tables' arrays, and the operations on them as global functions.
//!
//! The verifier checks a global function once, and any other again for each way of reaching it.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use fairlead_abi::maps::FlowMaps;
use fairlead_abi::{Bucket, FORMAT_VERSION, Flow, FlowTableHeader, V4, V6};
use fairlead_datapath::flow_table::{Cursor, FlowArrays, FlowStore, FlowTable, Inserted, Moving};
use fairlead_datapath::{TableId, Tables};

use crate::format_1::Format1;
use crate::maps::{self, Maps};
use crate::words::MapWords;

// SAFETY: nothing else has the name, by which the loader sets it.
#[unsafe(export_name = "OLD_FORMAT")]
static OLD_FORMAT: Global<u8> = Global::new(0);

/// Unless this holds, the verifier removes every use of an old table.
#[inline(always)]
pub fn is_moving() -> bool {
    OLD_FORMAT.load() != 0
}

macro_rules! old_maps {
    ($($id:ident $name:ident: $value:ty;)*) => {
        $(
            #[btf_map]
            #[allow(non_upper_case_globals, reason = "the loader knows it by this name")]
            static $name: Array<$value, 1, { BPF_F_MMAPABLE as usize }> = Array::new();
        )*

        #[inline(always)]
        fn old_map(id: TableId) -> *mut c_void {
            match id {
                $(TableId::$id => ptr::from_ref(&$name).cast_mut().cast(),)*
                _ => ptr::null_mut(),
            }
        }
    };
}

old_maps! {
    FlowsV4 old_flows_v4: Flow<V4>;
    FlowIndexV4 old_flow_index_v4: Bucket;
    FlowCountsV4 old_flow_counts_v4: u32;
    FlowTableV4 old_flow_table_v4: FlowTableHeader;
    FlowsV6 old_flows_v6: Flow<V6>;
    FlowIndexV6 old_flow_index_v6: Bucket;
    FlowCountsV6 old_flow_counts_v6: u32;
    FlowTableV6 old_flow_table_v6: FlowTableHeader;
}

pub struct Arrays<const N: usize, const OLD: bool>;

impl<const N: usize, const OLD: bool> Arrays<N, OLD> {
    const IDS: FlowMaps = FlowMaps::of::<N>();

    #[inline(always)]
    fn element(id: TableId, index: u32) -> *mut c_void {
        maps::look_up(if OLD { old_map(id) } else { maps::map(id) }, &index)
    }
}

impl<const N: usize, const OLD: bool> FlowArrays for Arrays<N, OLD> {
    type Words = MapWords;

    #[inline(always)]
    fn header(&self) -> Option<&FlowTableHeader> {
        // SAFETY: the verifier checks every access, and any bits are a valid header.
        unsafe {
            Self::element(Self::IDS.header, 0)
                .cast::<FlowTableHeader>()
                .as_ref()
        }
    }

    #[inline(always)]
    fn slot(&self, slot: u32) -> Option<MapWords> {
        MapWords::new(Self::element(Self::IDS.flows, slot))
    }

    #[inline(always)]
    fn bucket(&self, bucket: u32) -> Option<MapWords> {
        MapWords::new(Self::element(Self::IDS.index, bucket))
    }

    #[inline(always)]
    fn count(&self, index: u32) -> Option<MapWords> {
        MapWords::new(Self::element(Self::IDS.counts, index))
    }

    #[inline(always)]
    fn random(&self) -> u32 {
        Maps.random()
    }

    #[inline(always)]
    fn repeat(&self, times: u32, mut step: impl FnMut(&Self, u32) -> bool) {
        maps::repeat(times, move |index| step(&Self, index));
    }
}

/// Defines the global functions for one operation, and `$call`, which picks among them.
macro_rules! operation {
    ($call:ident, $method:ident, $result:expr, $($name:ident: $n:ident $old:literal),*) => {
        $(
            // SAFETY: nothing else has the name.
            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn $name(cursor: *mut Cursor<$n>) -> u32 {
                // SAFETY: the only caller passes a reference. The verifier cannot know that.
                let Some(cursor) = (unsafe { cursor.as_mut() }) else {
                    return 0;
                };
                match OLD_FORMAT.load().into() {
                    _ if !$old => $result(FlowTable(Arrays::<$n, false>).$method(cursor)),
                    FORMAT_VERSION => $result(FlowTable(Arrays::<$n, true>).$method(cursor)),
                    1 => $result(Format1.$method(cursor)),
                    _ => 0,
                }
            }
        )*

        #[inline(always)]
        fn $call<const N: usize, const OLD: bool>(cursor: &mut Cursor<N>) -> u32 {
            $(
                if N == $n && OLD == $old {
                    return $name(ptr::from_mut(cursor).cast());
                }
            )*
            0
        }
    };
}

operation!(call_find, find, u32::from,
    find_flow_v4: V4 false, find_flow_v6: V6 false,
    find_old_flow_v4: V4 true, find_old_flow_v6: V6 true);
operation!(call_insert, insert, |inserted| inserted as u32,
    insert_flow_v4: V4 false, insert_flow_v6: V6 false,
    insert_old_flow_v4: V4 true, insert_old_flow_v6: V6 true);
operation!(call_update, update, u32::from,
    update_flow_v4: V4 false, update_flow_v6: V6 false,
    update_old_flow_v4: V4 true, update_old_flow_v6: V6 true);
operation!(call_remove, remove, |()| 0,
    remove_flow_v4: V4 false, remove_flow_v6: V6 false,
    remove_old_flow_v4: V4 true, remove_old_flow_v6: V6 true);

/// One table, by way of the global functions.
pub struct Calls<const OLD: bool>;

impl<const N: usize, const OLD: bool> FlowStore<N> for Calls<OLD> {
    #[inline(always)]
    fn find(&self, cursor: &mut Cursor<N>) -> bool {
        call_find::<N, OLD>(cursor) != 0
    }

    #[inline(always)]
    fn insert(&self, cursor: &mut Cursor<N>) -> Inserted {
        let number = call_insert::<N, OLD>(cursor);
        let known = [Inserted::Yes, Inserted::Taken, Inserted::OverShare];
        (known.into_iter().find(|&it| it as u32 == number)).unwrap_or(Inserted::Full)
    }

    #[inline(always)]
    fn update(&self, cursor: &mut Cursor<N>) -> bool {
        call_update::<N, OLD>(cursor) != 0
    }

    #[inline(always)]
    fn remove(&self, cursor: &mut Cursor<N>) {
        call_remove::<N, OLD>(cursor);
    }
}

#[inline(always)]
pub fn moving<const N: usize>() -> Moving<Calls<false>, Calls<true>> {
    Moving {
        new: Calls,
        old: Calls,
        is_waiting: (Arrays::<N, false>.header()).is_some_and(|header| header.is_waiting != 0),
    }
}

/// Every flow, in one table or in two.
pub struct Flows;

macro_rules! in_either {
    ($($method:ident -> $result:ty;)*) => {$(
        #[inline(always)]
        fn $method(&self, cursor: &mut Cursor<N>) -> $result {
            if is_moving() {
                moving::<N>().$method(cursor)
            } else {
                Calls::<false>.$method(cursor)
            }
        }
    )*};
}

impl<const N: usize> FlowStore<N> for Flows {
    in_either! {
        find -> bool;
        insert -> Inserted;
        update -> bool;
        remove -> ();
    }
}
