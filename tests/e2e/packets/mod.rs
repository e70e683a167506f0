//! The real programs on made-up packets, with every checksum read back independently.

mod concurrency;
mod errors;
mod fairness;
mod flows;
mod fragments;
mod guards;
mod resize;
mod source_ports;
mod translation;

use std::net::{IpAddr, SocketAddr};

use fairlead_lab::Family;
use fairlead_lab::addresses::{load_balancer_range, nth};
use fairlead_lab::rig::{Rig, remote_pod_ip};

const MAX_FLOWS: u32 = 4096;

fn at(ip: IpAddr, port: u16) -> SocketAddr {
    SocketAddr::new(ip, port)
}

fn frontend(family: Family, n: u32) -> SocketAddr {
    at(nth(load_balancer_range(family), 1 + n), 80)
}

fn remote_backends(family: Family, pods: std::ops::Range<u32>) -> Vec<SocketAddr> {
    Vec::from_iter(pods.map(|pod| at(remote_pod_ip(family, pod), 8080)))
}

fn reversed((from, to): (SocketAddr, SocketAddr)) -> (SocketAddr, SocketAddr) {
    (to, from)
}

/// Loading the programs costs more than any check, so checks share a rig and keep to frontends
/// and ports of their own.
fn check_all(checks: &[fn(&Rig, Family)]) {
    Rig::with(3, MAX_FLOWS, |rig| {
        for check in checks {
            for family in Family::BOTH {
                check(rig, family);
            }
        }
    });
}
