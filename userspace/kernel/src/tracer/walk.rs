//! Traces one packet for `fairlead explain`. It test-runs each TC program, with a route lookup
//! between ingress and egress.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use fairlead_abi::{
    DropReason, EventFlags, Exit, IfIndex, LocalFlags, Mac, Port, RangeFlags, RangeKey,
    SettingsFlags, Tuple, V6,
};
use fairlead_model::address::Family;
use fairlead_model::network::{Link, LinkKind, WIREGUARD_DEVICE, is_pod_device};

use super::trace::{Connection, Outcome, Step, Trace};
use super::{frame, listener};
use crate::error::{Context, Result};
use crate::events::Listener;
use crate::hooks::{DeviceClass, Direction, Hook, PinnedLinks};
use crate::maps::Maps;
use crate::netlink::{Netlink, RouteLookup};
use crate::programs::Programs;
use crate::test_run::{self, Place, Verdict};

/// A second instance of the programs, and the node's state that a trace reads.
pub struct Instance {
    pub programs: Programs,
    pub events: Listener,
    pub live: Maps,
    pub links: PinnedLinks,
}

pub(super) struct Walker<'a> {
    instance: &'a mut Instance,
    netlink: Netlink,
    devices: BTreeMap<IfIndex, Link>,
    connection: Connection,
    source: IpAddr,
    /// `NONE` for the node's own packets.
    arrives_on: IfIndex,
}

/// The packet so far.
struct Progress {
    tuple: Tuple<V6>,
    steps: Vec<Step>,
}

impl<'a> Walker<'a> {
    pub fn new(instance: &'a mut Instance, connection: Connection) -> Result<Self> {
        let mut netlink = Netlink::open()?;
        let (source, arrives_on) = match connection.source {
            Some(source) => {
                // An encapsulated packet follows the routes to its backend, as a pod's would.
                let sender = connection.encapsulation.map_or(source, |it| it.node);
                let to = connection
                    .encapsulation
                    .map_or(connection.destination, |it| it.backend);
                (
                    source,
                    ingress_device(instance, &mut netlink, sender, to.ip())?,
                )
            }
            None => {
                let to = connection.destination.ip();
                let source = match netlink.lookup_route(to, None)? {
                    RouteLookup::Local { source } => source.or(Some(to)),
                    RouteLookup::Unicast { source, .. } => source,
                    RouteLookup::Unreachable | RouteLookup::Dropped => None,
                };
                (
                    source.unwrap_or(Family::of(to).unspecified()),
                    IfIndex::NONE,
                )
            }
        };
        Ok(Self {
            instance,
            devices: netlink.links()?,
            netlink,
            connection,
            source,
            arrives_on,
        })
    }

    pub fn source(&self) -> IpAddr {
        self.source
    }

    pub fn walk(&mut self, source_port: Port) -> Result<Trace> {
        let to = self.connection.destination;
        let mut progress = Progress {
            tuple: Tuple {
                source: self.source.into(),
                destination: to.ip().into(),
                source_port,
                destination_port: Port::new(to.port()),
            },
            steps: Vec::new(),
        };
        let outcome = self.cross_node(&mut progress)?;
        let Progress { tuple, steps } = progress;
        Ok(Trace {
            steps,
            source: tuple.source.ip(),
            destination: SocketAddr::new(tuple.destination.ip(), tuple.destination_port.number()),
            outcome,
            listener: None,
        })
    }

    pub fn find_listener(&mut self, trace: &mut Trace) -> Result<()> {
        let (programs, protocol) = (&self.instance.programs, self.connection.protocol);
        trace.listener = listener::find(programs, &mut self.netlink, trace, protocol)?;
        Ok(())
    }

    /// The packet as the next program gets it.
    fn frame(&self, to: Mac, progress: &Progress) -> Result<Vec<u8>> {
        let frame = frame::first_packet(to, &progress.tuple, self.connection.protocol);
        let Some(outer) = (self.connection.encapsulation).filter(|_| progress.steps.is_empty())
        else {
            return Ok(frame);
        };
        let settings = self.instance.live.settings.get(&0)?;
        let port = settings.map_or(Port::NONE, |it| it.tunnel_port);
        Ok(frame::encapsulated(&frame, to, outer, port))
    }

