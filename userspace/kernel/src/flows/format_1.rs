//! The migration from format 1, while packets keep coming.
//!
//! The maps of format 2 are gathered in a directory that the earlier release ignores. Most are the
//! same maps, pinned a second time. Renaming that directory to `maps/v2` is the point of no return,
//! and the migration is over when `maps/v1` is gone. The layout of its flows is in the programs.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use fairlead_abi::maps::{self as registry, PINNED_SPECS, TableId};
use fairlead_abi::{FlowKey, Generation, Settings, V4, V6};

use super::FlowSizes;
use super::moving::{Moving, rename};
use crate::bpf::{self, Layout, Map};
use crate::error::{Context, Error, Result};
use crate::loader::Loader;
use crate::maps::Maps;
use crate::network::ensure_loopback;
use crate::pins::{self, Pins};
use crate::sysctl::Sysctls;
use crate::table::{RawTable, Table};
use crate::walk::Walk;

/// A flow has an entry for each direction, in `flows` once it is established.
const FLOW_MAPS: [&str; 4] = ["flows_v4", "flows_v6", "pending_v4", "pending_v6"];
const FLOW_PREFIX: &str = "v1_";

pub(crate) struct Migration<'a> {
    pub object: &'a [u8],
    pub pins: &'a Pins,
    pub sizes: FlowSizes,
    pub sysctls: Option<&'a Sysctls>,
}

impl Migration<'_> {
    /// Returns whether there was anything to do.
    pub fn run(&self) -> Result<bool> {
        let (old, new, discarded) = (
            self.pins.format_1(),
            self.pins.maps(),
            self.pins.migration(),
        );
        pins::remove_all(&discarded)?;
        if !old.exists() {
            return Ok(false);
        }
        tracing::info!("migrating the pinned maps from format 1");
        let moving = if new.exists() {
            let moving = self.load(&new, self.sizes)?;
            moving.attach(self.pins)?;
            moving
        } else {
            let prepared = self.prepare(&discarded);
            if prepared.is_err() {
                pins::remove_all(&discarded)?;
            }
            let moving = prepared.map_err(|cause| Error::Migration(Box::new(cause)))?;
            rename(&discarded, &new)?;
            moving
        };
        moving.take_new_flows()?;
        // A flow that is established or closed meanwhile changes maps, behind the walk.
        for name in ["pending", "flows", "pending"] {
            moving.move_flows(keys::<V4>(&self.flow_map(&format!("{name}_v4")))?)?;
            moving.move_flows(keys::<V6>(&self.flow_map(&format!("{name}_v6")))?)?;
        }
        rename(&old, &discarded)?;
        pins::remove_all(&discarded)?;
        tracing::info!("migrated the pinned maps to format 2");
        Ok(true)
    }

    /// The earlier release may have been stopped in the last step of a resize.
    fn flow_map(&self, name: &str) -> PathBuf {
        let resized = self.pins.format_1().join("resize-moved").join(name);
        match resized.exists() {
            true => resized,
            false => self.pins.format_1().join(name),
        }
    }

    fn load(&self, directory: &Path, sizes: FlowSizes) -> Result<Moving> {
        let mut loader = Loader::new(sizes, None).pinned(directory)?;
        loader.constants.old_format = 1;
        for name in FLOW_MAPS {
            loader.pin(&format!("{FLOW_PREFIX}{name}"), self.flow_map(name));
        }
        Moving::load(&loader, self.object)
    }

    /// Does all that can be undone.
    pub fn prepare(&self, directory: &Path) -> Result<Moving> {
        let old = self.pins.format_1();
        if old.join("resize-moving").exists() {
            return Err(Error::UnfinishedResize);
        }
        pins::create_private(directory)?;
        for spec in PINNED_SPECS {
            let is_replaced = spec.outer.is_some()
                || spec.id == TableId::Generation
                || FlowSizes::maps().any(|id| id == spec.id);
            let (from, to) = (old.join(spec.name), directory.join(spec.name));
            if !is_replaced && from.exists() {
                let pinned = bpf::pin(open(&from, Layout::of(spec))?.as_fd(), &to);
                pinned.context(|| format!("pin {}", to.display()))?;
            }
        }
        // No open flow is given up for a smaller table. A later start tries that size again.
        let sizes = FlowSizes {
            v4: self
                .sizes
                .v4
                .max(established::<V4>(&self.flow_map("flows_v4"))?),
            v6: self
                .sizes
                .v6
                .max(established::<V6>(&self.flow_map("flows_v6"))?),
        };
        let moving = self.load(directory, sizes)?;
        copy_configuration(&old, &moving.maps)?;
        // The earlier release did not need these.
        let node = moving.maps.settings.get(&0)?.map(|it| it.node.v4);
        if let Some(sysctls) = self
            .sysctls
            .filter(|_| node.is_some_and(|it| !it.is_unspecified()))
        {
            ensure_loopback(sysctls)?;
        }
        moving.attach(self.pins)?;
        Ok(moving)
    }

    /// What the earlier release was told of its node.
    pub fn settings(pins: &Pins) -> Result<Option<Settings>> {
        table(&pins.format_1(), registry::SETTINGS)?.get(&0)
    }
}

fn open(path: &Path, expected: Layout) -> Result<Map> {
    let map = Map::open(path).context(|| format!("open the map {}", path.display()))?;
    map.check_layout(expected, path)?;
    Ok(map)
}

fn table<K: Pod, V: Pod>(directory: &Path, map: registry::Table<K, V>) -> Result<Table<K, V>> {
    let opened = open(&directory.join(map.name()), Layout::of(map.spec()))?;
    Ok(Table::new(RawTable::new(map.spec(), opened, None)))
}

/// These maps had their full size from the start.
fn copy_configuration(old: &Path, new: &Maps) -> Result<()> {
    fn copy<K: Pod, V: Pod>(from: Table<K, V>, to: &Table<K, V>) -> Result<()> {
        from.entries()
            .try_for_each(|entry| entry.and_then(|(key, value)| to.insert(&key, &value)))
    }
    copy(table(old, registry::FRONTENDS)?, &new.frontends)?;
    copy(table(old, registry::BACKENDS)?, &new.backends)?;
    copy(table(old, registry::MEMBERS)?, &new.members)?;
    copy(table(old, registry::RULES)?, &new.rules)?;
    let generation: Option<Generation> = table(old, registry::GENERATION)?.get(&0)?;
    new.generation.start_at(generation.unwrap_or_default())
}

fn keys<const N: usize>(path: &Path) -> Result<impl Iterator<Item = Result<FlowKey<N>>> + use<N>> {
    let map = Map::open(path).context(|| format!("open the map {}", path.display()))?;
    map.check_layout(
        map.layout().with_sizes(size_of::<FlowKey<N>>(), 8 * N + 48),
        path,
    )?;
    let mut walk = Walk::new(map.into(), "flows");
    Ok(std::iter::from_fn(move || {
        Some(
            walk.next_entry()?
                .map(|(key, _)| bytemuck::pod_read_unaligned(key)),
        )
    }))
}

fn established<const N: usize>(path: &Path) -> Result<u32> {
    let entries = keys::<N>(path)?.try_fold(0, |count, key| key.map(|_| count + 1))?;
    Ok(entries / 2)
}
