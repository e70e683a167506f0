//! `fairlead prog list`, `map list` and `map dump`, which read the pins and need no agent.

use std::path::Path;

use anyhow::{Result, ensure};
use fairlead_kernel::hooks::Hook;
use fairlead_kernel::{Maps, Pins, inventory};
use jiff::Timestamp;
use serde::Serialize;

use crate::decode;
use fairlead_commands::output::{Output, Rows};

/// A program on one hook. Without `CAP_SYS_ADMIN` the kernel tells only its id.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProgramInfo {
    pub id: u32,
    pub name: Option<String>,
    pub device: String,
    pub hook: &'static str,
    pub mechanism: &'static str,
    pub tag: Option<String>,
    pub loaded_at: Option<String>,
    pub translated_bytes: Option<u32>,
    pub jited_bytes: Option<u32>,
    pub map_ids: Vec<u32>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MapInfo {
    pub id: u32,
    pub name: &'static str,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub key_bytes: u32,
    pub value_bytes: u32,
    pub entries: u64,
    pub capacity: u32,
}

fn check(bpffs: &Path) -> Result<()> {
    ensure!(
        !matches!(Pins::at(bpffs).links().try_exists(), Ok(false)),
        "no agent has pinned anything in {}: start one, or name its directory with --bpffs",
        bpffs.display()
    );
    // This says so if the pins are out of this user's reach, or of another format.
    Ok(Maps::open_pinned(bpffs).map(drop)?)
}

pub fn programs(bpffs: &Path, out: &mut Output) -> Result<()> {
    check(bpffs)?;
    let attached = inventory::attached_programs(bpffs)?;
    let loaded = inventory::programs_behind(&attached);
    out.list(attached.into_iter().map(|found| {
        let program = loaded.get(&found.id);
        let loaded_at = program.and_then(|it| Timestamp::try_from(it.loaded_at?).ok());
        let (hook, mechanism) = match found.hook {
            Hook::Tc(_) => (
                found.hook.label(),
                if found.clsact { "clsact" } else { "tcx" },
            ),
            Hook::NativeXdp => ("xdp", "native"),
            Hook::GenericXdp => ("xdp", "generic"),
        };
        Ok(ProgramInfo {
            id: found.id,
            name: program.map(|it| it.name.clone()),
            device: found.device.name,
            hook,
            mechanism,
            tag: program.map(|it| format!("{:016x}", it.tag)),
            loaded_at: loaded_at.map(|time| format!("{time:.0}")),
            translated_bytes: program.and_then(|it| it.translated_bytes),
            jited_bytes: program.map(|it| it.jited_bytes),
            map_ids: program.map(|it| it.map_ids.clone()).unwrap_or_default(),
        })
    }))
}

pub fn maps(bpffs: &Path, out: &mut Output) -> Result<()> {
    check(bpffs)?;
    out.list(inventory::pinned_maps(bpffs)?.into_iter().map(|map| {
        Ok(MapInfo {
            id: map.id,
            name: map.name,
            kind: map.kind,
            key_bytes: map.key_bytes,
            value_bytes: map.value_bytes,
            entries: map.entries,
            capacity: map.capacity,
        })
    }))
}

pub fn dump(bpffs: &Path, name: &str, out: &mut Output) -> Result<()> {
    check(bpffs)?;
    out.list(decode::entries(&Maps::open_pinned(bpffs)?, name)?)
}

fn cell(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

impl Rows for ProgramInfo {
    fn header(wide: bool) -> Vec<&'static str> {
        let details: &[&str] = if wide {
            &["XLATED", "JITED", "MAPS"]
        } else {
            &[]
        };
        [
            &["ID", "NAME", "DEVICE", "HOOK", "MECHANISM", "TAG", "LOADED"],
            details,
        ]
        .concat()
    }

    fn rows(&self, wide: bool) -> Vec<Vec<String>> {
        let mut row = vec![self.id.to_string(), cell(&self.name), self.device.clone()];
        row.extend([
            self.hook.into(),
            self.mechanism.into(),
            cell(&self.tag),
            cell(&self.loaded_at),
        ]);
        if wide {
            let maps = fairlead_commands::service::joined(&self.map_ids, usize::MAX);
            row.extend([cell(&self.translated_bytes), cell(&self.jited_bytes), maps]);
        }
        vec![row]
    }
}

impl Rows for MapInfo {
    fn header(_: bool) -> Vec<&'static str> {
        vec!["ID", "NAME", "TYPE", "KEY", "VALUE", "ENTRIES", "CAPACITY"]
    }

    fn rows(&self, _: bool) -> Vec<Vec<String>> {
        let mut row = vec![self.id.to_string(), self.name.into(), self.kind.into()];
        row.extend([self.key_bytes, self.value_bytes].map(|bytes| format!("{bytes}B")));
        row.extend([self.entries.to_string(), self.capacity.to_string()]);
        vec![row]
    }
}
