//! Entries that nothing leads to any more, but that a packet on its way may still read.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::Result;

/// Also long enough for an event about a replaced list to be explained.
pub const GRACE: Duration = Duration::from_secs(1);

pub struct Retired<T>(VecDeque<(Instant, T)>);

impl<T> Retired<T> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn extend(&mut self, items: impl IntoIterator<Item = T>) {
        let due = Instant::now() + GRACE;
        self.0.extend(items.into_iter().map(|item| (due, item)));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.front().map(|(due, _)| *due)
    }

    /// What cannot be freed stays first in line.
    pub fn free(&mut self, now: Instant, mut free: impl FnMut(&T) -> Result<()>) -> Result<()> {
        while let Some((_, item)) = self.0.front().filter(|(due, _)| *due <= now) {
            free(item)?;
            self.0.pop_front();
        }
        Ok(())
    }
}
