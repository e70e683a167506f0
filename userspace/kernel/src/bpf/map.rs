//! Maps, as bytes.

use std::num::NonZero;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::{fmt, io};

use fairlead_abi::maps::{Kind, Spec};
use fairlead_abi::{DnsKey, DnsValue};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use super::syscall::{Command, address, address_mut, bpf, info, number, open_pin};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// An `enum bpf_map_type`. A pin may hold one that [`Kind`] lacks.
    kind: u32,
    key_size: usize,
    value_size: usize,
}

impl Layout {
    /// An array of maps.
    pub const OUTER: Self = Self {
        kind: 12,
        key_size: 4,
        value_size: 4,
    };

    pub const DNS_TABLE: Self = Self {
        kind: Kind::LruHash.number(),
        key_size: size_of::<DnsKey>(),
        value_size: size_of::<DnsValue>(),
    };

    pub fn with_sizes(self, key_size: usize, value_size: usize) -> Self {
        Self {
            key_size,
            value_size,
            ..self
        }
    }

    pub fn of(spec: &Spec) -> Self {
        Self {
            kind: spec.kind.number(),
            key_size: spec.key_bytes,
            value_size: spec.value_bytes,
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, key, value) = (self.kind, self.key_size, self.value_size);
        write!(
            f,
            "type {kind} with {key}-byte keys and {value}-byte values"
        )
    }
}

#[repr(C)]
struct ElementAttributes {
    fd: u32,
    padding: u32,
    key: u64,
    value: u64,
    flags: u64,
}

#[derive(Default)]
#[repr(C)]
struct BatchAttributes {
    from: u64,
    next: u64,
    keys: u64,
    values: u64,
    count: u32,
    fd: u32,
    element_flags: u64,
    flags: u64,
}

/// Where a batched read stands: a bucket, an index or a key, as the kind of map likes.
#[derive(Default)]
pub struct Cursor(Option<Vec<u8>>);

/// A map, with the sizes that the kernel will copy for it.
#[derive(Debug)]
pub struct Map {
    fd: OwnedFd,
    id: u32,
    layout: Layout,
    capacity: u32,
    /// The bytes of one value in user space, or none for a kind that is not known here.
    value_bytes: Option<usize>,
    flags: u32,
}

const NO_PREALLOCATION: u32 = 1;
const MAPPABLE: u32 = 1 << 10;

