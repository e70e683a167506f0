//! What is traced, and the result.

use std::net::{IpAddr, SocketAddr};

use fairlead_abi::{DropReason, Event, EventFlags, FlowFlags, Protocol, Tuple};

#[derive(Clone, Copy, Debug)]
pub struct Connection {
    /// None for the node itself, from whichever address its routes choose.
    pub source: Option<IpAddr>,
    pub destination: SocketAddr,
    pub protocol: Protocol,
    pub encapsulation: Option<Encapsulation>,
}

/// How another node sends the packet here for direct server return.
#[derive(Clone, Copy, Debug)]
pub struct Encapsulation {
    pub node: IpAddr,
    pub backend: SocketAddr,
}

/// Whether a socket takes the connection at its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener {
    Found,
    /// One has the port, but only on the loopback address.
    OnLoopback,
    Missing,
}

/// One run of a program.
#[derive(Clone, Debug)]
pub struct Step {
    pub program: &'static str,
    pub device: String,
    /// None if it passed the packet without opening a flow.
    pub event: Option<Event>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// In one of our pods.
    Pod {
        device: String,
    },
    /// In the node's own stack.
    Node,
    Network {
        device: String,
        gateway: Option<IpAddr>,
        /// Encapsulated for direct server return.
        encapsulated: bool,
    },
    Dropped {
        reason: DropReason,
        answered: bool,
    },
    /// The kernel's routes, not the programs, dropped it.
    Unrouted {
        answered: bool,
    },
}

/// One path that the connection can take.
#[derive(Clone, Debug)]
pub struct Trace {
    pub steps: Vec<Step>,
    /// The addresses at the end.
    pub source: IpAddr,
    pub destination: SocketAddr,
    pub outcome: Outcome,
    /// None if the packet does not end on this node, or the kernel cannot tell.
    pub listener: Option<Listener>,
}

impl Trace {
    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.steps.iter().filter_map(|step| step.event.as_ref())
    }

    /// The event of the program that matched a frontend.
    pub fn frontend_event(&self) -> Option<&Event> {
        self.events().find(|it| it.flags.has(EventFlags::FRONTEND))
    }

    pub fn backend(&self) -> Option<SocketAddr> {
        let event = self.frontend_event()?;
        let Tuple {
            destination,
            destination_port,
            ..
        } = event.translated;
        (event.flow_flags.has(FlowFlags::SERVICE))
            .then(|| SocketAddr::new(destination.ip(), destination_port.number()))
    }
}

#[derive(Clone, Debug)]
pub struct TraceResult {
    /// The client's address.
    pub source: IpAddr,
    /// One for each backend that may be picked, in their order, or else just one.
    pub traces: Vec<Trace>,
    /// Session affinity ties the client to one of several backends.
    pub is_sticky: bool,
    /// Backends of a very large set that no attempt was sent to.
    pub untried: usize,
}
