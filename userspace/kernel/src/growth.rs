//! Maps that start small. A hash takes memory for all its buckets at once, so the large ones are
//! replaced as they fill, and the programs find each through an array of maps.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use fairlead_abi::maps::{FIRST_CAPACITY, Spec};

use crate::bpf::{self, Layout, Map};
use crate::error::{Context, Result};
use crate::walk::Walk;

const FACTOR: u32 = 4;

#[derive(Debug)]
pub struct Outer {
    pub map: Map,
    /// Where the inner map is pinned. Without `CAP_SYS_ADMIN`, nothing else leads to it.
    pub pin: Option<PathBuf>,
    /// Only the agent replaces the inner map. Other processes follow it.
    pub is_owner: bool,
}

/// The pinned inner map, or else a new one.
pub fn open_or_create(spec: &Spec, pin: Option<&Path>) -> io::Result<Map> {
    if let Some(pin) = pin.filter(|pin| pin.exists()) {
        return Map::open(pin);
    }
    let map = Map::create(spec.name, Layout::of(spec), FIRST_CAPACITY, None)?;
    pin.map_or(Ok(()), |pin| bpf::pin(map.as_fd(), pin))?;
    Ok(map)
}

/// How many entries the map can come to hold. One that was made smaller than any of ours stays so.
pub fn limit(spec: &Spec, map: &Map) -> u32 {
    match spec.outer {
        Some(_) if map.capacity() >= FIRST_CAPACITY => map.capacity().max(spec.size.entries(0)),
        _ => map.capacity(),
    }
}

impl Outer {
    /// Has the programs use `inner`. The kernel returns once none still uses the one before.
    pub fn point_to(&self, inner: &Map) -> io::Result<()> {
        match self.map.inner_id() {
            Ok(id) if id == inner.id() => Ok(()),
            _ => self.map.set_inner(inner.as_fd()),
        }
    }

    /// The map that has replaced `known`, if another process has done that.
    pub fn replacement(&self, known: &Map) -> Option<Map> {
        let pin = self.pin.as_ref().filter(|_| !self.is_owner)?;
        (self.map.inner_id().ok()? != known.id()).then(|| Map::open(pin).ok())?
    }

    /// Replaces a full map with a larger copy. Both have the same entries, so it does not matter
    /// which one the next agent finds pinned.
    pub fn grow(&self, spec: &Spec, full: &Arc<Map>) -> Result<Map> {
        let action = || format!("enlarge the {} table", spec.name);
        let capacity = full
            .capacity()
            .saturating_mul(FACTOR)
            .min(limit(spec, full));
        let larger = Map::create(spec.name, Layout::of(spec), capacity, None).context(action)?;
        let mut walk = Walk::new(full.clone(), spec.name);
        while let Some((keys, values)) = walk.next_batch().transpose()? {
            larger.update_batch(keys, values).context(action)?;
        }
        let next = self
            .pin
            .as_ref()
            .map(|pin| (pin.with_file_name(format!("next_{}", spec.name)), pin));
        if let Some((next, _)) = &next {
            fs::remove_file(next).ok();
            bpf::pin(larger.as_fd(), next).context(action)?;
        }
        self.point_to(&larger).context(action)?;
        if let Some((next, pin)) = &next
            && let Err(error) = fs::rename(next, pin)
        {
            self.point_to(full).context(action)?;
            return Err(error).context(action);
        }
        Ok(larger)
    }
}
