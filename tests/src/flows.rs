//! A node's flows, in one type for both families.

use std::net::SocketAddr;

use fairlead_abi::{Flow, FlowState, Protocol, Tuple};
use fairlead_kernel::Maps;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SeenFlow {
    pub protocol: Protocol,
    /// The source and destination of the client's packets, before and after translation.
    pub original: (SocketAddr, SocketAddr),
    pub translated: (SocketAddr, SocketAddr),
    pub state: FlowState,
    pub is_assured: bool,
}

impl SeenFlow {
    pub fn all(maps: &Maps) -> Vec<Self> {
        let v4 = maps.flows_v4.flows().map(|flow| flow.map(Self::of));
        let v6 = maps.flows_v6.flows().map(|flow| flow.map(Self::of));
        (v4.chain(v6).collect::<Result<_, _>>()).expect("reading the flows")
    }

    fn of<const N: usize>(flow: Flow<N>) -> Self {
        let ends = |tuple: Tuple<N>| {
            (
                SocketAddr::new(tuple.source.ip(), tuple.source_port.number()),
                SocketAddr::new(tuple.destination.ip(), tuple.destination_port.number()),
            )
        };
        Self {
            protocol: flow.protocol,
            original: ends(flow.original().tuple),
            translated: ends(flow.reply().tuple.reversed()),
            state: flow.status.state,
            is_assured: flow.is_assured(),
        }
    }
}
