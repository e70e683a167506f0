//! The flow table, which every CPU reads and writes without a lock.
//!
//! A flow stays in its slot for life, and the index has an entry for each of its directions. Its
//! addresses never change. A slot's status word says who may do what:
//!
//! - A CPU takes a slot by setting `INSERTING` or `REMOVING` with compare-and-swap. Until it sets
//!   another state, only it changes the slot's addresses or its index entries.
//! - Removal changes the version. A reader loads the status before and after the other words, and
//!   so never acts on half of one flow and half of another.

mod counts;
mod eviction;
pub(crate) mod index;
mod moving;
pub(crate) mod slot;

use bytemuck::{Zeroable, cast};
use fairlead_abi::{
    Direction, Flow, FlowKey, FlowState, FlowStatus, FlowTableHeader, NextHopId, ProtocolState,
    StatusFlags, Tick, Timeouts,
};

use self::index::{Bucket, Link};
pub use self::moving::Moving;
use crate::words::Words;

/// The arrays of one table.
pub trait FlowArrays {
    type Words: Words;

    fn header(&self) -> Option<&FlowTableHeader>;
    fn slot(&self, slot: u32) -> Option<Self::Words>;
    fn bucket(&self, bucket: u32) -> Option<Self::Words>;
    fn count(&self, index: u32) -> Option<Self::Words>;
    fn random(&self) -> u32;
    /// As [`Tables::repeat`](crate::Tables::repeat).
    fn repeat(&self, times: u32, step: impl FnMut(&Self, u32) -> bool);
}

/// Where flows are kept: in one table, or in two while one replaces the other.
pub trait FlowStore<const N: usize> {
    /// Copies the flow that has `cursor.key` in either direction.
    fn find(&self, cursor: &mut Cursor<N>) -> bool;
    /// Adds `cursor.flow`, unless another flow has one of its keys.
    fn insert(&self, cursor: &mut Cursor<N>) -> Inserted;
    /// Writes back what can change in a flow that was found, for `cursor.direction`. It fails if
    /// another CPU has changed the flow's state since. The flow may be refused `ASSURED`.
    fn update(&self, cursor: &mut Cursor<N>) -> bool;
    fn remove(&self, cursor: &mut Cursor<N>);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Inserted {
    Yes,
    /// Another flow has one of its keys, or another CPU is inserting such a flow.
    Taken,
    /// Its client has its share of the source ports towards this server.
    OverShare,
    Full,
}

/// Which table has a cursor's flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable)]
#[repr(transparent)]
struct Location(u32);

impl Location {
    const NONE: Self = Self(0);
    const CURRENT: Self = Self(1);
    /// The one that is being replaced.
    const OLD: Self = Self(2);
}

/// The arguments and results of an operation, and its working memory.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Cursor<const N: usize> {
    pub key: FlowKey<N>,
    pub flow: Flow<N>,
    /// The one that has `key`.
    pub direction: Direction,
    location: Location,
    pub slot: u32,
    /// What the table had when the flow was found.
    pub stored_status: FlowStatus,
    pub stored_protocol_state: ProtocolState,
    /// `insert` and `update` need these, to tell which other flows have expired.
    pub now: Tick,
    pub timeouts: Timeouts,
    search: eviction::Search,
    /// Another flow, that is being compared or evicted.
    other: Flow<N>,
}

impl<const N: usize> Cursor<N> {
    #[inline(always)]
    pub fn is_stored(&self) -> bool {
        self.location != Location::NONE
    }

    /// Notes that no table has `flow`.
    #[inline(always)]
    pub fn forget(&mut self) {
        self.location = Location::NONE;
    }

    /// Notes that the table now has `flow`.
    #[inline(always)]
    pub fn set_stored(&mut self) {
        self.location = Location::CURRENT;
        self.stored_status = self.flow.status;
        self.stored_protocol_state = self.flow.protocol_state;
    }
}

pub struct FlowTable<A>(pub A);

impl<const N: usize, A: FlowArrays> FlowStore<N> for FlowTable<A> {
    #[inline(always)]
    fn find(&self, cursor: &mut Cursor<N>) -> bool {
        cursor.forget();
        let Some(bucket) = Bucket::of_key(&self.0, &cursor.key) else {
            return false;
        };
        bucket.links().any(|link| {
            let is_match = slot::read(&self.0, link.slot(), &mut cursor.flow)
                && cursor.flow.status.state.is_live()
                && cursor.flow.has_key(link.direction(), &cursor.key);
            if is_match {
                (cursor.slot, cursor.direction) = (link.slot(), link.direction());
                cursor.set_stored();
            }
            is_match
        })
    }

