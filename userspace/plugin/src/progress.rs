//! Shows on standard error how many nodes have been asked, once that takes a while.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

/// With this many nodes it is shown from the start.
const MANY_NODES: usize = 100;

pub struct Progress {
    done: usize,
    total: usize,
    due: Instant,
    is_shown: bool,
}

impl Progress {
    pub fn new(total: usize) -> Self {
        let delay = Duration::from_secs(u64::from(total < MANY_NODES));
        Self {
            done: 0,
            total,
            due: Instant::now() + delay,
            is_shown: false,
        }
    }

    pub fn advance(&mut self) {
        self.done += 1;
        if Instant::now() < self.due || self.done == self.total {
            return;
        }
        // A terminal's line is written over. A log gets fewer lines.
        let (end, pause) = if io::stderr().is_terminal() {
            ('\r', 100)
        } else {
            ('\n', 2000)
        };
        let _ = write!(
            io::stderr(),
            "asked {} of {} nodes{end}",
            self.done,
            self.total
        );
        (self.due, self.is_shown) = (Instant::now() + Duration::from_millis(pause), true);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            let _ = writeln!(io::stderr(), "asked {} of {} nodes", self.done, self.total);
        }
    }
}
