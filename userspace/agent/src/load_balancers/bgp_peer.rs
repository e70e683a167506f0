//! Dials one BGP peer, and runs the model's `Session` on the connection.

use std::convert::Infallible;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fairlead_api::{BgpSession, BgpState};
use fairlead_kernel::load_balancers::{MAX_KEY_BYTES, set_md5_key};
use fairlead_kernel::netlink::Netlink;
use fairlead_model::address::Family;
use fairlead_model::load_balancers::bgp::{
    Announcements, Config, Parameters, Peer, Session, State,
};
use fairlead_model::load_balancers::l2::NodeId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep_until, timeout};

use crate::health::Heartbeat;
use crate::observer::Observer;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// How long a peer gets to read a NOTIFICATION.
const LINGER: Duration = Duration::from_secs(1);
const ADDRESS_CHECK_PERIOD: Duration = Duration::from_secs(5);

pub struct Speaker<'a> {
    observer: &'a Observer,
    config: &'a Config,
    peer: &'a Peer,
    announcements: watch::Receiver<Announcements>,
    was_forwarding: bool,
    was_established: bool,
    established_at: Option<Instant>,
    backoff: Duration,
    status: BgpSession,
}

impl<'a> Speaker<'a> {
    pub fn new(
        observer: &'a Observer,
        config: &'a Config,
        peer: &'a Peer,
        was_forwarding: bool,
        announcements: watch::Receiver<Announcements>,
    ) -> Self {
        Self {
            observer,
            config,
            peer,
            announcements,
            was_forwarding,
            was_established: false,
            established_at: None,
            backoff: MIN_BACKOFF,
            status: BgpSession {
                peer: peer.address,
                asn: peer.asn,
                state: BgpState::Idle,
                seconds: 0,
                routes: 0,
                graceful_restart: false,
                error: None,
            },
        }
    }

    pub async fn run(mut self) {
        let address = self.peer.address;
        let is_selected = |it: &Announcements| it.peers.contains(&address);
        loop {
            if !is_selected(&self.announcements.borrow()) {
                self.observer.load_balancers.remove_session(address);
                self.observer.health.set_problem(&self.topic(), None);
                self.status.error = None;
            }
            if self.announcements.wait_for(is_selected).await.is_err() {
                return;
            }
            self.report(BgpState::Connect, None);
            let Err(error) = self.converse().await;
            // A peer that drops each session at once is not sent every route several times a second.
            if (self.established_at.take()).is_some_and(|it| it.elapsed() >= MAX_BACKOFF) {
                self.backoff = MIN_BACKOFF;
            }
            let error = format!("{error:#}");
            if self.status.error.as_ref() != Some(&error) {
                tracing::warn!("the BGP session with {address} is down: {error}");
            }
            self.status.error = Some(error);
            self.report(BgpState::Idle, None);
            let pause = self.backoff.mul_f64(0.75 + fastrand::f64() / 4.0);
            let _ = timeout(pause, self.announcements.wait_for(|it| !is_selected(it))).await;
            self.backoff = MAX_BACKOFF.min(self.backoff * 2);
        }
    }

    async fn converse(&mut self) -> Result<Infallible> {
        let mut stream = self.connect().await?;
        let local = stream.local_addr()?.ip();
        let other = other_next_hops(local)?.first().copied();
        let (parameters, mut checked_at) = (self.parameters(local, other), Instant::now());
        let routes = self.announcements.borrow().routes.clone();
        let mut session = Session::new(parameters, routes, Instant::now());
        self.announcements.mark_changed();
        let mut input = vec![0; 4096];
        loop {
            let output = session.poll(Instant::now());
            let sent = timeout(self.config.hold_time, stream.write_all(&output)).await;
            let state = match session.state() {
                State::OpenSent => BgpState::OpenSent,
                State::OpenConfirm => BgpState::OpenConfirm,
                State::Established => BgpState::Established,
                State::Closed(reason) => {
                    // Unread input would turn the close into a reset, which may overtake it.
                    let _ = stream.shutdown().await;
                    let _ =
                        timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
                    bail!(reason.clone());
                }
            };
            sent.context("the peer reads nothing")?
                .context("the connection broke")?;
            self.report(state, Some(&session));
            if checked_at.elapsed() >= ADDRESS_CHECK_PERIOD {
                checked_at = Instant::now();
                // A session's families are fixed. Just closing it keeps the routes.
                let is_stale = other_next_hops(local)
                    .is_ok_and(|now| other.map_or(!now.is_empty(), |it| !now.contains(&it)));
                ensure!(!is_stale, "the addresses of the node's device changed");
            }
            // A peer that sends without pause must not keep the other sessions waiting.
            tokio::task::yield_now().await;
            let deadline = session.next_deadline();
            tokio::select! {
                // What has arrived comes before the hold timer.
                biased;
                Ok(()) = self.announcements.changed() => {
                    let announcements = self.announcements.borrow_and_update();
                    match announcements.peers.contains(&self.peer.address) {
                        true => session.set_routes(announcements.routes.clone()),
                        false => session.cease(),
                    }
                }
                count = stream.read(&mut input) => match count.context("the connection broke")? {
                    0 => bail!("the peer closed the connection: check that it expects this node"),
                    count => session.receive(&input[..count], Instant::now()),
                },
                () = sleep_until(deadline.unwrap_or(Instant::now() + Heartbeat::PERIOD).into()) => {}
            }
        }
    }

