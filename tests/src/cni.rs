//! Calls a node's CNI plugin, as a container runtime does.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::sync::{Arc, RwLock};

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::namespace::output_with_input;
use crate::{Family, Host, ReferencePlugin, programs};

#[derive(Clone)]
pub(crate) struct Cni {
    pub node: Host,
    /// The node's directory.
    pub directory: PathBuf,
    /// Without one, `fairlead-cni`.
    pub reference: Option<ReferencePlugin>,
    pub pod_ranges: Vec<IpNet>,
    pub mtu: u32,
    pub offload: bool,
    /// Where the node's `fairlead` and `fairlead-cni` are, if they are not this build's.
    pub binaries: Arc<RwLock<Option<PathBuf>>>,
}

impl Cni {
    #[track_caller]
    pub fn product(&self, name: &str) -> PathBuf {
        match &*self.binaries.read().unwrap() {
            Some(directory) => directory.join(name),
            None => programs::product(name),
        }
    }

    pub fn conf_dir(&self) -> PathBuf {
        self.directory.join("net.d")
    }

    pub fn conflist(&self) -> PathBuf {
        self.conf_dir().join("05-fairlead.conflist")
    }

    #[track_caller]
    pub fn config(&self) -> Value {
        let Some(plugin) = self.reference else {
            let text = fs::read(self.conflist()).expect("reading the agent's CNI configuration");
            let list: Value = serde_json::from_slice(&text).expect("the CNI configuration is JSON");
            let mut config = list["plugins"][0].clone();
            config["name"] = list["name"].clone();
            config["cniVersion"] = list["cniVersion"].clone();
            return config;
        };
        let ranges: Vec<_> = self
            .pod_ranges
            .iter()
            .map(|range| json!([{"subnet": range}]))
            .collect();
        let routes: Vec<_> = self
            .pod_ranges
            .iter()
            .map(|range| json!({"dst": Family::of(range.addr()).everything()}))
            .collect();
        let mut config = match plugin {
            ReferencePlugin::Ptp => json!({"type": "ptp"}),
            ReferencePlugin::Bridge => {
                json!({"type": "bridge", "isGateway": true, "hairpinMode": true})
            }
        };
        config["cniVersion"] = "1.0.0".into();
        config["name"] = "lab".into();
        config["mtu"] = self.mtu.into();
        config["ipam"] = json!({"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": self.directory.join("ipam")});
        config
    }

    #[track_caller]
    pub fn call(&self, command: &str, variables: &[(&str, String)], config: &Value) -> Output {
        let program = match self.reference {
            None => self.product("fairlead-cni"),
            Some(ReferencePlugin::Ptp) => programs::reference_plugin("ptp"),
            Some(ReferencePlugin::Bridge) => programs::reference_plugin("bridge"),
        };
        self.call_program(&program, command, variables, config)
    }

    #[track_caller]
    pub fn call_program(
        &self,
        program: &Path,
        command: &str,
        variables: &[(&str, String)],
        config: &Value,
    ) -> Output {
        let mut plugin = self.node.command(program);
        plugin.env("CNI_COMMAND", command).env(
            "CNI_PATH",
            program.parent().expect("a file has a directory"),
        );
        plugin.envs(variables.iter().cloned());
        output_with_input(&mut plugin, &config.to_string())
    }
}
