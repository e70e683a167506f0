//! What a lab is made of.

use std::path::{Path, PathBuf};

use crate::{Family, Lab};

/// A plugin from containernetworking/plugins, with `host-local` addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReferencePlugin {
    Ptp,
    Bridge,
}

/// Who connects the pods and who serves the Services.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataPlane {
    /// Fairlead does both.
    Fairlead,
    /// Fairlead in proxy mode. The lab routes between nodes and masquerades, as a CNI would.
    Proxy(ReferencePlugin),
    /// The real kube-proxy in nftables mode, over `ptp`.
    KubeProxy,
}

impl DataPlane {
    pub(crate) fn reference_plugin(self) -> Option<ReferencePlugin> {
        match self {
            Self::Fairlead => None,
            Self::Proxy(plugin) => Some(plugin),
            Self::KubeProxy => Some(ReferencePlugin::Ptp),
        }
    }
}

/// Unless told otherwise: two dual-stack nodes on one link, where Fairlead reads manifests.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) nodes: usize,
    pub(crate) zones: Vec<String>,
    pub(crate) subnets: Vec<usize>,
    pub(crate) families: Vec<Family>,
    pub(crate) mtu: u32,
    pub(crate) data_plane: DataPlane,
    pub(crate) api_server: bool,
    pub(crate) controller_manager: bool,
    pub(crate) flags: Vec<String>,
    pub(crate) offload: bool,
    pub(crate) native_xdp: bool,
    pub(crate) idle: bool,
    pub(crate) binaries: Option<PathBuf>,
    /// Real kubelets will register the nodes and run the pods.
    pub(crate) kubelets: bool,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            nodes: 2,
            zones: Vec::new(),
            subnets: Vec::new(),
            families: Family::BOTH.to_vec(),
            mtu: 1500,
            data_plane: DataPlane::Fairlead,
            api_server: false,
            controller_manager: false,
            flags: Vec::new(),
            offload: true,
            native_xdp: false,
            idle: false,
            binaries: None,
            kubelets: false,
        }
    }
}

impl Builder {
    /// The nodes are `node1`, `node2` and so on.
    pub fn nodes(self, nodes: usize) -> Self {
        Self { nodes, ..self }
    }

    /// One node for each entry, in that zone. An empty name stands for no zone.
    pub fn zones(self, zones: &[&str]) -> Self {
        Self {
            nodes: zones.len(),
            zones: zones.iter().map(|&zone| zone.to_owned()).collect(),
            ..self
        }
    }

    /// One node for each entry, on that subnet. The router joins the subnets.
    pub fn subnets(self, subnets: &[usize]) -> Self {
        Self {
            nodes: subnets.len(),
            subnets: subnets.to_vec(),
            ..self
        }
    }

    /// The families of nodes, pods and Services. The first is the primary one.
    pub fn families(self, families: &[Family]) -> Self {
        Self {
            families: families.to_vec(),
            ..self
        }
    }

    /// The MTU of the nodes' links.
    pub fn mtu(self, mtu: u32) -> Self {
        Self { mtu, ..self }
    }

    pub fn data_plane(self, data_plane: DataPlane) -> Self {
        let api_server = self.api_server || data_plane == DataPlane::KubeProxy;
        Self {
            data_plane,
            api_server,
            ..self
        }
    }

    /// Runs etcd and kube-apiserver, in place of a directory of manifests.
    pub fn api_server(self) -> Self {
        Self {
            api_server: true,
            ..self
        }
    }

    /// Also runs the controller that writes EndpointSlices from Pods.
    pub fn controller_manager(self) -> Self {
        Self {
            controller_manager: true,
            ..self.api_server()
        }
    }

    /// More flags for the first start of every agent, or of kube-proxy.
    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|&flag| flag.to_owned()));
        self
    }

    /// Turns checksum and segmentation offload off everywhere, so that a bad checksum shows.
    pub fn offload_off(self) -> Self {
        Self {
            offload: false,
            ..self
        }
    }

    /// Prepares the veths for native XDP, and makes `--xdp native` the agents' default.
    pub fn native_xdp(self) -> Self {
        Self {
            native_xdp: true,
            ..self.offload_off()
        }
    }

    /// The nodes start with the `fairlead` and `fairlead-cni` of this directory.
    pub fn binaries(self, directory: &Path) -> Self {
        Self {
            binaries: Some(directory.to_owned()),
            ..self
        }
    }

    /// Starts no agent and no kube-proxy.
    pub fn idle(self) -> Self {
        Self { idle: true, ..self }
    }

    /// Builds the lab and waits until it is ready.
    #[track_caller]
    pub fn start(self) -> Lab {
        Lab::start(self)
    }

    pub(crate) fn subnet_of(&self, node: usize) -> usize {
        self.subnets.get(node).copied().unwrap_or(0)
    }
}
