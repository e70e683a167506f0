//! A node, with its agent or its kube-proxy.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Arc;

use anyhow::ensure;
use fairlead_abi::{Counter, DropReason, Frontend, FrontendKey};
use fairlead_api::{Client, socket_path};
use fairlead_kernel::Maps;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::addresses::{self, cluster_range, comma_separated, pod_range};
use crate::cni::Cni;
use crate::objects::Store;
use crate::wait::within;
use crate::{Builder, Daemon, DataPlane, Family, Host, Pod, Sandbox, SeenFlow, deadline, programs};

const HEALTH_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;

pub struct Node {
    pub agent: Daemon,
    pub kube_proxy: Daemon,
    host: Host,
    index: usize,
    plan: Builder,
    /// The flag that says where objects come from, and its value.
    source: (&'static str, PathBuf),
    cni: Cni,
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Node {
    pub(crate) fn new(
        host: Host,
        index: usize,
        plan: &Builder,
        lab_directory: &Path,
        store: &Store,
    ) -> Self {
        let directory = lab_directory.join(host.name());
        fs::create_dir(&directory).expect("making a node's directory");
        let daemon = |name: &str| {
            Daemon::new(
                format!("{}'s {name}", host.name()),
                directory.join(format!("{name}.log")),
            )
        };
        Self {
            agent: daemon("agent"),
            kube_proxy: daemon("kube-proxy"),
            index,
            plan: plan.clone(),
            source: match store {
                Store::ApiServer(control_plane) => ("--kubeconfig", control_plane.kubeconfig()),
                Store::Manifests(directory) => ("--manifests", directory.clone()),
            },
            cni: Cni {
                node: host.clone(),
                directory,
                reference: plan.data_plane.reference_plugin(),
                pod_ranges: plan
                    .families
                    .iter()
                    .map(|&family| pod_range(family, index))
                    .collect(),
                mtu: plan.mtu,
                offload: plan.offload,
                binaries: Arc::new(plan.binaries.clone().into()),
            },
            host,
        }
    }

    pub fn zone(&self) -> Option<&str> {
        self.plan
            .zones
            .get(self.index)
            .map(String::as_str)
            .filter(|zone| !zone.is_empty())
    }

    pub fn pod_range(&self, family: Family) -> IpNet {
        pod_range(family, self.index)
    }

    /// The node's own address in its pod range.
    pub fn gateway(&self, family: Family) -> IpAddr {
        addresses::gateway(self.pod_range(family))
    }

    /// The Node object that the lab applied. Change it and apply it again to change the node.
    pub fn object(&self) -> Value {
        let mut labels = json!({"kubernetes.io/hostname": self.name()});
        if let Some(zone) = self.zone() {
            labels["topology.kubernetes.io/zone"] = zone.into();
        }
        let addresses: Vec<_> = self
            .ips()
            .iter()
            .map(|ip| json!({"type": "InternalIP", "address": ip}))
            .collect();
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.name(), "labels": labels},
            "spec": {"podCIDR": self.cni.pod_ranges[0], "podCIDRs": self.cni.pod_ranges},
            "status": {
                "addresses": addresses,
                "allocatable": {"cpu": "2"},
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        })
    }

    /// Adds a pod, named `NAME` or `NAMESPACE/NAME`, that serves on [`POD_PORT`](crate::POD_PORT).
    #[track_caller]
    pub fn pod(&self, name: &str) -> Pod {
        self.sandbox(name).add()
    }

    #[track_caller]
    pub fn sandbox(&self, name: &str) -> Sandbox {
        Sandbox::new(name, self.cni.clone())
    }

    /// The configuration that a runtime would hand to the node's plugin.
    #[track_caller]
    pub fn cni_config(&self) -> Value {
        self.cni.config()
    }

    /// Runs a CNI command that concerns no one pod.
    #[track_caller]
    pub fn cni(&self, command: &str, config: &Value) -> Output {
        self.cni.call(command, &[], config)
    }

