//! `fairlead status`.

use std::io::{self, Write};

use anyhow::Result;
use fairlead_api::{DatapathStatus, Status};

use crate::output::Output;
use crate::table::Table;

pub fn print(status: &Status, out: &mut Output) -> Result<()> {
    out.one(status, |text, wide| {
        summary(status, text)?;
        let own = status.load_balancers.iter().map(|it| (&*status.node, it));
        crate::load_balancers::write(&Vec::from_iter(own), text, wide)?;
        datapath(&status.datapath, text, wide)
    })
}

fn summary(status: &Status, text: &mut dyn Write) -> io::Result<()> {
    let state = match (status.ready, status.healthy) {
        (false, _) => "starting: the first full state is not in the kernel yet",
        (true, false) => "behind: a change has waited too long to reach the kernel",
        (true, true) => "ready",
    };
    let ago = |seconds| format!("{} ago", age(seconds));
    let source = match status.seconds_since_api_server_heard {
        Some(seconds) => format!("{}, heard {}", status.source, ago(seconds)),
        None => status.source.clone(),
    };
    let objects = format!(
        "{} Services, {} EndpointSlices, {} Nodes",
        status.objects.services, status.objects.endpoint_slices, status.objects.nodes
    );
    let agent = format!(
        "{}, {} mode, up {}",
        status.version,
        status.mode,
        age(status.uptime_seconds)
    );
    let mut table = Table::new(text, &[]);
    table.row(["Node:", &status.node])?;
    table.row(["State:", state])?;
    table.row(["Agent:", &agent])?;
    table.row(["Source:", &source])?;
    table.row(["Objects:", &objects])?;
    table.row([
        "Last sync:",
        &status.seconds_since_sync.map_or("never".into(), ago),
    ])?;
    if let Some(host_stack) = &status.host_stack {
        table.row(["Path:", &host_stack.to_string()])?;
        for rule in host_stack.rules.iter().skip(1) {
            table.row(["Also:", rule])?;
        }
    }
    if let Some(encryption) = &status.encryption {
        table.row(["Encryption:", &crate::encryption::describe(encryption)])?;
    }
    for (device, reason) in &status.datapath.without_xdp {
        table.row(["No XDP:", &format!("{device}: {reason}")])?;
    }
    for problem in &status.problems {
        table.row(["Problem:", problem])?;
    }
    table.finish()
}

fn datapath(status: &DatapathStatus, text: &mut dyn Write, wide: bool) -> io::Result<()> {
    let attachments = status.attachments.iter().map(|attached| {
        [
            &attached.device,
            &attached.hook,
            &attached.program,
            &attached.mechanism,
        ]
        .map(String::clone)
    });
    section(
        text,
        ["DEVICE", "HOOK", "PROGRAM", "MECHANISM"],
        attachments,
    )?;
    let maps = status.maps.iter().map(|map| {
        let fill = format!("{}%", map.entries * 100 / map.capacity.max(1));
        [
            map.name.clone(),
            map.entries.to_string(),
            map.capacity.to_string(),
            fill,
        ]
    });
    section(text, ["MAP", "ENTRIES", "CAPACITY", "FILL"], maps)?;
    let row = |(name, count): (&String, &u64)| [name.clone(), count.to_string()];
    section(text, ["COUNTER", "VALUE"], status.counters.iter().map(row))?;
    let drops = status.drops.iter().filter(|(_, count)| wide || **count > 0);
    section(text, ["DROP REASON", "PACKETS"], drops.map(row))
}

/// A table after a blank line, or nothing if it has no rows.
pub(crate) fn section<const N: usize>(
    text: &mut dyn Write,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    writeln!(text)?;
    let mut table = Table::new(text, &headings);
    rows.try_for_each(|row| table.row(row))?;
    table.finish()
}

pub fn age(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86400),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_text_and_the_documented_json() {
        let documented = json!({
            "version": "1.2.3", "node": "node1", "mode": "full", "source": "https://api:6443",
            "uptimeSeconds": 7200, "ready": true, "healthy": true,
            "secondsSinceSync": 3, "secondsSinceApiServerHeard": 150,
            "objects": {"services": 1, "endpointSlices": 2, "nodes": 3}, "problems": ["a fault"],
            "attachments": [{"device": "lo", "hook": "egress", "program": "from_host", "mechanism": "tcx"}],
            "maps": [{"name": "locals", "entries": 1, "capacity": 4}],
            "counters": {"flows_created": 5}, "drops": {"malformed": 0, "no_route": 6},
        });
        let status: Status = serde_json::from_value(documented.clone()).unwrap();
        assert_eq!(serde_json::to_value(&status).unwrap(), documented);

        let mut text = Vec::new();
        summary(&status, &mut text).unwrap();
        datapath(&status.datapath, &mut text, false).unwrap();
        let expected = "\
Node:        node1
State:       ready
Agent:       1.2.3, full mode, up 2h
Source:      https://api:6443, heard 2m ago
Objects:     1 Services, 2 EndpointSlices, 3 Nodes
Last sync:   3s ago
Problem:     a fault

DEVICE   HOOK     PROGRAM     MECHANISM
lo       egress   from_host   tcx

MAP      ENTRIES   CAPACITY   FILL
locals   1         4          25%

COUNTER         VALUE
flows_created   5

DROP REASON   PACKETS
no_route      6
";
        assert_eq!(String::from_utf8(text).unwrap(), expected);
    }
}