    fn cross_node(&mut self, progress: &mut Progress) -> Result<Outcome> {
        let is_forwarded = self.arrives_on != IfIndex::NONE;
        let (device, to) = (self.name(self.arrives_on), self.connection.destination.ip());
        if is_pod_device(&device) && (to == self.source || to.is_loopback()) {
            // It never leaves the pod.
            return Ok(Outcome::Pod { device });
        }
        if is_forwarded
            && let Some(outcome) = self.run_hook(self.arrives_on, Direction::Ingress, progress)?
        {
            return Ok(outcome);
        }
        let Tuple {
            source,
            destination,
            ..
        } = progress.tuple;
        let arrival = is_forwarded.then(|| (source.ip(), self.arrives_on));
        let last = progress.steps.last().and_then(|step| step.event);
        let settings = self.instance.live.settings.get(&0)?;
        let route = match settings.filter(|_| last.is_some_and(|it| it.exit == Exit::DIVERTED)) {
            Some(settings) => RouteLookup::Unicast {
                device: settings.host_device,
                gateway: None,
                source: None,
            },
            None => self.netlink.lookup_route(destination.ip(), arrival)?,
        };
        let (device, gateway) = match route {
            RouteLookup::Local { .. } if is_forwarded => return Ok(Outcome::Node),
            RouteLookup::Local { .. } => (IfIndex::LOOPBACK, None),
            RouteLookup::Unicast {
                device, gateway, ..
            } => (device, gateway),
            RouteLookup::Unreachable => return Ok(Outcome::Unrouted { answered: true }),
            // The node's own sockets get an error at once.
            RouteLookup::Dropped => {
                return Ok(Outcome::Unrouted {
                    answered: !is_forwarded,
                });
            }
        };
        if let Some(outcome) = self.run_hook(device, Direction::Egress, progress)? {
            return Ok(outcome);
        }
        Ok(match self.name(device) {
            _ if device == IfIndex::LOOPBACK => Outcome::Node,
            device if is_pod_device(&device) => Outcome::Pod { device },
            device => Outcome::Network {
                device,
                gateway,
                encapsulated: false,
            },
        })
    }

    /// Runs the program on a device's hook. None if the packet continues.
    fn run_hook(
        &mut self,
        device: IfIndex,
        direction: Direction,
        progress: &mut Progress,
    ) -> Result<Option<Outcome>> {
        let Some(attached_to) = self.device_with_program(device, direction)? else {
            return Ok(None);
        };
        let name = self.name(device);
        let class = match self.devices.get(&device).map(DeviceClass::of) {
            // Use the Ethernet TC program, because the test frame has an Ethernet header. The XDP
            // and L3-device programs give the same verdicts.
            None | Some(DeviceClass::Ip) => DeviceClass::Ethernet,
            Some(class) => class,
        };
        let program = class.program(Hook::Tc(direction));
        let place = Place::Tc {
            device: attached_to,
            arrived_on: self.arrives_on,
        };
        let mac = self
            .devices
            .get(&attached_to)
            .map(|it| it.mac)
            .unwrap_or_default();
        let frame = self.frame(mac, progress)?;
        let Instance {
            programs, events, ..
        } = &mut *self.instance;
        let fd = programs.fd(program)?;
        events.renew()?;
        let verdict = test_run::run(fd, place, &frame, 1)?.verdict;
        let event = events.last();
        progress.steps.push(Step {
            program,
            device: name,
            event,
        });
        let Some(event) = event else {
            if verdict == Verdict::Pass {
                return Ok(None);
            }
            return Err(io::Error::other("it gave no reason; report this as a bug"))
                .context(|| format!("tell why {program} dropped or redirected the packet"));
        };
        if event.flags.has(EventFlags::FLOW) {
            progress.tuple = event.translated;
        }
        if let Some(reason) = DropReason::from_number(event.drop_reason) {
            return Ok(Some(Outcome::Dropped {
                reason,
                answered: verdict == Verdict::Redirect,
            }));
        }
        if verdict != Verdict::Pass
            && event.exit.leaves_node()
            && self.is_unencrypted(event.exit_device, progress)?
        {
            return Ok(Some(Outcome::Dropped {
                reason: DropReason::Unencrypted,
                answered: false,
            }));
        }
        let device = self.name(event.exit_device);
        Ok(match event.exit {
            _ if verdict == Verdict::Pass => None,
            Exit::POD => Some(Outcome::Pod { device }),
            Exit::HOST => Some(Outcome::Node),
            exit => Some(Outcome::Network {
                gateway: self.gateway(event.translated.destination.ip(), event.exit_device)?,
                device,
                encapsulated: exit == Exit::TUNNEL,
            }),
        })
    }

