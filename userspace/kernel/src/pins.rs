//! The directory of pinned state: `maps/v<format>/<map>`, `links/<device index>-<hook>` and
//! `programs/`.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use fairlead_abi::FORMAT_VERSION;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statfs::{BPF_FS_MAGIC, SYSFS_MAGIC, statfs};

use crate::error::{Context, Error, OrDefault, Result};

/// An empty directory that marks a file system for cleanup to unmount.
const MOUNTED_BY_US: &str = "mounted-by-fairlead";

/// An exclusive lock on a directory. The kernel releases it when the process ends.
#[derive(Debug)]
pub struct DirectoryLock {
    _directory: File,
}

impl DirectoryLock {
    /// Creates the directory if need be, for root alone, so that nobody else can take the lock.
    pub fn take(path: &Path) -> Result<Self> {
        create_private(path)?;
        let directory = File::open(path).context(|| format!("open {}", path.display()))?;
        match directory.try_lock() {
            Ok(()) => Ok(Self {
                _directory: directory,
            }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked(path.to_owned())),
            Err(TryLockError::Error(cause)) => {
                Err(cause).context(|| format!("lock {}", path.display()))
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Pins {
    root: PathBuf,
}

impl Pins {
    pub fn at(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
        }
    }

    pub fn maps(&self) -> PathBuf {
        self.all_formats().join(format!("v{FORMAT_VERSION}"))
    }

    /// The maps of the earlier release, until they are migrated.
    pub fn format_1(&self) -> PathBuf {
        self.all_formats().join("v1")
    }

    /// What a migration can discard.
    pub(crate) fn migration(&self) -> PathBuf {
        self.root.join("migration")
    }

    pub fn links(&self) -> PathBuf {
        self.root.join("links")
    }

    pub(crate) fn programs(&self) -> PathBuf {
        self.root.join("programs")
    }

    fn all_formats(&self) -> PathBuf {
        self.root.join("maps")
    }

    /// Mounts bpffs if needed, locks the directory against other agents, and checks the format.
    pub(crate) fn claim(&self) -> Result<DirectoryLock> {
        self.ensure_bpffs().map_err(|cause| Error::NoBpffs {
            path: self.root.clone(),
            cause,
        })?;
        let lock = DirectoryLock::take(&self.root)?;
        self.check_formats(&[self.maps(), self.format_1()])?;
        create_private(&self.links())?;
        Ok(lock)
    }

    pub(crate) fn check_format(&self) -> Result<()> {
        if self.format_1().exists() {
            return Err(Error::NotMigrated(self.root.clone()));
        }
        self.check_formats(&[self.maps()])
    }

    fn check_formats(&self, known: &[PathBuf]) -> Result<()> {
        match entries(&self.all_formats())?
            .into_iter()
            .find(|format| !known.contains(format))
        {
            None => Ok(()),
            Some(other) => {
                let name = other.file_name().unwrap_or_default().to_string_lossy();
                Err(Error::UnknownFormat {
                    path: self.root.clone(),
                    found: name.trim_start_matches('v').escape_debug().to_string(),
                    supported: FORMAT_VERSION,
                })
            }
        }
    }

    /// Removes every pin, and the mount if it was made for them alone.
    pub(crate) fn remove(&self, lock: DirectoryLock) -> Result<()> {
        for directory in [
            self.links(),
            self.programs(),
            self.migration(),
            self.all_formats(),
        ] {
            remove_all(&directory)?;
        }
        drop(lock);
        if self.root.join(MOUNTED_BY_US).exists() {
            umount2(&self.root, MntFlags::MNT_DETACH)
                .context(|| format!("unmount {}", self.root.display()))?;
        }
        // It stays if it is somebody's mount point, or holds somebody's files.
        fs::remove_dir(&self.root).ok();
        Ok(())
    }

    fn ensure_bpffs(&self) -> io::Result<()> {
        let root = std::path::absolute(&self.root)?;
        let existing = root.ancestors().find(|path| path.exists()).unwrap_or(&root);
        let target = match statfs(existing)?.filesystem_type() {
            BPF_FS_MAGIC => return Ok(()),
            // Mount on /sys/fs/bpf itself, because mkdir fails in sysfs.
            SYSFS_MAGIC if existing.ends_with("fs/bpf") => existing,
            _ => &root,
        };
        fs::create_dir_all(target)?;
        if fs::read_dir(target)?.next().is_some() {
            return Err(io::Error::other("the directory is not empty"));
        }
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("bpf"), target, Some("bpf"), flags, Some("mode=0700"))?;
        if target == root {
            fs::create_dir(root.join(MOUNTED_BY_US))?;
        }
        tracing::info!(path = %target.display(), "mounted a BPF file system");
        Ok(())
    }
}

pub(crate) fn create_private(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .context(|| format!("create {}", path.display()))
}

/// Removes a directory with all that it holds, if it exists.
pub(crate) fn remove_all(directory: &Path) -> Result<()> {
    let outcome = fs::remove_dir_all(directory);
    (outcome.context(|| format!("remove {}", directory.display()))).or_default_on(&[libc::ENOENT])
}

/// What a directory holds: nothing, if it does not exist.
pub(crate) fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing.and_then(|listing| listing.map(|entry| Ok(entry?.path())).collect()),
    }
    .context(|| format!("list {}", directory.display()))
}
