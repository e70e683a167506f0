//! `fairlead bugreport`: what the other commands print, in one archive. It reads no credentials,
//! environment or packet contents.

use std::io::{self, BufWriter, Cursor, Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use fairlead_abi::maps::PINNED;
use fairlead_agent::doctor::{Target, run_checks};
use fairlead_api::{Client, Filter, printable};
use fairlead_commands::archive::{self, Destination};
use fairlead_commands::doctor;
use fairlead_commands::output::{Format, Output};
use fairlead_kernel::Maps;
use fairlead_kernel::netlink::Netlink;
use jiff::Timestamp;

use crate::{decode, pins, queries};

/// Of flows, and of each map.
const MAX_ENTRIES: usize = 20_000;

struct Archive<W: Write> {
    builder: tar::Builder<W>,
    time: Timestamp,
    /// What could not be collected, and why.
    missing: Vec<String>,
}

pub fn write(target: &Target, file: Option<PathBuf>, out: &mut Output) -> Result<()> {
    let time = Timestamp::now();
    let Destination::File(file, shown) = Destination::open(file, time)? else {
        return write_to_stdout(target, time);
    };
    let missing = Archive::write(BufWriter::new(file), target, time)
        .with_context(|| format!("cannot write {shown}"))?;
    out.one(
        &serde_json::json!({ "file": shown, "missing": missing }),
        |text, _| {
            for part in &missing {
                writeln!(text, "missing {}", printable(part))?;
            }
            writeln!(
                text,
                "wrote {}; send the agent's log with it",
                printable(&shown)
            )
        },
    )
}

fn write_to_stdout(target: &Target, time: Timestamp) -> Result<()> {
    // A part's header is filled in after the part, which a pipe does not allow.
    let mut archive = Cursor::new(Vec::new());
    for part in Archive::write(&mut archive, target, time)? {
        let _ = writeln!(io::stderr(), "missing {}", printable(&part));
    }
    Ok(io::stdout().write_all(archive.get_ref())?)
}

impl<W: Write + Seek> Archive<W> {
    /// Returns what could not be collected.
    fn write(to: W, target: &Target, time: Timestamp) -> Result<Vec<String>> {
        let mut archive = Self {
            builder: tar::Builder::new(to),
            time,
            missing: Vec::new(),
        };
        archive.collect(target)?;
        Ok(archive.missing)
    }

    fn collect(&mut self, target: &Target) -> Result<()> {
        let (agent, bpffs) = (
            &Client::new(fairlead_api::socket_path(&target.state_dir)),
            &target.bpffs,
        );
        self.add("version.json", |out| {
            out.one(&env!("CARGO_PKG_VERSION"), |_, _| Ok(()))
        })?;
        self.add("doctor.json", |out| doctor::show(&run_checks(target), out))?;
        self.add("status.json", |out| queries::status(agent, out))?;
        self.add("services.json", |out| queries::services(agent, None, out))?;
        self.add("pods.json", |out| queries::pods(agent, None, out))?;
        self.add("policies.json", |out| queries::policies(agent, None, out))?;
        self.add("conntrack.json", |out| {
            out.list(queries::open_flows(agent, Filter::default())?.take(MAX_ENTRIES))
        })?;
        self.add("programs.json", |out| pins::programs(bpffs, out))?;
        self.add("maps.json", |out| pins::maps(bpffs, out))?;
        if let Ok(maps) = Maps::open_pinned(bpffs) {
            for name in PINNED {
                self.add(&format!("maps/{name}.txt"), |out| {
                    out.list(decode::entries(&maps, name)?.take(MAX_ENTRIES))
                })?;
            }
        }
        self.add("network.txt", network)?;
        let missing = self.missing.clone();
        self.add("missing.json", |out| out.one(&missing, |_, _| Ok(())))?;
        self.builder.finish()?;
        Ok(self.builder.get_mut().flush()?)
    }

    /// A part that fails is noted, since a report is needed most when something is broken.
    fn add(&mut self, name: &str, print: impl FnOnce(&mut Output) -> Result<()>) -> Result<()> {
        let mut header = archive::header(self.time);
        let mut entry = self
            .builder
            .append_writer(&mut header, format!("{}/{name}", archive::FOLDER))?;
        let format = if name.ends_with(".json") {
            Format::Json
        } else {
            Format::Wide
        };
        if let Err(error) = print(&mut Output::new(format, &mut entry)) {
            self.missing.push(format!("{name}: {error:#}"));
        }
        Ok(entry.finish()?)
    }
}

fn network(out: &mut Output) -> Result<()> {
    let mut netlink = Netlink::open()?;
    let (links, addresses, routes) = (netlink.links()?, netlink.addresses()?, netlink.routes()?);
    out.one(&(), |text, _| {
        links
            .values()
            .try_for_each(|link| writeln!(text, "{link:?}"))?;
        addresses
            .iter()
            .try_for_each(|address| writeln!(text, "{address:?}"))?;
        for (to, route) in routes.node.iter().chain(&routes.pod) {
            writeln!(text, "{to} {route:?}")?;
        }
        writeln!(text, "{:?}", routes.foreign)
    })
}
