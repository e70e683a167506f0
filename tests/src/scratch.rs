//! A lab's directory, which goes away even if this process is killed.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

pub(crate) struct Scratch {
    path: PathBuf,
    /// Removes the directory when its input closes, which the kernel sees to at the latest.
    janitor: Child,
}

impl Scratch {
    pub fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("fairlead-lab-").tempdir();
        let path = directory.expect("making the lab's directory").keep();
        // The second try is for a daemon that wrote one last file as it was being killed.
        let script = r#"read -r _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#;
        let janitor = Command::new("sh")
            .args(["-c", script])
            .arg(&path)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of reach of a Ctrl-C that is meant for us.
            .process_group(0)
            .spawn()
            .expect("starting sh");
        Self { path, janitor }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // `wait` closes the input first.
        let _ = self.janitor.wait();
    }
}
