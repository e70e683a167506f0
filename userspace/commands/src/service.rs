//! `fairlead service list` and `fairlead service show`.

use std::io::{self, Write};
use std::net::SocketAddr;

use anyhow::Result;
use fairlead_api::{BackendList, FrontendInfo, FrontendKind, Handling, PortInfo, ServiceInfo};

use crate::output::{Output, Rows};
use crate::table::Table;

/// How many backends are listed without `-o wide`.
const MAX_SHOWN: usize = 3;

pub fn print(service: &ServiceInfo, out: &mut Output) -> Result<()> {
    out.one(service, |text, _| describe(service, text))
}

impl Rows for ServiceInfo {
    fn header(wide: bool) -> Vec<&'static str> {
        let details: &[&str] = if wide {
            &["PORT", "POD", "NODE", "OUTSIDE"]
        } else {
            &[]
        };
        [
            &["NAMESPACE", "NAME", "TYPE", "FRONTEND"],
            details,
            &["BACKENDS", "PROBLEMS"],
        ]
        .concat()
    }

    fn rows(&self, wide: bool) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        for port in &self.ports {
            for frontend in &port.frontends {
                let mut row = vec![self.namespace.clone(), self.name.clone()];
                row.extend([kind(frontend), address(port, frontend)]);
                if wide {
                    row.push(port.name.clone());
                    row.extend(handlings(frontend));
                }
                row.push(backends(
                    port,
                    frontend,
                    if wide { usize::MAX } else { MAX_SHOWN },
                ));
                rows.push(row);
            }
        }
        if rows.is_empty() {
            rows.push(vec![
                self.namespace.clone(),
                self.name.clone(),
                self.service_type.clone(),
            ]);
        }
        let mut problems = self.problems.join("; ");
        for row in &mut rows {
            row.resize(Self::header(wide).len() - 1, String::new());
            row.push(std::mem::take(&mut problems));
        }
        rows
    }
}

fn kind(frontend: &FrontendInfo) -> String {
    format!("{:?}", frontend.kind)
}

fn address(port: &PortInfo, frontend: &FrontendInfo) -> String {
    format!(
        "{}/{}",
        SocketAddr::new(frontend.address, frontend.port),
        port.protocol
    )
}

fn handlings(frontend: &FrontendInfo) -> [String; 3] {
    [frontend.from_pod, frontend.from_node, frontend.from_outside].map(|handling| match handling {
        Handling::Forward { backends, snat } => {
            let list = if backends == BackendList::Local {
                "local"
            } else {
                "cluster"
            };
            format!("{list}{}", if snat { "+snat" } else { "" })
        }
        Handling::Drop => "drop".into(),
        Handling::Reject => "reject".into(),
        Handling::Untranslated => "untranslated".into(),
    })
}

/// Where the clients that a frontend is meant for end up.
fn backends(port: &PortInfo, frontend: &FrontendInfo, limit: usize) -> String {
    let handling = match frontend.kind {
        FrontendKind::ClusterIP => frontend.from_pod,
        _ => frontend.from_outside,
    };
    match handling {
        Handling::Forward {
            backends: BackendList::Cluster,
            ..
        } => joined(&port.cluster_backends, limit),
        Handling::Forward {
            backends: BackendList::Local,
            ..
        } => joined(&port.local_backends, limit),
        Handling::Drop => "<drop>".into(),
        Handling::Reject => "<reject>".into(),
        Handling::Untranslated => "<untranslated>".into(),
    }
}

pub fn joined(items: &[impl ToString], limit: usize) -> String {
    let shown: Vec<String> = items.iter().take(limit).map(ToString::to_string).collect();
    match items.len() - shown.len() {
        0 => shown.join(","),
        more => format!("{} + {more} more", shown.join(",")),
    }
}

fn describe(service: &ServiceInfo, text: &mut dyn Write) -> io::Result<()> {
    let mut table = Table::new(text, &[]);
    table.row([
        "Service:",
        &format!("{}/{}", service.namespace, service.name),
    ])?;
    table.row(["Type:", &service.service_type])?;
    table.row(["Internal policy:", &service.internal_traffic_policy])?;
    table.row(["External policy:", &service.external_traffic_policy])?;
    table.row(["Algorithm:", &service.algorithm])?;
    table.row(["Forwarding:", &service.forwarding])?;
    if let Some(seconds) = service.affinity_seconds {
        table.row(["Affinity:", &format!("ClientIP, {seconds}s")])?;
    }
    if let Some(port) = service.health_check_node_port {
        table.row(["Health check port:", &port.to_string()])?;
    }
    for line in (service.announcements.iter()).flat_map(crate::load_balancers::describe) {
        table.row(line)?;
    }
    for problem in &service.problems {
        table.row(["Problem:", problem])?;
    }
    for note in &service.notes {
        table.row(["Note:", note])?;
    }
    table.finish()?;
    service
        .ports
        .iter()
        .try_for_each(|port| describe_port(port, text))
}

