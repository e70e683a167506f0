//! Peers and communities, as the flags give them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::address::parse_ip;
use crate::objects::Node;

const PORT: u16 = 179;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub asn: u32,
    pub peers: Vec<Peer>,
    pub hold_time: Duration,
    /// How long routers keep the routes of an agent that is away. Zero offers no graceful restart.
    pub restart_time: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub asn: u32,
    pub address: SocketAddr,
    /// Only nodes with all these labels peer with it.
    pub node_labels: Vec<(String, String)>,
    /// Holds the key for TCP MD5.
    pub password_file: Option<PathBuf>,
}

impl Peer {
    /// Reads a list of `ASN@ADDRESS`, each followed by its `KEY=VALUE` settings.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        let mut peers = Vec::<Self>::new();
        for entry in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            match (entry.split_once('='), peers.last_mut()) {
                (Some(("password-file", path)), Some(peer)) => {
                    peer.password_file = Some(path.into())
                }
                (Some(("node", label)), Some(peer)) => {
                    let (key, value) = (label.split_once('='))
                        .ok_or_else(|| format!("{entry:?} is not node=LABEL=VALUE"))?;
                    peer.node_labels.push((key.into(), value.into()));
                }
                _ => peers.push(Self::parse(entry).ok_or_else(|| {
                    format!(
                        "{entry:?} is not a peer like 64512@192.0.2.1, nor node=LABEL=VALUE or \
                         password-file=PATH after one"
                    )
                })?),
            }
        }
        Ok(peers)
    }

    fn parse(text: &str) -> Option<Self> {
        let (asn, address) = text.split_once('@')?;
        let without_port = || Some(SocketAddr::new(parse_ip(address)?, PORT));
        let address = address.parse().ok().or_else(without_port)?;
        let ip = address.ip();
        (!ip.is_unspecified() && !ip.is_multicast()).then_some(Self {
            asn: asn.parse().ok().filter(|&asn| asn != 0)?,
            address,
            node_labels: Vec::new(),
            password_file: None,
        })
    }

    pub fn selects(&self, node: &Node) -> bool {
        (self.node_labels.iter()).all(|(key, value)| node.labels.get(key) == Some(value))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Community {
    /// RFC 1997.
    Standard([u16; 2]),
    /// RFC 8092.
    Large([u32; 3]),
}

impl FromStr for Community {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        fn numbers<T: FromStr, const N: usize>(text: &str) -> Option<[T; N]> {
            let parts = text.split(':').map(|part| part.parse().ok());
            parts.collect::<Option<Vec<T>>>()?.try_into().ok()
        }
        let large = text.strip_prefix("large:").unwrap_or(text);
        match text {
            "no-export" => Some(Self::Standard([0xffff, 0xff01])),
            "no-advertise" => Some(Self::Standard([0xffff, 0xff02])),
            _ => (numbers(text).map(Self::Standard)).or_else(|| numbers(large).map(Self::Large)),
        }
        .ok_or_else(|| format!("{text:?} is not a community like 64512:100 or 4200000000:1:2"))
    }
}
