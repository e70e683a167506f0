//! The registry of maps. Each is stated once, in [`with_maps`](crate::with_maps).
//!
//! The programs' declarations, loading, layout checks, resizing, metrics, `map list` and `map dump`
//! are all derived from it. To add a map, add a row, and tell the CLI how to show any new type.

use core::marker::PhantomData;

use crate::prerouting::ProbeKey;
use crate::*;

/// Calls the macro `$expand` with every map. A row reads:
///
/// ```text
/// CONSTANT TableId name: Kind<Key, Value>, Size, Writer, Usage [, outer NAME] [=> Handle];
/// ```
///
/// - A map with an `outer` starts small, and the agent replaces it as it grows to its `Size`. The
///   programs find it through that array of maps, which is pinned beside it.
/// - `Handle` is the type of the map's field in the kernel crate's `Maps`.
///
/// `pinned` maps outlive upgrades. `per_build` maps are replaced together with the programs.
#[macro_export]
macro_rules! with_maps {
    ($expand:ident) => {
        $expand! {
            pinned {
                /// The node's settings.
                SETTINGS Settings settings: Array<u32, Settings>,
                    Fixed(1), Agent, Unreported => Table;
                /// Indexed by `Subject`. The agent raises it after it removes a pod or a member,
                /// adds or removes a UDP frontend, or changes addresses, ranges or policy, and
                /// when the node's routes change.
                GENERATION Generation generation: Array<u32, Generation>,
                    Fixed(Subject::COUNT), Agent, Unreported;
                /// The addresses of the node and of its pods.
                LOCALS Locals locals: Hash<Address, Local>,
                    Fixed(1 << 14), Agent, Reported => Table;
                /// The address of the pod behind a device.
                PODS Pods pods: Hash<PodKey, Address>,
                    Fixed(1 << 14), Agent, Unreported => Table;
                /// The node's devices that have our programs.
                DEVICES Devices devices: Hash<IfIndex, Device>,
                    Fixed(1 << 13), Agent, Reported => Table;
                /// What each address range is used for in the cluster.
                RANGES Ranges ranges: LpmTrie<RangeKey, RangeFlags>,
                    Fixed(1 << 16), Agent, Reported => Table;
                /// The source address that the node's routes prefer for a destination.
                ROUTE_SOURCES RouteSources route_sources: LpmTrie<RangeKey, RouteSource>,
                    Fixed(1 << 14), Agent, Unreported => Table;
                /// The addresses of Services and hostPorts.
                FRONTENDS Frontends frontends: Hash<FrontendKey, Frontend>,
                    Fixed(1 << 19), Agent, Reported, outer frontends_outer => Table;
                /// The backend sets that frontends select from.
                BACKENDS Backends backends: Hash<BackendKey, Backend>,
                    Fixed(1 << 20), Agent, Reported, outer backends_outer => Table;
                /// The backends that a UDP flow or a session affinity may keep using.
                MEMBERS Members members: Hash<MemberKey, Member>,
                    Fixed(1 << 18), Agent, Reported, outer members_outer => Table;
                /// `loadBalancerSourceRanges`. The value is not read.
                SOURCE_RANGES SourceRanges source_ranges: LpmTrie<SourceRangeKey, u32>,
                    Fixed(1 << 18), Agent, Reported => Table;
                /// The load-balancer addresses for which the node answers ARP and neighbour
                /// discovery. The programs change one field of an entry.
                RESPONDER Responder responder: Hash<ResponderKey, Responder>,
                    Fixed(1 << 13), Agent, Unreported => Table;
                /// The rule lists of network policy.
                RULES Rules rules: Hash<RuleKey, Rule>,
                    Fixed(1 << 18), Agent, Reported, outer rules_outer => Table;
                /// The address sets that rules match.
                PEERS Peers peers: LpmTrie<PeerKey, Peer>,
                    Fixed(1 << 22), Agent, Reported => Table;
                /// The names in rules. One that is no longer used stays until its room is needed.
                DOMAIN_NAMES DomainNames domain_names: Hash<WireName, NameIds>,
                    Fixed(1 << 13), Agent, Unreported => Table;
                /// The addresses whose DNS answers are trusted.
                RESOLVERS Resolvers resolvers: Hash<Address, ResolverFlags>,
                    Fixed(1 << 8), Agent, Unreported => Table;
                DNS_SETTINGS DnsSettings dns_settings: Array<u32, DnsSettings>,
                    Fixed(1), Agent, Unreported => Table;
                /// By a pod's veth, its own LRU of `DnsKey` and `DnsValue`, which the programs fill.
                DNS_TABLES DnsTables dns_tables: HashOfMaps<IfIndex, MapId>,
                    Fixed(1 << 12), Agent, Unreported => Table;
                /// Each client's backend, for session affinity.
                AFFINITY Affinity affinity: LruHash<AffinityKey, Affinity>,
                    Fixed(1 << 16), Programs, Reported => Table;
                /// The flow table for IPv4: see [`flow_table`].
                FLOWS_V4 FlowsV4 flows_v4: AlignedArray<u32, Flow<V4>>,
                    FlowSlots, Programs, Unreported;
                FLOW_INDEX_V4 FlowIndexV4 flow_index_v4: AlignedArray<u32, Bucket>,
                    FlowBuckets, Programs, Unreported;
                FLOW_COUNTS_V4 FlowCountsV4 flow_counts_v4: AlignedArray<u32, u32>,
                    Fixed($crate::flow_table::counts::ALL), Programs, Unreported;
                FLOW_TABLE_V4 FlowTableV4 flow_table_v4: AlignedArray<u32, FlowTableHeader>,
                    Fixed(1), Programs, Unreported;
                /// The flow table for IPv6: see [`flow_table`].
                FLOWS_V6 FlowsV6 flows_v6: AlignedArray<u32, Flow<V6>>,
                    FlowSlots, Programs, Unreported;
                FLOW_INDEX_V6 FlowIndexV6 flow_index_v6: AlignedArray<u32, Bucket>,
                    FlowBuckets, Programs, Unreported;
                FLOW_COUNTS_V6 FlowCountsV6 flow_counts_v6: AlignedArray<u32, u32>,
                    Fixed($crate::flow_table::counts::ALL), Programs, Unreported;
                FLOW_TABLE_V6 FlowTableV6 flow_table_v6: AlignedArray<u32, FlowTableHeader>,
                    Fixed(1), Programs, Unreported;
                /// Indexed by `NextHopId`.
                NEXT_HOPS NextHops next_hops: AlignedArray<u32, NextHop>,
                    Fixed(NEXT_HOP_SLOTS), Programs, Unreported => Table;
                /// The ports of each fragmented datagram.
                FRAGMENTS Fragments fragments: LruHash<FragmentKey, Fragment>,
                    Fixed(1 << 13), Programs, Reported => Table;
                /// Fragments that arrived before their datagram's first.
                PARKED Parked parked: LruHash<ParkedKey, ParkedFragment>,
                    Fixed(1 << 8), Programs, Unreported => Table;
                /// The probes that prerouting accepted. The value is not read. Entries last
                /// microseconds, but an LRU sets 128 aside for each CPU.
                ACCEPTED Accepted accepted: LruHash<ProbeKey, u32>,
                    Fixed(1 << 15), Programs, Unreported => Table;
                /// New connections and drops since the agent last took them.
                HISTORY History history: Hash<HistoryKey, HistoryCount>,
                    Fixed(12_288), Programs, Unreported => Table;
                /// Those of them that have an end outside the cluster.
                OUTSIDE_HISTORY OutsideHistory outside_history: Hash<HistoryKey, HistoryCount>,
                    Fixed(1 << 12), Programs, Unreported => Table;
                HISTORY_EPOCH HistoryEpoch history_epoch: Array<u32, HistoryEpoch>,
                    Fixed(1), Agent, Unreported => Table;
                /// When the last packet passed that strict encryption would drop.
                LAST_UNENCRYPTED LastUnencrypted last_unencrypted: Array<u32, Tick>,
                    Fixed(1), Programs, Unreported => Table;
                /// Indexed by `Counter`.
                COUNTERS Counters counters: PerCpuArray<u32, u64>,
                    Fixed(64), Programs, Unreported => Table;
                /// Indexed by `DropReason`.
                DROPS Drops drops: PerCpuArray<u32, u64>,
                    Fixed(64), Programs, Unreported => Table;
            }
            per_build {
                /// Reports of new flows and of drops. The size is in bytes.
                EVENTS Events events: RingBuf<(), Event>, Fixed(1 << 20), Programs, Unreported;
                /// Events are sent until this time, so a listener that dies stops costing anything.
                LISTENER Listener listener: Array<u32, Tick>, Fixed(1), Agent, Unreported;
            }
        }
    };
}

