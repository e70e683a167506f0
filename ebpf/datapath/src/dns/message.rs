//! Parses DNS messages, as a state machine that can stop at any byte and never looks back.
//!
//! It matches the question's name, and takes each answer of the question's type whatever its
//! owner, which covers CNAME chains. So it follows no compression pointer. Addresses count only
//! once the last record has been read, so a malformed message teaches nothing.

use bytemuck::{Pod, Zeroable, must_cast_mut, must_cast_ref};
use fairlead_abi::{
    Addr, Address, Counter, DnsKey, DnsKind, DnsValue, Learned, LearnedName, MAX_TTL, NameId, Tick,
    V4, WireName,
};

use super::reader::Reader;
use crate::tables::{DNS_SETTINGS, DOMAIN_NAMES, Insert, Tables};

const HEADER_BYTES: u32 = 12;
const MAX_LABEL: u32 = 63;
const MAX_NAME: u32 = 255;
const POINTER: u32 = 0xc0;
/// A type, and the class IN.
const A: u32 = 1 << 16 | 1;
const AAAA: u32 = 28 << 16 | 1;
/// Among the header's flags: whether it is a response, the opcode and the error.
const RESULT_MASK: u32 = 0xf80f;
const SUCCESS: u32 = 0x8000;

/// One question can match so many names. The most specific come first.
const MAX_MATCHES: usize = 8;
const PAGE_RECORDS: u8 = 3;

/// What is being read, or done.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
struct Phase(u8);

impl Phase {
    const START: Self = Self(0);
    const LENGTH: Self = Self(1);
    const FLAGS: Self = Self(2);
    const COUNTS: Self = Self(3);
    const OTHER_COUNTS: Self = Self(4);
    const QUESTION: Self = Self(5);
    const QUESTION_LABEL: Self = Self(6);
    const QUESTION_TYPE: Self = Self(7);
    const MATCH: Self = Self(8);
    const RECORD: Self = Self(9);
    const OWNER: Self = Self(10);
    const OWNER_POINTER: Self = Self(11);
    const TYPE: Self = Self(12);
    const TTL: Self = Self(13);
    const DATA_LENGTH: Self = Self(14);
    const ADDRESS: Self = Self(15);
    const LEARN: Self = Self(16);
    // The bytes of these are skipped.
    const OWNER_LABEL: Self = Self(17);
    const DATA: Self = Self(18);
    const REST: Self = Self(19);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Message {
    /// Random. It tells this message's entries in the pod's table from others'.
    pub id: u32,
    /// The last four bytes.
    value: u32,
    /// The question's type and class.
    wanted: u32,
    records_left: u32,
    answers_left: u16,
    length: u16,
    offset: u16,
    /// Of the present field.
    bytes_left: u16,
    /// Where the present record starts.
    record: u16,
    /// Those in the pod's table.
    pages: u16,
    names: [NameId; MAX_MATCHES],
    matches: u8,
    /// Those in `Memory::page`.
    pending: u8,
    /// A place in the question's name, in an address, or in `names`.
    cursor: u8,
    is_wanted: u8,
    phase: Phase,
    reserved: [u8; 3],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    address: Address,
    ttl: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(8))]
struct Page {
    records: [Record; PAGE_RECORDS as usize],
    reserved: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Memory {
    page: Page,
    /// The question's name. The second one is always zero, so that any suffix is a key as it stands.
    name: [[u64; 32]; 2],
}

pub(super) const MEMORY_PARTS: usize = size_of::<Memory>() / size_of::<DnsValue>();
const PAGE_AND_NAME_PARTS: u32 =
    ((size_of::<Page>() + size_of::<WireName>()) / size_of::<DnsValue>()) as u32;

impl Message {
    #[inline(always)]
    pub fn offset(&self) -> u16 {
        self.offset
    }

    #[inline(always)]
    pub fn parts_in_use(&self) -> u32 {
        match self.phase {
            Phase::QUESTION | Phase::QUESTION_LABEL | Phase::QUESTION_TYPE => PAGE_AND_NAME_PARTS,
            phase => (Phase::RECORD.0..Phase::REST.0).contains(&phase.0).into(),
        }
    }

