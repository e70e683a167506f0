//! The programs' counts of new connections and drops, which the agent moves into its history.

use bytemuck::{Pod, Zeroable};

use crate::newtype::{flags, number, sizes};
use crate::{
    Address, DropReason, Event, EventFlags, FlowFlags, NameId, Port, Protocol, Side, Tick,
};

number! {
    /// The agent changes it before it reads the counts, so that it removes none that is in use.
    HistoryEpoch(u32) {
        /// Nothing is counted.
        OFF = 0,
    }
}

impl HistoryEpoch {
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0 % u8::MAX as u32 + 1)
    }

    #[inline(always)]
    pub const fn in_key(self) -> u8 {
        self.0 as u8
    }
}

flags! {
    HistoryFlags(u8) {
        /// No earlier hook, here or on another node, has counted the connection.
        FIRST = 0,
        /// The server is one of this node's pods, and its ingress rules applied here.
        TO_POD = 1,
        /// The client connected to `frontend`.
        SERVICE = 2,
        /// The source is translated to one of the node's addresses.
        SNAT = 3,
        FROM_NODE = 4,
        /// Audit mode let it through.
        AUDITED = 5,
    }
}

/// Connections that differ only in the client's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct HistoryKey {
    /// Before SNAT.
    pub client: Address,
    /// After DNAT.
    pub server: Address,
    pub frontend: Address,
    pub port: Port,
    pub frontend_port: Port,
    pub protocol: Protocol,
    /// A [`DropReason`], or 0.
    pub drop_reason: u8,
    pub flags: HistoryFlags,
    pub epoch: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct HistoryCount {
    pub connections: u32,
    pub packets: u32,
    pub last_seen: Tick,
    /// A dropped packet from the same port as the last is taken for a retransmission.
    pub last_port: u16,
    /// The domain name that admitted the last connection.
    pub name: NameId,
}

impl HistoryKey {
    /// Describes the event's connection, and returns whether it concerns a pod or a Service as
    /// far as the event tells. It works in place, since the programs' stack has no room for a key.
    #[inline(always)]
    pub fn describe(&mut self, event: &Event) -> bool {
        let has_flow = event.flags.has(EventFlags::FLOW);
        let flow = FlowFlags(if has_flow { event.flow_flags.0 } else { 0 });
        let (arrived, translated) = (&event.arrived, &event.translated);
        let is_reply = flow.has(FlowFlags::REPLY);
        if is_reply {
            (self.client, self.server) = (translated.destination, arrived.source);
            (self.frontend, self.frontend_port) = (translated.source, translated.source_port);
            self.port = arrived.source_port;
        } else {
            let to = if has_flow { translated } else { arrived };
            (self.client, self.server) = (arrived.source, to.destination);
            (self.frontend, self.frontend_port) = (arrived.destination, arrived.destination_port);
            self.port = to.destination_port;
        }
        let is_service = flow.has(FlowFlags::SERVICE) || event.flags.has(EventFlags::FRONTEND);
        if !is_service {
            (self.frontend, self.frontend_port) = (Address::UNSPECIFIED, Port::NONE);
        }
        // Such a packet may be a reply, whose port would make a key of its own each time.
        let is_stray = !has_flow || event.drop_reason == DropReason::NoFlow as u8;
        let has_ports = matches!(
            event.protocol,
            Protocol::TCP | Protocol::UDP | Protocol::SCTP
        );
        if (is_stray && !is_service) || !has_ports {
            self.port = Port::NONE;
        }
        let has_snat = has_flow
            && !is_reply
            && (translated.source != arrived.source || flow.has(FlowFlags::SNAT_ON_EXIT));
        let is_first = event.side == Side::POD
            || is_reply
            || (is_service && !event.flags.has(EventFlags::DSR_DECAPSULATED))
            || (flow.has(FlowFlags::FROM_NODE) && !has_snat);
        let to_pod = !is_reply && event.flags.has(EventFlags::TO_POD);
        let is_audited = event.egress.audited | event.ingress.audited != 0;
        self.flags = (HistoryFlags::NONE)
            .with(HistoryFlags::FIRST, is_first)
            .with(HistoryFlags::TO_POD, to_pod)
            .with(HistoryFlags::SERVICE, is_service)
            .with(HistoryFlags::SNAT, has_snat)
            .with(HistoryFlags::FROM_NODE, flow.has(FlowFlags::FROM_NODE))
            .with(HistoryFlags::AUDITED, is_audited);
        (self.protocol, self.drop_reason) = (event.protocol, event.drop_reason);
        // Once prerouting has let an untranslated connection through, it opens another flow.
        let is_counted = event.flags.has(EventFlags::OPENED) && !flow.has(FlowFlags::UNTRANSLATED);
        event.drop_reason != 0 || (is_counted && (is_first || to_pod))
    }

    /// Whether this is the node's own connection, to an address that need not be a pod's.
    #[inline(always)]
    pub fn is_nodes_own(&self) -> bool {
        self.drop_reason == 0
            && self.flags.has(HistoryFlags::FROM_NODE)
            && !self.flags.has(HistoryFlags::SERVICE | HistoryFlags::TO_POD)
    }
}

sizes!(HistoryKey = 56, HistoryCount = 16);
