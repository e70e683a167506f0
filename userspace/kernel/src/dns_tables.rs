//! Each pod's own table of the addresses that it has got for domain names.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut, pod_read_unaligned};
use fairlead_abi::{DnsKey, DnsKind, IfIndex, Learned, LearnedName, MapId};

use crate::bpf::{Layout, Map};
use crate::error::{Context, Result};
use crate::table::Table;
use crate::walk::Walk;

const NAME: &str = "dns_table";

/// A change waits for the programs that are running, which takes milliseconds.
#[derive(Clone, Debug)]
pub struct DnsTables(pub(crate) Table<IfIndex, MapId>);

pub struct DnsTable(Map);

impl DnsTables {
    pub(crate) fn ensure(&self, pod: IfIndex) -> Result<()> {
        match self.0.get(&pod)? {
            Some(_) => Ok(()),
            None => self.set(pod, Some(&DnsTable::create()?)),
        }
    }

    pub(crate) fn set(&self, pod: IfIndex, table: Option<&DnsTable>) -> Result<()> {
        match (self.0.get(&pod)?, table) {
            (None, None) => Ok(()),
            (Some(_), None) => self.0.remove(&pod).map(drop),
            (Some(id), Some(table)) if id.0 == table.0.id() => Ok(()),
            // The kernel takes a descriptor, and gives back an id.
            (_, Some(table)) => (self.0).insert(&pod, &MapId(table.0.as_fd().as_raw_fd() as u32)),
        }
    }

    /// It needs `CAP_SYS_ADMIN`.
    pub fn open(&self, pod: IfIndex) -> Result<Option<DnsTable>> {
        let table = self.0.get(&pod)?.map(|id| Map::with_id(id.0)).transpose();
        Ok(table
            .context(|| "open a pod's DNS table".into())?
            .map(DnsTable))
    }
}

impl DnsTable {
    pub(crate) fn create() -> Result<Self> {
        // An LRU sets 128 entries aside for each CPU.
        let capacity = (2048 + 128 * aya::util::nr_cpus().unwrap_or(1) as u32).max(4096);
        let map = Map::create(NAME, Layout::DNS_TABLE, capacity, None);
        map.map(Self).context(|| "make a pod's DNS table".into())
    }

    pub(crate) fn insert(&self, ip: IpAddr, learned: &Learned) -> Result<()> {
        (self
            .0
            .update(bytes_of(&DnsKey::of(ip.into())), bytes_of(learned)))
        .context(|| "write to a pod's DNS table".into())
    }

    /// Those that have expired too.
    pub fn names_of(&self, ip: IpAddr) -> Vec<LearnedName> {
        let mut learned = Learned::zeroed();
        let _ = (self.0).lookup(bytes_of(&DnsKey::of(ip.into())), bytes_of_mut(&mut learned));
        in_use(learned)
    }

    pub fn addresses(self) -> Result<Vec<(IpAddr, Vec<LearnedName>)>> {
        let (mut walk, mut all) = (Walk::new(Arc::new(self.0), NAME), Vec::new());
        while let Some((key, value)) = walk.next_entry().transpose()? {
            let key: DnsKey = pod_read_unaligned(key);
            if key.kind == DnsKind::ADDRESS {
                all.push((key.address.ip(), in_use(pod_read_unaligned(value))));
            }
        }
        Ok(all)
    }
}

fn in_use(learned: Learned) -> Vec<LearnedName> {
    learned.0.into_iter().take_while(|it| it.0 != 0).collect()
}
