//! The flow tables of format 1, for the migration from it.
//!
//! A flow is one hash entry for each direction: in `flows` once it is established, and otherwise
//! in `pending`. Until every hook has these programs, the earlier release's read and write the
//! same entries.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::bindings::{BPF_ANY, BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::btf_maps::{HashMap, LruHashMap};
use aya_ebpf::macros::btf_map;
use bytemuck::Zeroable;
use fairlead_abi::{
    Direction, Exit, Flow, FlowFlags, FlowKey, FlowState, Generation, IfIndex, NextHopId, Path,
    Protocol, ProtocolState, Side, StatusFlags, Tick, Tuple, V4, V6,
};
use fairlead_datapath::Tables;
use fairlead_datapath::flow_table::{Cursor, FlowStore, Inserted};

use crate::maps::{Maps, delete, look_up, update};

#[repr(C)]
struct Entry<const N: usize> {
    translated: Tuple<N>,
    device: IfIndex,
    /// The MACs and the time of a cached next hop. Zeros make the earlier release look it up.
    next_hop: [u32; 4],
    last_seen: Tick,
    generation: Generation,
    mtu: u16,
    exit: Exit,
    /// Counted from `OPENING`.
    state: u8,
    flags: u8,
    reverse_side: Side,
    reverse_exit: Exit,
    reserved: u8,
    reverse_device: IfIndex,
    /// This direction's initial sequence number, or a UDP client's epoch.
    protocol_state: u32,
}

const _: () = assert!(size_of::<Entry<V4>>() == 56 && size_of::<Entry<V6>>() == 80);

/// The other flags are those of `FlowFlags`.
const REPLY: u8 = 1;
const FINISHED: u8 = 1 << 4;
const SYNCHRONIZED: u8 = 1 << 5;

type Confirmed<const N: usize> = HashMap<FlowKey<N>, Entry<N>, 1, { BPF_F_NO_PREALLOC as usize }>;
type Pending<const N: usize> = LruHashMap<FlowKey<N>, Entry<N>, 1>;

#[btf_map(name = "v1_flows_v4")]
static FLOWS_V4: Confirmed<V4> = Confirmed::new();
#[btf_map(name = "v1_flows_v6")]
static FLOWS_V6: Confirmed<V6> = Confirmed::new();
#[btf_map(name = "v1_pending_v4")]
static PENDING_V4: Pending<V4> = Pending::new();
#[btf_map(name = "v1_pending_v6")]
static PENDING_V6: Pending<V6> = Pending::new();

#[inline(always)]
fn table<const N: usize, const CONFIRMED: bool>() -> *mut c_void {
    let map: *const c_void = match (N, CONFIRMED) {
        (V4, true) => ptr::from_ref(&FLOWS_V4).cast(),
        (V4, false) => ptr::from_ref(&PENDING_V4).cast(),
        (_, true) => ptr::from_ref(&FLOWS_V6).cast(),
        (_, false) => ptr::from_ref(&PENDING_V6).cast(),
    };
    map.cast_mut()
}

#[inline(always)]
fn get<const N: usize, const CONFIRMED: bool>(key: &FlowKey<N>) -> Option<&'static mut Entry<N>> {
    // SAFETY: the verifier checks every access. Entries are plain data, so a write from another
    // CPU can make one stale but never invalid.
    unsafe {
        look_up(table::<N, CONFIRMED>(), key)
            .cast::<Entry<N>>()
            .as_mut()
    }
}

/// An entry, and whether it is in `flows`. One that moves is inserted before it is deleted, so
/// three lookups find it.
#[inline(always)]
fn entry<const N: usize>(key: &FlowKey<N>) -> Option<(&'static mut Entry<N>, bool)> {
    let confirmed = || get::<N, true>(key).map(|entry| (entry, true));
    (confirmed().or_else(|| get::<N, false>(key).map(|entry| (entry, false)))).or_else(confirmed)
}

/// Word by word, to spare the stack.
#[inline(always)]
fn copy_reversed<const N: usize>(from: &Tuple<N>, to: &mut Tuple<N>) {
    Maps::copy(&from.source, &mut to.destination);
    Maps::copy(&from.destination, &mut to.source);
    (to.source_port, to.destination_port) = (from.destination_port, from.source_port);
}

