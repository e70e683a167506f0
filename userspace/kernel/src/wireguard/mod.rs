//! The WireGuard device's key and peers. The private key exists only in the device.

mod netlink;
#[cfg(debug_assertions)]
mod user_space;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read};

use fairlead_model::network::{WIREGUARD_DEVICE, WIREGUARD_PORT, WireGuardPeer};
use fairlead_model::objects::PublicKey;

use crate::error::{Context, Result};

pub type Peers = HashMap<PublicKey, WireGuardPeer>;

/// An attribute holds 64 KiB.
const PEERS_PER_MESSAGE: usize = 100;

#[derive(Debug, Default)]
pub struct Device {
    pub public_key: Option<PublicKey>,
    pub port: u16,
    pub peers: Peers,
    pub handshaken: HashSet<PublicKey>,
}

enum PeerChange {
    /// Allowed IPs are only ever added. Replacing them would drop packets meanwhile.
    Add(PublicKey, WireGuardPeer),
    Remove(PublicKey),
    /// In seconds. Zero turns it off.
    Keepalive(PublicKey, u16),
}

trait Control: Send {
    fn read(&mut self) -> io::Result<Device>;
    fn set_private_key(&mut self, key: [u8; 32]) -> io::Result<()>;
    fn set_port(&mut self, port: u16) -> io::Result<()>;
    fn change(&mut self, changes: &[PeerChange]) -> io::Result<()>;
}

pub struct WireGuard(Box<dyn Control>);

fn action(what: &str) -> String {
    format!("{what} of {WIREGUARD_DEVICE}")
}

fn random_key() -> Result<[u8; 32]> {
    let mut key = [0; 32];
    let read = File::open("/dev/urandom").and_then(|mut file| file.read_exact(&mut key));
    read.map(|()| key).context(|| "read /dev/urandom".into())
}

impl WireGuard {
    /// The device must exist.
    pub fn open() -> Result<Self> {
        #[cfg(debug_assertions)]
        if let Some(control) = user_space::UserSpace::find() {
            return Ok(Self(Box::new(control)));
        }
        let control = netlink::Kernel::open().context(|| "reach the kernel's WireGuard".into())?;
        Ok(Self(Box::new(control)))
    }

    pub fn read(&mut self) -> Result<Device> {
        self.0.read().context(|| action("read the peers"))
    }

    /// Gives a new device its key and port, and adopts those of any other.
    pub fn adopt(&mut self) -> Result<Device> {
        let found = self.read()?;
        if found.public_key.is_some() && found.port == WIREGUARD_PORT {
            return Ok(found);
        }
        if found.public_key.is_none() {
            self.replace_key()?;
        }
        (self.0.set_port(WIREGUARD_PORT))
            .context(|| action(&format!("open UDP port {WIREGUARD_PORT}")))?;
        self.read()
    }

    /// It ends every session.
    pub fn replace_key(&mut self) -> Result<()> {
        (self.0.set_private_key(random_key()?)).context(|| action("set the key"))
    }

    /// Writes the peers that are new or lack something, and returns how many.
    pub fn add_peers(&mut self, desired: &Peers, found: &Peers) -> Result<u64> {
        let is_there = |key, peer: &WireGuardPeer| {
            found.get(key).is_some_and(|it| {
                it.endpoint == peer.endpoint && it.allowed_ips.is_superset(&peer.allowed_ips)
            })
        };
        let missing = desired.iter().filter(|(key, peer)| !is_there(key, peer));
        self.write(
            missing
                .map(|(&key, peer)| PeerChange::Add(key, peer.clone()))
                .collect(),
        )
    }

    /// Removes what is not desired. Call it once no route needs that.
    pub fn prune_peers(&mut self, desired: &Peers, found: &Peers) -> Result<u64> {
        let wanted = HashSet::<_>::from_iter(desired.values().flat_map(|it| &it.allowed_ips));
        let (mut changes, mut surplus) = (Vec::new(), WireGuardPeer::default());
        for (key, peer) in found {
            match desired.contains_key(key) {
                true => (surplus.allowed_ips)
                    .extend(peer.allowed_ips.iter().filter(|it| !wanted.contains(it))),
                false => changes.push(PeerChange::Remove(*key)),
            }
        }
        // Before Linux 6.16, one allowed IP can be removed only with its peer.
        for part in Vec::from_iter(surplus.allowed_ips).chunks(8) {
            let (key, allowed_ips) = (PublicKey(random_key()?), part.iter().copied().collect());
            let peer = WireGuardPeer {
                endpoint: None,
                allowed_ips,
            };
            changes.extend([PeerChange::Add(key, peer), PeerChange::Remove(key)]);
        }
        self.write(changes)
    }

    /// Turning keepalives on sends one at once, which needs a handshake.
    pub fn start_handshakes(&mut self, peers: &[PublicKey]) -> Result<()> {
        let both = |&key| [60, 0].map(|seconds| PeerChange::Keepalive(key, seconds));
        self.write(peers.iter().flat_map(both).collect()).map(drop)
    }

    fn write(&mut self, changes: Vec<PeerChange>) -> Result<u64> {
        for part in changes.chunks(PEERS_PER_MESSAGE) {
            self.0.change(part).context(|| action("write the peers"))?;
        }
        Ok(changes.len() as u64)
    }
}
