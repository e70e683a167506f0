//! Tells when the host's devices, addresses, routes or routing rules change.

use std::collections::HashSet;
use std::net::IpAddr;
use std::os::fd::AsFd;

use fairlead_abi::{IfIndex, Subject};
use fairlead_model::network::is_pod_device;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use super::routes::RouteClass;
use super::wire::{RECEIVE_BYTES, messages, receive, subscribe};
use super::{addresses, links, policy_routing, routes, rules};
use crate::error::{Context, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Something that the node's plan depends on.
    Host,
    /// Packets of these flows may now have another route.
    Route(Subject),
    /// The pod veth of this name was deleted.
    PodGone(String),
    /// Changes came faster than they were read, so anything may have happened.
    Missed,
}

pub struct Monitor {
    socket: Socket,
    buffer: Vec<u8>,
    /// Pods come and go all the time, and make no difference to the plan.
    pod_devices: HashSet<IfIndex>,
}

impl Monitor {
    pub fn open() -> Result<Self> {
        let groups = libc::RTMGRP_LINK
            | libc::RTMGRP_IPV4_IFADDR
            | libc::RTMGRP_IPV6_IFADDR
            | libc::RTMGRP_IPV4_ROUTE
            | libc::RTMGRP_IPV6_ROUTE
            | libc::RTMGRP_IPV4_RULE
            | 1 << (libc::RTNLGRP_IPV6_RULE - 1);
        let socket = subscribe(NETLINK_ROUTE, groups.cast_unsigned());
        Ok(Self {
            socket: socket.context(|| "listen for network changes".into())?,
            buffer: Vec::with_capacity(RECEIVE_BYTES),
            pod_devices: HashSet::new(),
        })
    }

    /// Blocks for up to a second, until the kernel sends a notification. It may not be relevant.
    pub fn wait(&mut self) -> Result<Vec<Change>> {
        let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        match poll(&mut socket, 1000_u16) {
            Ok(0) | Err(Errno::EINTR) => return Ok(Vec::new()),
            ready => ready.context(|| "wait for network changes".into())?,
        };
        match receive(&self.socket, &mut self.buffer) {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                self.pod_devices.clear();
                return Ok(vec![Change::Missed]);
            }
            outcome => outcome.context(|| "read network changes".into())?,
        }
        let pods = &mut self.pod_devices;
        let changes = messages(&self.buffer).flat_map(|message| {
            let (kind, payload) = (message.message_type(), message.payload());
            [
                classify(pods, kind, payload),
                rerouted(kind, payload).map(Change::Route),
            ]
        });
        Ok(changes.flatten().collect())
    }
}

fn rerouted(kind: u16, payload: &[u8]) -> Option<Subject> {
    let destination = match kind {
        // Our rules for single ports apply only to the node's own sockets.
        libc::RTM_NEWRULE | libc::RTM_DELRULE if rules::read(payload).is_none() => {
            return Some(Subject::ALL_FLOWS);
        }
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => routes::read(payload)?.destination,
        _ => return None,
    };
    match destination.addr() {
        ip if ip.is_multicast() => None,
        IpAddr::V6(ip) if ip.is_unicast_link_local() => None,
        ip if destination.prefix_len() == destination.max_prefix_len() => Some(ip.into()),
        _ => Some(Subject::ALL_FLOWS),
    }
}

fn classify(pods: &mut HashSet<IfIndex>, kind: u16, payload: &[u8]) -> Option<Change> {
    let matters = match kind {
        libc::RTM_NEWLINK | libc::RTM_DELLINK => {
            let link = links::read(payload)?;
            if !is_pod_device(&link.name) {
                return Some(Change::Host);
            }
            if kind == libc::RTM_DELLINK {
                pods.remove(&link.index);
                return Some(Change::PodGone(link.name));
            }
            pods.insert(link.index);
            false
        }
        libc::RTM_NEWADDR | libc::RTM_DELADDR => !pods.contains(&addresses::read(payload)?.device),
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
            let route = routes::read(payload)?;
            match route.class() {
                Some(class) => class != RouteClass::Pod && kind == libc::RTM_DELROUTE,
                // Even a blackhole there can make a routing rule apply to pods.
                None if policy_routing::side_route(payload).is_some() => true,
                None => {
                    route.carries_traffic() && !route.devices.iter().any(|of| pods.contains(of))
                }
            }
        }
        libc::RTM_NEWRULE => rules::read(payload).is_none(),
        // systemd-networkd deletes the rules that it did not make, ours among them.
        libc::RTM_DELRULE => true,
        _ => false,
    };
    matters.then_some(Change::Host)
}
