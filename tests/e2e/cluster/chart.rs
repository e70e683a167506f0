//! What the chart renders, and what it refuses.

use std::collections::BTreeSet;
use std::fs;

use fairlead_lab::cluster::chart;
use fairlead_lab::{Namespace, programs};
use serde_json::{Value, json};

const SERVERS: &str = "apiServers={https://10.0.0.1:6443,https://[fd00::1]:6443}";

/// The objects that these `--set` values give, or Helm's complaint.
fn render(values: &[&str]) -> Result<Vec<Value>, String> {
    let mut helm = Namespace::create().command(programs::tool("helm"));
    helm.args(["template", "fairlead"]).arg(chart());
    helm.args(values.iter().flat_map(|value| ["--set", value]));
    let output = helm.output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    Ok(serde_saphyr::from_multiple(&String::from_utf8_lossy(&output.stdout)).unwrap())
}

fn find<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects
        .iter()
        .find(|object| object["kind"] == kind)
        .unwrap_or_else(|| panic!("no {kind}"))
}

#[test]
fn wrong_values_are_refused_by_name() {
    assert!(render(&[]).unwrap_err().contains("apiServers is required"));
    for (value, name) in [
        ("apiServers={10.0.0.1:6443}", "apiServers"),
        ("routing=geneve", "routing"),
        ("maxflows=5", "maxflows"),
        ("clusterCIDRs={10.0.0.0}", "clusterCIDRs"),
    ] {
        let complaint = render(&[SERVERS, value]).unwrap_err();
        assert!(complaint.contains(name), "{value}: {complaint}");
    }
}

#[test]
fn proxy_mode_gets_less_of_the_node() {
    let objects = render(&[SERVERS, "mode=proxy"]).unwrap();
    let pod = &find(&objects, "DaemonSet")["spec"]["template"]["spec"];
    let security = &pod["containers"][0]["securityContext"];
    assert_eq!(
        security["capabilities"],
        json!({"drop": ["ALL"], "add": ["BPF", "NET_ADMIN", "PERFMON"]})
    );
    assert_eq!(security["allowPrivilegeEscalation"], false);
    assert!(pod["initContainers"].is_null() && !pod["volumes"].to_string().contains("cni"));
}

#[test]
fn monitoring_is_optional_and_wired_to_the_agent() {
    assert!(
        !json!(render(&[SERVERS]).unwrap())
            .to_string()
            .contains("monitoring.coreos.com")
    );
    let switches = "metrics.podMonitor.enabled=true,metrics.alerts.enabled=true,metrics.dashboard.enabled=true";
    let objects = render(&[
        SERVERS,
        switches,
        "metrics.alerts.labels.release=prometheus",
    ])
    .unwrap();

    let daemons = find(&objects, "DaemonSet");
    let agent = &daemons["spec"]["template"]["spec"]["containers"][0];
    let monitor = &find(&objects, "PodMonitor")["spec"];
    assert_eq!(monitor["selector"], daemons["spec"]["selector"]);
    assert_eq!(
        monitor["podMetricsEndpoints"][0]["port"],
        agent["ports"][0]["name"]
    );
    assert!(
        agent["args"]
            .to_string()
            .contains("--metrics-bind-address=0.0.0.0:10249")
    );

    let rules = find(&objects, "PrometheusRule");
    assert_eq!(rules["metadata"]["labels"]["release"], "prometheus");
    assert!(rules["spec"]["groups"][0]["rules"].is_array());
    let dashboard = find(&objects, "ConfigMap")["data"]["fairlead.json"]
        .as_str()
        .unwrap();
    assert!(serde_json::from_str::<Value>(dashboard).unwrap()["panels"].is_array());
}

/// The metrics that the alerts and the dashboard query.
pub fn monitored_metrics() -> BTreeSet<String> {
    let read = |file| fs::read_to_string(chart().join("files").join(file)).unwrap();
    let text = read("alerts.yaml") + &read("dashboard.json");
    let is_metric = |word: &&str| {
        ["fairlead_", "kubeproxy_", "process_"]
            .iter()
            .any(|prefix| word.starts_with(prefix))
    };
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(is_metric)
        .map(str::to_owned)
        .collect()
}
