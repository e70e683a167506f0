//! A count over time, in steps that widen with age.

use serde::{Deserialize, Serialize};

/// Seconds since 1970.
pub type Time = u32;

pub const MINUTE: u32 = 60;
pub const HOUR: u32 = 60 * MINUTE;
const DAY: u32 = 24 * HOUR;
pub const RETENTION: u32 = 7 * DAY;

/// Up to each age, the width of a step.
const STEPS: [(u32, u32); 4] = [
    (MINUTE, 1),
    (10 * MINUTE, MINUTE),
    (70 * MINUTE, 10 * MINUTE),
    (DAY, 2 * HOUR),
];

/// Each step is the time of its last event and its count, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series(Vec<(Time, u32)>);

impl Series {
    pub fn add(&mut self, time: Time, count: u32) {
        let place = self.0.partition_point(|step| step.0 <= time);
        self.0.insert(place, (time, count));
    }

    pub fn extend(&mut self, other: &Self) {
        (other.0.iter()).for_each(|&(time, count)| self.add(time, count));
    }

    pub fn steps(&self) -> usize {
        self.0.len()
    }

    pub fn last(&self) -> Time {
        self.0.last().map_or(0, |step| step.0)
    }

    /// A step that reaches into the period counts as a whole, so nothing of the period is missed.
    pub fn since(&self, start: Time) -> u64 {
        let within = self.0.iter().filter(|step| step.0 >= start);
        within.map(|step| u64::from(step.1)).sum()
    }

    /// Joins the steps that have aged, and drops those that are too old.
    pub fn age(&mut self, now: Time) {
        self.0.retain(|step| now.saturating_sub(step.0) < RETENTION);
        self.join(|earlier, later| {
            let age = now.saturating_sub(later);
            let width = STEPS.iter().find(|it| age < it.0).map_or(DAY, |it| it.1);
            earlier / width == later / width
        });
    }

    /// Leaves one step for each of the last two hours, and one for each day before.
    pub fn coarsen(&mut self, now: Time) {
        self.join(|earlier, later| {
            let width = if now.saturating_sub(later) < 2 * HOUR {
                HOUR
            } else {
                DAY
            };
            earlier / width == later / width
        });
    }

    fn join(&mut self, belong_together: impl Fn(Time, Time) -> bool) {
        self.0.dedup_by(|later, earlier| {
            let is_joined = belong_together(earlier.0, later.0);
            if is_joined {
                *earlier = (later.0, earlier.1.saturating_add(later.1));
            }
            is_joined
        });
        self.0.shrink_to_fit();
    }
}
