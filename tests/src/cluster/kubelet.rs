//! A real kubelet and containerd on one of the lab's nodes.

use std::ffi::OsString;
use std::net::{IpAddr, UdpSocket};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use serde_json::json;

use super::cgroups::Cgroups;
use super::{TOOLBOX_IMAGE, dns_address};
use crate::{Daemon, Host, Lab, Namespace, Node, programs};

/// Joins the cgroups before `--`, and runs the rest with those as its roots.
const JOIN: &str = r#"
while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs"; shift; done
exec unshare --cgroup "$@""#;

pub struct Kubelet {
    // Fields drop in this order: killing the node's first process empties its cgroups.
    pub daemon: Daemon,
    _cgroups: Cgroups,
    host: Host,
}

impl Deref for Kubelet {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Kubelet {
    pub(super) fn start(lab: &Lab, node: &Node, images: &[PathBuf]) -> io::Result<Self> {
        let directory = node.directory();
        write_configuration(lab, directory)?;
        let cgroups = Cgroups::create()?;
        let mut network = OsString::from("--net=");
        network.push(node.path());
        let addresses: Vec<_> = node.ips().iter().map(IpAddr::to_string).collect();

        // Not `node.command`: the node's mount namespace hides the cgroups that are to be joined.
        let mut command = Command::new(programs::tool("setpriv"));
        command
            .args(["--pdeathsig", "KILL", "nsenter"])
            .arg(network);
        command.args([
            "unshare",
            "--mount",
            "--propagation=private",
            "--uts",
            "--ipc",
        ]);
        command.args(["--pid", "--fork", "--kill-child"]);
        command
            .args(["sh", "-ec", JOIN, "join"])
            .args(&cgroups.directories);
        command.args(["--", "sh", "node.sh", node.name()]);
        command
            .args([addresses.join(","), cgroups.legacy.join(" ")])
            .args(images);
        command
            .current_dir(directory)
            .env_clear()
            .env("PATH", xtask::paths::search_path());

        let name = format!("{}'s kubelet", node.name());
        let daemon = Daemon::new(name, directory.join("kubelet.log"));
        daemon.start(command);
        Ok(Self {
            daemon,
            _cgroups: cgroups,
            host: Host::clone(node),
        })
    }

    /// Where this process finds what the node has at the absolute `path`.
    #[track_caller]
    pub fn file(&self, path: &str) -> PathBuf {
        let pid = self.daemon.pid().expect("the node is running");
        format!("/proc/{pid}/root{path}").into()
    }

    /// The names in one of the node's directories, sorted. A missing directory has none.
    #[track_caller]
    pub fn list(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.file(directory))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<_> = entries
            .map(|entry| entry.file_name().display().to_string())
            .collect();
        names.sort();
        names
    }

    /// The network namespace of this node's pod with the address `ip`.
    pub(super) fn pod_namespace(&self, ip: IpAddr) -> Option<Namespace> {
        let [_, mounts] = self.paths();
        let open = |name: String| {
            Namespace::open(&[self.file("/run/netns").join(name), mounts.clone()]).ok()
        };
        let mut namespaces = self.list("/run/netns").into_iter().filter_map(open);
        namespaces.find(|namespace| namespace.enter(|| UdpSocket::bind((ip, 0)).is_ok()))
    }
}

fn write_configuration(lab: &Lab, directory: &Path) -> io::Result<()> {
    // Without the right to lower their OOM score, sandboxes fail to start.
    let containerd = format!(
        "version = 2\n\
         [plugins.\"io.containerd.grpc.v1.cri\"]\n\
         sandbox_image = \"{TOOLBOX_IMAGE}\"\n\
         restrict_oom_score_adj = true\n\
         disable_apparmor = true\n"
    );
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        // Only the lab's own namespaces can reach it.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "clusterDNS": [dns_address(lab)],
        "clusterDomain": "cluster.local",
        "nodeStatusUpdateFrequency": "3s",
        // A full disk must not cost the images, which cannot be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%", "nodefs.inodesFree": "0%", "imagefs.available": "0%"},
    });
    fs::write(directory.join("containerd.toml"), containerd)?;
    fs::write(directory.join("kubelet.json"), kubelet.to_string())?;
    fs::write(directory.join("node.sh"), include_str!("node.sh"))?;
    fs::copy(
        lab.control_plane().kubeconfig(),
        directory.join("kubeconfig"),
    )
    .map(drop)
}
