//! WireGuard for a lab on any kernel, and a look at what crosses the link between nodes.

use std::io::Read;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use etherparse::{LaxNetSlice, LaxSlicedPacket};
use fairlead_model::network::WIREGUARD_DEVICE;
use socket2::{Domain, Socket, Type};

use crate::{Daemon, Lab, Node, programs, wait_until};

pub const MARKER: &[u8] = b"a marker that only pods send";

/// `wireguard-go`, whose device a debug build of the agent adopts. It ends with that device.
pub struct WireGuardGo(Daemon);

impl WireGuardGo {
    pub fn new(node: &Node) -> Self {
        // Its socket has a fixed path. The node has mounts of its own.
        node.run("mount -t tmpfs run /run");
        Self(Daemon::new(
            "wireguard-go",
            node.directory().join("wireguard-go.log"),
        ))
    }

    /// Makes a new device, without a key.
    pub fn start(&self, node: &Node) {
        wait_until("the last device to be gone", || !self.0.is_running());
        let mut command = node.command(programs::tool("wireguard-go"));
        command.args(["--foreground", WIREGUARD_DEVICE]);
        self.0.start(command);
        wait_until("its socket", || {
            node.run("ls -R /run")
                .contains(&format!("{WIREGUARD_DEVICE}.sock"))
        });
    }
}

/// Of the frames that have no end at the outside host.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Captured {
    pub markers: usize,
    pub fragments: usize,
}

/// Watches every port of the router while `work` runs.
pub fn capture<T>(lab: &Lab, work: impl FnOnce() -> T) -> (Captured, T) {
    let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be());
    let open = || Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol.into()));
    let socket = lab.router().enter(open).expect("a packet socket");
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &(64 << 20))
        .unwrap();
    socket
        .set_read_timeout(Some(Duration::from_millis(20)))
        .unwrap();
    let is_over = AtomicBool::new(false);
    let read = || {
        let (mut captured, mut buffer) = (Captured::default(), vec![0; 1 << 16]);
        loop {
            let was_over = is_over.load(Relaxed);
            match (&socket).read(&mut buffer) {
                Ok(length) => captured.add(&buffer[..length], lab.outside().ips()),
                Err(_) if was_over => return captured,
                Err(_) => {}
            }
        }
    };
    thread::scope(|scope| {
        let reader = scope.spawn(read);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, Relaxed);
        let outcome = outcome.unwrap_or_else(|cause| std::panic::resume_unwind(cause));
        (reader.join().unwrap(), outcome)
    })
}

impl Captured {
    fn add(&mut self, frame: &[u8], outside: &[IpAddr]) {
        let net = LaxSlicedPacket::from_ethernet(frame)
            .ok()
            .and_then(|it| it.net);
        let (ends, is_fragment): ([IpAddr; 2], _) = match &net {
            Some(LaxNetSlice::Ipv4(ip)) => (
                [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into),
                ip.is_payload_fragmented(),
            ),
            Some(LaxNetSlice::Ipv6(ip)) => (
                [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into),
                ip.is_payload_fragmented(),
            ),
            _ => return,
        };
        if !ends.iter().any(|ip| outside.contains(ip)) {
            // A marker is at the start of its payload.
            let start = &frame[..frame.len().min(256)];
            self.markers += usize::from(start.windows(MARKER.len()).any(|it| it == MARKER));
            self.fragments += usize::from(is_fragment);
        }
    }
}
