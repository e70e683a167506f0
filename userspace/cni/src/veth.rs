//! Deletes a pod's veth without the agent. One fixed request is not worth a netlink library.

use std::os::fd::AsRawFd;

use fairlead_api::cni::Code;
use nix::errno::Errno;
use nix::libc::{IFLA_IFNAME, NLM_F_ACK, NLM_F_REQUEST, RTM_DELLINK};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

use crate::Result;

const MESSAGE_HEADER: usize = 16;
const LINK_HEADER: usize = 16;
const NAME_ATTRIBUTE: usize = 4 + 16;
const REQUEST: usize = MESSAGE_HEADER + LINK_HEADER + NAME_ATTRIBUTE;

/// Succeeds if there is no such device.
pub fn delete(name: &str) -> Result<()> {
    match exchange(&request(name)) {
        Ok(()) | Err(Errno::ENODEV) => Ok(()),
        Err(error) => {
            Err(Code::IO.because(format_args!("cannot delete the device {name}: {error}")))
        }
    }
}

fn request(name: &str) -> Vec<u8> {
    let mut bytes = (REQUEST as u32).to_ne_bytes().to_vec();
    bytes.extend(RTM_DELLINK.to_ne_bytes());
    bytes.extend(((NLM_F_REQUEST | NLM_F_ACK) as u16).to_ne_bytes());
    bytes.resize(MESSAGE_HEADER + LINK_HEADER, 0);
    bytes.extend((NAME_ATTRIBUTE as u16).to_ne_bytes());
    bytes.extend(IFLA_IFNAME.to_ne_bytes());
    bytes.extend(name.as_bytes());
    bytes.resize(REQUEST, 0);
    bytes
}

fn exchange(request: &[u8]) -> nix::Result<()> {
    let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkRoute);
    let netlink = socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    send(netlink.as_raw_fd(), request, MsgFlags::empty())?;
    let mut answer = [0; MESSAGE_HEADER + size_of::<i32>()];
    recv(netlink.as_raw_fd(), &mut answer, MsgFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(Errno::from_raw(-code)),
    }
}
