//! Gives the flow tables another size. The new tables are pinned in a directory whose name tells
//! the next agent where to go on.

use std::fs;
use std::path::{Path, PathBuf};

use fairlead_abi::FORMAT_VERSION;
use fairlead_abi::maps::OLD_PREFIX;

use super::moving::{Moving, rename};
use super::{FlowSizes, sweep};
use crate::error::{Context, Error, Result};
use crate::loader::Loader;
use crate::maps::Maps;
use crate::pins::{self, Pins};

/// Hooks are learning of the new tables. None writes them, so they can be discarded.
const PREPARING: &str = "resize-preparing";
/// Every hook knows both, and may write the new ones. It can no longer be undone.
const MOVING: &str = "resize-moving";
/// The new tables hold every flow.
const MOVED: &str = "resize-moved";

pub(crate) struct Resize<'a> {
    pub object: &'a [u8],
    pub bpffs: &'a Path,
    pub sizes: FlowSizes,
    pub encrypts: bool,
}

impl Resize<'_> {
    /// Finishes what an earlier agent began, then gives the pinned tables the wanted size. Returns
    /// whether the hooks may have the programs that it used.
    pub(crate) fn run(&self) -> Result<bool> {
        let was_begun = [PREPARING, MOVING, MOVED].map(|it| self.stage(it).exists());
        self.discard()?;
        if self.stage(MOVING).exists() {
            tracing::info!("finishing an interrupted resize of the flow tables");
            let moving = self.load(MOVING)?;
            moving.attach(&self.pins())?;
            self.move_flows(&moving)?;
        }
        self.switch_pins()?;
        super::discard_if_incomplete(&self.pins().maps())?;

        // Loading creates the maps that are missing, and reports those that are damaged.
        let Ok(maps) = Maps::open_pinned(self.bpffs) else {
            return Ok(false);
        };
        let (from, to) = (maps.flow_sizes()?, self.sizes);
        if from == to {
            return Ok(was_begun.contains(&true));
        }
        match self.prepare(&maps) {
            Ok(moving) => {
                rename(&self.stage(PREPARING), &self.stage(MOVING))?;
                self.move_flows(&moving)?;
                tracing::info!(?from, ?to, "resized the flow tables");
                self.switch_pins()?;
            }
            Err(error) => {
                let (from, to) = (from.v4.max(from.v6), to.v4.max(to.v6));
                tracing::warn!(
                    "keeping the flow tables of {from} flows until a later start, in spite of \
                     --max-flows {to}: {error}"
                );
                self.discard()?;
            }
        }
        Ok(true)
    }

    fn pins(&self) -> Pins {
        Pins::at(self.bpffs)
    }

    fn stage(&self, name: &str) -> PathBuf {
        self.pins().maps().join(name)
    }

    fn discard(&self) -> Result<()> {
        pins::remove_all(&self.stage(PREPARING))
    }

    fn load(&self, stage: &str) -> Result<Moving> {
        let (old, new) = (self.pins().maps(), self.stage(stage));
        let mut loader = Loader::new(self.sizes, None).pinned(&old)?;
        loader.constants.encrypts = self.encrypts.into();
        loader.constants.old_format = FORMAT_VERSION as u8;
        for name in FlowSizes::maps().map(|id| id.spec().name) {
            loader.pin(name, new.join(name));
            loader.pin(&format!("{OLD_PREFIX}{name}"), old.join(name));
        }
        Moving::load(&loader, self.object)
    }

    pub(crate) fn create_tables(&self) -> Result<Moving> {
        pins::create_private(&self.stage(PREPARING))?;
        self.load(PREPARING)
    }

    /// Does all that can be undone.
    fn prepare(&self, old: &Maps) -> Result<Moving> {
        let moving = self.create_tables()?;
        sweep(old, &moving.programs)?;
        let open = [old.flows_v4.assured()?, old.flows_v6.assured()?];
        for (open, room) in open.into_iter().zip([self.sizes.v4, self.sizes.v6]) {
            if open > room {
                return Err(Error::TooManyFlows(open as usize));
            }
        }
        moving.attach(&self.pins())?;
        Ok(moving)
    }

    fn move_flows(&self, moving: &Moving) -> Result<()> {
        moving.take_new_flows()?;
        moving.move_tables(&Maps::open_pinned(self.bpffs)?)?;
        rename(&self.stage(MOVING), &self.stage(MOVED))
    }

    /// The old tables go with the last program that knows them.
    fn switch_pins(&self) -> Result<()> {
        let moved = self.stage(MOVED);
        if !moved.exists() {
            return Ok(());
        }
        for pin in pins::entries(&moved)? {
            rename(
                &pin,
                &self.pins().maps().join(pin.file_name().unwrap_or_default()),
            )?;
        }
        fs::remove_dir(&moved).context(|| format!("remove {}", moved.display()))
    }
}
