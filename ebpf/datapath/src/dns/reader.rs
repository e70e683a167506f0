//! Feeds the parser one packet, and keeps its state until the next of the same stream or datagram.
//!
//! A segment is never taken for the start of a message. A pod can steer where segments begin, and a
//! TXT record can hold a forged answer.

use bytemuck::{Pod, Zeroable, must_cast_mut, must_cast_ref};
use fairlead_abi::{Counter, DnsKey, DnsKind, DnsValue, IfIndex, Tick};

use super::message::{MEMORY_PARTS, Memory, Message};
use crate::tables::{Insert, Tables};

/// A lost segment is sent again long before this. After it, the rest is delivered unread.
const GAP_SECONDS: u32 = 5;
/// More than the largest packet can need.
const MAX_STEPS: u32 = 1 << 22;

/// Which part of a stream or a datagram a packet holds.
#[derive(Clone, Copy, PartialEq, Eq, Zeroable)]
#[repr(transparent)]
pub(crate) struct Payload(u32);

impl Payload {
    /// One datagram, or several that GSO has joined.
    pub const WHOLE: Self = Self(0);
    pub const FIRST: Self = Self(1);
    pub const NEXT: Self = Self(2);
    pub const LAST: Self = Self(3);
    /// Nothing more can be read.
    pub const ABORT: Self = Self(4);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(8))]
pub(super) struct Progress {
    /// The sequence numbers, or the offsets in the datagram, of the first byte and of the next.
    first: u32,
    next: u32,
    /// When a segment first came early, or 0.
    gap_since: Tick,
    pub message: Message,
}

/// The input of [`read`], and its working memory.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Reader {
    /// Which of its CPU's `Scratch` values this is in. It outlives the packet.
    pub scratch: u32,
    /// The unread bytes of the frame.
    pub offset: u32,
    pub end: u32,
    pub(crate) pod: IfIndex,
    pub(crate) now: Tick,
    /// That of the progress, in the pod's table.
    pub(crate) key: DnsKey,
    pub(crate) payload: Payload,
    /// The sequence number or the datagram's offset at `offset`.
    pub(crate) position: u32,
    pub(crate) datagram_bytes: u32,
    pub(super) other_key: DnsKey,
    pub(super) progress: Progress,
    pub(super) memory: Memory,
    /// Always zero.
    pub(super) empty: DnsValue,
}

/// `load` reads the frame's byte at an offset. Returns whether to deliver the packet.
#[inline(always)]
pub fn read<T: Tables>(
    load: impl Fn(u32, &mut u8) -> bool,
    tables: &mut T,
    reader: &mut Reader,
) -> bool {
    if reader.payload == Payload::ABORT {
        tables.remove_dns(&reader.pod, &reader.key);
        return true;
    }
    let bytes = reader.end.saturating_sub(reader.offset);
    if !reader.find_progress(tables) {
        if bytes != 0 {
            tables.count(Counter::DnsUnread);
        }
        return true;
    }
    let seen = reader.progress.next.wrapping_sub(reader.position);
    if seen.cast_signed() < 0 {
        return bytes == 0 || !reader.waits_for_gap(tables);
    }
    // With SYN cookies a client can get several SYN-ACKs, and complete another than the last.
    if bytes != 0 && seen > reader.progress.next.wrapping_sub(reader.progress.first) {
        tables.remove_dns(&reader.pod, &reader.key);
        tables.count(Counter::DnsUnread);
        return true;
    }
    if seen >= bytes && reader.payload == Payload::NEXT {
        return true;
    }
    if seen < bytes {
        reader.offset = reader.offset.wrapping_add(seen);
        reader.progress.next = reader.position.wrapping_add(bytes);
        reader.progress.gap_since = Tick(0);
        reader.copy_memory::<T, false>(tables);
        tables.repeat(MAX_STEPS, |tables, _| reader.step(&load, tables));
    }
    T::barrier(reader);
    match reader.payload {
        Payload::WHOLE => {}
        Payload::LAST => tables.remove_dns(&reader.pod, &reader.key),
        _ => {
            // First, so that whoever finds the progress finds these too.
            if seen < bytes {
                reader.copy_memory::<T, true>(tables);
            }
            reader.save_progress(tables);
        }
    }
    true
}

impl Reader {
    #[inline(always)]
    pub(super) fn is_stream(&self) -> bool {
        self.key.kind == DnsKind::STREAM
    }

    #[inline(never)]
    fn find_progress<T: Tables>(&mut self, tables: &mut T) -> bool {
        let is_found = self.payload != Payload::WHOLE
            && (tables.get_dns(&self.pod, &self.key))
                .map(|stored| T::copy(stored, must_cast_mut(&mut self.progress)))
                .is_some();
        if !matches!(self.payload, Payload::WHOLE | Payload::FIRST) {
            return is_found;
        }
        let repeats_syn = is_found && self.is_stream() && self.progress.first == self.position;
        if !repeats_syn {
            self.progress = Progress::zeroed();
            (self.progress.first, self.progress.next) = (self.position, self.position);
        }
        true
    }

    #[inline(always)]
    fn save_progress<T: Tables>(&self, tables: &mut T) {
        let value = must_cast_ref(&self.progress);
        tables.insert_dns(&self.pod, &self.key, value, Insert::OrReplace);
    }

    /// TCP sends a dropped segment again. Nobody would a fragment.
    #[inline(always)]
    fn waits_for_gap<T: Tables>(&mut self, tables: &mut T) -> bool {
        // In place, since another CPU may be saving the progress over the segment that is missing.
        if let Some(stored) = tables
            .get_dns(&self.pod, &self.key)
            .filter(|_| self.is_stream())
        {
            let since = &mut must_cast_mut::<_, Progress>(stored).gap_since;
            if since.0 == 0 {
                *since = self.now;
            }
            if self.now.since(*since) <= GAP_SECONDS {
                return true;
            }
        }
        tables.remove_dns(&self.pod, &self.key);
        tables.count(Counter::DnsUnread);
        false
    }

    /// Saves or restores what an unfinished message needs. The keys include the place in the
    /// message, so a late copy of a packet overwrites nothing that a later one has saved.
    #[inline(always)]
    fn copy_memory<T: Tables, const SAVES: bool>(&mut self, tables: &mut T) {
        tables.repeat(self.progress.message.parts_in_use(), |tables, part| {
            let at = self.progress.message.offset();
            self.set_other_key(DnsKind::SAVED, at, part as u8);
            let parts: &mut [DnsValue; MEMORY_PARTS] = must_cast_mut(&mut self.memory);
            let memory = &mut parts[part as usize % 8];
            if SAVES {
                return tables.insert_dns(&self.pod, &self.other_key, memory, Insert::OrReplace);
            }
            let Some(saved) = tables.get_dns(&self.pod, &self.other_key) else {
                // Another CPU is reading a copy of this packet, and will save the progress.
                (self.offset, self.payload) = (self.end, Payload::WHOLE);
                tables.count(Counter::DnsUnread);
                return false;
            };
            T::copy(saved, memory);
            tables.remove_dns(&self.pod, &self.other_key);
            true
        });
    }

    #[inline(always)]
    pub(super) fn set_other_key(&mut self, kind: DnsKind, index: u16, part: u8) {
        self.other_key = DnsKey {
            id: self.progress.message.id,
            index,
            part,
            kind,
            ..DnsKey::zeroed()
        };
    }
}