/// Hashes and tries are not preallocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Hash,
    Array,
    /// An array with `BPF_F_MMAPABLE`, for which the kernel starts the elements on a page.
    AlignedArray,
    PerCpuArray,
    LruHash,
    LpmTrie,
    HashOfMaps,
    RingBuf,
}

impl Kind {
    /// The kernel's `enum bpf_map_type`.
    pub const fn number(self) -> u32 {
        match self {
            Self::Hash => 1,
            Self::Array | Self::AlignedArray => 2,
            Self::PerCpuArray => 6,
            Self::LruHash => 9,
            Self::LpmTrie => 11,
            Self::HashOfMaps => 13,
            Self::RingBuf => 27,
        }
    }

    /// As bpftool spells it.
    pub const fn label(self) -> &'static str {
        match self {
            Self::Hash => "hash",
            Self::Array | Self::AlignedArray => "array",
            Self::PerCpuArray => "percpu_array",
            Self::LruHash => "lru_hash",
            Self::LpmTrie => "lpm_trie",
            Self::HashOfMaps => "hash_of_maps",
            Self::RingBuf => "ringbuf",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Fixed(u32),
    /// These two follow `--max-flows`.
    FlowSlots,
    FlowBuckets,
}

impl Size {
    pub const fn entries(self, max_flows: u32) -> u32 {
        match self {
            Self::Fixed(entries) => entries,
            Self::FlowSlots => flow_table::slots(max_flows),
            Self::FlowBuckets => flow_table::buckets(max_flows),
        }
    }

