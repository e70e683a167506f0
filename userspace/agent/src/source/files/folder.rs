//! The files under `--manifests`, and when an edit to them is complete.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fairlead_model::objects::Kind;

use super::manifest::Manifest;
use crate::documents::disk::{self, Version};
use crate::source::Update;

/// In the state directory: a copy of each file as it last was without a fault, so that the last
/// good state also outlasts a restart.
pub const MEMORY_DIR: &str = "manifests-v1";

/// How long a file must stay the same before it is read.
const SETTLE: Duration = Duration::from_millis(90);
/// How long a file must stay away. Editors move the old one aside before they write the new.
const ABSENCE: Duration = Duration::from_secs(1);
/// Files that change together are applied together, but wait for one another only so long.
const PATIENCE: Duration = Duration::from_secs(3);

pub enum Look {
    Same,
    /// Look again soon.
    Unsettled,
    Changed(Update),
}

pub struct Folder {
    path: PathBuf,
    memory: PathBuf,
    files: BTreeMap<PathBuf, File>,
    /// Why the files cannot be read as a whole.
    hindrance: Option<String>,
    conflicts: Vec<String>,
    /// Since when a change has waited for other files to settle.
    held: Option<Instant>,
    sent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sight {
    Absent,
    Present(Version),
}

struct File {
    seen: Sight,
    since: Instant,
    /// What `manifest` was read from.
    loaded: Option<Sight>,
    manifest: Manifest,
    unreadable: Option<String>,
}

impl Folder {
    pub fn new(path: &Path, state_dir: &Path) -> Self {
        Self {
            path: path.to_owned(),
            memory: state_dir.join(MEMORY_DIR),
            files: BTreeMap::new(),
            hindrance: None,
            conflicts: Vec::new(),
            held: None,
            sent: false,
        }
    }

    pub fn look(&mut self, now: Instant) -> Look {
        self.hindrance = None;
        if let Err(error) = self.scan(now) {
            self.hindrance = Some(format!("cannot read {}: {error}", self.path.display()));
            return Look::Same;
        }
        let mut unsettled = false;
        for (path, file) in &mut self.files {
            if file.loaded == Some(file.seen) {
                continue;
            }
            if file.load(path, &self.memory, now) {
                self.held.get_or_insert(now);
            } else {
                unsettled = true;
                if now - file.since >= PATIENCE {
                    self.hindrance = Some(format!("{} is still being written", path.display()));
                }
            }
        }
        self.files
            .retain(|_, file| file.loaded != Some(Sight::Absent));
        let due = match self.held {
            // The first view must be whole: the kernel is pruned to it.
            _ if !self.sent => !unsettled,
            Some(since) => !unsettled || now - since >= PATIENCE,
            None => false,
        };
        match (due, unsettled) {
            (true, _) => Look::Changed(self.update()),
            (false, true) => Look::Unsettled,
            (false, false) => Look::Same,
        }
    }

    pub fn problems(&self) -> Vec<String> {
        let of_files = self.files.iter().flat_map(|(path, file)| {
            let faults = file.manifest.faults.iter();
            let faults = faults.map(|it| format!("{}:{}: {}", path.display(), it.line, it.message));
            file.unreadable.iter().cloned().chain(faults)
        });
        self.hindrance
            .iter()
            .cloned()
            .chain(of_files)
            .chain(self.conflicts.clone())
            .collect()
    }

    fn scan(&mut self, now: Instant) -> io::Result<()> {
        let mut listed = disk::list(&self.path)?;
        for (path, file) in &mut self.files {
            let seen = listed.remove(path).map_or(Sight::Absent, Sight::Present);
            if seen != file.seen {
                (file.seen, file.since) = (seen, now);
            }
        }
        self.files.extend(listed.into_iter().map(|(path, version)| {
            let file = File {
                seen: Sight::Present(version),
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
    fn forget_strays(&self) {
        let names: HashSet<_> = self
            .files
            .keys()
            .filter_map(|path| path.file_name())
            .collect();
        for copy in fs::read_dir(&self.memory).into_iter().flatten().flatten() {
            if !names.contains(copy.file_name().as_os_str()) {
                let _ = fs::remove_file(copy.path());
            }
        }
    }

    /// As with `kubectl apply`, files count in the order of their names and the last wins.
    fn update(&mut self) -> Update {
        if !self.sent {
            self.forget_strays();
        }
        (self.held, self.sent) = (None, true);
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
    /// Catches up with what was seen. False if it is too early.
    fn load(&mut self, path: &Path, memory: &Path, now: Instant) -> bool {
        let copy = memory.join(path.file_name().unwrap_or_default());
        let read = match self.seen {
            Sight::Absent if now - self.since >= ABSENCE => {
                let _ = fs::remove_file(copy);
                self.loaded = Some(self.seen);
                return true;
            }
            Sight::Present(version) if now - self.since >= SETTLE => {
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
            .is_some_and(|manifest| manifest.faults.is_empty());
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
            && let Err(error) = remember(memory, &copy, bytes)
        {
            tracing::warn!(
                "cannot keep a copy of {} in {}: {error}",
                path.display(),
                memory.display()
            );
        }
        self.unreadable = read
            .err()
            .map(|error| format!("cannot read {}: {error}", path.display()));
        self.loaded = Some(self.seen);
        true
    }
}

fn remember(memory: &Path, copy: &Path, bytes: &[u8]) -> io::Result<()> {
    // Secrets may be mixed in.
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(memory)?;
    let partial = memory.join(".partial");
    fs::write(&partial, bytes)?;
    fs::rename(partial, copy)
}
