//! Prints the answer of `explain`.

use std::io::{self, Write};

use anyhow::Result;
use fairlead_api::{
    ExitKind, Explanation, FlowEndpoint, FrontendMatch, PacketPath, PathExit, PolicyDecision,
    Verdict, printable,
};

use crate::output::{Output, Palette};

/// How many paths of each verdict are shown without `-o wide`.
const MAX_SHOWN: usize = 4;

pub fn print(explanation: &Explanation, out: &mut Output) -> Result<()> {
    let palette = out.palette;
    out.one(explanation, |text, wide| {
        Page {
            text,
            palette,
            wide,
        }
        .write(explanation)
    })
}

struct Page<'a> {
    text: &'a mut dyn Write,
    palette: Palette,
    wide: bool,
}

impl Page<'_> {
    fn line(&mut self, label: &str, value: &str) -> io::Result<()> {
        writeln!(self.text, "{label:<11}{}", printable(value))
    }

    fn write(&mut self, explanation: &Explanation) -> io::Result<()> {
        let protocol = format!("{:?}", explanation.protocol).to_uppercase();
        self.line("From:", &endpoint(&explanation.source))?;
        self.line(
            "To:",
            &format!("{}, {protocol}", endpoint(&explanation.destination)),
        )?;
        if let Some(matched) = &explanation.frontend {
            self.line("Frontend:", &frontend(matched))?;
            if let Some(selection) = &matched.selection {
                self.line(
                    "Backends:",
                    &format!("{}: {selection}", explanation.paths.len()),
                )?;
            }
        }
        for verdict in [
            Verdict::Drop,
            Verdict::Reject,
            Verdict::Unknown,
            Verdict::Forward,
        ] {
            let mut paths = explanation
                .paths
                .iter()
                .filter(|path| path.verdict == verdict);
            for path in paths
                .by_ref()
                .take(if self.wide { usize::MAX } else { MAX_SHOWN })
            {
                self.path(path, &explanation.node)?;
            }
            if let more @ 1.. = paths.count() {
                let verdict = verdict.label();
                writeln!(
                    self.text,
                    "\n{more} more with the verdict {verdict}: see -o wide"
                )?;
            }
        }
        writeln!(self.text)?;
        explanation
            .notes
            .iter()
            .try_for_each(|note| self.line("Note:", note))?;
        let failing = explanation
            .paths
            .iter()
            .filter(|it| it.verdict != Verdict::Forward);
        let share = match explanation.mixed {
            true => format!(
                ", for {} of {} backends",
                failing.count(),
                explanation.paths.len()
            ),
            false => String::new(),
        };
        let is_modelled =
            |path: &PacketPath| path.next.is_some() || path.policy.iter().any(|it| it.modelled);
        let doubt = match explanation.paths.iter().any(is_modelled) {
            true if explanation.verdict == Verdict::Unknown => ", as another node decides",
            true => ", expected: another node was not asked, which `kubectl fairlead explain` does",
            false => "",
        };
        writeln!(
            self.text,
            "Verdict:   {}{share}{doubt}",
            self.palette.verdict(explanation.verdict, 0)
        )
    }

    fn path(&mut self, path: &PacketPath, node: &str) -> io::Result<()> {
        writeln!(self.text)?;
        let indent = if path.backend.is_some() { "  " } else { "" };
        if let Some(backend) = &path.backend {
            self.line("Backend:", &endpoint(backend))?;
        }
        let mut line = |label: &str, value: &str| self.line(&format!("{indent}{label}"), value);
        let decisions = |wanted: &str| {
            let of_direction = path.policy.iter().filter(|it| it.direction == wanted);
            Vec::from_iter(of_direction.flat_map(|it| {
                let mismatches = it.mismatches.iter().map(|line| ("", line.clone()));
                [(direction(it), decision(it))]
                    .into_iter()
                    .chain(mismatches)
            }))
        };
        let mut lines = decisions("egress");
        if let Some(exit) = &path.exit {
            let source = path
                .snat
                .map_or("kept".into(), |ip| format!("translated to {ip}"));
            lines.extend([("Source:", source), ("Exit:", next_hop(exit, node))]);
        }
        for hop in &path.hops {
            let mut what = format!("on {}", hop.node);
            what.extend(hop.snat.map(|ip| format!(", from {ip}")));
            what.extend(
                hop.exit
                    .as_ref()
                    .map(|exit| format!(", {}", next_hop(exit, &hop.node))),
            );
            lines.push(("Then:", what));
        }
        lines.extend(
            (path.next.iter())
                .map(|next| ("Then:", format!("on {}, which was not asked", next.node))),
        );
        lines.extend(decisions("ingress"));
        lines.extend(
            (path.listening == Some(true)).then(|| ("Socket:", "one listens there".into())),
        );
        lines
            .iter()
            .try_for_each(|(label, value)| line(label, value))?;
        if let Some(failure) = &path.failure {
            line("Cause:", &format!("{} ({})", failure.cause, failure.reason))?;
            line("Remedy:", &failure.remedy)?;
        }
        if self.wide {
            let later = (path.hops.iter())
                .map(|hop| format!("; on {}: {}", hop.node, hop.hooks.join(", ")));
            self.line(
                &format!("{indent}Hooks:"),
                &(path.hooks.join(", ") + &String::from_iter(later)),
            )?;
        }
        Ok(())
    }
}

fn endpoint(endpoint: &FlowEndpoint) -> String {
    match (&endpoint.pod, &endpoint.node) {
        (Some(pod), Some(node)) => format!("{endpoint} (pod {pod} on {node})"),
        (Some(pod), None) => format!("{endpoint} (pod {pod})"),
        (None, Some(node)) if endpoint.gateway => format!("{endpoint} (node {node})"),
        (None, Some(node)) => format!("{endpoint} (on {node})"),
        (None, None) => match &endpoint.name {
            Some(name) => format!("{endpoint} ({name})"),
            None => endpoint.to_string(),
        },
    }
}

fn frontend(matched: &FrontendMatch) -> String {
    let parts = [
        Some(matched.kind.clone()),
        matched
            .service
            .as_ref()
            .map(|it| format!(" of Service {it}")),
        matched.port_name.as_ref().map(|it| format!(", port {it}")),
        matched
            .client
            .as_ref()
            .map(|it| format!(", for {it} clients")),
    ];
    parts.into_iter().flatten().collect()
}

fn direction(decision: &PolicyDecision) -> &'static str {
    if decision.direction == "egress" {
        "Egress:"
    } else {
        "Ingress:"
    }
}

fn decision(decision: &PolicyDecision) -> String {
    let verdict = match (decision.allowed, decision.audited) {
        (true, _) => "allowed",
        (false, true) => "denied, but only audited",
        (false, false) => "denied",
    };
    let how = if decision.modelled { " (modelled)" } else { "" };
    format!("{verdict}{how}: {}", decision.why)
}

fn next_hop(exit: &PathExit, node: &str) -> String {
    let device = exit.device.as_deref().unwrap_or_default();
    let via = exit
        .gateway
        .map(|ip| format!(" via {ip}"))
        .unwrap_or_default();
    let via = match exit.encrypted {
        Some(true) => via + ", encrypted",
        Some(false) => via + ", not encrypted",
        None => via,
    };
    match exit.kind {
        ExitKind::Pod => format!("into the pod, by {device}"),
        ExitKind::Node => format!("into {node}'s host stack"),
        ExitKind::Network => format!("out of {device}{via}"),
        ExitKind::DirectReturn => {
            format!("out of {device}{via}, encapsulated for direct server return")
        }
    }
}
