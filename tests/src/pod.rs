//! Pods: a namespace that the node's CNI plugin has connected, with a server in it.

use std::ops::Deref;
use std::process::Output;

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::cni::Cni;
use crate::objects::merge;
use crate::{Host, Namespace, Server};

/// Where every pod serves TCP and UDP.
pub const POD_PORT: u16 = 8080;

/// A pod before ADD or after DEL, for tests that call the plugin themselves.
pub struct Sandbox {
    pub name: String,
    /// The Kubernetes namespace.
    pub kube_namespace: String,
    pub container_id: String,
    pub namespace: Namespace,
    cni: Cni,
    extra_config: Value,
}

impl Sandbox {
    pub(crate) fn new(name: &str, cni: Cni) -> Self {
        let (kube_namespace, name) = name.split_once('/').unwrap_or(("default", name));
        let namespace = Namespace::create();
        namespace.configure("link set lo up");
        if cni.reference.is_some() {
            namespace.sysctl("ipv6/conf/default/accept_dad", "0");
        }
        Self {
            name: name.to_owned(),
            kube_namespace: kube_namespace.to_owned(),
            container_id: format!("{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..)),
            namespace,
            cni,
            extra_config: json!({}),
        }
    }

    /// Adds to the plugin's configuration, such as `runtimeConfig` or `prevResult`.
    #[must_use]
    pub fn with_config(mut self, extra: Value) -> Self {
        merge(&mut self.extra_config, extra);
        self
    }

    /// Runs one CNI command for this pod, whatever comes of it.
    #[track_caller]
    pub fn cni(&self, command: &str) -> Output {
        let mut config = self.cni.config();
        merge(&mut config, self.extra_config.clone());
        let arguments = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};K8S_POD_UID={}",
            self.kube_namespace,
            self.name,
            &self.container_id[..32]
        );
        let variables = [
            ("CNI_CONTAINERID", self.container_id.clone()),
            ("CNI_NETNS", self.namespace.path().display().to_string()),
            ("CNI_IFNAME", "eth0".to_owned()),
            ("CNI_ARGS", arguments),
        ];
        self.cni.call(command, &variables, &config)
    }

    #[track_caller]
    fn must(&self, command: &str) -> Vec<u8> {
        let Output {
            status,
            stdout,
            stderr,
        } = self.cni(command);
        let (result, errors) = (
            String::from_utf8_lossy(&stdout),
            String::from_utf8_lossy(&stderr),
        );
        assert!(
            status.success(),
            "CNI {command} of {} failed: {result}{errors}",
            self.name
        );
        stdout
    }

    /// Runs ADD, which must succeed, and starts the pod's server.
    #[track_caller]
    pub fn add(self) -> Pod {
        let result: Value = serde_json::from_slice(&self.must("ADD")).expect("ADD prints JSON");
        let addresses = result["ips"]
            .as_array()
            .expect("ADD lists addresses")
            .iter();
        let ips = addresses
            .map(|ip| {
                serde_json::from_value::<IpNet>(ip["address"].clone())
                    .expect("a valid address")
                    .addr()
            })
            .collect();
        if !self.cni.offload {
            self.namespace.offload_off("eth0");
        }
        let host = Host::new(&self.name, self.namespace.clone(), ips);
        Pod {
            server: host.serve(POD_PORT),
            host,
            sandbox: self,
            result,
        }
    }
}

/// Dropping a pod makes it vanish without a DEL.
pub struct Pod {
    server: Server,
    host: Host,
    sandbox: Sandbox,
    result: Value,
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Pod {
    pub fn node_name(&self) -> &str {
        self.sandbox.cni.node.name()
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// What ADD printed.
    pub fn cni_result(&self) -> &Value {
        &self.result
    }

    /// The Pod object that a kubelet would report for it, running and ready.
    pub fn object(&self, labels: Value) -> Value {
        let ips: Vec<_> = self.ips().iter().map(|ip| json!({"ip": ip})).collect();
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": self.name(), "namespace": self.sandbox.kube_namespace, "labels": labels},
            "spec": {"nodeName": self.node_name(), "containers": [{"name": "server", "image": "none"}]},
            "status": {
                "phase": "Running",
                "podIP": self.ips()[0],
                "podIPs": ips,
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        })
    }

    /// Stops the server and runs DEL, which must succeed.
    #[track_caller]
    pub fn delete(self) -> Sandbox {
        drop(self.server);
        self.sandbox.must("DEL");
        self.sandbox
    }
}
