//! Asks the kernel whether a socket would take a traced connection.

use std::net::IpAddr;

use fairlead_abi::maps::programs::FIND_SOCKET;
use fairlead_abi::{IfIndex, Port, Protocol, SocketQuery, Tuple};
use fairlead_model::address::Family;

use super::trace::{Listener, Outcome, Trace};
use crate::error::Result;
use crate::netlink::Netlink;
use crate::programs::Programs;
use crate::test_run::{self, Place, Verdict};

const OWN_NAMESPACE: i32 = -1;

pub fn find(
    programs: &Programs,
    netlink: &mut Netlink,
    trace: &Trace,
    protocol: Protocol,
) -> Result<Option<Listener>> {
    let namespace = match &trace.outcome {
        // The kernel has no lookup for it.
        _ if protocol == Protocol::SCTP => None,
        Outcome::Node => Some(OWN_NAMESPACE),
        Outcome::Pod { device } => netlink.peer_namespace(device)?,
        _ => None,
    };
    let Some(namespace) = namespace else {
        return Ok(None);
    };
    let is_taken = |to: IpAddr| {
        let query = SocketQuery {
            header: [0; 4],
            tuple: Tuple {
                source: trace.source.into(),
                destination: to.into(),
                // No connection has it, so only a listener matches.
                source_port: Port::NONE,
                destination_port: Port::new(trace.destination.port()),
            },
            namespace,
            protocol,
            is_ipv4: to.is_ipv4().into(),
            reserved: 0,
        };
        let place = Place::Tc {
            device: IfIndex::NONE,
            arrived_on: IfIndex::NONE,
        };
        let program = programs.fd(FIND_SOCKET)?;
        let run = test_run::run(program, place, bytemuck::bytes_of(&query), 1)?;
        Result::Ok(run.verdict == Verdict::Pass)
    };
    let to = trace.destination.ip();
    let loopback = match Family::of(to) {
        Family::V4 => std::net::Ipv4Addr::LOCALHOST.into(),
        Family::V6 => std::net::Ipv6Addr::LOCALHOST.into(),
    };
    Ok(Some(if is_taken(to)? {
        Listener::Found
    } else if is_taken(loopback)? {
        Listener::OnLoopback
    } else {
        Listener::Missing
    }))
}
