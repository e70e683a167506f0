//! The real kube-proxy, in each of its modes.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs};

use crate::{Node, programs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Nftables,
    Iptables,
    IptablesLegacy,
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::Nftables, Self::Iptables, Self::IptablesLegacy];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nftables => "kube-proxy (nftables)",
            Self::Iptables => "kube-proxy (iptables)",
            Self::IptablesLegacy => "kube-proxy (iptables-legacy)",
        }
    }

    /// Once for each node.
    pub fn command(self, node: &Node) -> Command {
        let (mode, backend) = match self {
            Self::Nftables => ("nftables", "nft"),
            Self::Iptables => ("iptables", "nft"),
            Self::IptablesLegacy => ("iptables", "legacy"),
        };
        // kube-proxy runs whichever `iptables` comes first on its PATH.
        let links = node.directory().join("iptables");
        fs::create_dir(&links).expect("making a directory");
        for tool in ["iptables", "ip6tables"] {
            for action in ["", "-save", "-restore"] {
                let program = programs::tool(&format!("{tool}-{backend}{action}"));
                symlink(program, links.join(format!("{tool}{action}"))).expect("making a link");
            }
        }
        let path = xtask::paths::search_path();
        let path = env::join_paths([links.clone()].into_iter().chain(env::split_paths(&path)));
        let mut command = node.kube_proxy_command(&[
            &format!("--proxy-mode={mode}"),
            "--iptables-min-sync-period=0s",
        ]);
        command.env("PATH", path.expect("a valid PATH"));
        command.env("XTABLES_LOCKFILE", links.join("lock"));
        command
    }
}
