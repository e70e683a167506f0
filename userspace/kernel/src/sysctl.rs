//! Network sysctls, with a journal of the values that they had before.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use crate::error::{Doing, Error, Result};

const JOURNAL: &str = "sysctls";
const JOURNAL_HEADER: &str = "format 1";

/// The sysctls of whichever network namespace the calling thread is in.
#[derive(Clone, Debug)]
pub struct Sysctls {
    root: PathBuf,
    journal: PathBuf,
}

impl Sysctls {
    /// `root` is `/proc/sys/net`, or a writable mount of it. Names are relative to it.
    pub fn new(root: &Path, state_dir: &Path) -> Self {
        Self {
            root: root.to_owned(),
            journal: state_dir.join(JOURNAL),
        }
    }

    /// None if there is no such sysctl: the device is gone, or the kernel has no IPv6.
    pub(crate) fn get(&self, name: &str) -> Result<Option<String>> {
        let path = self.root.join(name);
        match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            value => Ok(Some(
                value
                    .doing(|| format!("read {}", path.display()))?
                    .trim()
                    .into(),
            )),
        }
    }

    /// Sets a sysctl of a device of ours. Returns whether it had another value.
    pub(crate) fn set(&self, name: &str, value: &str) -> Result<bool> {
        if self.get(name)?.is_none_or(|found| found == value) {
            return Ok(false);
        }
        let path = self.root.join(name);
        fs::write(&path, value).doing(|| {
            format!(
                "set {} to {value} (in a container, mount the node's /proc/sys/net and name it \
                 with --sysctl-dir)",
                path.display()
            )
        })?;
        Ok(true)
    }

    /// Sets a sysctl of the host, which [`Self::restore`] will put back.
    pub(crate) fn borrow(&self, name: &str, value: &str) -> Result<bool> {
        let Some(found) = self.get(name)?.filter(|found| found != value) else {
            return Ok(false);
        };
        if !self.originals()?.iter().any(|(noted, _)| noted == name) {
            let note = || {
                let mut file = OpenOptions::new()
                    .create(true)
                    .append(true)
                    .open(&self.journal)?;
                let header = (file.metadata()?.len() == 0).then(|| format!("{JOURNAL_HEADER}\n"));
                file.write_all(format!("{}{name} {found}\n", header.unwrap_or_default()).as_bytes())
            };
            note().doing(|| format!("write {}", self.journal.display()))?;
        }
        self.set(name, value)
    }

    pub(crate) fn restore(&self) -> Result<()> {
        for (name, value) in self.originals()?.iter().rev() {
            self.set(name, value)?;
        }
        if self.journal.exists() {
            fs::remove_file(&self.journal)
                .doing(|| format!("remove {}", self.journal.display()))?;
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let path = self.root.join("ipv4/ip_forward");
        fs::metadata(&path).doing(|| format!("find {} (check --sysctl-dir)", path.display()))?;
        Ok(())
    }

    fn originals(&self) -> Result<Vec<(String, String)>> {
        let text = match fs::read_to_string(&self.journal) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            text => text.doing(|| format!("read {}", self.journal.display()))?,
        };
        let mut lines = text.lines();
        let known = lines.next().is_none_or(|header| header == JOURNAL_HEADER);
        let entry = |line: &str| {
            let (name, value) = line.split_once(' ')?;
            let inside = Path::new(name)
                .components()
                .all(|c| matches!(c, Component::Normal(_)));
            inside.then(|| (name.to_owned(), value.to_owned()))
        };
        let entries = lines.map(entry).collect::<Option<_>>().filter(|_| known);
        entries.ok_or_else(|| {
            let cause = io::Error::other("it is damaged, or from a newer release: delete it");
            Error::Io {
                action: format!("read {}", self.journal.display()),
                cause,
            }
        })
    }
}