fn describe_port(port: &PortInfo, text: &mut dyn Write) -> io::Result<()> {
    writeln!(text)?;
    let name = if port.name.is_empty() {
        "<unnamed>"
    } else {
        &port.name
    };
    let mut table = Table::new(text, &[]);
    table.row([
        "Port:",
        &format!("{name} ({}, {})", port.protocol, port.family),
    ])?;
    table.row(["Selection:", &port.selection])?;
    let handlings_of = |it: &FrontendInfo| [it.from_pod, it.from_node, it.from_outside];
    let has = |wanted| (port.frontends.iter().flat_map(handlings_of)).any(|it| it == wanted);
    let shown = |backends: &[SocketAddr], is_local| match backends {
        [_, ..] => joined(backends, usize::MAX),
        [] if is_local && has(Handling::Drop) => "none on this node".into(),
        [] if has(Handling::Reject) => "none".into(),
        [] => "not used by the traffic policies".into(),
    };
    table.row(["Cluster backends:", &shown(&port.cluster_backends, false)])?;
    table.row(["Local backends:", &shown(&port.local_backends, true)])?;
    table.finish()?;
    let mut table = Table::new(
        text,
        &["TYPE", "FRONTEND", "POD", "NODE", "OUTSIDE", "SOURCES"],
    );
    for frontend in &port.frontends {
        let sources = match &frontend.source_ranges[..] {
            [] => "any".into(),
            ranges => joined(ranges, usize::MAX),
        };
        let start = [kind(frontend), address(port, frontend)];
        table.row(
            start
                .into_iter()
                .chain(handlings(frontend))
                .chain([sources]),
        )?;
    }
    table.finish()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::output::{Format, printed};

    /// The documented JSON.
    fn web() -> Value {
        let forward = |list, snat| json!({"verdict": "forward", "backends": list, "snat": snat});
        json!({
            "namespace": "shop", "name": "web", "type": "NodePort",
            "internalTrafficPolicy": "Cluster", "externalTrafficPolicy": "Local",
            "affinitySeconds": null, "healthCheckNodePort": null, "problems": ["a fault"],
            "algorithm": "random", "forwarding": "snat",
            "ports": [{
                "name": "http", "protocol": "TCP", "family": "IPv6", "selection": "same zone",
                "clusterBackends": ["[fd::1]:1", "[fd::2]:1", "[fd::3]:1", "[fd::4]:1"],
                "localBackends": [],
                "frontends": [{
                    "kind": "ClusterIP", "address": "fd96::1", "port": 80, "sourceRanges": [],
                    "fromPod": forward("cluster", false), "fromNode": forward("cluster", true),
                    "fromOutside": forward("cluster", true),
                }, {
                    "kind": "NodePort", "address": "::", "port": 30080, "sourceRanges": [],
                    "fromPod": forward("cluster", false), "fromNode": forward("cluster", true),
                    "fromOutside": {"verdict": "drop"},
                }],
            }],
        })
    }

    fn listed(format: Format, count: usize) -> String {
        let service = || Ok(serde_json::from_value::<ServiceInfo>(web())?);
        printed(format, |out| {
            out.list(std::iter::repeat_with(service).take(count))
        })
        .unwrap()
    }

    #[test]
    fn the_table() {
        let expected = "\
NAMESPACE   NAME   TYPE        FRONTEND           BACKENDS                                 PROBLEMS
shop        web    ClusterIP   [fd96::1]:80/TCP   [fd::1]:1,[fd::2]:1,[fd::3]:1 + 1 more   a fault
shop        web    NodePort    [::]:30080/TCP     <drop>                                   -
";
        assert_eq!(listed(Format::Table, 1), expected);
        assert!(listed(Format::Wide, 1).contains("http   cluster   cluster+snat   drop"));
    }

    #[test]
    fn the_description() {
        let mut text = Vec::new();
        describe(&serde_json::from_value(web()).unwrap(), &mut text).unwrap();
        let expected = "\
Service:           shop/web
Type:              NodePort
Internal policy:   Cluster
External policy:   Local
Algorithm:         random
Forwarding:        snat
Problem:           a fault

Port:               http (TCP, IPv6)
Selection:          same zone
Cluster backends:   [fd::1]:1,[fd::2]:1,[fd::3]:1,[fd::4]:1
Local backends:     none on this node
TYPE        FRONTEND           POD       NODE           OUTSIDE        SOURCES
ClusterIP   [fd96::1]:80/TCP   cluster   cluster+snat   cluster+snat   any
NodePort    [::]:30080/TCP     cluster   cluster+snat   drop           any
";
        assert_eq!(String::from_utf8(text).unwrap(), expected);
    }

    #[test]
    fn json_and_yaml_are_one_array_of_any_length() {
        for count in 0..3 {
            let expected = Value::from(vec![web(); count]);
            let (json, yaml) = (listed(Format::Json, count), listed(Format::Yaml, count));
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), expected);
            assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), expected);
        }
    }
}
