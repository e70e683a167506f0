//! The programs and maps on a node, read from the pins. It needs no agent.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use aya::programs::loaded_programs;
use fairlead_abi::maps::Kind;
use fairlead_model::network::Link;

use crate::error::Result;
use crate::hooks::{Hook, PinnedLinks};
use crate::maps::Maps;
use crate::netlink::Netlink;
use crate::pins::Pins;
use crate::table::{Counting, RawTable};

pub struct AttachedProgram {
    pub device: Link,
    pub hook: Hook,
    pub clsact: bool,
    pub id: u32,
}

#[derive(Clone)]
pub struct LoadedProgram {
    pub name: String,
    pub tag: u64,
    pub loaded_at: Option<SystemTime>,
    pub translated_bytes: Option<u32>,
    pub jited_bytes: u32,
    pub map_ids: Vec<u32>,
}

pub struct PinnedMap {
    pub name: &'static str,
    pub id: u32,
    /// As bpftool spells it.
    pub kind: &'static str,
    pub key_bytes: u32,
    pub value_bytes: u32,
    pub entries: u64,
    pub capacity: u32,
}

/// Ours, on the devices of the calling thread's network namespace.
pub fn attached_programs(bpffs: &Path) -> Result<Vec<AttachedProgram>> {
    let (pinned, mut netlink) = (PinnedLinks::of(&Pins::at(bpffs)), Netlink::open()?);
    let mut found = Vec::new();
    for device in netlink.links()?.into_values() {
        for hook in Hook::ALL {
            if let Some((id, clsact)) = pinned.program(&mut netlink, device.index, hook)? {
                let device = device.clone();
                found.push(AttachedProgram {
                    device,
                    hook,
                    clsact,
                    id,
                });
            }
        }
    }
    Ok(found)
}

/// By id. Without `CAP_SYS_ADMIN` the kernel tells of none.
pub fn programs_behind(attached: &[AttachedProgram]) -> HashMap<u32, LoadedProgram> {
    let all = loaded_programs().filter_map(|info| info.ok());
    let ours = all.filter(|info| attached.iter().any(|it| it.id == info.id()));
    ours.map(|info| {
        let program = LoadedProgram {
            name: String::from_utf8_lossy(info.name()).into_owned(),
            tag: info.tag(),
            loaded_at: info.loaded_at(),
            translated_bytes: info.size_translated(),
            jited_bytes: info.size_jitted(),
            map_ids: info.map_ids().ok().flatten().unwrap_or_default(),
        };
        (info.id(), program)
    })
    .collect()
}

pub fn pinned_maps(bpffs: &Path) -> Result<Vec<PinnedMap>> {
    let describe = |table: &Arc<RawTable>| {
        let (spec, capacity) = (table.spec, table.capacity());
        Ok(PinnedMap {
            name: spec.name,
            id: table.map().id(),
            kind: spec.kind.label(),
            key_bytes: spec.key_bytes as u32,
            value_bytes: spec.value_bytes as u32,
            entries: match spec.kind {
                // An array is always full.
                Kind::Array | Kind::AlignedArray | Kind::PerCpuArray => capacity.into(),
                _ => table.count(Counting::Exact)? as u64,
            },
            capacity,
        })
    };
    Maps::open_pinned(bpffs)?
        .all()
        .iter()
        .map(describe)
        .collect()
}

/// Whether `path`, or the nearest directory above it, is on a BPF file system.
pub fn is_on_bpffs(path: &Path) -> bool {
    use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
    let found = path.ancestors().find_map(|path| statfs(path).ok());
    found.is_some_and(|it| it.filesystem_type() == BPF_FS_MAGIC)
}
