//! Tracks the files under `--manifests`, and decides when an edit to them is complete.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fairlead_model::objects::Kind;

use super::manifest::Manifest;
use crate::disk::{self, Version};
use crate::source::update::Update;

/// In the state directory: a copy of the last error-free version of each file, so that the last
/// good state survives a restart.
pub const LAST_GOOD_DIR: &str = "manifests-v1";

/// How long a file must stay the same before it is read.
const DEBOUNCE: Duration = Duration::from_millis(90);
/// How long a file must be missing to count as deleted. Editors move the old one aside before they
/// write the new.
const DELETE_GRACE: Duration = Duration::from_secs(1);
/// Files that change together are applied together, but none waits longer than this.
const MAX_BATCH_DELAY: Duration = Duration::from_secs(3);

pub enum Scan {
    Unchanged,
    /// A file is still changing. Scan again soon.
    Pending,
    Changed(Update),
}

pub struct Directory {
    path: PathBuf,
    last_good: PathBuf,
    files: BTreeMap<PathBuf, File>,
    /// Why the files cannot be read as a whole.
    read_error: Option<String>,
    conflicts: Vec<String>,
    /// Since when a change has waited for other files to settle.
    batch_started: Option<Instant>,
    /// The first update has been sent.
    sent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FileState {
    Absent,
    Present(Version),
}

struct File {
    seen: FileState,
    since: Instant,
    /// What `manifest` was read from.
    loaded: Option<FileState>,
    manifest: Manifest,
    unreadable: Option<String>,
}

impl Directory {
    pub fn new(path: &Path, state_dir: &Path) -> Self {
        Self {
            path: path.to_owned(),
            last_good: state_dir.join(LAST_GOOD_DIR),
            files: BTreeMap::new(),
            read_error: None,
            conflicts: Vec::new(),
            batch_started: None,
            sent: false,
        }
    }

    pub fn scan(&mut self, now: Instant) -> Scan {
        self.read_error = None;
        if let Err(error) = self.list(now) {
            self.read_error = Some(format!("cannot read {}: {error}", self.path.display()));
            return Scan::Unchanged;
        }
        let mut pending = false;
        for (path, file) in &mut self.files {
            if file.loaded == Some(file.seen) {
                continue;
            }
            if file.load(path, &self.last_good, now) {
                self.batch_started.get_or_insert(now);
            } else {
                pending = true;
                if now - file.since >= MAX_BATCH_DELAY {
                    self.read_error = Some(format!("{} is still being written", path.display()));
                }
            }
        }
        self.files
            .retain(|_, file| file.loaded != Some(FileState::Absent));
        let due = match self.batch_started {
            // The first update must be complete: whatever it lacks is removed from the kernel.
            _ if !self.sent => !pending,
            Some(since) => !pending || now - since >= MAX_BATCH_DELAY,
            None => false,
        };
        match (due, pending) {
            (true, _) => Scan::Changed(self.update()),
            (false, true) => Scan::Pending,
            (false, false) => Scan::Unchanged,
        }
    }

    pub fn problems(&self) -> Vec<String> {
        let of_files = self.files.iter().flat_map(|(path, file)| {
            let errors = file.manifest.errors.iter();
            let errors = errors.map(|it| format!("{}:{}: {}", path.display(), it.line, it.message));
            file.unreadable.iter().cloned().chain(errors)
        });
        self.read_error
            .iter()
            .cloned()
            .chain(of_files)
            .chain(self.conflicts.clone())
            .collect()
    }

    fn list(&mut self, now: Instant) -> io::Result<()> {
        let mut listed = disk::list(&self.path)?;
        for (path, file) in &mut self.files {
            let seen = listed
                .remove(path)
                .map_or(FileState::Absent, FileState::Present);
            if seen != file.seen {
                (file.seen, file.since) = (seen, now);
            }
        }
        self.files.extend(listed.into_iter().map(|(path, version)| {
            let file = File {
                seen: FileState::Present(version),
                since: now,
                loaded: None,
                manifest: Manifest::default(),
                unreadable: None,
            };
            (path, file)
        }));
        Ok(())
    }

    /// Removes the copies of files that were deleted while no agent ran.
    fn remove_stale_copies(&self) {
        let names: HashSet<_> = self
            .files
            .keys()
            .filter_map(|path| path.file_name())
            .collect();
        for copy in fs::read_dir(&self.last_good)
            .into_iter()
            .flatten()
            .flatten()
        {
            if !names.contains(copy.file_name().as_os_str()) {
                let _ = fs::remove_file(copy.path());
            }
        }
    }

    /// As with `kubectl apply`, files count in the order of their names and the last wins.
    fn update(&mut self) -> Update {
        if !self.sent {
            self.remove_stale_copies();
        }
        (self.batch_started, self.sent) = (None, true);
        self.conflicts.clear();
        let mut merged = BTreeMap::new();
        for (path, file) in &self.files {
            for (identity @ (kind, key), object) in &file.manifest.objects {
                if let Some((earlier, other)) = merged.insert(identity, (path, object))
                    && other != object
                {
                    let (path, earlier) = (path.display(), earlier.display());
                    self.conflicts
                        .push(format!("{path}: {kind} {key} overrides that in {earlier}"));
                }
            }
        }
        Update::Replace {
            kinds: Kind::ALL.to_vec(),
            objects: merged
                .into_values()
                .map(|(_, object)| object.clone())
                .collect(),
            unreadable: Vec::new(),
        }
    }
}

impl File {
    /// Reads or forgets the file. False if it has not been stable for long enough.
    fn load(&mut self, path: &Path, last_good: &Path, now: Instant) -> bool {
        let copy = last_good.join(path.file_name().unwrap_or_default());
        let read = match self.seen {
            FileState::Absent if now - self.since >= DELETE_GRACE => {
                let _ = fs::remove_file(copy);
                self.loaded = Some(self.seen);
                return true;
            }
            FileState::Present(version) if now - self.since >= DEBOUNCE => {
                disk::read_whole(path, version)
            }
            _ => return false,
        };
        let Some(read) = read.transpose() else {
            return false;
        };
        let parsed = read
            .as_ref()
            .ok()
            .map(|bytes| Manifest::parse(bytes, &self.manifest));
        let good = parsed
            .as_ref()
            .is_some_and(|manifest| manifest.errors.is_empty());
        if !good
            && self.loaded.is_none()
            && let Ok(earlier) = fs::read(&copy)
        {
            self.manifest = Manifest::parse(&earlier, &Manifest::default());
            if let Ok(bytes) = &read {
                self.manifest = Manifest::parse(bytes, &self.manifest);
            }
        } else if let Some(parsed) = parsed {
            self.manifest = parsed;
        }
        if good
            && let Ok(bytes) = &read
            && let Err(error) = save_copy(last_good, &copy, bytes)
        {
            tracing::warn!(
                "cannot keep a copy of {} in {}: {error}",
                path.display(),
                last_good.display()
            );
        }
        self.unreadable = read
            .err()
            .map(|error| format!("cannot read {}: {error}", path.display()));
        self.loaded = Some(self.seen);
        true
    }
}

fn save_copy(last_good: &Path, copy: &Path, bytes: &[u8]) -> io::Result<()> {
    // Secrets may be mixed in.
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(last_good)?;
    let partial = last_good.join(".partial");
    fs::write(&partial, bytes)?;
    fs::rename(partial, copy)
}