impl Map {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::new(open_pin(path)?)
    }

    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let [kind, id, key_size, value_size, capacity, flags] = info(fd.as_fd())?;
        let layout = Layout {
            kind,
            key_size: key_size as usize,
            value_size: value_size as usize,
        };
        let value_bytes = if kind == Kind::PerCpuArray.number() {
            let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
            Some(layout.value_size.next_multiple_of(8) * cpus)
        } else {
            let plain = [
                Kind::Hash,
                Kind::Array,
                Kind::LruHash,
                Kind::LpmTrie,
                Kind::HashOfMaps,
            ];
            (plain.iter().any(|&it| it.number() == kind)).then_some(layout.value_size)
        };
        Ok(Self {
            fd,
            id,
            layout,
            capacity,
            value_bytes,
            flags,
        })
    }

    pub fn with_id(id: u32) -> io::Result<Self> {
        // SAFETY: there is no address, and the call returns a descriptor that nothing else owns.
        Self::new(unsafe { OwnedFd::from_raw_fd(bpf(Command::MapWithId, &mut [id, 0, 0])?) })
    }

    /// For any kind of hash. One of maps holds maps like `inner`.
    pub fn create(
        name: &str,
        layout: Layout,
        capacity: u32,
        inner: Option<&Self>,
    ) -> io::Result<Self> {
        #[repr(C)]
        struct Attributes {
            /// The kind, both sizes, the capacity, the flags, an inner map and a NUMA node.
            numbers: [u32; 7],
            name: [u8; 16],
        }
        let [key, value] = [layout.key_size, layout.value_size].map(|size| size as u32);
        let flags = if layout.kind == Kind::LruHash.number() {
            0
        } else {
            NO_PREALLOCATION
        };
        let inner = inner.map_or(0, |map| number(map.as_fd()));
        let mut attributes = Attributes {
            numbers: [layout.kind, key, value, capacity, flags, inner, 0],
            name: [0; 16],
        };
        (attributes.name[..15].iter_mut().zip(name.bytes())).for_each(|(to, byte)| *to = byte);
        // SAFETY: there is no address, and the call returns a descriptor that nothing else owns.
        Self::new(unsafe { OwnedFd::from_raw_fd(bpf(Command::CreateMap, &mut attributes)?) })
    }

    /// `path` names the map in the error.
    pub fn check_layout(&self, expected: Layout, path: &Path) -> Result<()> {
        if self.layout == expected {
            return Ok(());
        }
        Err(Error::Damaged {
            path: path.to_owned(),
            fault: format!("it has {}, not {expected}", self.layout),
        })
    }

    pub fn key_bytes(&self) -> usize {
        self.layout.key_size
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    pub fn value_bytes(&self) -> usize {
        self.value_bytes.unwrap_or(0)
    }

    /// How many entries the buffers hold, if both hold the same whole number.
    fn entries_in(&self, keys: &[u8], values: &[u8]) -> io::Result<u32> {
        let count = keys.len().checked_div(self.layout.key_size).unwrap_or(0);
        let fits = keys.len() == count * self.layout.key_size
            && self.value_bytes.map(|bytes| count * bytes) == Some(values.len());
        match u32::try_from(count) {
            Ok(count @ 1..) if fits => Ok(count),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    fn element(&self, key: &[u8], value: u64) -> ElementAttributes {
        ElementAttributes {
            fd: number(self.fd.as_fd()),
            padding: 0,
            key: address(key),
            value,
            flags: 0,
        }
    }

    pub fn lookup(&self, key: &[u8], value: &mut [u8]) -> io::Result<()> {
        self.entries_in(key, value)?;
        // SAFETY: both buffers hold at least one entry.
        unsafe { bpf(Command::Lookup, &mut self.element(key, address_mut(value))) }.map(drop)
    }

    pub fn update(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.entries_in(key, value)?;
        // SAFETY: both buffers hold at least one entry.
        unsafe { bpf(Command::Update, &mut self.element(key, address(value))) }.map(drop)
    }

    /// The id of the first map in an array of maps.
    pub fn inner_id(&self) -> io::Result<u32> {
        let mut id = [0];
        self.access_first(Command::Lookup, Layout::OUTER, &mut id)?;
        Ok(id[0])
    }

    pub fn set_inner(&self, inner: BorrowedFd<'_>) -> io::Result<()> {
        self.access_first(Command::Update, Layout::OUTER, &mut [number(inner)])
    }

    /// For the arrays whose values are descriptors. `expected` must have 4-byte keys and values.
    fn access_first(
        &self,
        command: Command,
        expected: Layout,
        value: &mut [u32; 1],
    ) -> io::Result<()> {
        if self.layout != expected.with_sizes(4, 4) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let key = [0; 4];
        // SAFETY: key and value have the map's sizes.
        unsafe { bpf(command, &mut self.element(&key, address_mut(value))) }.map(drop)
    }

    /// Whether [`Self::read_mapped`] works.
    pub fn is_mappable(&self) -> bool {
        self.flags & MAPPABLE != 0 && self.layout.value_size.is_multiple_of(8)
    }

    /// Copies an array's bytes from `offset`, a multiple of the page size. That is ten times as
    /// fast as a batch. The mapping does not stay, since it would count as the agent's memory.
    pub fn read_mapped(&self, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let length = NonZero::new(into.len()).ok_or(io::ErrorKind::InvalidInput)?;
        let offset = offset.try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        // SAFETY: the kernel refuses a range beyond the array, and the mapping is ours alone. The
        // programs write meanwhile, so the reads are volatile.
        unsafe {
            let (read, shared) = (ProtFlags::PROT_READ, MapFlags::MAP_SHARED);
            let start = mmap(None, length, read, shared, &self.fd, offset)?;
            for (index, word) in into.as_chunks_mut().0.iter_mut().enumerate() {
                *word = start.cast::<u64>().add(index).read_volatile().to_ne_bytes();
            }
            Ok(munmap(start, length.get())?)
        }
    }

    pub fn delete(&self, key: &[u8]) -> io::Result<()> {
        if key.len() != self.layout.key_size {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // SAFETY: the key has the map's size.
        unsafe { bpf(Command::Delete, &mut self.element(key, 0)) }.map(drop)
    }

    pub fn update_batch(&self, keys: &[u8], values: &[u8]) -> io::Result<()> {
        let mut attributes = BatchAttributes {
            keys: address(keys),
            values: address(values),
            count: self.entries_in(keys, values)?,
            fd: number(self.fd.as_fd()),
            ..BatchAttributes::default()
        };
        // SAFETY: both buffers hold `count` entries.
        unsafe { bpf(Command::UpdateBatch, &mut attributes) }.map(drop)
    }

    /// Reads on from `cursor`. Returns how many entries came, and whether they were the last.
    pub fn lookup_batch(
        &self,
        cursor: &mut Cursor,
        keys: &mut [u8],
        values: &mut [u8],
    ) -> io::Result<(usize, bool)> {
        let mut next = vec![0_u8; self.layout.key_size.max(8)];
        let from = cursor.0.as_deref().filter(|from| from.len() == next.len());
        let mut attributes = BatchAttributes {
            count: self.entries_in(keys, values)?,
            from: from.map_or(0, address),
            next: address_mut(&mut next),
            keys: address_mut(keys),
            values: address_mut(values),
            fd: number(self.fd.as_fd()),
            ..BatchAttributes::default()
        };
        // SAFETY: both buffers hold `count` entries, and both cursors a key or a 32-bit index.
        let last = match unsafe { bpf(Command::LookupBatch, &mut attributes) } {
            Ok(_) => false,
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => true,
            Err(error) => return Err(error),
        };
        cursor.0 = Some(next);
        Ok((attributes.count as usize, last))
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Puts a program in the first slot of a program array.
pub fn set_tail_call(array: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    let map = Map::new(array.try_clone_to_owned()?)?;
    const PROGRAM_ARRAY: u32 = 3;
    let expected = Layout {
        kind: PROGRAM_ARRAY,
        key_size: 4,
        value_size: 4,
    };
    map.access_first(Command::Update, expected, &mut [number(program)])
}
