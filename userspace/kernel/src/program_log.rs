//! What the programs log, passed on to `tracing`.

use std::io;
use std::os::fd::AsFd;
use std::thread;

use aya_log::EbpfLogger;
use fairlead_abi::DropReason;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub struct ProgramLog(EbpfLogger<Relay>);

impl ProgramLog {
    pub(crate) fn open(ebpf: &mut aya::Ebpf) -> Option<Self> {
        EbpfLogger::init_with_logger(ebpf, Relay).ok().map(Self)
    }

    /// Forwards records from now on, on a thread of its own, since the programs may flood it.
    pub fn forward(mut self) -> io::Result<()> {
        let thread = thread::Builder::new().name("program-log".into());
        thread.spawn(move || {
            loop {
                let mut ring = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
                match poll(&mut ring, PollTimeout::NONE) {
                    Ok(_) | Err(Errno::EINTR) => self.0.flush(),
                    Err(error) => break tracing::warn!(%error, "cannot read the programs' log"),
                }
            }
        })?;
        Ok(())
    }
}

struct Relay;

impl log::Log for Relay {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let line = record.args().to_string();
        tracing::debug!("{}", with_named_reason(&line).unwrap_or(line));
    }

    fn flush(&self) {}
}

/// The programs log a number, which is cheaper for the verifier than a table of names.
fn with_named_reason(line: &str) -> Option<String> {
    let (number, rest) = line.strip_prefix("drop, reason ")?.split_once(':')?;
    let reason = DropReason::from_number(number.parse().ok()?)?;
    Some(format!("drop, reason {}:{rest}", reason.label()))
}