    /// For the node's files, and for any that a test needs.
    pub fn directory(&self) -> &Path {
        &self.cni.directory
    }

    pub fn state_dir(&self) -> PathBuf {
        self.directory().join("state")
    }

    /// A client of the agent's socket.
    pub fn agent_client(&self) -> Client {
        Client::new(socket_path(&self.state_dir())).with_timeout(deadline())
    }

    pub fn cni_conf_dir(&self) -> PathBuf {
        self.cni.conf_dir()
    }

    /// Only there for the node's commands, and inside [`enter`](crate::Namespace::enter).
    pub fn bpffs(&self) -> &'static Path {
        Path::new("/sys/fs/bpf/fairlead")
    }

    /// What points `fairlead` at this node's directories.
    pub fn environment(&self) -> [(&'static str, PathBuf); 3] {
        [
            ("FAIRLEAD_STATE_DIR", self.state_dir()),
            ("FAIRLEAD_BPFFS", self.bpffs().to_owned()),
            ("FAIRLEAD_CNI_CONF_DIR", self.cni_conf_dir()),
        ]
    }

    /// From now on the node runs the binaries of this directory, or with none this build's.
    pub fn use_binaries(&self, directory: Option<&Path>) {
        *self.cni.binaries.write().unwrap() = directory.map(Path::to_owned);
    }

    pub fn runs_this_build(&self) -> bool {
        self.cni.binaries.read().unwrap().is_none()
    }

    /// `fairlead` with these arguments, on this node.
    #[track_caller]
    pub fn fairlead_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(self.cni.product("fairlead"));
        command.args(arguments).envs(self.environment());
        command
    }

    /// What `fairlead` prints. It must succeed.
    #[track_caller]
    pub fn fairlead(&self, arguments: &[&str]) -> String {
        let output = self
            .fairlead_command(arguments)
            .output()
            .expect("running fairlead");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success(),
            "fairlead {arguments:?} failed: {errors}"
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// The agent's command. The lab's own settings are in its environment, so `flags` beat them.
    #[track_caller]
    pub fn agent_command(&self, flags: &[&str]) -> Command {
        let mut command = self.fairlead_command(&["agent"]);
        if !flags
            .iter()
            .any(|flag| flag.starts_with("--kubeconfig") || flag.starts_with("--manifests"))
        {
            command.arg(self.source.0).arg(&self.source.1);
        }
        command.args(flags).env("FAIRLEAD_NODE_NAME", self.name());
        // The default grows with the machine's memory, which every node of every lab shares.
        command.env("FAIRLEAD_MAX_FLOWS", "65536");
        if self.plan.data_plane != DataPlane::Fairlead {
            command.env("FAIRLEAD_MODE", "proxy");
        }
        if self.plan.native_xdp {
            command.env("FAIRLEAD_XDP", "native");
        }
        command
    }

    /// Starts the agent and waits until it is ready.
    #[track_caller]
    pub fn start_agent(&self, flags: &[&str]) {
        self.agent.start(self.agent_command(flags));
        self.wait_until_ready();
    }

    /// Stops the agent with SIGTERM and starts another.
    #[track_caller]
    pub fn restart_agent(&self, flags: &[&str]) {
        self.agent.stop();
        self.start_agent(flags);
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        self.wait_until_ready_on(HEALTH_PORT);
    }

    /// For an agent with another `--healthz-bind-address`.
    #[track_caller]
    pub fn wait_until_ready_on(&self, port: u16) {
        within(
            3 * deadline(),
            &format!("{}'s agent to be ready", self.name()),
            || {
                self.agent.assert_running();
                let status = self
                    .http_get(SocketAddr::new(Family::V4.loopback(), port), "/readyz")?
                    .status;
                ensure!(status == 200, "/readyz answers {status}");
                ensure!(
                    self.cni.reference.is_some() || self.cni.conflist().exists(),
                    "no CNI configuration"
                );
                Ok(())
            },
        );
    }

    /// kube-proxy's command, in nftables mode unless `flags` say otherwise.
    #[track_caller]
    pub fn kube_proxy_command(&self, flags: &[&str]) -> Command {
        let mut command = self.command(programs::tool("kube-proxy"));
        command
            .arg(self.source.0)
            .arg(&self.source.1)
            .args(["--hostname-override", self.name()]);
        command.args([
            "--cluster-cidr",
            &comma_separated(&self.plan.families, cluster_range),
        ]);
        // With a maximum of 0 it leaves the machine's conntrack limits alone.
        command.args([
            "--proxy-mode=nftables",
            "--conntrack-max-per-core=0",
            "--oom-score-adj=0",
        ]);
        command
            .args([
                "--iptables-min-sync-period=100ms",
                "--metrics-bind-address=127.0.0.1:10249",
            ])
            .args(flags);
        command
    }

    /// Starts kube-proxy and waits for its rules.
    #[track_caller]
    pub fn start_kube_proxy(&self, flags: &[&str]) {
        // Its rejects are ICMP errors.
        self.unlimit_icmp();
        self.kube_proxy.start(self.kube_proxy_command(flags));
        within(
            3 * deadline(),
            &format!("{}'s kube-proxy to be ready", self.name()),
            || {
                self.kube_proxy.assert_running();
                let metrics = self.metrics()?;
                for family in &self.plan.families {
                    let series = format!(
                        "kubeproxy_sync_proxy_rules_last_timestamp_seconds{{ip_family=\"{family}\"}} 1"
                    );
                    ensure!(metrics.contains(&series), "no {family} rules yet");
                }
                Ok(())
            },
        );
    }

    /// The text of `/metrics`.
    pub fn metrics(&self) -> std::io::Result<String> {
        Ok(self
            .http_get(
                SocketAddr::new(Family::V4.loopback(), METRICS_PORT),
                "/metrics",
            )?
            .body)
    }

    /// The agent's pinned maps.
    /// A table that has grown since must be opened again: its pin is only in the node's namespace.
    #[track_caller]
    pub fn maps(&self) -> Maps {
        self.enter(|| Maps::open_pinned(self.bpffs()))
            .expect("opening the pinned maps")
    }

    #[track_caller]
    pub fn flows(&self) -> Vec<SeenFlow> {
        SeenFlow::all(&self.maps())
    }

    /// The size of the larger flow table.
    #[track_caller]
    pub fn max_flows(&self) -> u32 {
        let sizes = self.maps().flow_sizes().expect("reading the flow tables");
        sizes.v4.max(sizes.v6)
    }

    /// Call it before the agent starts. It adopts a pinned map whatever its size, so a small one
    /// stands in for a full one.
    pub fn pin_frontends_map(&self, entries: u32) {
        let directory = self.bpffs().join("maps/v2");
        (self.enter(|| fs::create_dir_all(&directory))).expect("making the pins' directory");
        self.run(&format!(
            "bpftool map create {}/frontends type hash key {} value {} entries {entries} name frontends flags 1",
            directory.display(),
            size_of::<FrontendKey>(),
            size_of::<Frontend>(),
        ));
    }

    /// The value of one series, such as `fairlead_map_entries{map="locals"}`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> u64 {
        let page = self.metrics().expect("reading the metrics");
        let value = (page.lines()).find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        match value.and_then(|value| value.parse::<f64>().ok()) {
            Some(value) => value as u64,
            None => panic!("there is no {series} in:\n{page}"),
        }
    }

    #[track_caller]
    pub fn counter(&self, counter: Counter) -> u64 {
        self.maps().counter(counter).expect("reading a counter")
    }

    #[track_caller]
    pub fn drops(&self, reason: DropReason) -> u64 {
        self.maps().drops(reason).expect("reading a counter")
    }
}