#[inline(always)]
fn key_of<const N: usize>(flow: &Flow<N>, direction: Direction, key: &mut FlowKey<N>) {
    Maps::copy(&flow.half(direction).tuple, &mut key.tuple);
    (key.protocol, key.side) = (flow.protocol, flow.half(direction).path.side);
}

/// Takes what only this direction's entry knows.
#[inline(always)]
fn read_own<const N: usize>(entry: &Entry<N>, flow: &mut Flow<N>, direction: Direction) {
    let half = flow.half_mut(direction);
    (half.device, half.generation) = (entry.device, entry.generation);
    flow.last_seen = flow.last_seen.max(entry.last_seen);
    let flags = &mut flow.status.flags;
    *flags = flags.with(StatusFlags::fin(direction), entry.flags & FINISHED != 0);
    if flow.protocol == Protocol::UDP && direction == Direction::ORIGINAL {
        flow.protocol_state = ProtocolState(entry.protocol_state);
    } else if entry.flags & SYNCHRONIZED != 0 && !flow.status.state.is_established() {
        *flags = *flags | StatusFlags::syn(direction);
        let sequence = match direction {
            Direction::ORIGINAL => ProtocolState::hash_of_syn(entry.protocol_state),
            _ => (entry.protocol_state.wrapping_add(1) >> 16) as u16,
        };
        flow.protocol_state = flow.protocol_state.with_sequence(direction, sequence);
    }
}

/// Makes `cursor.flow` of the entry for `cursor.key` alone.
#[inline(never)]
fn read<const N: usize>(entry: &Entry<N>, is_confirmed: bool, cursor: &mut Cursor<N>) {
    let (key, flow) = (&cursor.key, &mut cursor.flow);
    cursor.direction = Direction((entry.flags & REPLY).into());
    let state = FlowState(entry.state.wrapping_add(FlowState::OPENING.0));
    let is_tcp = key.protocol == Protocol::TCP;
    flow.status.state = state;
    // This format does not follow sequence numbers.
    flow.status.flags = StatusFlags::NONE
        .with(
            StatusFlags::CLIENT_SYN | StatusFlags::SERVER_SYN,
            state.is_established() && is_tcp,
        )
        .with(StatusFlags::CONFIRMED, state.is_established())
        .with(StatusFlags::ASSURED, state.is_established() && is_confirmed);
    flow.flags = FlowFlags(entry.flags & !(REPLY | FINISHED | SYNCHRONIZED));
    (flow.protocol, flow.name) = (key.protocol, fairlead_abi::NameId::NONE);
    (flow.last_seen, flow.protocol_state) = (Tick(0), ProtocolState(0));
    let path = |side, exit| Path {
        side,
        exit,
        next_hop: NextHopId::NONE,
    };
    let this = flow.half_mut(cursor.direction);
    Maps::copy(&key.tuple, &mut this.tuple);
    this.path = path(key.side, entry.exit);
    let other = flow.half_mut(cursor.direction.opposite());
    copy_reversed(&entry.translated, &mut other.tuple);
    other.path = path(entry.reverse_side, entry.reverse_exit);
    (other.device, other.generation) = (entry.reverse_device, entry.generation);
    read_own(entry, flow, cursor.direction);
}

#[inline(always)]
fn encode<const N: usize>(flow: &Flow<N>, direction: Direction) -> Entry<N> {
    let (this, other) = (flow.half(direction), flow.half(direction.opposite()));
    let (status, sequence) = (
        flow.status,
        u32::from(flow.protocol_state.sequence(direction)),
    );
    let is_synchronized =
        status.flags.has(StatusFlags::syn(direction)) && !status.state.is_established();
    Entry {
        translated: Tuple::zeroed(),
        device: this.device,
        next_hop: [0; 4],
        last_seen: flow.last_seen,
        generation: this.generation,
        mtu: 0,
        exit: this.path.exit,
        state: status.state.0.wrapping_sub(FlowState::OPENING.0),
        flags: flow.flags.with(FlowFlags::THROUGH_POD, false).0
            | direction.index() as u8
            | (u8::from(status.flags.has(StatusFlags::fin(direction))) * FINISHED)
            | (u8::from(is_synchronized) * SYNCHRONIZED),
        reverse_side: other.path.side,
        reverse_exit: other.path.exit,
        reserved: 0,
        reverse_device: other.device,
        // Numbers that `read_own` turns back into ours, and that the earlier release accepts.
        protocol_state: match (flow.protocol, direction) {
            (Protocol::UDP, Direction::ORIGINAL) => flow.protocol_state.0,
            (_, Direction::ORIGINAL) => sequence,
            _ => (sequence << 16).wrapping_sub(1),
        },
    }
}

