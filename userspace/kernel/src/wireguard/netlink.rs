//! The kernel's device, by generic netlink.

use std::io;

use fairlead_model::network::WIREGUARD_DEVICE;
use fairlead_model::objects::PublicKey;
use ipnet::IpNet;
use netlink_packet_wireguard::{
    WireguardAddressFamily, WireguardAllowedIp, WireguardAllowedIpAttr as IpAttribute,
    WireguardAttribute as Attribute, WireguardCmd, WireguardPeer,
    WireguardPeerAttribute as PeerAttribute, WireguardPeerFlags,
};
use rtnetlink::packet_core::{DefaultNla, Emitable, NlasIterator, Parseable};
use rtnetlink::sys::protocols::NETLINK_GENERIC;

use super::{Control, Device, PeerChange};
use crate::netlink::raw::RawSocket;
use crate::netlink::wire::attribute;

/// A command, a version and two spare bytes.
const HEADER_BYTES: usize = 4;

pub struct Kernel {
    socket: RawSocket,
    family: u16,
}

fn message(command: u8, attributes: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; HEADER_BYTES + attributes.buffer_len()];
    bytes[..2].copy_from_slice(&[command, 1]);
    attributes.emit(&mut bytes[HEADER_BYTES..]);
    bytes
}

fn request(command: WireguardCmd, attribute: Option<Attribute>) -> Vec<u8> {
    let attributes = Vec::from_iter(
        [Attribute::IfName(WIREGUARD_DEVICE.into())]
            .into_iter()
            .chain(attribute),
    );
    message(command.into(), &attributes.as_slice())
}

impl Kernel {
    pub fn open() -> io::Result<Self> {
        let mut socket = RawSocket::open(NETLINK_GENERIC)?;
        let name = DefaultNla::new(libc::CTRL_ATTR_FAMILY_NAME as u16, b"wireguard\0".into());
        let question = message(libc::CTRL_CMD_GETFAMILY as u8, &name);
        let answer = socket.get(libc::GENL_ID_CTRL as u16, &question)?;
        let id = attribute(&answer, HEADER_BYTES, libc::CTRL_ATTR_FAMILY_ID as u16);
        let id = id
            .and_then(<[u8]>::first_chunk)
            .ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self {
            socket,
            family: u16::from_ne_bytes(*id),
        })
    }

    fn set(&mut self, attribute: Attribute) -> io::Result<()> {
        let request = request(WireguardCmd::SetDevice, Some(attribute));
        self.socket.get(self.family, &request).map(drop)
    }
}

impl Control for Kernel {
    fn read(&mut self) -> io::Result<Device> {
        let (mut device, mut is_whole) = (Device::default(), true);
        let request = request(WireguardCmd::GetDevice, None);
        self.socket.dump(self.family, &request, |payload| {
            for part in NlasIterator::new(payload.get(HEADER_BYTES..).unwrap_or_default()) {
                // The parser's errors quote bytes, which may be the private key's.
                match part.ok().and_then(|it| Attribute::parse(&it).ok()) {
                    Some(Attribute::PublicKey(key)) => device.public_key = Some(PublicKey(key)),
                    Some(Attribute::ListenPort(port)) => device.port = port,
                    Some(Attribute::Peers(peers)) => {
                        peers.into_iter().for_each(|it| add_peer(&mut device, it))
                    }
                    Some(_) => {}
                    None => is_whole = false,
                }
            }
        })?;
        is_whole
            .then_some(device)
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    fn set_private_key(&mut self, key: [u8; 32]) -> io::Result<()> {
        self.set(Attribute::PrivateKey(key))
    }

    fn set_port(&mut self, port: u16) -> io::Result<()> {
        self.set(Attribute::ListenPort(port))
    }

    fn change(&mut self, changes: &[PeerChange]) -> io::Result<()> {
        self.set(Attribute::Peers(changes.iter().map(encode).collect()))
    }
}

/// One peer may span two messages.
fn add_peer(device: &mut Device, WireguardPeer(attributes): WireguardPeer) {
    let key = attributes.iter().find_map(|it| match it {
        PeerAttribute::PublicKey(key) => Some(PublicKey(*key)),
        _ => None,
    });
    let Some(key) = key else { return };
    let peer = device.peers.entry(key).or_default();
    for attribute in attributes {
        match attribute {
            PeerAttribute::Endpoint(endpoint) => peer.endpoint = Some(endpoint),
            PeerAttribute::LastHandshake(time) if time.seconds != 0 => {
                device.handshaken.insert(key);
            }
            PeerAttribute::AllowedIps(all) => peer.allowed_ips.extend(all.iter().filter_map(range)),
            _ => {}
        }
    }
}

fn range(WireguardAllowedIp(attributes): &WireguardAllowedIp) -> Option<IpNet> {
    let (mut address, mut length) = (None, None);
    for attribute in attributes {
        match *attribute {
            IpAttribute::IpAddr(ip) => address = Some(ip),
            IpAttribute::Cidr(bits) => length = Some(bits),
            _ => {}
        }
    }
    IpNet::new(address?, length?).ok()
}

fn encode(change: &PeerChange) -> WireguardPeer {
    let allowed = |range: &IpNet| {
        WireguardAllowedIp(vec![
            IpAttribute::Family(match range {
                IpNet::V4(_) => WireguardAddressFamily::Ipv4,
                IpNet::V6(_) => WireguardAddressFamily::Ipv6,
            }),
            IpAttribute::IpAddr(range.addr()),
            IpAttribute::Cidr(range.prefix_len()),
        ])
    };
    WireguardPeer(match change {
        PeerChange::Remove(key) => vec![
            PeerAttribute::PublicKey(key.0),
            PeerAttribute::Flags(WireguardPeerFlags::RemoveMe),
        ],
        PeerChange::Keepalive(key, seconds) => vec![
            PeerAttribute::PublicKey(key.0),
            PeerAttribute::PersistentKeepalive(*seconds),
        ],
        PeerChange::Add(key, peer) => {
            let ips = PeerAttribute::AllowedIps(peer.allowed_ips.iter().map(allowed).collect());
            let both = [PeerAttribute::PublicKey(key.0), ips].into_iter();
            both.chain(peer.endpoint.map(PeerAttribute::Endpoint))
                .collect()
        }
    })
}
