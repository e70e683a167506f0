//! The addresses that pods have lately given up, so that their last connections can be named.

use std::collections::VecDeque;
use std::net::IpAddr;

use crate::objects::{ObjectKey, Profile};

const MAX_KEPT: usize = 4096;

#[derive(Clone, Debug)]
pub struct NamedPod {
    pub key: ObjectKey,
    /// None if its object was never seen.
    pub profile: Option<Profile>,
}

#[derive(Default)]
pub struct Released {
    recent: VecDeque<(IpAddr, NamedPod)>,
    total: u64,
}

impl Released {
    pub(super) fn push(&mut self, ip: IpAddr, pod: NamedPod) {
        if self.recent.len() == MAX_KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back((ip, pod));
        self.total += 1;
    }

    /// How many there have ever been.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// Those that came after [`Self::total`] had that value, oldest first.
    pub fn since(&self, total: u64) -> impl Iterator<Item = &(IpAddr, NamedPod)> {
        let older = (self.recent.len() as u64).saturating_sub(self.total.saturating_sub(total));
        self.recent.iter().skip(older as usize)
    }
}
