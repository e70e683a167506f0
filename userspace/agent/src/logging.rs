//! The agent's log: one line for each event on standard error, as text or JSON.

use std::io::{self, Write};

use anyhow::{Context, Result};
use fairlead_api::printable;
use parking_lot::Mutex;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

use crate::options::LogFormat;

/// The verbosity in force and the means to change it. Like the subscriber, one for the process.
static FILTER: Mutex<Option<(u8, reload::Handle<Targets, Registry>)>> = Mutex::new(None);

pub fn init(format: LogFormat, verbosity: u8) -> Result<()> {
    let (filter, handle) = reload::Layer::new(targets(verbosity));
    // A closed standard error must not stop the agent.
    let lines = fmt::layer().log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines
            .with_target(false)
            .with_writer(|| OneLine(io::stderr()))
            .boxed(),
        LogFormat::Json => lines
            .json()
            .flatten_event(true)
            .with_writer(io::stderr)
            .boxed(),
    };
    let subscriber = tracing_subscriber::registry().with(filter).with(lines);
    subscriber.try_init().context("cannot set up the log")?;
    *FILTER.lock() = Some((verbosity, handle));
    Ok(())
}

pub fn verbosity() -> u8 {
    let filter = FILTER.lock();
    filter.as_ref().map_or(0, |(verbosity, _)| *verbosity)
}

pub fn set_verbosity(verbosity: u8) {
    if let Some((current, handle)) = &mut *FILTER.lock()
        && handle.reload(targets(verbosity)).is_ok()
    {
        *current = verbosity;
        tracing::info!(verbosity, "changed the log level");
    }
}

/// Maps klog's verbosity to levels. Clusters commonly run kube-proxy at 2.
fn targets(verbosity: u8) -> Targets {
    let (ours, libraries) = match verbosity {
        0..=2 => (Level::INFO, Level::ERROR),
        3..=4 => (Level::DEBUG, Level::WARN),
        5 => (Level::TRACE, Level::INFO),
        // Never TRACE, at which HTTP libraries print what they send.
        6.. => (Level::TRACE, Level::DEBUG),
    };
    Targets::new()
        .with_default(libraries)
        // It logs the whole of a list that it cannot parse, and Pods may hold secrets.
        .with_target("kube_client::client", Level::ERROR)
        .with_target("fairlead", ours)
}

/// Keeps text from objects from forging log lines or driving a terminal. The formatter hands
/// over each event in one write.
struct OneLine<W>(W);

impl<W: Write> Write for OneLine<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let line = printable(text.strip_suffix('\n').unwrap_or(&text)) + "\n";
        self.0.write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_stays_one_line_of_text() {
        let mut log = OneLine(Vec::new());
        log.write_all("a\nb\x1b[2J\u{202e}é\n".as_bytes()).unwrap();
        assert_eq!(
            String::from_utf8(log.0).unwrap(),
            "a\\nb\\u{1b}[2J\\u{202e}é\n"
        );
    }
}
