//! What the programs log, passed on to `tracing` through the `log` facade.

use std::io;
use std::os::fd::AsFd;
use std::thread;

use aya_log::EbpfLogger;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub struct ProgramLog(pub(crate) EbpfLogger<&'static dyn log::Log>);

impl ProgramLog {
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
