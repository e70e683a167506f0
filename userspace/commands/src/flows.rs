//! Prints the events of `monitor` and the flows of `conntrack list`.

use std::collections::HashSet;
use std::ops::ControlFlow;

use anyhow::{Result, bail};
use fairlead_api::{Connection, FlowEndpoint, FlowEvent, FlowInfo, Response, printable};
use serde_json::json;

use crate::output::{Output, Rows, note};
use crate::targets::MonitorArguments;

pub struct Monitor {
    /// How many more events to show.
    left: Option<u64>,
    /// Each is said once, however many nodes or heartbeats repeat it.
    said: HashSet<String>,
}

impl Monitor {
    pub fn new(watch: &MonitorArguments) -> Self {
        Self {
            left: watch.count,
            said: HashSet::new(),
        }
    }

    pub fn show(&mut self, response: Response, out: &mut Output) -> Result<ControlFlow<()>> {
        match response {
            Response::Listening => self.say("listening for new flows and drops".into()),
            Response::Warning { message } => self.say(format!("warning: {message}")),
            Response::Lost { events } => {
                out.record(&json!({ "lost": events }), |text, _| {
                    writeln!(text, "lost {events} events")
                })?;
            }
            Response::Event(event) => {
                print(&event, out)?;
                self.left = self.left.map(|left| left - 1);
            }
            _ => bail!("the agent's answer is not an event"),
        }
        Ok(if self.left == Some(0) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        })
    }

    fn say(&mut self, line: String) {
        if !self.said.contains(&line) {
            note(&line);
            self.said.insert(line);
        }
    }
}

pub fn print(event: &FlowEvent, out: &mut Output) -> Result<()> {
    let verdict = out.palette.verdict(event.verdict, 7);
    out.record(event, |text, wide| {
        let [source, destination, backend] = ends(&event.connection, wide);
        let mut line = match event.connection.protocol.as_str() {
            "ANY" if event.connection.source.address.is_unspecified() => {
                format!("a frame that is not IP, on {}", event.device)
            }
            protocol => format!("{protocol:<4} {source} -> {destination}"),
        };
        line.extend((!backend.is_empty()).then(|| format!(" -> {backend}")));
        line.extend(event.connection.snat.map(|ip| format!(" as {ip}")));
        line.extend(event.reply.then_some(" (reply)"));
        line.extend(wide.then(|| format!(" on {}", event.device)));
        line.extend(
            (wide && !event.nodes.is_empty())
                .then(|| format!(" of {}", event.nodes.join(", then "))),
        );
        line.extend(event.reason.as_ref().map(|reason| format!("  {reason}")));
        for decision in event.policy.iter().filter(|it| wide || !it.allowed) {
            let audited = if decision.audited { ", audited" } else { "" };
            line += &format!(" [{}{audited}: {}]", decision.direction, decision.why);
        }
        let clock = event.time.split_once('T').map_or(&*event.time, |it| it.1);
        writeln!(text, "{} {verdict} {}", printable(clock), printable(&line))
    })
}

/// The source, destination and backend, by name where they have one.
fn ends(connection: &Connection, wide: bool) -> [String; 3] {
    let named =
        |endpoint: &FlowEndpoint, kind: &str, name: &Option<String>| match (name, endpoint.port) {
            (None, _) => match &endpoint.name {
                Some(name) => format!("{name}({endpoint})"),
                None => endpoint.to_string(),
            },
            (Some(name), _) if wide => format!("{kind}/{name}({endpoint})"),
            (Some(name), Some(port)) => format!("{kind}/{name}:{port}"),
            (Some(name), None) => format!("{kind}/{name}"),
        };
    let pod = |endpoint: &FlowEndpoint| match endpoint.gateway {
        true => named(endpoint, "node", &endpoint.node),
        false => named(endpoint, "pod", &endpoint.pod),
    };
    let destination = match connection.service {
        Some(_) => named(&connection.destination, "svc", &connection.service),
        None => pod(&connection.destination),
    };
    [
        pod(&connection.source),
        destination,
        connection.backend.as_ref().map(pod).unwrap_or_default(),
    ]
}

impl Rows for FlowInfo {
    fn header(wide: bool) -> Vec<&'static str> {
        let mut header = vec![
            "PROTO",
            "SOURCE",
            "DESTINATION",
            "BACKEND",
            "SNAT",
            "STATE",
            "IDLE",
        ];
        header.extend(wide.then_some("SIDE"));
        header.push("PROBLEMS");
        header
    }

    fn rows(&self, wide: bool) -> Vec<Vec<String>> {
        let mut row = vec![self.connection.protocol.clone()];
        row.extend(ends(&self.connection, wide));
        row.push(
            self.connection
                .snat
                .map(|ip| ip.to_string())
                .unwrap_or_default(),
        );
        row.extend([self.state.clone(), format!("{}s", self.idle_seconds)]);
        row.extend(wide.then(|| self.side.clone()));
        row.push(self.problems.join("; "));
        vec![row]
    }
}
