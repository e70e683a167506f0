//! What the programs tell the agent of new flows and drops. The ring buffer is not pinned, so
//! this layout belongs to one build.

use bytemuck::{Pod, Zeroable};

use crate::newtype::flags;
use crate::{
    Choice, Exit, FlowFlags, FrontendKey, IfIndex, PolicyVerdict, Protocol, ServicePortId, Side,
    Tuple, V6,
};

flags! {
    /// Which parts of an [`Event`] mean something.
    EventFlags(u8) {
        /// `frontend` and `service_port`.
        FRONTEND = 0,
        /// `choice` and `client`.
        CHOICE = 1,
        /// `translated`, `exit` and `flow_flags`.
        FLOW = 2,
        /// The packet opened that flow, and `exit_device` is its next hop.
        OPENED = 3,
        /// The flow leads to one of the node's pods.
        TO_POD = 4,
        /// Another node selected the backend, for direct server return.
        DSR_DECAPSULATED = 5,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    pub service_port: ServicePortId,
    /// The packet as it came, with widened addresses.
    pub arrived: Tuple<V6>,
    pub translated: Tuple<V6>,
    pub frontend: FrontendKey,
    pub choice: Choice,
    pub egress: PolicyVerdict,
    pub ingress: PolicyVerdict,
    pub device: IfIndex,
    pub exit_device: IfIndex,
    pub protocol: Protocol,
    pub side: Side,
    pub exit: Exit,
    pub flow_flags: FlowFlags,
    /// A [`Client`](crate::Client).
    pub client: u8,
    /// A [`DropReason`](crate::DropReason), or 0 if the packet went on.
    pub drop_reason: u8,
    pub flags: EventFlags,
    pub reserved: u8,
}
