//! Opens the pinned maps of the registry, and checks them against the layouts of this build.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::Pod;
use fairlead_abi::maps::{self as registry, FlowMaps, PINNED_SPECS, Spec, TableId, Usage};
use fairlead_abi::prerouting::ProbeKey;
use fairlead_abi::*;

use crate::bpf::{Layout, Map};
use crate::dns_tables::DnsTables;
use crate::error::{Context, Result};
use crate::flows::{FlowSizes, FlowTable, Migration};
use crate::generation::GenerationHandle;
use crate::growth::{self, Outer};
use crate::locals::LocalsWriter;
use crate::pins::Pins;
use crate::table::{Counting, RawTable, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapFill {
    pub name: &'static str,
    pub entries: usize,
    pub capacity: u32,
}

macro_rules! define_maps {
    (pinned {$(
        $(#[$doc:meta])* $constant:ident $id:ident $name:ident: $kind:ident<$key:ty, $value:ty>,
        $size:expr, $writer:ident, $usage:ident $(, outer $outer:ident)? $(=> $handle:ident)?;
    )*} $($per_build:tt)*) => {
        /// Handles to the pinned maps of [`fairlead_abi::maps`]. Cheap to clone.
        #[derive(Clone)]
        pub struct Maps {
            $($(pub $name: $handle<$key, $value>,)?)*
            pub flows_v4: FlowTable<V4>,
            pub flows_v6: FlowTable<V6>,
            pub generation: GenerationHandle,
            pub(crate) locals_writer: LocalsWriter,
            opened: Arc<Opened>,
        }

        impl Maps {
            fn new(opened: Opened) -> Self {
                Self {
                    $($($name: $handle::new(opened.raw(registry::$constant.id())),)?)*
                    flows_v4: opened.flow_table(),
                    flows_v6: opened.flow_table(),
                    generation: GenerationHandle::new(opened.get(registry::GENERATION)),
                    locals_writer: LocalsWriter::new(
                        opened.get(registry::LOCALS),
                        opened.get(registry::PODS),
                        DnsTables(opened.get(registry::DNS_TABLES)),
                    ),
                    opened: Arc::new(opened),
                }
            }
        }
    };
}

with_maps!(define_maps);

impl Maps {
    /// Opens the maps that an agent pinned under `bpffs`, whether or not it is running.
    pub fn open_pinned(bpffs: &Path) -> Result<Self> {
        let pins = Pins::at(bpffs);
        pins.check_format()?;
        let path = |name: &str| pins.maps().join(name);
        Self::collect(
            |name| Some(path(name)),
            false,
            |name| Map::open(&path(name)),
        )
    }

    /// The node's settings, also if the earlier release has pinned them.
    pub fn pinned_settings(bpffs: &Path) -> Result<Option<Settings>> {
        let pins = Pins::at(bpffs);
        match pins.format_1().exists() {
            true => Migration::settings(&pins),
            false => Self::open_pinned(bpffs)?.settings.get(&0),
        }
    }

    /// `pin` tells where the map of a name is pinned. The owner of the maps makes and replaces
    /// those that grow, and `open` gives the others.
    pub(crate) fn collect(
        pin: impl Fn(&str) -> Option<PathBuf>,
        is_owner: bool,
        open: impl Fn(&str) -> io::Result<Map>,
    ) -> Result<Self> {
        let checked = |name: &str, map: io::Result<Map>, layout| {
            let path = pin(name).unwrap_or_else(|| name.into());
            let map = map.context(|| format!("open the map {}", path.display()))?;
            map.check_layout(layout, &path).map(|()| map)
        };
        let table = |spec: &'static Spec| {
            let map = match spec.outer {
                Some(_) if is_owner => growth::open_or_create(spec, pin(spec.name).as_deref()),
                _ => open(spec.name),
            };
            let map = checked(spec.name, map, Layout::of(spec))?;
            let Some(name) = spec.outer else {
                return Ok(RawTable::new(spec, map, None));
            };
            let outer = Outer {
                map: checked(name, open(name), Layout::OUTER)?,
                pin: pin(spec.name),
                is_owner,
            };
            if is_owner {
                (outer.point_to(&map)).context(|| format!("write to the {name} table"))?;
            }
            Ok(RawTable::new(spec, map, Some(outer)))
        };
        let tables = PINNED_SPECS.iter().map(table);
        Ok(Self::of_tables(tables.collect::<Result<_>>()?))
    }

    /// One for each pinned map, in the registry's order.
    pub(crate) fn of_tables(tables: Vec<Arc<RawTable>>) -> Self {
        Self::new(Opened(tables))
    }

    /// Any pinned map.
    pub fn table<K: Pod, V: Pod>(&self, map: registry::Table<K, V>) -> Table<K, V> {
        self.opened.get(map)
    }

    pub fn dns(&self) -> DnsTables {
        DnsTables(self.dns_tables.clone())
    }

    pub(crate) fn all(&self) -> &[Arc<RawTable>] {
        &self.opened.0
    }

    pub fn counter(&self, counter: Counter) -> Result<u64> {
        self.counters.total(counter as u32)
    }

    pub fn drops(&self, reason: DropReason) -> Result<u64> {
        self.drops.total(reason as u32)
    }

    pub fn flow_sizes(&self) -> Result<FlowSizes> {
        Ok(FlowSizes {
            v4: self.flows_v4.header()?.max_flows,
            v6: self.flows_v6.header()?.max_flows,
        })
    }

    /// Walks every table that can fill up, so it is for a thread that may block.
    pub fn fill(&self) -> Result<Vec<MapFill>> {
        self.fill_by(Counting::Exact)
    }

    /// Counts the tables other than the flows', which the sweep counts.
    pub fn recount(&self) -> Result<()> {
        self.reported()
            .try_for_each(|it| it.count(Counting::Exact).map(drop))
    }

    fn reported(&self) -> impl Iterator<Item = &Arc<RawTable>> {
        (self.all().iter()).filter(|it| it.spec.usage == Usage::Reported)
    }

    pub fn fill_by(&self, counting: Counting) -> Result<Vec<MapFill>> {
        let fill = |table: &Arc<RawTable>| {
            Ok(MapFill {
                name: table.spec.name,
                entries: table.count(counting)?,
                capacity: table.capacity(),
            })
        };
        let mut all = self.reported().map(fill).collect::<Result<Vec<_>>>()?;
        if counting == Counting::Exact {
            self.flows_v4.count_evictable()?;
            self.flows_v6.count_evictable()?;
        }
        all.extend(self.flows_v4.fill()?);
        all.extend(self.flows_v6.fill()?);
        Ok(all)
    }
}

/// The pinned maps, in the registry's order.
struct Opened(Vec<Arc<RawTable>>);

impl Opened {
    fn raw(&self, id: TableId) -> Arc<RawTable> {
        self.0[id as usize].clone()
    }

    fn get<K: Pod, V: Pod>(&self, map: registry::Table<K, V>) -> Table<K, V> {
        Table::new(self.raw(map.id()))
    }

    fn flow_table<const N: usize>(&self) -> FlowTable<N> {
        let ids = FlowMaps::of::<N>();
        FlowTable {
            slots: Table::new(self.raw(ids.flows)),
            index: Table::new(self.raw(ids.index)),
            counts: Table::new(self.raw(ids.counts)),
            header: Table::new(self.raw(ids.header)),
            evictable: Arc::default(),
        }
    }
}