    #[inline(always)]
    fn skip_rest(&mut self) {
        self.phase = Phase::REST;
        self.bytes_left = self.length.saturating_sub(self.offset);
    }

    #[inline(always)]
    fn add_match(&mut self, name: NameId) {
        if name != NameId::NONE && usize::from(self.matches) < MAX_MATCHES {
            self.names[usize::from(self.matches) % MAX_MATCHES] = name;
            self.matches = self.matches.wrapping_add(1);
        }
    }

    #[inline(always)]
    fn address_words(&self) -> u8 {
        if self.wanted == A { 1 } else { 4 }
    }
}

impl Memory {
    #[inline(always)]
    fn name(&mut self) -> &mut [u8; 512] {
        must_cast_mut(&mut self.name)
    }

    #[inline(always)]
    fn record(&mut self, index: u8) -> &mut Record {
        let [first, second, third] = &mut self.page.records;
        match index {
            0 => first,
            1 => second,
            _ => third,
        }
    }
}

/// What follows a field.
enum Next {
    /// A field of this many bytes.
    Field(Phase, u32),
    /// The message may be sound, but has nothing more to teach.
    Rest,
    Malformed,
}

impl Reader {
    /// Reads one byte, skips several, or acts on a whole field. Returns whether to go on.
    #[inline(always)]
    pub(super) fn step<T: Tables>(
        &mut self,
        load: &impl Fn(u32, &mut u8) -> bool,
        tables: &mut T,
    ) -> bool {
        let (available, message) = (self.end.saturating_sub(self.offset), &self.progress.message);
        if message.bytes_left != 0 {
            return available != 0 && self.take(load, available);
        }
        if message.phase == Phase::START && available == 0 {
            return false;
        }
        let next = self.finish_field(tables, available);
        let message = &mut self.progress.message;
        match next {
            Next::Field(phase, bytes)
                if bytes <= message.length.saturating_sub(message.offset).into() =>
            {
                (message.phase, message.bytes_left) = (phase, bytes as u16);
            }
            Next::Rest => message.skip_rest(),
            _ => {
                message.skip_rest();
                tables.count(Counter::DnsMalformed);
            }
        }
        true
    }

    #[inline(always)]
    fn take(&mut self, load: &impl Fn(u32, &mut u8) -> bool, available: u32) -> bool {
        let (message, mut taken) = (&mut self.progress.message, 1);
        if message.phase.0 >= Phase::OWNER_LABEL.0 {
            taken = available.min(message.bytes_left.into());
        } else {
            let mut byte = 0_u8;
            if !load(self.offset, &mut byte) {
                return false;
            }
            message.value = message.value << 8 | u32::from(byte);
            if message.phase == Phase::QUESTION_LABEL {
                self.memory.name()[usize::from(message.cursor)] = byte.to_ascii_lowercase();
                message.cursor = message.cursor.wrapping_add(1);
            }
        }
        self.offset = self.offset.wrapping_add(taken);
        message.offset = message.offset.wrapping_add(taken as u16);
        message.bytes_left = message.bytes_left.wrapping_sub(taken as u16);
        true
    }

