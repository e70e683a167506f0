//! The flow table of one family.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};
use fairlead_abi::flow_table::counts;
use fairlead_abi::maps::{FlowMaps, TableId};
use fairlead_abi::{Bucket, Flow, FlowTableHeader, V4, V6};

use crate::bpf::Map;
use crate::error::{Context, Error, OrDefault, Result};
use crate::maps::MapFill;
use crate::table::Table;

/// How many flows of each family can be assured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowSizes {
    pub v4: u32,
    pub v6: u32,
}

impl FlowSizes {
    /// For a family that the node does not use. The memory of a table is taken at once.
    pub const UNUSED: u32 = 1024;

    pub const fn both(max_flows: u32) -> Self {
        Self {
            v4: max_flows,
            v6: max_flows,
        }
    }

    /// Each family's maps, with its size.
    pub(crate) fn tables(self) -> [(FlowMaps, u32); 2] {
        [
            (FlowMaps::of::<V4>(), self.v4),
            (FlowMaps::of::<V6>(), self.v6),
        ]
    }

    pub(crate) fn maps() -> impl Iterator<Item = TableId> {
        (Self::both(0).tables().into_iter()).flat_map(|(maps, _)| maps.all())
    }
}

#[derive(Clone, Debug)]
pub struct FlowTable<const N: usize> {
    pub slots: Table<u32, Flow<N>>,
    pub(crate) index: Table<u32, Bucket>,
    pub(crate) counts: Table<u32, u32>,
    pub(crate) header: Table<u32, FlowTableHeader>,
    /// The flows that are not assured, as of the last count.
    pub(crate) evictable: Arc<AtomicUsize>,
}

impl<const N: usize> FlowTable<N> {
    pub fn header(&self) -> Result<FlowTableHeader> {
        Ok(self.header.get(&0)?.unwrap_or_else(Zeroable::zeroed))
    }

    /// Writes the header of a table that has just been made, and checks that of any other.
    pub(crate) fn initialize(
        &self,
        max_flows: u32,
        is_waiting: bool,
        pin: impl Fn(&str) -> Option<PathBuf>,
    ) -> Result<()> {
        if self.header()?.slots == 0 {
            // It is keyed from the kernel's random source.
            let random = RandomState::new();
            let header = FlowTableHeader {
                is_waiting: is_waiting.into(),
                ..FlowTableHeader::new(max_flows, std::array::from_fn(|at| random.hash_one(at)))
            };
            self.header.insert(&0, &header)?;
        }
        let header = self.header()?;
        let sizes = (self.slots.capacity(), self.index.capacity());
        if sizes == (header.slots, header.buckets) {
            return Ok(());
        }
        Err(Error::Damaged {
            path: pin(FlowMaps::of::<N>().header.spec().name).unwrap_or_default(),
            fault: "it describes a flow table of another size".into(),
        })
    }

    /// Has new flows put in this table, and no longer in the one that it replaces.
    pub(crate) fn take_new_flows(&self) -> Result<()> {
        let header = FlowTableHeader {
            is_waiting: 0,
            ..self.header()?
        };
        self.header.insert(&0, &header)
    }

    pub fn assured(&self) -> Result<u32> {
        let count = self.counts.get(&counts::ASSURED)?.unwrap_or(0);
        Ok(count.cast_signed().max(0).cast_unsigned())
    }

    /// Walks the table. A flow that is opening or closing meanwhile may be missed.
    pub fn flows(&self) -> impl Iterator<Item = Result<Flow<N>>> + Send + use<N> {
        let flows = self.slots.entries().map(|entry| Ok(entry?.1));
        flows.filter(|flow: &Result<Flow<N>>| !matches!(flow, Ok(it) if !it.status.state.is_live()))
    }

    /// Only for a table that no program is using.
    pub(crate) fn clear(&self) -> Result<()> {
        fn zero<V: Pod>(array: &Table<u32, V>) -> Result<()> {
            let keys = Vec::from_iter(0..array.capacity());
            array.insert_all(&keys, &vec![V::zeroed(); keys.len()])
        }
        zero(&self.index)?;
        zero(&self.slots)
    }

    pub(crate) fn count_evictable(&self) -> Result<()> {
        let count = |count, flow: Result<Flow<N>>| Ok(count + usize::from(!flow?.is_assured()));
        self.evictable
            .store(self.flows().try_fold(0, count)?, Relaxed);
        Ok(())
    }

    /// The assured flows and the others. A flow counts as an entry for each direction.
    pub(crate) fn fill(&self) -> Result<[MapFill; 2]> {
        let (header, assured) = (self.header()?, self.assured()? as usize);
        let [flows, pending] = match N {
            V4 => ["flows_v4", "pending_v4"],
            _ => ["flows_v6", "pending_v6"],
        };
        let fill = |name, flows: usize, room: u32| MapFill {
            name,
            entries: 2 * flows.min(room as usize),
            capacity: 2 * room,
        };
        let reserved = header.slots.saturating_sub(header.max_flows);
        Ok([
            fill(flows, assured, header.max_flows),
            fill(pending, self.evictable.load(Relaxed), reserved),
        ])
    }
}

/// Removes the pins of a table that lacks a map or its header, so that it is made again whole.
pub(crate) fn discard_if_incomplete(directory: &Path) -> Result<()> {
    for (maps, _) in FlowSizes::both(0).tables() {
        let path = |id: TableId| directory.join(id.spec().name);
        let mut header = FlowTableHeader::zeroed();
        let is_blank = Map::open(&path(maps.header))
            .and_then(|map| map.lookup(&[0; 4], bytemuck::bytes_of_mut(&mut header)))
            .is_ok_and(|()| header.slots == 0);
        if !is_blank && maps.all().iter().all(|&id| path(id).exists()) {
            continue;
        }
        for path in maps.all().map(path) {
            (fs::remove_file(&path).context(|| format!("remove {}", path.display())))
                .or_default_on(&[libc::ENOENT])?;
        }
    }
    Ok(())
}
