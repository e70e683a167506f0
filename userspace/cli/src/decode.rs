//! The entries of the pinned maps, as fields with names.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};
use bytemuck::Pod;
use fairlead_abi::maps::{ACCEPTED, PINNED_SPECS, TableId};
use fairlead_abi::*;
use fairlead_agent::debug::{label, protocol_label};
use fairlead_kernel::{FlowTable, Maps, Table};
use serde::Serialize;
use serde_json::{Value, json};

use fairlead_commands::output::Rows;

const DIRECTIONS: [Direction; 2] = [Direction::ORIGINAL, Direction::REPLY];

#[derive(Clone, Serialize)]
pub struct Entry {
    pub key: Value,
    pub value: Value,
}

pub type Entries = Box<dyn Iterator<Item = Result<Entry>>>;

/// The names of the bits that are set.
macro_rules! flags {
    ($type:ty, $value:expr) => {{
        let set = <$type>::NAMES.iter().filter(|(flag, _)| $value.has(*flag));
        Value::from_iter(set.map(|(_, name)| name.to_lowercase()))
    }};
}

pub fn entries(maps: &Maps, name: &str) -> Result<Entries> {
    let Some(spec) = PINNED_SPECS.iter().find(|spec| spec.name == name) else {
        bail!("this build cannot decode the map {name}: use bpftool");
    };
    let total = |label: &str, total: fairlead_kernel::Result<u64>| {
        let (key, value) = (json!(label), json!(total?));
        Ok(Entry { key, value })
    };
    let totals: Vec<_> = match spec.id {
        TableId::Counters => (Counter::ALL.iter())
            .map(|&it| total(it.label(), maps.counter(it)))
            .collect(),
        TableId::Drops => (DropReason::ALL.iter())
            .map(|&it| total(it.label(), maps.drops(it)))
            .collect(),
        TableId::Accepted => return Ok(walk(maps.table(ACCEPTED), |_| json!(true))),
        TableId::DnsTables => dns_tables(maps)?,
        TableId::FlowsV4 => return Ok(flows(&maps.flows_v4)),
        TableId::FlowsV6 => return Ok(flows(&maps.flows_v6)),
        id => return Ok(walk_by_id(maps, id)),
    };
    Ok(Box::new(totals.into_iter()))
}

