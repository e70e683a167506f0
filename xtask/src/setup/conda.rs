//! Programs from conda-forge, each set in a directory of its own.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail, ensure};

use super::{fill_once, has_programs};
use crate::paths;
use crate::process::{Run, progress};

pub struct Environment {
    pub name: &'static str,
    pub packages: &'static [&'static str],
    /// Nothing is installed if all of these are found, on `PATH` or among our tools.
    pub programs: &'static [&'static str],
}

impl Environment {
    pub fn ensure(&self) -> Result<()> {
        if has_programs(self.programs) {
            return Ok(());
        }
        let programs = self.programs.join(", ");
        let directory = paths::tools().join(self.name);
        // Whatever is there lacks a program.
        paths::remove_directory(&directory)?;
        let alternative = format!("put these on PATH: {programs}");
        fill_once(&directory, |prefix| {
            create(prefix, self.packages, &alternative)
        })?;
        ensure!(
            has_programs(self.programs),
            "{} should now hold {programs}, but does not",
            directory.display()
        );
        Ok(())
    }
}

/// Installs `packages` under `prefix`. `alternative` tells someone without conda what else to do.
pub fn create(prefix: &Path, packages: &[&str], alternative: &str) -> Result<()> {
    let list = packages.join(" ");
    let clients = ["micromamba", "mamba", "conda"];
    let Some(client) = clients.into_iter().find_map(paths::find_program) else {
        bail!(
            "cannot install {list} from conda-forge. Put micromamba, mamba or conda on PATH and \
             try again, or {alternative}"
        );
    };
    progress(format_args!("Installing {list} from conda-forge"));
    Command::new(client)
        .args(["create", "--yes", "--quiet", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args(packages)
        .run()
}
