//! `fairlead monitor` and `fairlead conntrack list`.

use std::io::{self, Write};

use anyhow::{Result, bail};
use fairlead_agent::logging::printable;
use fairlead_api::{
    Client, Connection, Filter, FlowEndpoint, FlowEvent, FlowInfo, Request, Response,
};
use serde_json::json;

use crate::output::{Output, Rows};
use crate::targets::MonitorArguments;

pub fn monitor(agent: &Client, watch: MonitorArguments, out: &mut Output) -> Result<()> {
    let request = Request::Monitor {
        filter: watch.filter.into(),
        verdicts: watch.verdict,
        audited: watch.audited,
    };
    let (mut is_announced, mut shown) = (false, 0);
    for response in agent.stream(&request)? {
        match response? {
            Response::Listening if is_announced => {}
            Response::Listening => {
                is_announced = true;
                let _ = writeln!(io::stderr(), "listening for new flows and drops");
            }
            Response::Warning { message } => {
                let _ = writeln!(io::stderr(), "warning: {}", printable(&message));
            }
            Response::Lost { events } => {
                out.record(&json!({ "lost": events }), |text, _| {
                    writeln!(text, "lost {events} events")
                })?;
            }
            Response::Event(event) => {
                print(&event, out)?;
                shown += 1;
                if watch.count == Some(shown) {
                    break;
                }
            }
            _ => bail!("the agent's answer is not an event"),
        }
    }
    Ok(())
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
        line.extend(event.reason.as_ref().map(|reason| format!("  {reason}")));
        for decision in event.policy.iter().filter(|it| wide || !it.allowed) {
            let audited = if decision.audited { ", audited" } else { "" };
            line += &format!(" [{}{audited}: {}]", decision.direction, decision.why);
        }
        let clock = event.time.split_once('T').map_or(&*event.time, |it| it.1);
        writeln!(text, "{} {verdict} {}", printable(clock), printable(&line))
    })
}

pub fn entries(
    agent: &Client,
    filter: Filter,
) -> Result<impl Iterator<Item = Result<FlowInfo>> + use<>> {
    let responses = agent.stream(&Request::ListFlows(filter))?;
    Ok(responses
        .filter(|it| !matches!(it, Ok(Response::Listening)))
        .map(|response| match response? {
            Response::Flow(flow) => Ok(*flow),
            _ => bail!("the agent's answer is not a flow"),
        }))
}

/// The source, destination and backend, by name where they have one.
fn ends(connection: &Connection, wide: bool) -> [String; 3] {
    let named =
        |endpoint: &FlowEndpoint, kind: &str, name: &Option<String>| match (name, endpoint.port) {
            (None, _) => endpoint.to_string(),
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