/// Stores one direction in the table that its state calls for, or only if it is new.
#[inline(never)]
fn write<const N: usize>(flow: &Flow<N>, direction: Direction, is_new: bool) -> bool {
    let (mut key, mut new) = (FlowKey::zeroed(), encode(flow, direction));
    Maps::barrier(&mut new);
    copy_reversed(&flow.half(direction.opposite()).tuple, &mut new.translated);
    key_of(flow, direction, &mut key);
    let (confirmed, pending) = (table::<N, true>(), table::<N, false>());
    if is_new {
        return update(pending, &key, &new, BPF_NOEXIST);
    }
    if let Some((old, _)) = entry(&key)
        && (old.state, old.flags, old.generation) == (new.state, new.flags, new.generation)
    {
        old.last_seen = new.last_seen;
    } else if flow.status.state.is_established() && update(confirmed, &key, &new, BPF_ANY) {
        delete(pending, &key);
    } else if update(pending, &key, &new, BPF_ANY) {
        delete(confirmed, &key);
    }
    true
}

#[inline(never)]
fn erase<const N: usize>(flow: &Flow<N>, direction: Direction) {
    let mut key = FlowKey::zeroed();
    key_of(flow, direction, &mut key);
    delete(table::<N, true>(), &key);
    delete(table::<N, false>(), &key);
}

/// Adds what the opposite entry knows. Returns false if a newer flow has taken its key.
#[inline(never)]
fn read_opposite<const N: usize>(cursor: &mut Cursor<N>) -> bool {
    let opposite = cursor.direction.opposite();
    let mut key = FlowKey::zeroed();
    key_of(&cursor.flow, opposite, &mut key);
    let Some((entry, _)) = entry(&key) else {
        return true;
    };
    let is_ours = cursor.flow.translates(opposite, &entry.translated)
        && entry.reverse_side == cursor.key.side;
    if is_ours {
        read_own(entry, &mut cursor.flow, opposite);
    }
    is_ours || cursor.flow.is_one_way()
}

pub struct Format1;

impl<const N: usize> FlowStore<N> for Format1 {
    #[inline(always)]
    fn find(&self, cursor: &mut Cursor<N>) -> bool {
        cursor.forget();
        // Linux 6.1 takes no key from a global function's argument.
        let key = cursor.key;
        let Some((first, is_confirmed)) = entry(&key) else {
            return false;
        };
        read(first, is_confirmed, cursor);
        // The kernel gives a deleted element to the next insert at once.
        match entry(&key) {
            None => return false,
            Some((second, is_confirmed)) if !ptr::eq(first, second) => {
                read(second, is_confirmed, cursor);
            }
            Some(_) => {}
        }
        if !read_opposite(cursor) {
            erase(&cursor.flow, cursor.direction);
            return false;
        }
        cursor.set_stored();
        true
    }

    #[inline(always)]
    fn insert(&self, cursor: &mut Cursor<N>) -> Inserted {
        let (flow, has_reply) = (&cursor.flow, !cursor.flow.is_one_way());
        if has_reply && !write(flow, Direction::REPLY, true) {
            return Inserted::Taken;
        }
        if !write(flow, Direction::ORIGINAL, true) {
            erase(flow, Direction::REPLY);
            return Inserted::Taken;
        }
        cursor.direction = Direction::ORIGINAL;
        cursor.set_stored();
        Inserted::Yes
    }

    #[inline(always)]
    fn update(&self, cursor: &mut Cursor<N>) -> bool {
        if !cursor.flow.is_one_way() {
            write(&cursor.flow, Direction::REPLY, false);
        }
        write(&cursor.flow, Direction::ORIGINAL, false)
    }

    #[inline(always)]
    fn remove(&self, cursor: &mut Cursor<N>) {
        erase(&cursor.flow, Direction::ORIGINAL);
        erase(&cursor.flow, Direction::REPLY);
        cursor.forget();
    }
}
