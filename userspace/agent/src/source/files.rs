//! Objects from `--manifests`, reloaded as the files change.

mod directory;
mod manifest;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

pub use directory::LAST_GOOD_DIR;
use directory::{Directory, Scan};

pub(crate) use self::manifest::decode_object;
use super::update::Updates;
use crate::disk;
use crate::health::Health;
use crate::metrics::Metrics;

/// The time between scans while files are changing.
const BUSY_PERIOD: Duration = Duration::from_millis(50);
/// The time between scans without an event. inotify misses edits behind a symbolic link or on a
/// network file system, and the node may have no watches left.
const RESYNC_PERIOD: Duration = Duration::from_secs(1);

/// Watches `path` on a thread of its own, until `updates` is closed. Fails if it cannot be listed.
pub fn watch(
    path: &Path,
    state_dir: &Path,
    updates: Updates,
    health: Health,
    metrics: Metrics,
) -> Result<()> {
    disk::list(path).with_context(|| format!("cannot read --manifests {}", path.display()))?;
    let mut directory = Directory::new(path, state_dir);
    let watched = match path.parent() {
        Some(parent) if !path.is_dir() => Path::new(".").join(parent),
        _ => path.to_owned(),
    };
    let run = move || {
        // An event only triggers a scan, so one pending event is enough.
        let (wake, woken) = mpsc::sync_channel(1);
        let mut watcher = notifier(wake.clone())
            .inspect_err(|error| tracing::warn!("--manifests is read once a second: {error}"));
        let mut reported = Vec::new();
        let heartbeat = health.heartbeat("manifests");
        while !updates.is_closed() {
            heartbeat.beat();
            // Repeated, because the directory itself may have been replaced.
            if let Ok(watcher) = &mut watcher {
                let _ = watcher.watch(&watched, RecursiveMode::NonRecursive);
            }
            let scan = directory.scan(Instant::now());
            report(directory.problems(), &mut reported, &health, &metrics);
            match scan {
                Scan::Changed(update) => drop(updates.blocking_send(update)),
                Scan::Pending => {}
                Scan::Unchanged => _ = woken.recv_timeout(RESYNC_PERIOD),
            }
            std::thread::sleep(BUSY_PERIOD);
        }
    };
    std::thread::Builder::new()
        .name("manifests".into())
        .spawn(run)?;
    Ok(())
}

fn notifier(wake: mpsc::SyncSender<()>) -> notify::Result<RecommendedWatcher> {
    // Not opens, which a scan causes itself, nor each write, which a log in the directory would.
    let changes = EventKindMask::CREATE
        | EventKindMask::REMOVE
        | EventKindMask::MODIFY_NAME
        | EventKindMask::ACCESS_CLOSE;
    let config = Config::default().with_event_kinds(changes);
    RecommendedWatcher::new(move |_| _ = wake.try_send(()), config)
}

/// Logs each problem once, and keeps the first in `fairlead status` for as long as it lasts.
fn report(problems: Vec<String>, reported: &mut Vec<String>, health: &Health, metrics: &Metrics) {
    if problems == *reported {
        return;
    }
    for problem in problems
        .iter()
        .take(100)
        .filter(|problem| !reported.contains(problem))
    {
        tracing::warn!("{problem}");
    }
    let summary = problems.first().map(|first| match problems.len() - 1 {
        0 => first.clone(),
        more => format!("{first} (and {more} more)"),
    });
    health.set_problem("manifests", summary);
    metrics.set_manifest_errors(problems.len() as u64);
    *reported = problems;
}
