//! Where a bug report goes, and the form of its entries.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

pub const FOLDER: &str = "fairlead-bugreport";

pub enum Destination {
    /// With its name.
    File(File, String),
    Stdout,
}

impl Destination {
    /// A file is new, and only its owner may read it.
    pub fn open(given: Option<PathBuf>, time: Timestamp) -> Result<Self> {
        let name = || format!("{FOLDER}-{}.tar", time.strftime("%Y%m%d-%H%M%S"));
        let path = given.unwrap_or_else(|| name().into());
        if path.as_os_str() == "-" {
            ensure!(
                !io::stdout().is_terminal(),
                "an archive would garble the terminal: redirect it to a file, and use `kubectl exec` without -t"
            );
            return Ok(Self::Stdout);
        }
        let (mut options, shown) = (File::options(), path.display().to_string());
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create_new(true).open(&path);
        let file =
            file.with_context(|| format!("cannot create {shown}; name another with --file"))?;
        Ok(Self::File(file, shown))
    }
}

pub fn header(time: Timestamp) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(time.as_second().unsigned_abs());
    header
}
