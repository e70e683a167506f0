//! Where the programs that a lab runs are found.

use std::env;
use std::path::{Path, PathBuf};

/// One of Fairlead's own binaries: in `$FAIRLEAD_BIN_DIR`, or built beside this executable.
#[track_caller]
pub fn product(name: &str) -> PathBuf {
    let directories: Vec<PathBuf> = match env::var_os("FAIRLEAD_BIN_DIR") {
        Some(directory) => vec![directory.into()],
        // Test executables are one level down, in `deps`.
        None => {
            let this = env::current_exe().expect("finding this executable");
            this.ancestors()
                .skip(1)
                .take(2)
                .map(Path::to_owned)
                .collect()
        }
    };
    match first_holding(name, directories) {
        Some(path) => path,
        None => {
            panic!("{name} is not built: run `cargo build --workspace`, or set FAIRLEAD_BIN_DIR")
        }
    }
}

/// Someone else's program: on `PATH`, or where `cargo xtask` installs it.
#[track_caller]
pub fn tool(name: &str) -> PathBuf {
    match xtask::paths::find_program(name) {
        Some(path) => path,
        None => panic!("{name} is not installed: `cargo xtask test` installs what the lab needs"),
    }
}

/// One of the reference CNI plugins. `PATH` is no help: iproute2 has a `bridge` too.
#[track_caller]
pub fn reference_plugin(name: &str) -> PathBuf {
    let directories = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"].map(PathBuf::from);
    match first_holding(name, directories) {
        Some(path) => path,
        None => {
            panic!("the CNI plugin {name} is not installed: install containernetworking-plugins")
        }
    }
}

fn first_holding(name: &str, directories: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    let found = directories
        .into_iter()
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())?;
    std::path::absolute(found).ok()
}
