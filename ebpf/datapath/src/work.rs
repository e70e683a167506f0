//! The per-CPU memory that holds a packet's state during its run.
//!
//! Any bits are valid for all of it. A field means something only once this packet's run has
//! written it, unless its comment says that it outlives the packet.

use core::mem::offset_of;

use bytemuck::Zeroable;
use fairlead_abi::prerouting::ProbeKey;
use fairlead_abi::{
    Address, Affinity, AffinityKey, Backend, Choice, Event, FlowState, Fragment, Frontend,
    FrontendKey, Generation, MemberKey, ParkedFragment, ParkedKey, RangeFlags, RangeKey, Settings,
    SourceRangeKey, Tick, Tuple, V4, V6, flags,
};

use crate::addresses;
use crate::checksum::Csum;
use crate::dns;
use crate::entry::Entry;
use crate::flow_table::Cursor;
use crate::headers::{Headers, has_handshake};
use crate::history::History;
use crate::outcome::Step;
use crate::packet::{Neighbour, Packet, RouteQuery};
use crate::pod_routes::PodRoute;
use crate::policy::Policy;
use crate::reject::Reject;
use crate::rendezvous::Rendezvous;
use crate::sctp::CrcUpdate;
use crate::tables::Tables;
use crate::vxlan::Vxlan;

