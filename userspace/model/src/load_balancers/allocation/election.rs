//! Who leads, by one Lease. It compares no clocks: a Lease has expired once this node has seen the
//! same version of it for its whole duration.

use std::time::{Duration, Instant};

use crate::objects::Name;

/// What matters of a Lease.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    pub version: String,
    pub holder: Option<String>,
    pub duration: Option<Duration>,
}

pub struct Election {
    node: Name,
    duration: Duration,
    /// The latest version, and when it was first seen.
    seen: Option<(Lease, Instant)>,
    leads_until: Option<Instant>,
}

impl Election {
    /// So that a wrong duration in the Lease does not stop allocation for good.
    const MAX_DURATION: Duration = Duration::from_secs(600);

    pub fn new(node: Name, duration: Duration) -> Self {
        Self {
            node,
            duration,
            seen: None,
            leads_until: None,
        }
    }

    /// Takes the Lease as it was just read. Returns whether this node may write itself into it. A
    /// node runs one agent, so a Lease in its name is its own.
    pub fn observe(&mut self, lease: Lease, now: Instant) -> bool {
        let holder = lease.holder.as_deref().filter(|it| !it.is_empty());
        let is_free = holder.is_none_or(|holder| *holder == *self.node);
        let duration = lease.duration.unwrap_or(self.duration);
        let since = match self.seen.take() {
            Some((seen, since)) if seen == lease => since,
            // Another node may have led since, so the term is over.
            _ => {
                self.leads_until = self.leads_until.filter(|_| holder.is_some() && is_free);
                now
            }
        };
        self.seen = Some((lease, since));
        is_free || now >= since + duration.min(Self::MAX_DURATION)
    }

    /// A write that was sent at this time has succeeded. The last third of the Lease is left for
    /// requests that are under way.
    pub fn renewed(&mut self, lease: Lease, sent: Instant) {
        self.seen = Some((lease, sent));
        self.leads_until = Some(sent + self.duration * 2 / 3);
    }

    /// Until when this node may give addresses out. None if it may not now.
    pub fn leads_until(&self, now: Instant) -> Option<Instant> {
        self.leads_until.filter(|&until| now < until)
    }

    pub fn holder(&self) -> Option<&str> {
        self.seen.as_ref()?.0.holder.as_deref()
    }
}
