//! Slots of the per-CPU counter maps. Numbers are pinned: add at the end, never reuse.

macro_rules! slots {
    ($(#[$doc:meta])* $name:ident { $($(#[$slot_doc:meta])* $slot:ident = $n:literal, $label:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $name {
            $($(#[$slot_doc])* $slot = $n,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$slot),*];

            /// The stable name in metrics and JSON.
            pub const fn label(self) -> &'static str {
                match self {
                    $(Self::$slot => $label,)*
                }
            }
        }
    };
}

slots! {
    Counter {
        /// Packets that XDP sent on.
        XdpForwarded = 0, "xdp_forwarded";
        /// Packets that TC took from a device and sent on to the network: those XDP could take.
        TcForwarded = 1, "tc_forwarded";
        FlowsCreated = 2, "flows_created";
        FlowsConfirmed = 3, "flows_confirmed";
        /// Established flows that stay evictable, because `--max-flows` others are assured.
        ConfirmFailed = 4, "confirm_failed";
        /// UDP flows ended because their backend left or their frontend changed.
        StaleFlowsV4 = 6, "stale_flows_ipv4";
        StaleFlowsV6 = 7, "stale_flows_ipv6";
        FragmentsParked = 8, "fragments_parked";
        /// Verdicts of a pod's rules, other than denials: those are drops.
        PolicyAllowed = 9, "policy_allowed";
        PolicyAudited = 10, "policy_audited";
        /// Events for which the ring buffer had no room.
        EventsLost = 11, "events_lost";
        /// Parked fragments that went on. The rest were lost with their first.
        FragmentsReleased = 12, "fragments_released";
        /// On `PREEMPT_RT`, a run found too many others under way on its CPU. TC drops that packet.
        ScratchExhausted = 13, "scratch_exhausted";
        /// New connections and dropped packets for which the history's maps had no room.
        HistoryLost = 14, "history_lost";
        /// DNS answers that gave a pod addresses for a name in a rule.
        DnsLearned = 15, "dns_learned";
        DnsMalformed = 16, "dns_malformed";
        /// Packets of answers that were delivered unread, because an earlier part was missing.
        DnsUnread = 17, "dns_unread";
        /// Packets that strict encryption would drop.
        Unencrypted = 18, "unencrypted";
    }
}

slots! {
    /// Why a packet went no further. Some are answered with a reset or an ICMP error.
    DropReason {
        Malformed = 1, "malformed";
        /// A pod sent from an address that is not its own.
        ForgedSource = 2, "forged_source";
        /// The Service has no endpoints. Answered.
        NoEndpoints = 3, "no_endpoints";
        /// A Local traffic policy, and no endpoint on this node.
        NoLocalEndpoints = 4, "no_local_endpoints";
        /// A ClusterIP, but none of its ports. Answered.
        NoSuchPort = 5, "no_such_port";
        /// An address in a Service range that no Service holds.
        NoSuchService = 6, "no_such_service";
        /// An address in this node's pod range that no pod holds, or on the wrong veth. Answered.
        NoSuchPod = 7, "no_such_pod";
        /// The source is outside `loadBalancerSourceRanges`.
        SourceRange = 8, "source_range";
        /// A frontend names a backend slot that is empty.
        MissingBackend = 9, "missing_backend";
        NoSourcePort = 10, "no_source_port";
        /// The node has no address of this family to translate the source to.
        NoSourceAddress = 11, "no_source_address";
        FlowTableFull = 12, "flow_table_full";
        /// Answered.
        NoRoute = 13, "no_route";
        /// Answered.
        TooBig = 14, "too_big";
        /// Answered.
        HopLimit = 15, "hop_limit";
        /// A fragment that came before the first and could not wait.
        OrphanFragment = 16, "orphan_fragment";
        /// A packet for the tunnel port that no node sent.
        TunnelSource = 17, "tunnel_source";
        /// The kernel refused a change to the packet.
        RewriteFailed = 18, "rewrite_failed";
        /// A reply or an ICMP error that belongs to no flow, and needs one.
        NoFlow = 19, "no_flow";
        /// A pod sent multicast, broadcast or a frame that is neither IP nor ARP.
        NotUnicast = 20, "not_unicast";
        /// The client's rules deny the connection.
        EgressPolicy = 21, "egress_policy";
        /// The server's rules deny the connection.
        IngressPolicy = 22, "ingress_policy";
        /// A packet sent here for direct server return, to a backend that is not here.
        NoSuchBackend = 23, "no_such_backend";
        /// A connection from inside the cluster would meet its frontend on another node.
        Detour = 24, "detour";
        /// A TCP segment of a DNS answer that has overtaken an earlier one. TCP sends it again.
        DnsOutOfOrder = 25, "dns_out_of_order";
        /// Under strict encryption, pod traffic between nodes on another device than WireGuard's.
        Unencrypted = 26, "unencrypted";
    }
}

impl DropReason {
    /// The reasons for which the sender gets a reset or an ICMP error.
    pub const ANSWERED: [Self; 6] = [
        Self::NoEndpoints,
        Self::NoSuchPort,
        Self::NoSuchPod,
        Self::NoRoute,
        Self::TooBig,
        Self::HopLimit,
    ];

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|&it| it as u8 == number)
    }

    #[inline(always)]
    pub fn is_answered(self) -> bool {
        Self::ANSWERED
            .into_iter()
            .any(|reason| reason as u8 == self as u8)
    }
}
