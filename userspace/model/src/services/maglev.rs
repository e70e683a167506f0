//! Maglev tables (Eisenbud and others, NSDI 2016): slots shared out evenly among backends, in a way
//! that depends only on who the backends are, and changes little when one comes or goes.
//!
//! Nodes must agree on these tables also while they run different releases: never change them.

use std::hash::Hasher;
use std::net::{IpAddr, SocketAddr};

use siphasher::sip::SipHasher13;

/// The most backends that each size is for. Sizes are prime, so any stride visits every slot. They
/// are few, because a change of size moves nearly every flow.
const SIZES: [(usize, usize); 3] = [(16, 509), (256, 16_381), (8192, 65_521)];

/// The backend of each slot. `backends` must be sorted.
pub(super) fn table(backends: &[SocketAddr]) -> Vec<SocketAddr> {
    let size = SIZES.iter().find(|&&(most, _)| backends.len() <= most);
    // One backend needs no table, and a table for more than the largest would be too uneven.
    let Some(&(_, size)) = size.filter(|_| backends.len() > 1) else {
        return backends.to_vec();
    };
    let mut walks = Vec::from_iter(backends.iter().map(|backend| Walk::of(backend, size)));
    let mut slots = vec![None; size];
    for turn in (0..backends.len()).cycle().take(size) {
        let walk = &mut walks[turn];
        while slots[walk.at].is_some() {
            walk.at = (walk.at + walk.stride) % size;
        }
        slots[walk.at] = Some(backends[turn]);
    }
    slots.into_iter().flatten().collect()
}

/// The order in which one backend would like the slots.
struct Walk {
    at: usize,
    stride: usize,
}

impl Walk {
    fn of(backend: &SocketAddr, size: usize) -> Self {
        let mut hasher = SipHasher13::new();
        match backend.ip() {
            IpAddr::V4(ip) => hasher.write(&ip.octets()),
            IpAddr::V6(ip) => hasher.write(&ip.octets()),
        }
        hasher.write(&backend.port().to_be_bytes());
        let hash = hasher.finish();
        Self {
            at: (hash >> 32) as usize % size,
            stride: 1 + hash as u32 as usize % (size - 1),
        }
    }
}
