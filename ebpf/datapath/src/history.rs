//! Counts new connections and drops for the agent's history.
//!
//! Connections with an end outside the cluster have a map of their own, so that no number of
//! outside addresses takes the room of the cluster's.

use bytemuck::Zeroable;
use fairlead_abi::{
    Addr, Address, Counter, DropReason, Event, HistoryCount, HistoryEpoch, HistoryKey, NameId,
    PodKey, RangeFlags, RangeKey, Side, Tick, V4,
};

use crate::addresses::{self, IN_CLUSTER};
use crate::tables::{HISTORY, HISTORY_EPOCH, Insert, OUTSIDE_HISTORY, PODS, Table, Tables};

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct History {
    key: HistoryKey,
    /// Always zero.
    empty: HistoryCount,
    range: RangeKey,
    pod: PodKey,
    client_port: u16,
    name: NameId,
    now: Tick,
}

impl History {
    #[inline(always)]
    pub fn count<T: Tables>(&mut self, tables: &mut T, event: &Event, now: Tick) {
        let epoch = (tables.get(HISTORY_EPOCH, &0)).map_or(HistoryEpoch::OFF, |it| *it);
        if epoch == HistoryEpoch::OFF || !self.describe(event) {
            return;
        }
        (self.key.epoch, self.now) = (epoch.in_key(), now);
        (self.client_port, self.name) = (event.arrived.source_port.number(), event.egress.name);
        let reason = event.drop_reason;
        let has_no_sender =
            reason == DropReason::ForgedSource as u8 || reason == DropReason::NotUnicast as u8;
        if event.side == Side::POD && has_no_sender {
            self.blame_device(tables, event);
        }
        if !self.add(tables, HISTORY) && !self.add(tables, OUTSIDE_HISTORY) {
            self.insert(tables);
        }
    }

    #[inline(never)]
    fn describe(&mut self, event: &Event) -> bool {
        self.key.describe(event)
    }

    /// A forged source would name another pod.
    #[inline(always)]
    fn blame_device<T: Tables>(&mut self, tables: &mut T, event: &Event) {
        for is_ipv4 in [false, true] {
            self.pod = PodKey::new(event.device, is_ipv4);
            if let Some(address) = tables.get(PODS, &self.pod) {
                self.key.client = *address;
            }
        }
    }

    #[inline(never)]
    fn insert<T: Tables>(&mut self, tables: &mut T) {
        let server = addresses::range_flags(tables, &mut self.range, &self.key.server);
        if self.key.is_nodes_own() && !server.has(RangeFlags::PODS) {
            return;
        }
        let client = addresses::range_flags(tables, &mut self.range, &self.key.client);
        let is_outside = |range: RangeFlags| !range.has(IN_CLUSTER | RangeFlags::SERVICES);
        if is_outside(client) || is_outside(server) {
            tables.insert(OUTSIDE_HISTORY, &self.key, &self.empty, Insert::IfAbsent);
            if self.add(tables, OUTSIDE_HISTORY) {
                return;
            }
            // The count is kept, under one address that stands for all the others.
            if is_outside(client) {
                forget(&mut self.key.client);
            }
            if is_outside(server) {
                forget(&mut self.key.server);
                self.name = NameId::NONE;
            }
        }
        tables.insert(HISTORY, &self.key, &self.empty, Insert::IfAbsent);
        if !self.add(tables, HISTORY) {
            tables.count(Counter::HistoryLost);
        }
    }

    /// Returns whether the map has the key.
    #[inline(always)]
    fn add<T: Tables>(&self, tables: &mut T, table: Table<HistoryKey, HistoryCount>) -> bool {
        let Some(count) = tables.get(table, &self.key) else {
            return false;
        };
        if self.key.drop_reason == 0 || count.packets == 0 || count.last_port != self.client_port {
            T::increment(&mut count.connections);
        }
        if self.key.drop_reason != 0 {
            T::increment(&mut count.packets);
        }
        (count.last_seen, count.last_port, count.name) = (self.now, self.client_port, self.name);
        true
    }
}

/// Leaves the unspecified address of its family.
#[inline(always)]
fn forget(address: &mut Address) {
    let is_ipv4 = address.is_ipv4();
    *address = Address::UNSPECIFIED;
    if is_ipv4 {
        *address = Addr::<V4>::UNSPECIFIED.widen();
    }
}