macro_rules! walk_by_id {
    (pinned {$(
        $(#[$doc:meta])* $constant:ident $id:ident $name:ident: $kind:ident<$key:ty, $value:ty>,
        $size:expr, $writer:ident, $usage:ident $(, outer $outer:ident)? $(=> $handle:ident)?;
    )*} $($per_build:tt)*) => {
        fn walk_by_id(maps: &Maps, id: TableId) -> Entries {
            match id {
                $(TableId::$id => walk(maps.table(maps::$constant), Show::show),)*
                _ => Box::new(std::iter::empty()),
            }
        }
    };
}

with_maps!(walk_by_id);

/// An entry for each address of each pod.
fn dns_tables(maps: &Maps) -> Result<Vec<Result<Entry>>> {
    let mut entries = Vec::new();
    for pod in maps.dns_tables.entries() {
        let device = pod?.0;
        let addresses = maps.dns().open(device)?.map(|it| it.addresses());
        for (address, names) in addresses.transpose()?.into_iter().flatten() {
            let name = |it: LearnedName| json!({"name": it.name().0, "until": it.until().0});
            entries.push(Ok(Entry {
                key: json!({"device": device.0, "address": address}),
                value: names.into_iter().map(name).collect(),
            }));
        }
    }
    Ok(entries)
}

/// An entry for each direction of each flow.
fn flows<const N: usize>(table: &FlowTable<N>) -> Entries {
    Box::new(table.flows().flat_map(|flow| match flow {
        Ok(flow) => Vec::from(DIRECTIONS.map(|direction| {
            let (key, value) = (flow_key(flow.key(direction)), half(&flow, direction));
            Ok(Entry { key, value })
        })),
        Err(error) => vec![Err(error.into())],
    }))
}

/// Of a large array, only the elements that are in use.
fn walk<K: Pod + Show, V: Pod>(table: Table<K, V>, show: fn(V) -> Value) -> Entries {
    let is_sparse = table.is_array() && table.capacity() > 1;
    let is_zero = |value: &V| bytemuck::bytes_of(value).iter().all(|&byte| byte == 0);
    let entries = (table.entries())
        .filter(move |entry| !(is_sparse && entry.as_ref().is_ok_and(|(_, it)| is_zero(it))));
    Box::new(entries.map(move |entry| {
        let (key, value) = entry?;
        let (key, value) = (key.show(), show(value));
        Ok(Entry { key, value })
    }))
}

/// How a key or a value is shown. A map in the registry does not compile without it.
trait Show {
    fn show(self) -> Value;
}

macro_rules! show {
    ($($type:ty => $show:expr,)*) => {$(
        impl Show for $type {
            fn show(self) -> Value {
                let show: fn(Self) -> Value = $show;
                show(self)
            }
        }
    )*};
}

show! {
    u32 => Value::from,
    u64 => Value::from,
    Address => |it| json!(it.ip()),
    Settings => settings,
    Generation => |it| json!(it.0),
    Local => local,
    PodKey => |it| json!({"device": it.device.0, "ipVersion": it.ip_version}),
    IfIndex => |it| json!(it.0),
    Device => |it| json!({
        "source": addresses(it.source), "outward": addresses(it.outward),
        "mtu": it.mtu, "flags": flags!(DeviceFlags, it.flags),
    }),
    RangeKey => |it| prefix(it.address, it.prefix_bits, 0),
    RangeFlags => |it| flags!(RangeFlags, it),
    RouteSource => |it| json!({"device": it.device.0, "source": it.source.ip()}),
    ResponderKey => |it| json!({"device": it.device.0, "address": it.address.ip()}),
    Responder => |it| json!({
        "mac": mac(it.mac), "replaced": it.is_replaced != 0,
        "flags": flags!(NodeTagFlags, it.tag.flags),
    }),
    FrontendKey => frontend_key,
    Frontend => frontend,
    BackendKey => |it| json!({"set": it.set.0, "slot": it.slot}),
    Backend => backend,
    MemberKey => |it| json!({
        "servicePort": service_port(it.service_port), "backend": backend(it.backend),
    }),
    Member => |it| json!({"flags": flags!(MemberFlags, it.flags), "tenure": it.backend_epoch}),
    SourceRangeKey => source_range,
    RuleKey => |it| json!({"list": it.list.0, "index": it.index}),
    Rule => rule,
    PeerKey => |it| json!({"set": it.set.0, "range": prefix(it.address, it.prefix_bits, 32)}),
    Peer => |it| json!({
        "since": revision(it.since), "until": revision(it.until), "origin": it.origin.0,
    }),
    WireName => |it| json!(String::from_utf8_lossy(&Vec::from_iter(it.labels()).join(&b'.'))),
    NameIds => |it| json!({"exact": it.exact.0, "wildcard": it.wildcard.0}),
    ResolverFlags => |it| flags!(ResolverFlags, it),
    DnsSettings => |it| json!({"grace": it.grace, "lastName": it.last_name.0}),
    Tick => |it| json!(it.0),
    MapId => |it| json!(it.0),
    AffinityKey => |it| json!({
        "servicePort": service_port(it.service_port), "client": it.client.ip(),
    }),
    Affinity => |it| json!({
        "backend": backend(it.backend), "tenure": it.backend_epoch,
        "lastConnection": it.last_connection.0,
    }),
    Flow<V4> => |it| half(&it, Direction::ORIGINAL),
    Flow<V6> => |it| half(&it, Direction::ORIGINAL),
    Bucket => |it| json!(it.0),
    // Whoever knows the hash's key can aim at a bucket, so it is not shown.
    FlowTableHeader => |it| json!({"maxFlows": it.max_flows, "slots": it.slots, "buckets": it.buckets}),
    NextHop => |it| json!({
        "device": it.device.0, "mac": mac(it.destination_mac), "sourceMac": mac(it.source_mac),
        "mtu": it.mtu, "resolvedAt": it.resolved_at.0,
    }),
    FragmentKey => datagram,
    Fragment => fragment,
    ParkedKey => |it| json!({"datagram": datagram(it.datagram), "index": it.index}),
    // The frames are someone's data, so only their lengths are shown.
    ParkedFragment => |it| json!({"length": it.length}),
    HistoryEpoch => |it| json!(it.0),
    HistoryKey => |it| json!({
        "client": it.client.ip(), "server": socket(it.server, it.port),
        "frontend": socket(it.frontend, it.frontend_port), "protocol": protocol_label(it.protocol),
        "reason": DropReason::from_number(it.drop_reason).map(DropReason::label),
        "flags": flags!(HistoryFlags, it.flags), "epoch": it.epoch,
    }),
    HistoryCount => |it| json!({
        "connections": it.connections, "packets": it.packets, "lastSeen": it.last_seen.0,
    }),
    prerouting::ProbeKey => |it| json!({"source": it.source.ip(), "priority": it.priority}),
}

fn socket<const N: usize>(address: Addr<N>, port: Port) -> Value {
    json!(SocketAddr::new(address.ip(), port.number()))
}

/// A trie's prefix starts with `leading` bits that are not the address's.
fn prefix(address: Address, bits: u32, leading: u32) -> Value {
    let bits = bits.saturating_sub(leading);
    match address.ip() {
        IpAddr::V4(ip) => format!("{ip}/{}", bits.saturating_sub(96)).into(),
        ip => format!("{ip}/{bits}").into(),
    }
}

fn addresses(FamilyAddresses { v4, v6 }: FamilyAddresses) -> Value {
    json!(Vec::from_iter(
        [v4.ip(), v6.ip()]
            .into_iter()
            .filter(|ip| !ip.is_unspecified())
    ))
}

fn mac(mac: Mac) -> String {
    mac.0.map(|byte| format!("{byte:02x}")).join(":")
}

fn service_port(id: ServicePortId) -> String {
    format!("{:016x}", id.0)
}

fn revision(revision: Revision) -> Value {
    if revision == Revision::NEVER {
        json!("never")
    } else {
        json!(revision.0)
    }
}

fn rule_list(id: RuleListId) -> Value {
    match id {
        RuleListId::OPEN | RuleListId::CLOSED => json!(label(RuleListId::NAMES, id)),
        _ => json!(id.0),
    }
}

fn settings(it: Settings) -> Value {
    let Timeouts {
        transient,
        established,
        half_closed,
        datagram,
        datagram_stream,
    } = it.timeouts;
    json!({
        "flags": flags!(SettingsFlags, it.flags),
        "hostDevice": it.host_device.0, "hostMac": mac(it.host_mac),
        "tunnelPort": it.tunnel_port.number(),
        "node": addresses(it.node), "gateway": addresses(it.gateway),
        "timeouts": {
            "transient": transient, "established": established, "halfClosed": half_closed,
            "datagram": datagram, "datagramStream": datagram_stream,
        },
    })
}

fn local(it: Local) -> Value {
    if !it.flags.has(LocalFlags::POD) {
        return json!({"flags": flags!(LocalFlags, it.flags)});
    }
    json!({
        "flags": flags!(LocalFlags, it.flags), "device": it.device.0, "mtu": it.mtu,
        "podMac": mac(it.pod_mac), "hostMac": mac(it.host_mac),
        "ingressRules": rule_list(it.ingress_rules), "egressRules": rule_list(it.egress_rules),
        "revision": revision(it.revision),
    })
}

fn frontend_key(key: FrontendKey) -> Value {
    json!({
        "address": socket(key.address, key.port),
        "protocol": protocol_label(key.protocol),
        "scope": label(Scope::NAMES, key.scope),
    })
}

fn frontend(it: Frontend) -> Value {
    let choice = |it: Choice| match it.action {
        Action::FORWARD => {
            json!({"set": it.set.0, "count": it.count, "flags": flags!(ChoiceFlags, it.flags)})
        }
        action => json!(label(Action::NAMES, action)),
    };
    json!({
        "servicePort": service_port(it.service_port),
        "pod": choice(it.pod), "node": choice(it.node), "outside": choice(it.outside),
        "affinitySeconds": it.affinity_seconds, "flags": flags!(FrontendFlags, it.flags),
    })
}

fn backend(it: Backend) -> Value {
    socket(it.address, it.port)
}

fn source_range(key: SourceRangeKey) -> Value {
    let id = ServicePortId(u64::from_ne_bytes(key.service_port));
    json!({"servicePort": service_port(id), "range": prefix(key.address, key.prefix_bits, 64)})
}

fn rule(it: Rule) -> Value {
    let peers = match it.peers {
        PeerSetId::ANYONE | PeerSetId::NOBODY => json!(label(PeerSetId::NAMES, it.peers)),
        set => json!(set.0),
    };
    json!({
        "action": label(RuleAction::NAMES, it.action), "peers": peers,
        "protocol": protocol_label(it.protocol), "ports": format!("{}-{}", it.first_port, it.last_port),
        "flags": flags!(RuleFlags, it.flags), "next": it.next, "origin": it.origin.0,
    })
}

fn flow_key<const N: usize>(
    FlowKey {
        tuple,
        protocol,
        side,
        ..
    }: FlowKey<N>,
) -> Value {
    json!({
        "from": socket(tuple.source, tuple.source_port),
        "to": socket(tuple.destination, tuple.destination_port),
        "protocol": protocol_label(protocol), "side": label(Side::NAMES, side),
    })
}

fn half<const N: usize>(flow: &Flow<N>, direction: Direction) -> Value {
    let (this, other) = (flow.half(direction), flow.half(direction.opposite()));
    let translated = other.tuple.reversed();
    let flags = flow
        .flags
        .with(FlowFlags::REPLY, direction == Direction::REPLY);
    json!({
        "from": socket(translated.source, translated.source_port),
        "to": socket(translated.destination, translated.destination_port),
        "state": label(FlowState::NAMES, flow.status.state), "flags": flags!(FlowFlags, flags),
        "status": flags!(StatusFlags, flow.status.flags),
        "exit": label(Exit::NAMES, this.path.exit), "device": this.device.0,
        "nextHopId": this.path.next_hop.0, "twinSide": label(Side::NAMES, other.path.side),
        "lastSeen": flow.last_seen.0, "generation": this.generation.0, "name": flow.name.0,
    })
}

fn datagram(key: FragmentKey) -> Value {
    json!({
        "from": key.source.ip(), "to": key.destination.ip(), "id": key.id,
        "protocol": protocol_label(key.protocol), "side": label(Side::NAMES, key.side),
    })
}

fn fragment(it: Fragment) -> Value {
    json!({
        "fromPort": it.source_port.number(), "toPort": it.destination_port.number(),
        "protocol": protocol_label(it.protocol), "known": it.known != 0,
        "length": it.length, "parked": it.parked, "seen": it.seen.0,
    })
}

impl Rows for Entry {
    fn header(_: bool) -> Vec<&'static str> {
        vec!["KEY", "VALUE"]
    }

    fn rows(&self, _: bool) -> Vec<Vec<String>> {
        vec![vec![compact(&self.key), compact(&self.value)]]
    }
}

/// `name=value` pairs, less those that are empty.
fn compact(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(compact)).join(","),
        Value::Object(fields) => {
            let pairs = fields
                .iter()
                .filter_map(|(name, value)| match compact(value) {
                    text if text.is_empty() => None,
                    text if value.is_object() => Some(format!("{name}={{{text}}}")),
                    text => Some(format!("{name}={text}")),
                });
            Vec::from_iter(pairs).join(" ")
        }
        other => other.to_string(),
    }
}
