//! TCP MD5 signatures (RFC 2385). No crate of ours wraps the socket option.

#![allow(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

use socket2::{SockAddr, SockAddrStorage};

pub const MAX_KEY_BYTES: usize = 80;

/// The kernel's `struct tcp_md5sig`.
#[repr(C)]
struct Signature {
    address: SockAddrStorage,
    flags: u8,
    prefix_length: u8,
    key_length: u16,
    device: i32,
    key: [u8; MAX_KEY_BYTES],
}

/// Call it before `connect`.
pub fn set_md5_key(socket: BorrowedFd<'_>, peer: IpAddr, key: &[u8]) -> io::Result<()> {
    let mut signature = Signature {
        address: SockAddr::from(SocketAddr::new(peer, 0)).as_storage(),
        flags: 0,
        prefix_length: 0,
        key_length: key.len() as u16,
        device: 0,
        key: [0; MAX_KEY_BYTES],
    };
    let room = signature.key.get_mut(..key.len());
    room.ok_or(io::ErrorKind::InvalidInput)?
        .copy_from_slice(key);
    // SAFETY: the kernel only reads the value, whose pointer and size these are.
    let outcome = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_MD5SIG,
            (&raw const signature).cast(),
            size_of::<Signature>() as libc::socklen_t,
        )
    };
    Ok(nix::errno::Errno::result(outcome).map(drop)?)
}