flags! {
    /// What earlier steps have found out about the packet.
    WorkFlags(u32) {
        /// `entry.flow` is the packet's flow.
        HAS_FLOW = 0,
        /// `service.frontend` is the frontend that it is addressed to.
        HAS_FRONTEND = 1,
        /// `service.choice` is that frontend's choice for this client.
        HAS_CHOICE = 2,
        /// The packet created its flow.
        CREATED_FLOW = 3,
        /// The frontend or masquerading calls for SNAT.
        NEEDS_SNAT = 4,
        /// That is for masquerading alone, which keeps a port that is free.
        MASQUERADED = 5,
        /// `routes.flow` was looked up for this packet, which is sent by the neighbour table.
        ROUTED = 6,
        /// That lookup found the MACs and the MTU too.
        NEIGHBOUR_KNOWN = 7,
        /// That route leads to a multipoint tunnel.
        MULTIPOINT = 8,
        /// The packet arrived encapsulated, for `service.dsr_backend`.
        DSR_DECAPSULATED = 9,
        /// The packet was requeued, as a prerouting probe or as the copy that follows one.
        PREROUTING_PROBE = 10,
        PREROUTING_COPY = 11,
        /// The node's prerouting rules accepted the connection.
        PREROUTING_ACCEPTED = 12,
        // These would be local variables, but Linux 6.1 loses track of those across calls.
        /// The new flow must traverse the host stack.
        TRAVERSES_STACK = 13,
        /// The new flow uses direct server return.
        DSR = 14,
        /// The packet exceeds its next hop's MTU.
        TOO_BIG = 15,
        /// The new flow may get another source port than its client's.
        MAY_CHANGE_PORT = 16,
        /// The server has kept this connection's last port in TIME-WAIT through a reset.
        MET_TIME_WAIT = 17,
        /// The new flow was not inserted: another CPU was first, or there was no room.
        LOST_RACE = 18,
        TABLE_FULL = 19,
        /// The packet completes its flow's handshake, and the flow is to be assured.
        CONFIRMS_FLOW = 20,
        WANTS_ROOM = 21,
        /// A change since the flow was last checked concerns it.
        STALE = 22,
        /// The packet is a SYN, for which its flow's backend was looked for in the Service.
        CHECKED_BACKEND = 23,
        /// It is still there.
        BACKEND_LISTED = 24,
    }
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Work<const N: usize> {
    pub headers: Headers<N>,
    pub now: Tick,
    pub generation: Generation,
    pub flags: WorkFlags,
    pub settings: Settings,
    /// The packet's flow as its direction sees it, and as the table has it.
    pub entry: Entry<N>,
    pub record: Cursor<N>,
    /// Another flow: one that has the key which a new flow wants for its replies, or the one by
    /// which a packet entered the stack that it now leaves.
    pub other: Cursor<N>,
    pub keys: Keys,

    // The state of single steps.
    pub service: Service,
    pub ports: PortSearch,
    pub policy: Policy,
    pub pod_route: PodRoute,
    pub routes: Routes,
    pub report: Report,
    pub vxlan: Vxlan<N>,
    pub icmp: IcmpTranslation<N>,
    pub probe_reply: Tuple<N>,
    pub sctp: CrcUpdate,
    pub reject: Reject<N>,
    pub fragments: Fragments,
    pub dns: dns::Reader,
}

/// Room to build a map's key in, since the stack is too small.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Keys {
    pub range: RangeKey,
    pub local: Address,
    pub route_source: RangeKey,
    /// For any frontend other than the one that the packet is addressed to.
    pub other_frontend: FrontendKey,
    pub source_range: SourceRangeKey,
    pub member: MemberKey,
    pub affinity: AffinityKey,
    pub accepted: ProbeKey,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Service {
    pub frontend_key: FrontendKey,
    pub frontend: Frontend,
    /// A [`Client`](fairlead_abi::Client).
    pub client: u8,
    pub choice: Choice,
    pub backend: Backend,
    /// The backend that the encapsulating node selected.
    pub dsr_backend: Backend,
    pub affinity: Affinity,
    pub rendezvous: Rendezvous,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct PortSearch {
    pub attempt: u32,
    /// How many of the ports so far were held by flows that are still opening.
    pub handshakes_met: u32,
}

pub const NEIGHBOUR_SLOTS: usize = 256;

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Routes {
    /// The route that the packet takes.
    pub flow: RouteQuery,
    pub neighbour: Neighbour,
    /// The route to an address that is only being checked.
    pub check: RouteQuery,
    /// When XDP last passed a packet on to the neighbour table, by a hash of the next hop. It
    /// outlives the packet.
    pub neighbour_used: [Tick; NEIGHBOUR_SLOTS],
    /// For so many more packets XDP renews no next hop. It outlives the packet too.
    pub renewals_to_skip: u32,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Report {
    pub event: Event,
    pub(crate) history: History,
    pub(crate) now: Tick,
    /// Non-zero while `event` is yet to be sent.
    pub(crate) is_due: u32,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct IcmpTranslation<const N: usize> {
    /// The packet that the error quotes.
    pub quoted: Headers<N>,
    /// The new addresses and ports of the quote, and of the error itself.
    pub quote_to: Tuple<N>,
    pub error_to: Tuple<N>,
    /// What translating the quote did to the sum of its bytes.
    pub quote_change: Csum,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Fragments {
    pub key: ParkedKey,
    /// A copy of the datagram's record.
    pub record: Fragment,
    /// The value that a new record starts with.
    pub new_record: Fragment,
    pub parked: ParkedFragment,
}

impl<const N: usize> Work<N> {
    /// Clears the results that the last packet left.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.flags = WorkFlags::NONE;
        self.policy.clear();
        self.pod_route.clear();
    }

    #[inline(always)]
    pub fn has(&self, any_of: WorkFlags) -> bool {
        self.flags.has(any_of)
    }

    #[inline(always)]
    pub fn set(&mut self, flag: WorkFlags, on: bool) {
        self.flags = self.flags.with(flag, on);
    }

    /// The range flags of the flow's source, before SNAT.
    #[inline(always)]
    pub fn source_range(&mut self, tables: &mut impl Tables) -> RangeFlags {
        addresses::range_flags(tables, &mut self.keys.range, &self.entry.key.tuple.source)
    }

    /// The range flags of the flow's destination, before DNAT.
    #[inline(always)]
    pub fn original_destination_range(&mut self, tables: &mut impl Tables) -> RangeFlags {
        let destination = &self.entry.key.tuple.destination;
        addresses::range_flags(tables, &mut self.keys.range, destination)
    }

    /// The range flags of the flow's destination, after DNAT.
    #[inline(always)]
    pub fn destination_range(&mut self, tables: &mut impl Tables) -> RangeFlags {
        let destination = &self.entry.flow.translated.destination;
        addresses::range_flags(tables, &mut self.keys.range, destination)
    }

    /// Whether the pod on this device may send from the packet's source address.
    #[inline(always)]
    pub fn pod_owns_source(&mut self, packet: &mut impl Packet, tables: &mut impl Tables) -> bool {
        let (source, device) = (&self.headers.key.tuple.source, packet.device());
        (self.pod_route).leads_to(packet, tables, &self.settings, source, device)
    }

    /// Whether the packet's destination address leads to the pod on this device.
    #[inline(always)]
    pub fn pod_owns_destination(
        &mut self,
        packet: &mut impl Packet,
        tables: &mut impl Tables,
    ) -> bool {
        let (destination, device) = (&self.headers.key.tuple.destination, packet.device());
        (self.pod_route).leads_to(packet, tables, &self.settings, destination, device)
    }

    #[inline(always)]
    pub fn enforce_policy(&mut self, tables: &mut impl Tables) -> Step {
        self.policy.enforce(tables, &self.entry, &self.pod_route)
    }

    /// Whether the flow that was found has timed out.
    #[inline(always)]
    pub fn is_expired(&self) -> bool {
        self.record.flow.is_idle(&self.settings.timeouts, self.now)
    }

    /// Whether each packet is sent as a prerouting probe. A redirected TCP connection stops that
    /// once it is answered. UDP never does, since it must reach the Service again when the rule and
    /// its conntrack entry are gone.
    #[inline(always)]
    pub fn probes_prerouting(&self) -> bool {
        self.entry.is_untranslated()
            && (!has_handshake(self.entry.key.protocol)
                || matches!(
                    self.record.flow.status.state,
                    FlowState::OPENING | FlowState::CLOSED
                ))
    }
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Scratch {
    pub(crate) v4: Work<V4>,
    pub(crate) v6: Work<V6>,
    pub(crate) responder: crate::responder::Exchange,
}

impl Scratch {
    /// Which of its CPU's values this is.
    #[inline(always)]
    pub fn index(&self) -> u32 {
        self.v4.dns.scratch
    }

    #[inline(always)]
    pub fn set_index(&mut self, index: u32) {
        (self.v4.dns.scratch, self.v6.dns.scratch) = (index, index);
    }

    /// Where one family's DNS reader is.
    pub const fn reader_offset<const N: usize>() -> usize {
        match N {
            V4 => offset_of!(Self, v4.dns),
            _ => offset_of!(Self, v6.dns),
        }
    }

    #[inline(always)]
    pub fn has_report(&self) -> bool {
        self.v4.report.is_due | self.v6.report.is_due != 0
    }

    /// What the last run has to report, once.
    #[inline(always)]
    pub fn take_report(&mut self) -> Option<&mut Report> {
        if core::mem::take(&mut self.v4.report.is_due) != 0 {
            return Some(&mut self.v4.report);
        }
        (core::mem::take(&mut self.v6.report.is_due) != 0).then_some(&mut self.v6.report)
    }
}