    #[inline(always)]
    fn finish_field<T: Tables>(&mut self, tables: &mut T, available: u32) -> Next {
        let is_stream = self.is_stream();
        let message = &mut self.progress.message;
        let value = message.value;
        let (byte, low, high) = (value & 0xff, value & 0xffff, value >> 16);
        match message.phase {
            Phase::START => {
                *message = Message::zeroed();
                message.id = tables.random();
                if is_stream {
                    message.length = 2;
                    return Next::Field(Phase::LENGTH, 2);
                }
                // The last datagram of a GSO packet may be shorter.
                let is_cut = self.payload == super::Payload::WHOLE;
                let most = if is_cut { available } else { u32::MAX };
                message.length = self.datagram_bytes.min(most).max(1) as u16;
                Next::Field(Phase::FLAGS, 4)
            }
            Phase::LENGTH => {
                (message.length, message.offset) = (low as u16, 0);
                Next::Field(Phase::FLAGS, 4)
            }
            Phase::FLAGS if low & RESULT_MASK == SUCCESS => Next::Field(Phase::COUNTS, 4),
            Phase::COUNTS if high == 1 && low != 0 => {
                message.answers_left = low as u16;
                Next::Field(Phase::OTHER_COUNTS, 4)
            }
            Phase::OTHER_COUNTS => {
                message.records_left = u32::from(message.answers_left) + high + low;
                self.memory.name[0] = [0; 32];
                Next::Field(Phase::QUESTION, 1)
            }
            Phase::QUESTION if byte == 0 => Next::Field(Phase::QUESTION_TYPE, 4),
            Phase::QUESTION => {
                // With this label's length byte, and the final one.
                if byte > MAX_LABEL || u32::from(message.cursor) + byte + 2 > MAX_NAME {
                    return Next::Malformed;
                }
                self.memory.name()[usize::from(message.cursor)] = byte as u8;
                message.cursor = message.cursor.wrapping_add(1);
                Next::Field(Phase::QUESTION_LABEL, byte)
            }
            Phase::QUESTION_LABEL => Next::Field(Phase::QUESTION, 1),
            Phase::QUESTION_TYPE if value == A || value == AAAA => {
                (message.wanted, message.cursor) = (value, 0);
                Next::Field(Phase::MATCH, 0)
            }
            Phase::MATCH => self.match_suffix(tables),
            Phase::RECORD | Phase::DATA if message.records_left == 0 => {
                if message.pending != 0 || message.pages != 0 {
                    tables.count(Counter::DnsLearned);
                }
                message.cursor = 0;
                Next::Field(Phase::LEARN, 0)
            }
            Phase::RECORD | Phase::DATA => {
                message.records_left = message.records_left.wrapping_sub(1);
                message.record = message.offset;
                Next::Field(Phase::OWNER, 1)
            }
            Phase::OWNER if u32::from(message.offset.wrapping_sub(message.record)) > MAX_NAME => {
                Next::Malformed
            }
            Phase::OWNER => match byte {
                0 => Next::Field(Phase::TYPE, 4),
                1..=MAX_LABEL => Next::Field(Phase::OWNER_LABEL, byte),
                POINTER.. => Next::Field(Phase::OWNER_POINTER, 1),
                _ => Next::Malformed,
            },
            Phase::OWNER_LABEL => Next::Field(Phase::OWNER, 1),
            // Any other pointer could be part of a loop.
            Phase::OWNER_POINTER => match low & 0x3fff {
                to if to >= HEADER_BYTES && to < message.record.into() => {
                    Next::Field(Phase::TYPE, 4)
                }
                _ => Next::Malformed,
            },
            Phase::TYPE => {
                message.is_wanted = u8::from(message.answers_left != 0 && value == message.wanted);
                message.answers_left = message.answers_left.saturating_sub(1);
                Next::Field(Phase::TTL, 4)
            }
            Phase::TTL => {
                // RFC 2181 takes a TTL with the top bit for 0.
                let ttl = if value >> 31 == 0 { value } else { 0 };
                self.memory.record(message.pending).ttl = ttl.min(MAX_TTL);
                Next::Field(Phase::DATA_LENGTH, 2)
            }
            Phase::DATA_LENGTH if message.is_wanted == 0 => Next::Field(Phase::DATA, low),
            Phase::DATA_LENGTH if low != 4 * u32::from(message.address_words()) => Next::Malformed,
            Phase::DATA_LENGTH => {
                self.memory.record(message.pending).address = Addr::<V4>::UNSPECIFIED.widen();
                message.cursor = 4 - message.address_words();
                Next::Field(Phase::ADDRESS, 4)
            }
            Phase::ADDRESS => self.add_word(tables),
            Phase::LEARN => self.learn(tables),
            Phase::REST => Next::Field(Phase::START, 0),
            _ => Next::Rest,
        }
    }

