//! Routes. Ours are known by their protocol number.

use std::collections::HashMap;
use std::net::IpAddr;

use fairlead_abi::IfIndex;
use fairlead_abi::maps::MAX_ROUTE_SOURCES;
use fairlead_model::address::Family;
use fairlead_model::network::{HostRoute, Route, Routing};
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::RouteNetlinkMessage::{DelRoute, GetRoute, NewRoute};
use rtnetlink::packet_route::route::{
    RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};

use super::socket::{CREATE, CREATE_OR_REPLACE, Netlink};
use super::wire::{attributes, family, ip, number};
use crate::error::{OrDefault, Result};

const HEADER_BYTES: usize = 12;
pub(super) const PROTOCOL: u8 = 70;
pub(super) const DIVERTED_TABLE: u8 = 70;
pub(super) const FROM_PODS_TABLE: u8 = 71;
const RTA_VIA: u16 = 18;

/// Each has a metric of its own, so that replacing our route never takes somebody else's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteClass {
    /// Part of the node's plan.
    Node = 70,
    /// To one pod, or inside it.
    Pod = 71,
    /// In the table that our rules lead to.
    Diverted = 72,
    /// In the table for packets from this node's pod ranges.
    FromPods = 74,
}

impl RouteClass {
    const fn table(self) -> u8 {
        match self {
            Self::Node | Self::Pod => RouteHeader::RT_TABLE_MAIN,
            Self::Diverted => DIVERTED_TABLE,
            Self::FromPods => FROM_PODS_TABLE,
        }
    }
}

#[derive(Debug, Default)]
pub struct Routes {
    pub node: HashMap<IpNet, Route>,
    pub pod: HashMap<IpNet, Route>,
    pub diverted: HashMap<IpNet, Route>,
    pub from_pods: HashMap<IpNet, Route>,
    pub foreign: Routing,
}

/// What the kernel's routes do with one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteLookup {
    /// `source` is what the node would send from.
    Local {
        source: Option<IpAddr>,
    },
    Unicast {
        device: IfIndex,
        gateway: Option<IpAddr>,
        source: Option<IpAddr>,
    },
    Unreachable,
    /// By a blackhole route, or for a source that fails the reverse-path check.
    Dropped,
}

pub(super) struct ListedRoute {
    header: RouteHeader,
    pub destination: IpNet,
    pub devices: Vec<IfIndex>,
    gateway: Option<IpAddr>,
    /// It has a gateway. `gateway` is None if that is of the other family, or there are several.
    indirect: bool,
    source: Option<IpAddr>,
    metric: u32,
}

impl ListedRoute {
    pub(super) fn class(&self) -> Option<RouteClass> {
        let ours = self.header.protocol == RouteProtocol::from(PROTOCOL);
        let classes = [
            RouteClass::Node,
            RouteClass::Pod,
            RouteClass::Diverted,
            RouteClass::FromPods,
        ];
        classes.into_iter().find(|&class| {
            ours && self.metric == class as u32 && self.header.table == class.table()
        })
    }

    fn in_main_table(&self) -> bool {
        self.header.table == RouteHeader::RT_TABLE_MAIN
    }

