//! Memory, as the kernel accounts for it.

use std::collections::BTreeMap;
use std::fs;

use crate::Daemon;

/// The most that was ever resident, in bytes.
pub fn peak(daemon: &Daemon) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", pid(daemon)));
    let kibibytes = field(&status.expect("reading a process's status"), "VmHWM:");
    kibibytes.expect("a live process has a peak") as f64 * 1024.0
}

/// The bytes of all the BPF maps that the process has open.
pub fn maps(daemon: &Daemon) -> f64 {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", pid(daemon)));
    let by_id: BTreeMap<_, _> = (descriptors.expect("listing descriptors").flatten())
        .filter_map(|entry| {
            let info = fs::read_to_string(entry.path()).ok()?;
            field(&info, "map_id:").zip(field(&info, "memlock:"))
        })
        .collect();
    assert!(!by_id.is_empty(), "the agent has no maps open");
    by_id.values().sum::<u64>() as f64
}

fn pid(daemon: &Daemon) -> u32 {
    daemon.assert_running();
    daemon.pid().expect("the process was started")
}

fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    rest.split_whitespace().next()?.parse().ok()
}
