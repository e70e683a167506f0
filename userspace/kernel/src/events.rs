//! The programs' reports of new flows and drops. They send them only while a [`Listener`] holds
//! the lease.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use aya::Ebpf;
use aya::maps::{Map as LoadedMap, MapData, RingBuf};
use fairlead_abi::maps::{EVENTS, LISTENER};
use fairlead_abi::{Event, Tick};

use crate::bpf::Map;
use crate::error::{Context, Result};
use crate::flows;
use crate::loader::share_map;
use crate::table::{RawTable, Table};

/// Long enough for a slow listener to renew it.
const LEASE_SECONDS: u32 = 30;

/// Cheap to clone. There must be only one listener at a time.
#[derive(Clone)]
pub struct EventSource {
    ring: Arc<Map>,
    lease: Table<u32, Tick>,
}

impl EventSource {
    pub(crate) fn of(ebpf: &Ebpf) -> Result<Self> {
        let open = |name| share_map(ebpf, name).context(|| format!("open the {name} map"));
        Ok(Self {
            ring: Arc::new(open(EVENTS.name())?),
            lease: Table::new(RawTable::new(LISTENER.spec(), open(LISTENER.name())?, None)),
        })
    }

    pub fn listen(&self) -> Result<Listener> {
        let open = || {
            let data = MapData::from_fd(self.ring.as_fd().try_clone_to_owned()?);
            let ring = data.and_then(|data| RingBuf::try_from(LoadedMap::RingBuf(data)));
            ring.map_err(io::Error::other)
        };
        let mut listener = Listener {
            ring: open().context(|| "open the ring of events".into())?,
            lease: self.lease.clone(),
        };
        // These were meant for an earlier listener.
        listener.by_ref().for_each(drop);
        listener.renew()?;
        Ok(listener)
    }
}

/// Yields the events that wait, without blocking.
pub struct Listener {
    ring: RingBuf<MapData>,
    lease: Table<u32, Tick>,
}

impl Listener {
    /// Call it every few seconds.
    pub fn renew(&self) -> Result<()> {
        let until = Tick(flows::now()?.0.saturating_add(LEASE_SECONDS));
        self.lease.insert(&0, &until)
    }
}

impl Iterator for Listener {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        bytemuck::try_pod_read_unaligned(&self.ring.next()?).ok()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // If this fails, the lease runs out by itself.
        let _ = self.lease.insert(&0, &Tick(0));
    }
}
