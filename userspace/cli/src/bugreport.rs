//! `fairlead bugreport`: what the other commands print, in one archive. It reads no credentials,
//! environment or packet contents.

use std::fs::File;
use std::io::{self, BufWriter, Cursor, IsTerminal, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use fairlead_abi::maps::PINNED;
use fairlead_agent::doctor::{Target, run_checks};
use fairlead_agent::logging::printable;
use fairlead_api::{Client, Filter};
use fairlead_kernel::Maps;
use fairlead_kernel::netlink::Netlink;
use jiff::Timestamp;

use crate::output::{Format, Output};
use crate::{decode, doctor, flows, pins, service, status, workloads};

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
    let name = || format!("fairlead-bugreport-{}.tar", time.strftime("%Y%m%d-%H%M%S"));
    let path = file.unwrap_or_else(|| name().into());
    if path.as_os_str() == "-" {
        return write_to_stdout(target, time);
    }
    let shown = path.display().to_string();
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path);
    let file = file.with_context(|| format!("cannot create {shown}; name another with --file"))?;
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
    ensure!(
        !io::stdout().is_terminal(),
        "an archive would garble the terminal: redirect it to a file, and use `kubectl exec` without -t"
    );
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
        self.add("status.json", |out| status::show(agent, out))?;
        self.add("services.json", |out| service::list(agent, None, out))?;
        self.add("pods.json", |out| workloads::pods(agent, None, out))?;
        self.add("policies.json", |out| workloads::policies(agent, None, out))?;
        self.add("conntrack.json", |out| {
            out.list(flows::entries(agent, Filter::default())?.take(MAX_ENTRIES))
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
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(self.time.as_second().unsigned_abs());
        let mut entry = self
            .builder
            .append_writer(&mut header, format!("fairlead-bugreport/{name}"))?;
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
