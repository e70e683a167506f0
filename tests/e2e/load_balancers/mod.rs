//! Load balancers on bare metal. Agents run with the chart's flags and rights, and with tokens that
//! are bound to their pods.

mod allocation;
mod bgp;
mod l2;
mod rights;
mod settings;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use fairlead_lab::simulated_agents::SimulatedAgents;
use fairlead_lab::{Lab, Node, in_parallel, programs};
use serde_json::{Value, json};

use crate::cluster::chart::{SERVERS, render};

const LEASE: &str =
    "/apis/coordination.k8s.io/v1/namespaces/default/leases/fairlead-load-balancers";
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// A lab with an API server, in which the chart is installed.
struct Installed {
    lab: Lab,
    flags: Vec<String>,
}

/// Runs each step, and names it for when it fails.
macro_rules! steps {
    ($arguments:tt: $($step:ident),* $(,)?) => {$(
        let start = $crate::load_balancers::begin(stringify!($step));
        $step $arguments;
        println!("  took {:.1?}", start.elapsed());
    )*};
}
use steps;

fn begin(step: &str) -> Instant {
    println!("step: {step}");
    Instant::now()
}

/// The `--set` arguments that give `value` to `key`.
fn flatten(key: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Object(fields) => (fields.iter())
            .flat_map(|(name, it)| flatten(&format!("{key}.{}", name.replace('.', "\\.")), it))
            .collect(),
        Value::Array(items) => (items.iter().enumerate())
            .flat_map(|(index, it)| flatten(&format!("{key}[{index}]"), it))
            .collect(),
        Value::String(text) => vec![format!("{key}={text}")],
        other => vec![format!("{key}={other}")],
    }
}

/// `others` is a `--set` argument.
fn render_with(load_balancer: &Value, others: &str) -> Result<Vec<Value>, String> {
    let values = flatten("loadBalancer", load_balancer);
    let values = values.iter().map(String::as_str);
    render(&Vec::from_iter(values.chain([SERVERS, others])))
}

fn pod_spec(objects: &[Value]) -> &Value {
    let daemons = objects.iter().find(|it| it["kind"] == "DaemonSet");
    &daemons.unwrap()["spec"]["template"]["spec"]
}

fn kubectl(lab: &Lab, kubeconfig: &Path, words: &str, input: &Value) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new_in(lab.directory()).unwrap();
    fs::write(&file, input.to_string()).unwrap();
    let mut command = lab.router().command(programs::tool("kubectl"));
    command
        .env("HOME", lab.directory())
        .env("KUBECONFIG", kubeconfig);
    command.args(words.split(' ')).stdin(file.reopen().unwrap());
    let output = command.output().unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

fn get(lab: &Lab, path: &str) -> Value {
    serde_json::from_str(&lab.control_plane().get(path).unwrap()).unwrap()
}

/// What `kubectl fairlead status` makes of the agents' real answers, with single spaces. The lab has
/// no kubelet, so a mock carries its `exec`.
fn plugin_status(lab: &Lab) -> String {
    let answers = in_parallel(lab.nodes(), |node| node.fairlead(&["status", "-o", "json"]));
    let answer = move |number: usize, _: &str| answers.get(number.checked_sub(1)?).cloned();
    let agents = SimulatedAgents::start(4, std::sync::Arc::new(answer)).unwrap();
    let output = agents
        .plugin("status --node node1,node2,node3")
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let lines = text
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
    Vec::from_iter(lines).join("\n")
}

fn set_label(lab: &Lab, node: &Node, label: Option<(&str, &str)>) {
    let mut object = node.object();
    if let Some((key, value)) = label {
        object["metadata"]["labels"][key] = value.into();
    }
    lab.apply_object(&object);
}

impl Installed {
    /// Starts no agent.
    fn new(lab: Lab, load_balancer: &Value, others: &str) -> Self {
        let mut objects = render_with(load_balancer, others).unwrap();
        let arguments = pod_spec(&objects)["containers"][0]["args"]
            .as_array()
            .unwrap();
        let server = format!("--api-server=https://{}", lab.control_plane().address());
        let secrets = lab.directory().to_str().unwrap();
        let flags = (arguments.iter().filter_map(Value::as_str))
            .filter(|flag| !flag.starts_with("--api-server"))
            .map(|flag| flag.replace("/etc/fairlead/bgp", secrets))
            .chain(["--namespace=default".into(), server]);
        let flags = flags.collect();
        objects.retain(|object| object["kind"] != "DaemonSet");
        objects.extend(lab.nodes().iter().map(|node| {
            json!({
                "apiVersion": "v1", "kind": "Pod", "metadata": {"name": node.name()},
                "spec": {
                    "nodeName": node.name(), "serviceAccountName": "fairlead", "hostNetwork": true,
                    "containers": [{"name": "agent", "image": "none"}],
                },
            })
        }));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        let admin = lab.control_plane().kubeconfig();
        kubectl(&lab, &admin, "create --validate=false -f -", &list).unwrap();
        let this = Self { lab, flags };
        for node in this.lab.nodes() {
            let binding = format!(
                " --bound-object-kind=Pod --bound-object-name={}",
                node.name()
            );
            this.write_kubeconfig(node.name(), &binding);
        }
        this
    }

    fn write_kubeconfig(&self, name: &str, binding: &str) -> PathBuf {
        let admin = self.lab.control_plane().kubeconfig();
        let words = format!("create token fairlead{binding}");
        let token = kubectl(&self.lab, &admin, &words, &Value::Null).unwrap();
        let mut config: Value = serde_json::from_slice(&fs::read(&admin).unwrap()).unwrap();
        config["users"][0]["user"]["token"] = token.trim().into();
        fs::write(self.kubeconfig(name), config.to_string()).unwrap();
        self.kubeconfig(name)
    }

    fn kubeconfig(&self, name: &str) -> PathBuf {
        self.lab.directory().join(format!("{name}.kubeconfig"))
    }

    /// Does not wait for it.
    fn spawn_agent(&self, node: &Node, more: &[&str]) {
        let kubeconfig = format!("--kubeconfig={}", self.kubeconfig(node.name()).display());
        let flags = self.flags.iter().chain([&kubeconfig]).map(String::as_str);
        let has_server = more.iter().any(|it| it.starts_with("--api-server"));
        let flags = flags.filter(|it| !(has_server && it.starts_with("--api-server")));
        let flags = Vec::from_iter(flags.chain(more.iter().copied()));
        node.agent.start(node.agent_command(&flags));
    }

    /// Starts those that are not running.
    fn start_agents(&self) {
        in_parallel(self.lab.nodes(), |node| {
            if !node.agent.is_running() {
                self.spawn_agent(node, &[]);
            }
            node.wait_until_ready();
        });
    }
}