    /// The size in the object file. The loader overrides those that follow `--max-flows`.
    pub const fn declared(self) -> usize {
        self.entries(0) as usize
    }
}

/// The size with which a map that has an outer one starts.
pub const FIRST_CAPACITY: u32 = 1 << 12;

/// The maps of one family's flow table.
#[derive(Clone, Copy, Debug)]
pub struct FlowMaps {
    pub flows: TableId,
    pub index: TableId,
    pub counts: TableId,
    pub header: TableId,
}

impl FlowMaps {
    #[inline(always)]
    pub const fn of<const N: usize>() -> Self {
        use TableId::*;
        let [flows, index, counts, header] = if N == V4 {
            [FlowsV4, FlowIndexV4, FlowCountsV4, FlowTableV4]
        } else {
            [FlowsV6, FlowIndexV6, FlowCountsV6, FlowTableV6]
        };
        Self {
            flows,
            index,
            counts,
            header,
        }
    }

    pub const fn all(self) -> [TableId; 4] {
        [self.flows, self.index, self.counts, self.header]
    }
}

impl TableId {
    pub const fn spec(self) -> &'static Spec {
        &SPECS[self as usize]
    }
}

/// Who adds a map's entries. The programs only read the agent's maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Agent,
    Programs,
}

/// Whether the metrics and `fairlead status` report how full a map is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Reported,
    Unreported,
}

/// One row of the registry, without its Rust types.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub id: TableId,
    pub name: &'static str,
    pub kind: Kind,
    pub key_bytes: usize,
    pub value_bytes: usize,
    pub size: Size,
    pub writer: Writer,
    pub usage: Usage,
    /// The array of maps through which the programs find this one, if it grows.
    pub outer: Option<&'static str>,
}

/// Names a map, with the types of its keys and values.
#[derive(Clone, Copy)]
pub struct Table<K, V>(TableId, PhantomData<(K, V)>);

impl<K, V> Table<K, V> {
    /// For code that is generic over the address family. `K` and `V` must be the map's types.
    #[inline(always)]
    pub const fn new(id: TableId) -> Self {
        Self(id, PhantomData)
    }

    #[inline(always)]
    pub const fn id(&self) -> TableId {
        self.0
    }

    pub const fn spec(&self) -> &'static Spec {
        self.0.spec()
    }

    pub const fn name(&self) -> &'static str {
        self.spec().name
    }
}

