//! The packet socket on which a node asks for, announces and hears of one family's addresses.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use fairlead_abi::{HANDLED_MARK, IfIndex, Mac};
use fairlead_model::address::Family;
use fairlead_model::load_balancers::l2::{Attachment, Heard, Tag};
use nix::errno::Errno;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{self, LinkAddr, MsgFlags, sockopt};
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::frames;
use crate::error::{Context, Result};

/// Room for a burst about a few thousand addresses.
const BUFFER_BYTES: usize = 4 << 20;
const FRAME_BYTES: usize = 256;
/// A flood must not keep heartbeats from being sent.
const RECEIVE_BATCH: usize = 4096;

const LOAD_BYTE: u16 = (libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16;
const JUMP_IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
const RETURN: u16 = (libc::BPF_RET | libc::BPF_K) as u16;

/// Keeps the rest of the node's IPv6 traffic out of the socket.
const ONLY_ADVERTISEMENTS: [SockFilter; 6] = [
    SockFilter::new(LOAD_BYTE, 0, 0, 14 + 6),
    SockFilter::new(JUMP_IF_EQUAL, 0, 3, libc::IPPROTO_ICMPV6 as u32),
    SockFilter::new(LOAD_BYTE, 0, 0, 14 + 40),
    SockFilter::new(JUMP_IF_EQUAL, 0, 1, frames::ADVERTISEMENT as u32),
    SockFilter::new(RETURN, 0, 0, FRAME_BYTES as u32),
    SockFilter::new(RETURN, 0, 0, 0),
];

pub struct NeighbourSocket {
    socket: AsyncFd<Socket>,
    devices: HashMap<IfIndex, LinkAddr>,
}

impl NeighbourSocket {
    /// Needs `CAP_NET_RAW`. It hears every device. Call it on a runtime.
    #[allow(unsafe_code)]
    pub fn open(family: Family) -> Result<Self> {
        let ether_type = match family {
            Family::V4 => libc::ETH_P_ARP,
            Family::V6 => libc::ETH_P_IPV6,
        };
        let open = || {
            let protocol = i32::from((ether_type as u16).to_be()).into();
            let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol))?;
            if family == Family::V6 {
                socket.attach_filter(&ONLY_ADVERTISEMENTS)?;
            }
            // Our egress hook passes it without tracking a flow.
            socket.set_mark(HANDLED_MARK)?;
            // Refused in a user namespace, where the usual sizes have to do.
            let _ = socket::setsockopt(&socket, sockopt::SndBufForce, &BUFFER_BYTES);
            let _ = socket::setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES);
            // SAFETY: the socket owns its descriptor, and is never swapped for another.
            let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) };
            std::io::Result::Ok(socket?)
        };
        Ok(Self {
            socket: open().context(|| "open a packet socket".into())?,
            devices: HashMap::new(),
        })
    }

    pub fn ask(&mut self, ip: IpAddr, from: Attachment, to: Option<Mac>, tag: Tag) -> Result<()> {
        let frame = frames::request(ip, from, to, tag);
        frame.map_or(Ok(()), |frame| self.send(from.device, &frame))
    }

    /// To one MAC, or else to the whole link.
    pub fn announce(
        &mut self,
        ip: IpAddr,
        from: Attachment,
        to: Option<Mac>,
        tag: Tag,
    ) -> Result<()> {
        let frames = frames::announcements(ip, from.mac, to, tag);
        (frames.iter()).try_for_each(|frame| self.send(from.device, frame))
    }

    /// Waits until more has arrived.
    pub async fn readable(&self) -> Result<()> {
        let ready = self.socket.readable().await.map(|mut it| it.clear_ready());
        ready.context(|| "wait on a packet socket".into())
    }

    /// What has arrived. It does not wait.
    pub fn receive(&self) -> Vec<Heard> {
        let (mut frame, mut heard) = ([0; FRAME_BYTES], Vec::new());
        for _ in 0..RECEIVE_BATCH {
            match socket::recvfrom::<LinkAddr>(self.socket.as_raw_fd(), &mut frame) {
                Err(Errno::EAGAIN) => break,
                // Such a frame may be of a VLAN that the node is not on.
                Ok((length, Some(from))) if from.pkttype() != libc::PACKET_OTHERHOST => {
                    let device = IfIndex(from.ifindex() as u32);
                    heard.extend(frame.get(..length).and_then(|it| frames::read(device, it)));
                }
                _ => {}
            }
        }
        heard
    }

    fn send(&mut self, device: IfIndex, frame: &[u8]) -> Result<()> {
        if !self.devices.contains_key(&device) {
            let listed = getifaddrs().context(|| "list devices".into())?;
            let links = listed.filter_map(|it| it.address?.as_link_addr().copied());
            self.devices = links.map(|it| (IfIndex(it.ifindex() as u32), it)).collect();
        }
        let link = self.devices.get(&device).ok_or(Errno::ENODEV);
        let sent = link
            .and_then(|it| socket::sendto(self.socket.as_raw_fd(), frame, it, MsgFlags::empty()));
        (sent.map(drop)).context(|| format!("send a frame on device {}", device.0))
    }
}
