//! Two tables, while one replaces the other.

use fairlead_abi::{Direction, NextHopId};

use super::{Cursor, FlowStore, Inserted, Location};

pub struct Moving<New, Old> {
    pub new: New,
    pub old: Old,
    /// Some hooks may know only the old table, so new flows still go there.
    pub is_waiting: bool,
}

impl<New, Old> Moving<New, Old> {
    /// Moves the flow that has `cursor.key`, unless it has expired. Returns whether the old table
    /// is now without it.
    #[inline(always)]
    pub fn move_flow<const N: usize>(&self, cursor: &mut Cursor<N>) -> bool
    where
        New: FlowStore<N>,
        Old: FlowStore<N>,
    {
        if !self.old.find(cursor) {
            return true;
        }
        if !cursor.flow.is_idle(&cursor.timeouts, cursor.now) {
            // They hold for a time that depends on the slot.
            for direction in [Direction::ORIGINAL, Direction::REPLY] {
                cursor.flow.half_mut(direction).path.next_hop = NextHopId::NONE;
            }
            cursor.location = Location::OLD;
            if self.new.insert(cursor) == Inserted::Full {
                return false;
            }
        }
        if self.old.find(cursor) {
            self.old.remove(cursor);
        }
        true
    }
}

#[inline(always)]
fn mark_as_old<const N: usize>(cursor: &mut Cursor<N>, is_stored: bool) -> bool {
    if is_stored {
        cursor.location = Location::OLD;
    }
    is_stored
}

impl<const N: usize, New: FlowStore<N>, Old: FlowStore<N>> FlowStore<N> for Moving<New, Old> {
    /// A flow is inserted in the new table before it is removed from the old, so one of these
    /// three lookups finds it.
    #[inline(always)]
    fn find(&self, cursor: &mut Cursor<N>) -> bool {
        if self.new.find(cursor) {
            return true;
        }
        let is_old = self.old.find(cursor);
        mark_as_old(cursor, is_old) || self.new.find(cursor)
    }

    /// The caller has looked for both keys, in both tables.
    #[inline(always)]
    fn insert(&self, cursor: &mut Cursor<N>) -> Inserted {
        if !self.is_waiting {
            return self.new.insert(cursor);
        }
        let inserted = self.old.insert(cursor);
        mark_as_old(cursor, inserted == Inserted::Yes);
        inserted
    }

    #[inline(always)]
    fn update(&self, cursor: &mut Cursor<N>) -> bool {
        if cursor.location != Location::OLD {
            return self.new.update(cursor);
        }
        let is_updated = self.old.update(cursor);
        mark_as_old(cursor, true);
        is_updated
    }

    #[inline(always)]
    fn remove(&self, cursor: &mut Cursor<N>) {
        if cursor.location == Location::OLD {
            self.old.remove(cursor);
        } else {
            self.new.remove(cursor);
        }
    }
}
