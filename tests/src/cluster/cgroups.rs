//! A node's own cgroup in each hierarchy. Its kubelet takes them for the machine's roots.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::scratch::CleanupScript;

const MOUNTS: &str = "/sys/fs/cgroup";

pub(crate) struct Cgroups {
    pub directories: Vec<PathBuf>,
    /// The version 1 hierarchies, as `/proc/self/cgroup` names them.
    pub legacy: Vec<String>,
    _cleanup: CleanupScript,
}

/// A cgroup can only go once its processes have, which takes a moment after they are killed.
const REMOVE: &str = r#"
for cgroup; do
    for _ in $(seq 600); do
        find "$cgroup" -depth -type d -exec rmdir {} +
        [ -d "$cgroup" ] || break
        sleep 0.1
    done
done"#;

impl Cgroups {
    /// Makes them below this process's own, so that the machine's limits still apply.
    pub fn create() -> io::Result<Self> {
        let name = format!("fairlead-lab-{:016x}", fastrand::u64(..));
        let (mut directories, mut legacy) = (Vec::new(), Vec::new());
        for line in fs::read_to_string("/proc/self/cgroup")?.lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            let Some(mount) = mount_of(controllers) else {
                continue;
            };
            let mut parent = mount.join(path.trim_start_matches('/'));
            if mount == Path::new(MOUNTS) {
                parent = nearest_with_controllers(&parent)?;
            } else if !controllers.is_empty() {
                legacy.push(controllers.to_owned());
            }
            directories.push(parent.join(&name));
        }
        let cgroups = Self {
            _cleanup: CleanupScript::new(REMOVE, &directories),
            directories,
            legacy,
        };
        for directory in &cgroups.directories {
            fs::create_dir(directory)?;
            // A new version 1 cpuset is empty, and takes no process.
            if directory.join("cpuset.mem_exclusive").exists() {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    let inherited = fs::read(directory.with_file_name(file))?;
                    fs::write(directory.join(file), inherited)?;
                }
            }
        }
        Ok(cgroups)
    }

    /// Returns the one that has the limit.
    pub fn limit_memory(&self, bytes: u64) -> io::Result<&Path> {
        for directory in &self.directories {
            for file in ["memory.max", "memory.limit_in_bytes"].map(|it| directory.join(it)) {
                if file.exists() {
                    return fs::write(file, bytes.to_string()).map(|()| directory.as_path());
                }
            }
        }
        Err(io::Error::other("no cgroup has the memory controller"))
    }
}

fn mount_of(controllers: &str) -> Option<PathBuf> {
    let places = match controllers {
        "" => vec!["unified", ""],
        _ => vec![controllers.trim_start_matches("name=")],
    };
    let mut places = places
        .into_iter()
        .map(|place| Path::new(MOUNTS).join(place));
    places.find(|mount| mount.join("cgroup.procs").exists())
}

/// With version 2 alone, a cgroup that holds processes cannot hand controllers to its children.
fn nearest_with_controllers(own: &Path) -> io::Result<PathBuf> {
    let needed = ["cpu", "cpuset", "memory", "pids"];
    let hands_them_down = |cgroup: &&Path| {
        let enabled = fs::read_to_string(cgroup.join("cgroup.subtree_control")).unwrap_or_default();
        needed
            .iter()
            .all(|&name| enabled.split_whitespace().any(|given| given == name))
    };
    let found = own.ancestors().find(hands_them_down).map(Path::to_owned);
    found.ok_or_else(|| {
        io::Error::other(format!(
            "a kubelet needs the controllers {needed:?}: run \
             `echo +cpu +cpuset +memory +pids >{MOUNTS}/cgroup.subtree_control`"
        ))
    })
}