    #[inline(always)]
    fn insert(&self, cursor: &mut Cursor<N>) -> Inserted {
        let arrays = &self.0;
        // A flow from the old table has its port already.
        if cursor.location != Location::OLD && !counts::may_take_port(arrays, &cursor.flow) {
            return Inserted::OverShare;
        }
        if !eviction::take_slot(arrays, cursor) {
            return Inserted::Full;
        }
        let Some(words) = arrays.slot(cursor.slot) else {
            return Inserted::Full;
        };
        slot::write(&words, &cursor.flow);
        let mut linked = Inserted::Yes;
        if !cursor.flow.is_one_way() {
            linked = link(arrays, cursor, Direction::REPLY);
        }
        if linked == Inserted::Yes {
            linked = link(arrays, cursor, Direction::ORIGINAL);
        }
        let taken: FlowStatus = cast(words.load(slot::STATUS));
        if linked != Inserted::Yes {
            eviction::remove(arrays, &mut cursor.other, cursor.slot, taken);
            return linked;
        }
        if cursor.flow.is_assured() {
            counts::add(arrays, &cursor.flow, 1);
        }
        cursor.flow.status.version = taken.version;
        words.compare_exchange(slot::STATUS, cast(taken), cast(cursor.flow.status));
        cursor.direction = Direction::ORIGINAL;
        cursor.set_stored();
        Inserted::Yes
    }

    #[inline(always)]
    fn update(&self, cursor: &mut Cursor<N>) -> bool {
        let (arrays, before) = (&self.0, cursor.stored_status);
        let was_assured = before.flags.has(StatusFlags::ASSURED);
        if cursor.flow.is_assured() && !was_assured && !counts::make_room(arrays, cursor) {
            let flags = &mut cursor.flow.status.flags;
            *flags = flags.with(StatusFlags::ASSURED, false);
        }
        let (Some(words), flow) = (arrays.slot(cursor.slot), &cursor.flow) else {
            return false;
        };
        if words.load(slot::STATUS) != cast::<_, u32>(before) {
            return false;
        }
        if flow.status != before {
            if !words.compare_exchange(slot::STATUS, cast(before), cast(flow.status)) {
                return false;
            }
            if flow.is_assured() != was_assured {
                counts::add(arrays, flow, if was_assured { -1 } else { 1 });
            }
        }

        let (old, new) = (cursor.stored_protocol_state.0, flow.protocol_state.0);
        let is_written = old == new || words.compare_exchange(slot::PROTOCOL_STATE, old, new);
        let (direction, last_seen) = (cursor.direction, Tick(words.load(slot::LAST_SEEN)));
        if !slot::keeps_next_hops(cursor.slot, last_seen, flow.last_seen) {
            slot::set_next_hop::<N>(&words, direction.opposite(), NextHopId::NONE);
        }
        slot::set_next_hop::<N>(&words, direction, flow.half(direction).path.next_hop);
        slot::set_generation::<N>(&words, direction, flow.half(direction).generation);
        slot::set_name(&words, flow);
        if last_seen != flow.last_seen {
            words.store(slot::LAST_SEEN, flow.last_seen.0);
        }
        let is_intact = slot::undo_if_reused::<N>(&words, direction, before);
        cursor.set_stored();
        is_written && is_intact
    }

    #[inline(always)]
    fn remove(&self, cursor: &mut Cursor<N>) {
        /// A flow's state changes only a few times in its life.
        const TRIES: u32 = 8;
        cursor.forget();
        self.0.repeat(TRIES, |arrays, _| {
            let Some(words) = arrays.slot(cursor.slot) else {
                return false;
            };
            let status: FlowStatus = cast(words.load(slot::STATUS));
            status.version == cursor.stored_status.version
                && status.state.is_live()
                && !eviction::remove(arrays, &mut cursor.other, cursor.slot, status)
        });
    }
}

/// Adds the index entry for one direction, and only then looks for a flow with the same key. So of
/// two CPUs that insert one key at once, at least one sees the other.
#[inline(always)]
fn link<const N: usize, A: FlowArrays>(
    arrays: &A,
    cursor: &mut Cursor<N>,
    direction: Direction,
) -> Inserted {
    let own = Link::new(cursor.slot, direction);
    let Some(bucket) = Bucket::of_flow(arrays, &cursor.flow, direction) else {
        return Inserted::Full;
    };
    if !bucket.add(own) && !eviction::add_to_full_bucket(arrays, cursor, direction) {
        return Inserted::Full;
    }
    if (bucket.links()).any(|link| link != own && has_same_key(arrays, cursor, direction, link)) {
        return Inserted::Taken;
    }
    Inserted::Yes
}

#[inline(never)]
fn has_same_key<const N: usize, A: FlowArrays>(
    arrays: &A,
    cursor: &mut Cursor<N>,
    direction: Direction,
    link: Link,
) -> bool {
    let other = &mut cursor.other;
    slot::read(arrays, link.slot(), other)
        && !matches!(other.status.state, FlowState::FREE | FlowState::REMOVING)
        && other.protocol == cursor.flow.protocol
        && other
            .half(link.direction())
            .has_same_key(cursor.flow.half(direction))
}
