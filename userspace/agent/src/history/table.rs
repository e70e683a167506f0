//! The recorded connections, in bounded memory. It has no I/O and no clock.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_api::MAX_NAMED_PODS;
use fairlead_model::address::Family;
use serde::{Deserialize, Serialize};

use super::series::{HOUR, RETENTION, Series, Time};

/// The table, its file and the file's draft are each at most this large. With the programs' two
/// maps that stays under 8 MiB.
pub const MAX_BYTES: usize = 1792 << 10;
/// More rows with an outside address are summed under the unspecified one.
pub const MAX_OUTSIDE_ROWS: usize = 1024;

/// One end of a connection, as far as policy can tell it from others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum End {
    Workload {
        namespace: String,
        name: String,
        labels: BTreeMap<String, String>,
        /// The name, protocol and number of each named port.
        ports: Vec<(String, u8, u16)>,
    },
    Node(String, IpAddr),
    /// In a pod range, or a Service's.
    Cluster(IpAddr),
    Outside(IpAddr),
}

impl End {
    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::Workload { namespace, .. } => Some(namespace),
            _ => None,
        }
    }

    fn is_outside_address(&self) -> bool {
        matches!(self, Self::Outside(ip) if !ip.is_unspecified())
    }

    fn bytes(&self) -> usize {
        let Self::Workload { labels, ports, .. } = self else {
            return 192;
        };
        let labels = labels
            .iter()
            .map(|(key, value)| 96 + key.len() + value.len());
        1024 + labels.sum::<usize>() + 64 * ports.len()
    }
}

/// What else the connections of a row have in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Path {
    pub port: u16,
    pub protocol: u8,
    /// Its `namespace/name`, and its port.
    pub service: Option<(Arc<str>, u16)>,
    pub drop_reason: u8,
    /// The programs' `HistoryFlags`.
    pub flags: u8,
    pub is_ipv6: bool,
    /// A pod has connected to itself.
    pub is_hairpin: bool,
    /// The entry of `domainNames` that admitted them.
    pub name: Option<Arc<str>>,
}

/// The client comes first in each pair.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub ends: [Arc<End>; 2],
    pub path: Path,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    /// Those of the last connection.
    pub addresses: [IpAddr; 2],
    pub pods: [Vec<Arc<str>>; 2],
    pub connections: Series,
}

impl Row {
    pub fn absorb(&mut self, newer: &Self) {
        self.addresses = newer.addresses;
        self.connections.extend(&newer.connections);
        for (known, new) in self.pods.iter_mut().zip(&newer.pods) {
            known.retain(|name| !new.contains(name));
            known.extend(new.iter().cloned());
            known.drain(..known.len().saturating_sub(MAX_NAMED_PODS));
        }
    }

    /// In memory or in the file, whichever is more.
    fn bytes(&self, key: &Key) -> usize {
        let service = key.path.service.as_ref().map(|it| &it.0);
        let names = self
            .pods
            .iter()
            .flatten()
            .chain(service)
            .chain(&key.path.name);
        320 + 20 * self.connections.steps() + names.map(|it| 48 + it.len()).sum::<usize>()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub rows: BTreeMap<Key, Row>,
    /// Each end once, for rows to share.
    ends: BTreeSet<Arc<End>>,
    /// Nothing is known of the time before.
    pub since: Time,
    pub left_out: Series,
}

impl Table {
    pub fn new(since: Time) -> Self {
        Self {
            rows: BTreeMap::new(),
            ends: BTreeSet::new(),
            since,
            left_out: Series::default(),
        }
    }

    pub fn add(&mut self, mut key: Key, row: &Row) {
        if let Some(known) = self.rows.get_mut(&key) {
            return known.absorb(row);
        }
        for end in &mut key.ends {
            match self.ends.get(end) {
                Some(shared) => *end = shared.clone(),
                None => drop(self.ends.insert(end.clone())),
            }
        }
        self.rows.insert(key, row.clone());
    }

    pub fn bytes(&self) -> usize {
        let rows = self.rows.iter().map(|(key, row)| row.bytes(key));
        rows.chain(self.ends.iter().map(|end| end.bytes())).sum()
    }

    /// Ages the counts, and makes the table fit. It gives up first what matters least: which outside
    /// address it was, then when it was, then what is older than an hour.
    pub fn trim(&mut self, now: Time) {
        self.left_out.age(now);
        self.since = self.since.max(now.saturating_sub(RETENTION));
        self.rows.retain(|_, row| {
            row.connections.age(now);
            row.connections.steps() > 0
        });
        self.sum_outside_addresses();
        if self.excess() > 0 {
            for row in self.rows.values_mut() {
                row.connections.coarsen(now);
                for pods in &mut row.pods {
                    pods.shrink_to_fit();
                }
            }
        }
        while let excess @ 1.. = self.excess() {
            let mut victims = self.oldest_first(|_, row| row.connections.last() + HOUR < now);
            if victims.is_empty() {
                // A pod that scans the cluster loses its own rows, and not everybody's.
                let client = self.client_with_most_rows();
                victims = self.oldest_first(|key, _| Some(&key.ends[0]) == client.as_ref());
                victims.truncate(victims.len().div_ceil(2));
            }
            self.evict(victims, excess, now);
        }
    }

    fn excess(&mut self) -> usize {
        let used = BTreeSet::from_iter(self.rows.keys().flat_map(|key| &key.ends).map(Arc::as_ptr));
        self.ends.retain(|end| used.contains(&Arc::as_ptr(end)));
        self.bytes().saturating_sub(MAX_BYTES)
    }

    fn evict(&mut self, victims: Vec<Key>, mut bytes: usize, now: Time) {
        for key in victims {
            let Some(row) = self.rows.remove(&key) else {
                continue;
            };
            match row.connections.last() {
                last if last + HOUR < now => self.since = self.since.max(last),
                _ => self.left_out.extend(&row.connections),
            }
            self.left_out.age(now);
            bytes = bytes.saturating_sub(row.bytes(&key));
            if bytes == 0 {
                return;
            }
        }
    }

    fn sum_outside_addresses(&mut self) {
        let outside = self.oldest_first(|key, _| key.ends.iter().any(|it| it.is_outside_address()));
        let excess = outside.len().saturating_sub(MAX_OUTSIDE_ROWS);
        for mut key in outside.into_iter().take(excess) {
            let Some(mut row) = self.rows.remove(&key) else {
                continue;
            };
            for (end, address) in key.ends.iter_mut().zip(&mut row.addresses) {
                if end.is_outside_address() {
                    *address = Family::of(*address).unspecified();
                    *end = Arc::new(End::Outside(*address));
                }
            }
            self.add(key, &row);
        }
    }

    fn oldest_first(&self, is_wanted: impl Fn(&Key, &Row) -> bool) -> Vec<Key> {
        let mut rows = Vec::from_iter(self.rows.iter().filter(|(key, row)| is_wanted(key, row)));
        rows.sort_by_key(|(_, row)| row.connections.last());
        rows.into_iter().map(|(key, _)| key.clone()).collect()
    }

    fn client_with_most_rows(&self) -> Option<Arc<End>> {
        let mut counts = HashMap::new();
        for Key { ends, .. } in self.rows.keys() {
            counts
                .entry(Arc::as_ptr(&ends[0]))
                .or_insert((0, &ends[0]))
                .0 += 1;
        }
        counts.into_values().max().map(|(_, end)| end.clone())
    }
}
