//! `wireguard-go`'s device, by its text socket. It is for the lab on a kernel without WireGuard, and
//! only debug builds have it: on a real node, traffic would stop with that process.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use fairlead_model::network::WIREGUARD_DEVICE;
use fairlead_model::objects::PublicKey;

use super::{Control, Device, PeerChange};

pub struct UserSpace(PathBuf);

fn hex(key: [u8; 32]) -> String {
    key.map(|byte| format!("{byte:02x}")).concat()
}

fn key(hex: &str) -> PublicKey {
    let byte = |index: usize| u8::from_str_radix(hex.get(2 * index..2 * index + 2)?, 16).ok();
    PublicKey(std::array::from_fn(|index| byte(index).unwrap_or(0)))
}

/// The socket tells only the private key.
fn public_key(private: &str) -> io::Result<Option<PublicKey>> {
    let mut wg = Command::new("wg");
    let mut wg = wg
        .arg("pubkey")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    wg.stdin
        .take()
        .map(|mut input| write!(input, "{}", key(private)))
        .transpose()?;
    Ok(PublicKey::parse(&String::from_utf8_lossy(
        &wg.wait_with_output()?.stdout,
    )))
}

impl UserSpace {
    pub fn find() -> Option<Self> {
        let path = PathBuf::from(format!("/var/run/wireguard/{WIREGUARD_DEVICE}.sock"));
        path.exists().then_some(Self(path))
    }

    fn ask(&self, request: &str) -> io::Result<Vec<String>> {
        let mut stream = UnixStream::connect(&self.0)?;
        writeln!(stream, "{request}")?;
        let lines = BufReader::new(stream).lines();
        let lines = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let mut lines = lines.collect::<io::Result<Vec<_>>>()?;
        match lines.pop().as_deref() {
            Some("errno=0") => Ok(lines),
            _ => Err(io::Error::other("wireguard-go refuses")),
        }
    }

    fn set(&self, lines: &str) -> io::Result<()> {
        self.ask(&format!("set=1\n{lines}")).map(drop)
    }
}

impl Control for UserSpace {
    fn read(&mut self) -> io::Result<Device> {
        let (mut device, mut current) = (Device::default(), None);
        for line in self.ask("get=1\n")? {
            let peer = current.map(|key| device.peers.entry(key).or_default());
            match (line.split_once('=').unwrap_or_default(), peer) {
                (("private_key", value), _) => device.public_key = public_key(value)?,
                (("listen_port", value), _) => device.port = value.parse().unwrap_or(0),
                (("public_key", value), _) => current = Some(key(value)),
                (("last_handshake_time_sec", value), _) if value != "0" => {
                    device.handshaken.extend(current)
                }
                (("endpoint", value), Some(peer)) => peer.endpoint = value.parse().ok(),
                (("allowed_ip", value), Some(peer)) => {
                    peer.allowed_ips.extend(value.parse::<ipnet::IpNet>())
                }
                _ => {}
            }
        }
        Ok(device)
    }

    fn set_private_key(&mut self, key: [u8; 32]) -> io::Result<()> {
        self.set(&format!("private_key={}\n", hex(key)))
    }

    fn set_port(&mut self, port: u16) -> io::Result<()> {
        self.set(&format!("listen_port={port}\n"))
    }

    fn change(&mut self, changes: &[PeerChange]) -> io::Result<()> {
        let lines = changes.iter().map(|change| match change {
            PeerChange::Remove(key) => format!("public_key={}\nremove=true\n", hex(key.0)),
            PeerChange::Keepalive(key, seconds) => format!(
                "public_key={}\npersistent_keepalive_interval={seconds}\n",
                hex(key.0)
            ),
            PeerChange::Add(key, peer) => {
                let endpoint = peer.endpoint.map(|it| format!("endpoint={it}\n"));
                let allowed = peer
                    .allowed_ips
                    .iter()
                    .map(|it| format!("allowed_ip={it}\n"));
                format!(
                    "public_key={}\n{}",
                    hex(key.0),
                    String::from_iter(endpoint.into_iter().chain(allowed))
                )
            }
        });
        self.set(&String::from_iter(lines))
    }
}
