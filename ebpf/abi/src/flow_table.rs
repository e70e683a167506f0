//! The flow table of one family: four arrays, which the programs alone write.
//!
//! - `flows` has a [`Flow`](crate::Flow) in each slot.
//! - `flow_index` is a hash table of [`Bucket`]s, with an entry for each direction of each flow.
//! - `flow_counts` counts assured flows, in all and by who holds them.
//! - `flow_table` has the [`FlowTableHeader`].

use core::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};

use crate::newtype::{family_pod, sizes};
use crate::{FlowKey, Tick};

/// A CPU takes this many consecutive slots at a time.
pub const SLOT_BATCH: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct FlowTableHeader {
    /// Random, so that nobody can aim at a bucket.
    pub hash_key: [u64; 11],
    /// How many flows can be assured.
    pub max_flows: u32,
    pub slots: u32,
    pub buckets: u32,
    /// The bits of an index entry that name a slot and a direction. The rest are from the hash.
    pub slot_mask: u32,
    /// Non-zero while new flows still go to the table that this one is to replace.
    pub is_waiting: u32,
    pub reserved: u32,
}

impl FlowTableHeader {
    pub const fn new(max_flows: u32, hash_key: [u64; 11]) -> Self {
        Self {
            hash_key,
            max_flows,
            slots: slots(max_flows),
            buckets: buckets(max_flows),
            slot_mask: (2 * slots(max_flows) + 2).next_power_of_two() - 1,
            is_waiting: 0,
            reserved: 0,
        }
    }
}

/// Room for `max_flows` assured flows, and for a quarter as many that can be evicted.
pub const fn slots(max_flows: u32) -> u32 {
    let evictable = if max_flows < 16384 {
        4096
    } else {
        max_flows / 4
    };
    (max_flows + evictable).next_multiple_of(SLOT_BATCH)
}

/// A full table takes a quarter of the index. Then one bucket in 200,000 is full.
pub const fn buckets(max_flows: u32) -> u32 {
    slots(max_flows) / 2
}

pub const BUCKET_ENTRIES: usize = 16;

/// One cache line of the index. An entry is 0, or bits of its key's hash above
/// `2 * (slot + 1) + direction`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Bucket(pub [u32; BUCKET_ENTRIES]);

/// The elements of `flow_counts`.
pub mod counts {
    /// The assured flows.
    pub const ASSURED: u32 = 0;
    /// Not a count: the next batch of slots. It has a cache line of its own.
    pub const NEXT_BATCH: u32 = 8;
    /// The size of each of the three groups that follow. A keyed hash picks the element.
    pub const GROUP: u32 = 1 << 14;
    /// Assured flows by client.
    pub const CLIENTS: u32 = 16;
    /// Those with SNAT by server, and by client and server.
    pub const SERVERS: u32 = CLIENTS + GROUP;
    pub const PAIRS: u32 = SERVERS + GROUP;
    pub const ALL: u32 = PAIRS + GROUP;
}

/// The frame with which the agent names a flow to a program. Its length tells the family.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FlowRequest<const N: usize> {
    /// Zeros, in place of an Ethernet header.
    pub header: [u32; 4],
    pub key: FlowKey<N>,
    /// A flow that has been seen since is not removed.
    pub last_seen: Tick,
}
family_pod!(FlowRequest, |n| 8 * n + 28);

/// Where a source port that must change is drawn from first. Stateless filters admit these.
pub const HIGH_PORTS: RangeInclusive<u16> = 32768..=65535;
/// Where it is drawn from next. The default NodePort range lies between the two.
pub const LOW_PORTS: RangeInclusive<u16> = 1024..=29999;

/// Whether a client may take another source port towards a server. `held` counts its own assured
/// flows with that server, and `all` counts everyone's. One client can take four fifths of the
/// ports, the next four fifths of the rest, and so on.
#[inline(always)]
pub const fn may_take_port(held: u32, all: u32) -> bool {
    const PORTS: u32 = (*HIGH_PORTS.end() - *HIGH_PORTS.start()) as u32
        + (*LOW_PORTS.end() - *LOW_PORTS.start()) as u32
        + 2;
    held < ALWAYS_ALLOWED_PORTS || held < 4 * PORTS.saturating_sub(all)
}

pub const ALWAYS_ALLOWED_PORTS: u32 = 256;

sizes!(FlowTableHeader = 112, Bucket = 64);
