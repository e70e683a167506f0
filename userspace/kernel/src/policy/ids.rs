//! Ids for lists and sets.

use std::collections::HashSet;

/// Counts up, and never gives out a reserved id or one that the kernel may still hold.
pub struct Ids {
    last: u32,
    live: HashSet<u32>,
}

impl Ids {
    const RESERVED: [u32; 2] = [0, u32::MAX];

    pub fn beside(live: impl IntoIterator<Item = u32>) -> Self {
        let live: HashSet<_> = live
            .into_iter()
            .filter(|id| !Self::RESERVED.contains(id))
            .collect();
        Self {
            last: live.iter().copied().max().unwrap_or(0),
            live,
        }
    }

    pub fn take(&mut self) -> u32 {
        loop {
            self.last = self.last.wrapping_add(1);
            if !Self::RESERVED.contains(&self.last) && self.live.insert(self.last) {
                return self.last;
            }
        }
    }

    pub fn release(&mut self, id: u32) {
        self.live.remove(&id);
    }
}
