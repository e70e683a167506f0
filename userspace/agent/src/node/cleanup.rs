//! `fairlead cleanup`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use fairlead_kernel::Sysctls;
use fairlead_kernel::cleanup::Cleanup;

use crate::pods::{Conflist, PodFiles};
use crate::servers::StateLock;
use crate::source::files::LAST_GOOD_DIR;

/// Removes all that Fairlead put on the node. It refuses while an agent is running.
pub fn cleanup(
    state_dir: &Path,
    bpffs: &Path,
    cni_conf_dir: &Path,
    sysctl_dir: &Path,
) -> Result<()> {
    let kernel = Cleanup::begin(bpffs)?;
    let _lock = state_dir
        .exists()
        .then(|| StateLock::acquire(state_dir))
        .transpose()?;
    // First, so that the runtime starts no more pods with us.
    Conflist::new(cni_conf_dir, state_dir)?.remove()?;
    kernel.run(&Sysctls::new(sysctl_dir, state_dir))?;
    for directory in [
        PodFiles::at(state_dir).directory(),
        &state_dir.join(LAST_GOOD_DIR),
    ] {
        if directory.exists() {
            fs::remove_dir_all(directory)
                .with_context(|| format!("cannot remove {}", directory.display()))?;
        }
    }
    let history = state_dir.join(crate::history::FILE);
    for file in [
        history.with_extension("draft"),
        history,
        state_dir.join(crate::load_balancers::STATE_FILE),
        fairlead_api::socket_path(state_dir),
    ] {
        crate::pods::remove_file(&file)?;
    }
    // It stays if it is a mount point, or holds somebody's files.
    let _ = fs::remove_dir(state_dir);
    Ok(())
}