    /// Looks up the question's name from the label at `cursor` on.
    #[inline(always)]
    fn match_suffix<T: Tables>(&mut self, tables: &mut T) -> Next {
        let message = &mut self.progress.message;
        let suffix = self.memory.name()[usize::from(message.cursor)..].first_chunk::<256>();
        let Some(suffix) = suffix.filter(|suffix| suffix[0] != 0) else {
            return match message.matches {
                0 => Next::Rest,
                _ => Next::Field(Phase::RECORD, 0),
            };
        };
        if let Some(ids) = tables.get(DOMAIN_NAMES, must_cast_ref::<_, WireName>(suffix)) {
            message.add_match(match message.cursor {
                0 => ids.exact,
                _ => ids.wildcard,
            });
        }
        message.cursor = message.cursor.wrapping_add(suffix[0]).wrapping_add(1);
        Next::Field(Phase::MATCH, 0)
    }

    #[inline(always)]
    fn add_word<T: Tables>(&mut self, tables: &mut T) -> Next {
        let message = &mut self.progress.message;
        let address = &mut self.memory.record(message.pending).address;
        address.0[usize::from(message.cursor) % 4] = message.value.to_be();
        message.cursor = message.cursor.wrapping_add(1);
        if message.cursor < 4 {
            return Next::Field(Phase::ADDRESS, 4);
        }
        message.pending = message.pending.wrapping_add(1);
        if message.pending >= PAGE_RECORDS && message.records_left != 0 {
            let index = message.pages;
            (message.pages, message.pending) = (index.wrapping_add(1), 0);
            self.set_other_key(DnsKind::PENDING, index, 0);
            let page = must_cast_ref(&self.memory.page);
            tables.insert_dns(&self.pod, &self.other_key, page, Insert::OrReplace);
        }
        Next::Field(Phase::RECORD, 0)
    }

    /// Gives the last pending address one of its names, or fetches the page before.
    #[inline(always)]
    fn learn<T: Tables>(&mut self, tables: &mut T) -> Next {
        let message = &mut self.progress.message;
        if message.cursor >= message.matches {
            (message.cursor, message.pending) = (0, message.pending.wrapping_sub(1));
        }
        if message.pending != 0 {
            if self.add_name(tables) {
                let cursor = &mut self.progress.message.cursor;
                *cursor = cursor.wrapping_add(1);
            }
            return Next::Field(Phase::LEARN, 0);
        }
        let Some(index) = message.pages.checked_sub(1) else {
            return Next::Rest;
        };
        message.pages = index;
        self.set_other_key(DnsKind::PENDING, index, 0);
        if let Some(page) = tables.get_dns(&self.pod, &self.other_key) {
            T::copy(page, must_cast_mut(&mut self.memory.page));
            self.progress.message.pending = PAGE_RECORDS;
            tables.remove_dns(&self.pod, &self.other_key);
        }
        Next::Field(Phase::LEARN, 0)
    }

    /// Returns false if another CPU got in between.
    #[inline(never)]
    fn add_name<T: Tables>(&mut self, tables: &mut T) -> bool {
        let message = &self.progress.message;
        let name = message.names[usize::from(message.cursor) % MAX_MATCHES];
        let record = self.memory.record(message.pending.wrapping_sub(1));
        self.other_key = DnsKey::of(record.address);
        let grace = tables.get(DNS_SETTINGS, &0).map_or(0, |it| it.grace);
        // One more, since this second may be nearly over.
        let seconds = record.ttl.wrapping_add(grace).wrapping_add(1);
        let new = LearnedName::new(name, Tick(self.now.0.wrapping_add(seconds)));
        let Some(stored) = tables.get_dns(&self.pod, &self.other_key) else {
            return !tables.insert_dns(&self.pod, &self.other_key, &self.empty, Insert::IfAbsent)
                && tables.get_dns(&self.pod, &self.other_key).is_none();
        };
        // The name's own slot, or else the one that expires first, but for those of this record.
        let expiry = |slot: LearnedName| {
            if slot.until() == new.until() {
                u32::MAX
            } else {
                slot.until().0
            }
        };
        let slots = &mut must_cast_mut::<_, Learned>(stored).0;
        let (mut best, mut old) = (0, slots[0]);
        for (index, &slot) in slots.iter().enumerate().skip(1) {
            if old.name() != name && (slot.name() == name || expiry(slot) < expiry(old)) {
                (best, old) = (index, slot);
            }
        }
        (old.name() == name && old.until() >= new.until())
            || T::compare_exchange(&mut slots[best % Learned::SLOTS].0, old.0, new.0)
    }
}