macro_rules! define {
    ($($section:ident {$(
        $(#[$doc:meta])* $constant:ident $id:ident $name:ident: $kind:ident<$key:ty, $value:ty>,
        $size:expr, $writer:ident, $usage:ident $(, outer $outer:ident)? $(=> $handle:ident)?;
    )*})*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum TableId {
            $($($id,)*)*
        }

        $($($(#[$doc])* pub const $constant: Table<$key, $value> = Table::new(TableId::$id);)*)*

        /// In the order of [`TableId`].
        const SPECS: &[Spec] = {
            use Size::*;
            &[$($(Spec {
                id: TableId::$id,
                name: stringify!($name),
                kind: Kind::$kind,
                key_bytes: size_of::<$key>(),
                value_bytes: size_of::<$value>(),
                size: $size,
                writer: Writer::$writer,
                usage: Usage::$usage,
                outer: (&[$(stringify!($outer))?] as &[&str]).first().copied(),
            },)*)*]
        };

        /// The names in each section.
        const NAMES: [&[&str]; 2] = [$(&[$(stringify!($name)),*]),*];
    };
}

with_maps!(define);

/// The names of the maps that outlive upgrades.
pub const PINNED: &[&str] = NAMES[0];
pub const PINNED_SPECS: &[Spec] = SPECS.split_at(PINNED.len()).0;
/// The names of the maps whose layout may change with each build.
pub const PER_BUILD: &[&str] = NAMES[1];

/// The programs' working memory, which is theirs alone: only they know its layout.
pub const SCRATCH: &str = "scratch";

/// A `u8` set at load, to 1 on a kernel where one run of a program can preempt another.
pub const PREEMPTIBLE: &str = "PREEMPTIBLE";
/// How many runs can then be under way on one CPU.
pub const PREEMPTIBLE_SCRATCH_SLOTS: u32 = 16;

/// A `u8` set at load, to 1 unless encryption is off.
pub const ENCRYPTS: &str = "ENCRYPTS";

/// A `u8` set at load: the format of the flow tables that are being replaced, or 0.
pub const OLD_FORMAT: &str = "OLD_FORMAT";
/// The programs know those tables' maps by their names with this in front.
pub const OLD_PREFIX: &str = "old_";

// The capacities that the model's quotas are shares of.
pub const MAX_RANGES: usize = RANGES.spec().size.declared();
pub const MAX_ROUTE_SOURCES: usize = ROUTE_SOURCES.spec().size.declared();
pub const MAX_FRONTENDS: usize = FRONTENDS.spec().size.declared();
pub const MAX_BACKENDS: usize = BACKENDS.spec().size.declared();
pub const MAX_MEMBERS: usize = MEMBERS.spec().size.declared();
pub const MAX_SOURCE_RANGES: usize = SOURCE_RANGES.spec().size.declared();
pub const MAX_RULES: usize = RULES.spec().size.declared();
pub const MAX_PEERS: usize = PEERS.spec().size.declared();
pub const COUNTER_SLOTS: usize = COUNTERS.spec().size.declared();

/// The programs, by the hook they are for.
pub mod programs {
    /// TC ingress of our pods' host-side veths.
    pub const FROM_POD: &str = "from_pod";
    /// TC egress of the same.
    pub const TO_POD: &str = "to_pod";
    /// TC ingress of every device in the devices map.
    pub const FROM_NETWORK: &str = "from_network";
    /// TC egress of the same.
    pub const TO_NETWORK: &str = "to_network";
    /// The same two for devices without an Ethernet header, such as IPIP and WireGuard.
    pub const FROM_IP_DEVICE: &str = "from_ip_device";
    pub const TO_IP_DEVICE: &str = "to_ip_device";
    /// TC egress of the host device and of `lo`.
    pub const FROM_HOST: &str = "from_host";
    /// XDP on node devices, in front of `FROM_NETWORK`.
    pub const XDP: &str = "xdp_forward";
    /// XDP on a pod's veth whose other programs are on a macvlan above it.
    pub const XDP_UNICAST: &str = "xdp_unicast";
    /// The agent runs these two itself, on a [`FlowRequest`](crate::flow_table::FlowRequest). A
    /// run cannot be interrupted by a signal, so it never leaves a table half changed.
    pub const REMOVE_FLOW: &str = "remove_flow";
    pub const MOVE_FLOW: &str = "move_flow";
    /// The agent runs it on a [`SocketQuery`](crate::SocketQuery).
    pub const FIND_SOCKET: &str = "find_socket";

    pub const TC: &[&str] = &[
        FROM_POD,
        TO_POD,
        FROM_NETWORK,
        TO_NETWORK,
        FROM_IP_DEVICE,
        TO_IP_DEVICE,
        FROM_HOST,
    ];
}