    async fn connect(&self) -> Result<TcpStream> {
        let address = self.peer.address;
        let socket = match address.ip() {
            IpAddr::V4(_) => TcpSocket::new_v4()?,
            IpAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_nodelay(true)?;
        // Read for each connection, so that a changed Secret needs no restart.
        if let Some(path) = &self.peer.password_file {
            set_md5_key(socket.as_fd(), address.ip(), &read_key(path)?)
                .context("cannot set the password, for which the kernel needs CONFIG_TCP_MD5SIG")?;
        }
        let connected = timeout(CONNECT_TIMEOUT, socket.connect(address)).await.ok();
        let connected =
            connected.context("no answer: check the peer's address and the password")?;
        connected.context("cannot connect")
    }

    fn parameters(&self, local: IpAddr, other: Option<IpAddr>) -> Parameters {
        let mut next_hops = Vec::from_iter([local].into_iter().chain(other));
        next_hops.sort();
        let NodeId([a, b, c, d, ..]) = NodeId::of(&self.observer.options.node_name);
        Parameters {
            asn: self.config.asn,
            peer_asn: self.peer.asn,
            identifier: match next_hops.first() {
                Some(IpAddr::V4(ip)) => ip.to_bits(),
                // Some routers want one that could be a host's address.
                _ => u32::from_be_bytes([1 + a % 126, b, c, d]),
            },
            hold_seconds: self.config.hold_time.as_secs() as u16,
            restart_seconds: self.config.restart_time.as_secs() as u16,
            has_restarted: !self.was_established,
            kept_forwarding: self.was_forwarding || self.was_established,
            next_hops,
        }
    }

    fn report(&mut self, state: BgpState, session: Option<&Session>) {
        let address = self.peer.address;
        if state == BgpState::Established && self.status.state != state {
            tracing::info!("the BGP session with {address} is established");
            (self.was_established, self.status.error) = (true, None);
            self.established_at = Some(Instant::now());
            self.observer.health.set_awaits_bgp(false);
        }
        let sent = session.map_or(0, Session::route_count);
        let families = Family::ALL.map(|family| session.is_some_and(|it| it.carries(family)));
        (self.status.state, self.status.routes) = (state, sent as u64);
        self.status.graceful_restart = session.is_some_and(Session::has_graceful_restart);
        let problem = (self.status.error.as_ref())
            .map(|error| format!("the BGP session with {address} is down: {error}"));
        self.observer.health.set_problem(&self.topic(), problem);
        (self.observer.load_balancers).set_session(self.status.clone(), families);
    }

    fn topic(&self) -> String {
        format!("bgp {}", self.peer.address)
    }
}

/// The other family's addresses on the device that the session is on, best first. One without a
/// subnet may be a virtual address that moves to another node.
fn other_next_hops(local: IpAddr) -> Result<Vec<IpAddr>> {
    let mut addresses = Netlink::open()?.addresses()?;
    let device = addresses.iter().find(|it| it.ip() == local);
    let device = device.map(|it| it.device);
    addresses.retain(|it| {
        Some(it.device) == device && it.usable && it.ip().is_ipv4() != local.is_ipv4()
    });
    addresses.sort_by_key(|it| {
        (
            it.net.prefix_len() == it.net.max_prefix_len(),
            !it.preferred,
        )
    });
    Ok(addresses.iter().map(|it| it.ip()).collect())
}

fn read_key(path: &Path) -> Result<Vec<u8>> {
    let shown = path.display();
    let file = crate::disk::read(path, 4096);
    let mut key = file.with_context(|| format!("cannot read the password in {shown}"))?;
    while key.pop_if(|byte| matches!(byte, b'\n' | b'\r')).is_some() {}
    ensure!(
        (1..=MAX_KEY_BYTES).contains(&key.len()),
        "the password in {shown} must have 1 to {MAX_KEY_BYTES} bytes"
    );
    Ok(key)
}