    /// A redirected packet passes its device's egress hook, which checks nothing but that.
    fn is_unencrypted(&mut self, device: IfIndex, progress: &Progress) -> Result<bool> {
        let settings = self.instance.live.settings.get(&0)?;
        if !settings.is_some_and(|it| it.flags.has(SettingsFlags::ONLY_ENCRYPTED)) {
            return Ok(false);
        }
        let mut rest = Progress {
            tuple: progress.tuple,
            steps: progress.steps.clone(),
        };
        let outcome = self.run_hook(device, Direction::Egress, &mut rest)?;
        Ok(matches!(
            outcome,
            Some(Outcome::Dropped {
                reason: DropReason::Unencrypted,
                ..
            })
        ))
    }

    /// The device that has our program: this one or, for another CNI's bridge, one of its ports.
    /// Any port will do, as the program treats all alike.
    fn device_with_program(
        &mut self,
        device: IfIndex,
        direction: Direction,
    ) -> Result<Option<IfIndex>> {
        let is_bridge = (self.devices.get(&device)).is_some_and(|it| it.kind == LinkKind::Bridge);
        let ports = (self.devices.values()).filter(|it| is_bridge && it.master == Some(device));
        for candidate in [device].into_iter().chain(ports.map(|port| port.index)) {
            let links = &self.instance.links;
            if links
                .program(&mut self.netlink, candidate, Hook::Tc(direction))?
                .is_some()
            {
                return Ok(Some(candidate));
            }
        }
        Ok(None)
    }

    fn gateway(&mut self, to: IpAddr, by: IfIndex) -> Result<Option<IpAddr>> {
        Ok(match self.netlink.lookup_route(to, None)? {
            RouteLookup::Unicast {
                device, gateway, ..
            } if device == by => gateway,
            _ => None,
        })
    }

    fn name(&self, device: IfIndex) -> String {
        (self.devices.get(&device)).map_or_else(|| format!("if{}", device.0), |it| it.name.clone())
    }
}

/// Packets are taken to arrive by the device that leads back to their source.
fn ingress_device(
    instance: &Instance,
    netlink: &mut Netlink,
    source: IpAddr,
    destination: IpAddr,
) -> Result<IfIndex> {
    let local = instance.live.locals.get(&source.into())?;
    if let Some(pod) = local.filter(|local| local.flags.has(LocalFlags::POD)) {
        return Ok(pod.device);
    }
    // Only pods' packets for another node's own address take the WireGuard device.
    let has = |ip: IpAddr, flags| {
        let key = RangeKey {
            prefix_bits: 128,
            address: ip.into(),
        };
        (instance.live.ranges.get(&key)).map(|it| it.is_some_and(|it| it.has(flags)))
    };
    if has(source, RangeFlags::WIREGUARD_PEER)?
        && has(destination, RangeFlags::LOCAL_PODS)?
        && let Some(device) = netlink.link(WIREGUARD_DEVICE)?
    {
        return Ok(device.index);
    }
    match netlink.lookup_route(source, None)? {
        RouteLookup::Local { .. } => Ok(IfIndex::NONE),
        RouteLookup::Unicast { device, .. } => Ok(device),
        RouteLookup::Unreachable | RouteLookup::Dropped => {
            Err(io::Error::other("this node has no route back to it"))
                .context(|| format!("tell by which device {source} would arrive"))
        }
    }
}
