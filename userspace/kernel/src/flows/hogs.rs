//! Finds the clients that hold too much of a flow table, or of the source ports towards a server.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};

use fairlead_abi::flow_table::{counts, may_take_port};
use fairlead_abi::{Flow, StatusFlags};
use ipnet::IpNet;

use super::FlowTable;
use crate::error::Result;

/// A client is named if it has this part of a table that is nearly full.
const PART_OF_TABLE: u32 = 4;
/// It is named this many ports before its limit, since its count may be that much too low.
const PORT_MARGIN: u32 = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hog {
    /// An address, or the /64 of an IPv6 client from outside the cluster.
    pub client: IpNet,
    /// Its established flows. With thousands of clients it may have more.
    pub flows: u32,
    pub excess: Excess,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excess {
    Flows { max_flows: u32 },
    Ports { server: SocketAddr },
}

/// Counts the most frequent keys in bounded memory, by Misra and Gries's method.
struct Frequent<K>(HashMap<K, u32>);

impl<K: Eq + Hash> Frequent<K> {
    const KEYS: usize = 1024;

    fn add(&mut self, key: K) {
        *self.0.entry(key).or_default() += 1;
        if self.0.len() > Self::KEYS {
            self.0.retain(|_, count| {
                *count -= 1;
                *count > 0
            });
        }
    }
}

type ClientAndServer = (IpNet, SocketAddr);

/// Each count is kept only if the programs' own say that it may matter.
pub(super) struct Census {
    max_flows: u32,
    clients: Option<Frequent<IpNet>>,
    ports: Option<(Frequent<SocketAddr>, Frequent<ClientAndServer>)>,
}

impl Census {
    pub fn of<const N: usize>(table: &FlowTable<N>) -> Result<Self> {
        let max_flows = table.header()?.max_flows;
        let mut busiest_server = 0;
        for entry in table.counts.entries() {
            if let (counts::SERVERS..counts::PAIRS, count) = entry? {
                busiest_server = busiest_server.max(count.cast_signed().max(0).cast_unsigned());
            }
        }
        let is_nearly_full = table.assured()? >= max_flows - max_flows / 16;
        Ok(Self {
            max_flows,
            clients: is_nearly_full.then(|| Frequent(HashMap::new())),
            ports: is_near_limit(busiest_server, busiest_server)
                .then(|| (Frequent(HashMap::new()), Frequent(HashMap::new()))),
        })
    }

    pub fn add<const N: usize>(&mut self, flow: &Flow<N>) {
        if !flow.status.state.is_established() {
            return;
        }
        let client = || match flow.original().tuple.source.ip() {
            ip @ IpAddr::V6(_) if flow.status.flags.has(StatusFlags::BY_PREFIX) => {
                IpNet::new_assert(ip, 64).trunc()
            }
            ip => ip.into(),
        };
        if let Some(clients) = &mut self.clients {
            clients.add(client());
        }
        if let Some((servers, pairs)) = self.ports.as_mut().filter(|_| flow.has_snat()) {
            let reply = &flow.reply().tuple;
            let server = SocketAddr::new(reply.source.ip(), reply.source_port.number());
            servers.add(server);
            pairs.add((client(), server));
        }
    }

    pub fn hogs(self) -> Vec<Hog> {
        let max_flows = self.max_flows;
        let clients = self.clients.into_iter().flat_map(|it| it.0);
        let mut hogs = Vec::from_iter(
            (clients.filter(|&(_, flows)| flows > max_flows / PART_OF_TABLE)).map(
                |(client, flows)| Hog {
                    client,
                    flows,
                    excess: Excess::Flows { max_flows },
                },
            ),
        );
        if let Some((servers, pairs)) = self.ports {
            for ((client, server), flows) in pairs.0 {
                let all = servers.0.get(&server).copied().unwrap_or(flows);
                if flows > PORT_MARGIN && is_near_limit(flows, all) {
                    hogs.push(Hog {
                        client,
                        flows,
                        excess: Excess::Ports { server },
                    });
                }
            }
        }
        hogs.sort_by_key(|hog| (std::cmp::Reverse(hog.flows), hog.client));
        hogs
    }
}

fn is_near_limit(held: u32, all: u32) -> bool {
    !may_take_port(held + PORT_MARGIN, all + PORT_MARGIN)
}