    /// Whether it leads anywhere beyond what every device has.
    pub(super) fn carries_traffic(&self) -> bool {
        let destination = self.destination.addr();
        self.header.kind == RouteType::Unicast
            && !self.header.flags.contains(RouteFlags::Cloned)
            && !destination.is_multicast()
            && !matches!(destination, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    fn route(&self) -> Route {
        let reachable = self.header.kind == RouteType::Unicast;
        let device = self.devices.first().copied().filter(|_| reachable);
        Route {
            device,
            gateway: self.gateway,
            source: self.source,
        }
    }
}

impl Routes {
    fn add(&mut self, listed: ListedRoute) {
        // The kernel lists what it has learnt about a path's MTU among the routes.
        if listed.header.flags.contains(RouteFlags::Cloned) {
            return;
        }
        let ours = match listed.class() {
            Some(RouteClass::Node) => &mut self.node,
            Some(RouteClass::Pod) => &mut self.pod,
            Some(RouteClass::Diverted) => &mut self.diverted,
            Some(RouteClass::FromPods) => &mut self.from_pods,
            None if listed.carries_traffic() => return self.add_foreign(&listed),
            None => return,
        };
        ours.insert(listed.destination, listed.route());
    }

    fn add_foreign(&mut self, listed: &ListedRoute) {
        let ListedRoute {
            destination,
            devices,
            ..
        } = listed;
        self.foreign.devices.extend(devices);
        for &device in devices.iter().filter(|_| listed.in_main_table()) {
            if destination.prefix_len() == 0 {
                self.foreign
                    .defaults
                    .push((Family::of(destination.addr()), device));
                let hint = listed.source.or(listed.gateway);
                self.foreign
                    .source_hints
                    .extend(hint.map(|hint| (device, hint)));
                continue;
            }
            if !listed.indirect {
                self.foreign.on_link.push((*destination, device));
            }
            if self.foreign.specific.len() < MAX_ROUTE_SOURCES {
                self.foreign.specific.push(HostRoute {
                    destination: *destination,
                    device,
                    gateway: listed.gateway,
                    source: listed.source,
                });
            }
        }
    }
}

impl Netlink {
    pub fn routes(&mut self) -> Result<Routes> {
        let request = GetRoute(RouteMessage::default());
        self.dump(request, "routes", |routes: &mut Routes, payload| {
            read(payload).into_iter().for_each(|it| routes.add(it));
        })
    }

    /// Whether any table has a default route for the family of `ip`.
    pub(crate) fn has_default_route(&mut self, ip: IpAddr) -> Result<bool> {
        let mut request = RouteMessage::default();
        request.header.address_family = family(ip);
        self.dump(GetRoute(request), "routes", |found: &mut bool, payload| {
            *found |= RouteHeader::parse(payload).is_ok_and(|header| {
                header.destination_prefix_length == 0 && header.kind == RouteType::Unicast
            });
        })
    }

    /// Whether the kernel takes packets for `ip` as its own.
    pub fn is_local(&mut self, ip: IpAddr) -> Result<bool> {
        let request = GetRoute(route_to(ip.into()));
        let kind = |payload: &[u8]| Some(RouteHeader::parse(payload).ok()?.kind);
        let kind = self.get(request, kind, || format!("look up the route to {ip}"));
        Ok(kind.or_default_on(&[libc::ENETUNREACH])? == Some(RouteType::Local))
    }

    /// `arrival` is the source and device of a packet that the node did not send itself.
    pub fn lookup_route(
        &mut self,
        ip: IpAddr,
        arrival: Option<(IpAddr, IfIndex)>,
    ) -> Result<RouteLookup> {
        let mut request = route_to(ip.into());
        if let Some((source, device)) = arrival {
            request.header.source_prefix_length = request.header.destination_prefix_length;
            let source = RouteAttribute::Source(source.into());
            (request.attributes).extend([source, RouteAttribute::Iif(device.0)]);
        }
        let action = || format!("look up the route to {ip}");
        let listed = match self.get(GetRoute(request), read, action) {
            Err(error) if error.is(libc::EINVAL) || error.is(libc::EXDEV) => {
                return Ok(RouteLookup::Dropped);
            }
            found => found.or_default_on(&[libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES])?,
        };
        Ok(listed.map_or(RouteLookup::Unreachable, |listed| {
            let Route {
                device,
                gateway,
                source,
            } = listed.route();
            match (listed.header.kind, device) {
                (RouteType::Local, _) => RouteLookup::Local { source },
                (_, Some(device)) => RouteLookup::Unicast {
                    device,
                    gateway,
                    source,
                },
                (RouteType::Unreachable | RouteType::Prohibit, _) => RouteLookup::Unreachable,
                _ => RouteLookup::Dropped,
            }
        }))
    }

    pub fn replace_route(&mut self, class: RouteClass, to: IpNet, route: &Route) -> Result<()> {
        let request = NewRoute(message(class, to, route));
        let action = || format!("set the route to {to}");
        self.change(request, CREATE_OR_REPLACE, action)
    }

    /// Leaves a route of the same class alone. Returns whether there was none.
    pub fn add_route(&mut self, class: RouteClass, to: IpNet, route: &Route) -> Result<bool> {
        let request = NewRoute(message(class, to, route));
        let action = || format!("add the route to {to}");
        self.change_unless(&[libc::EEXIST], request, CREATE, action)
    }

    pub fn delete_route(&mut self, class: RouteClass, to: IpNet) -> Result<bool> {
        let mut message = ours(class, to);
        message.header.scope = RouteScope::NoWhere;
        let action = || format!("delete the route to {to}");
        self.change_unless(&[libc::ESRCH, libc::ENOENT], DelRoute(message), 0, action)
    }
}

pub(super) fn route_to(destination: IpNet) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(destination.addr());
    message.header.destination_prefix_length = destination.prefix_len();
    message.attributes = vec![RouteAttribute::Destination(destination.addr().into())];
    message
}

fn ours(class: RouteClass, destination: IpNet) -> RouteMessage {
    let mut message = route_to(destination);
    message.header.table = class.table();
    message.header.protocol = PROTOCOL.into();
    message
        .attributes
        .push(RouteAttribute::Priority(class as u32));
    message
}

fn message(class: RouteClass, destination: IpNet, route: &Route) -> RouteMessage {
    let mut message = ours(class, destination);
    message.header.kind = route
        .device
        .map_or(RouteType::Unreachable, |_| RouteType::Unicast);
    match (route.device, route.gateway) {
        (Some(_), None) => message.header.scope = RouteScope::Link,
        (Some(_), Some(IpAddr::V4(_))) => message.header.flags = RouteFlags::Onlink,
        _ => {}
    }
    let attributes = [
        route.device.map(|device| RouteAttribute::Oif(device.0)),
        route.gateway.map(|ip| RouteAttribute::Gateway(ip.into())),
        route.source.map(|ip| RouteAttribute::PrefSource(ip.into())),
    ];
    message.attributes.extend(attributes.into_iter().flatten());
    message
}

pub(super) fn read(payload: &[u8]) -> Option<ListedRoute> {
    let header = RouteHeader::parse(payload).ok()?;
    let family = match header.address_family {
        AddressFamily::Inet => Family::V4,
        AddressFamily::Inet6 => Family::V6,
        _ => return None,
    };
    let prefix = header.destination_prefix_length;
    let mut listed = ListedRoute {
        header,
        destination: IpNet::new(family.unspecified(), prefix).ok()?,
        devices: Vec::new(),
        gateway: None,
        indirect: false,
        source: None,
        metric: 0,
    };
    for (kind, value) in attributes(payload, HEADER_BYTES) {
        listed.indirect |= matches!(kind, libc::RTA_GATEWAY | libc::RTA_MULTIPATH | RTA_VIA);
        match kind {
            libc::RTA_DST => listed.destination = IpNet::new(ip(value)?, prefix).ok()?,
            libc::RTA_OIF => listed.devices.push(IfIndex(number(value)?)),
            libc::RTA_MULTIPATH => listed.devices.extend(next_hop_devices(value)),
            libc::RTA_GATEWAY => listed.gateway = ip(value),
            libc::RTA_PREFSRC => listed.source = ip(value),
            libc::RTA_PRIORITY => listed.metric = number(value)?,
            _ => {}
        }
    }
    Some(listed)
}

/// Each hop starts with its length, two bytes that do not matter here, and its device.
fn next_hop_devices(mut hops: &[u8]) -> impl Iterator<Item = IfIndex> {
    std::iter::from_fn(move || {
        let length = usize::from(u16::from_ne_bytes(*hops.first_chunk()?));
        let device = number(hops.get(4..length)?)?;
        hops = hops.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(IfIndex(device))
    })
}
