//! One session, from the moment that its TCP connection is open.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::decode::{self, Message, Open};
use super::encode::{self, Path};
use super::routes::Routes;
use super::wire::{Notification, kind};
use crate::address::Family;

/// How long a peer may take to send its OPEN.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Parameters {
    pub asn: u32,
    pub peer_asn: u32,
    pub identifier: u32,
    pub hold_seconds: u16,
    /// Less than 4096. Zero offers no graceful restart.
    pub restart_seconds: u16,
    /// It is this agent's first session with the peer.
    pub has_restarted: bool,
    /// The node has forwarded all along, so the peer may keep its routes.
    pub kept_forwarding: bool,
    /// One for each family that is offered.
    pub next_hops: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    OpenSent,
    OpenConfirm,
    Established,
    /// Send what is left, and close the connection.
    Closed(String),
}

pub struct Session {
    ours: Parameters,
    theirs: Open,
    state: State,
    /// None if it was agreed to be zero.
    hold_time: Option<Duration>,
    last_heard: Instant,
    last_keepalive: Instant,
    routes: Arc<Routes>,
    /// Less than one message.
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Session {
    pub fn new(ours: Parameters, routes: Arc<Routes>, now: Instant) -> Self {
        let mut output = Vec::new();
        encode::open(&mut output, &ours);
        Self {
            ours,
            theirs: Open::default(),
            state: State::OpenSent,
            hold_time: Some(OPEN_TIMEOUT),
            last_heard: now,
            last_keepalive: now,
            routes,
            input: Vec::new(),
            output,
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Whether the peer has said that it keeps routes through a restart.
    pub fn has_graceful_restart(&self) -> bool {
        self.theirs.has_graceful_restart && self.ours.restart_seconds != 0
    }

    /// How many routes the peer has been sent.
    pub fn route_count(&self) -> usize {
        let is_sent = |prefix: &&ipnet::IpNet| self.carries(Family::of(prefix.addr()));
        self.routes.keys().filter(is_sent).count()
    }

    pub fn carries(&self, family: Family) -> bool {
        self.state == State::Established && self.next_hop(family).is_some()
    }

    pub fn receive(&mut self, bytes: &[u8], now: Instant) {
        let input = [&std::mem::take(&mut self.input), bytes].concat();
        let (mut rest, mut refreshed) = (&input[..], [false; 2]);
        while !matches!(self.state, State::Closed(_)) {
            let outcome = match decode::next(&mut rest) {
                Ok(None) => return self.input = rest.to_vec(),
                // Many requests at once get one answer.
                Ok(Some(Message::RouteRefresh(Some(family))))
                    if std::mem::replace(&mut refreshed[family as usize], true) =>
                {
                    Ok(())
                }
                Ok(Some(message)) => self.handle(message, now),
                Err(error) => Err(error),
            };
            self.last_heard = now;
            outcome.unwrap_or_else(|error| self.fail(error));
        }
    }

    pub fn set_routes(&mut self, routes: Arc<Routes>) {
        let before = std::mem::replace(&mut self.routes, routes);
        if self.state == State::Established {
            (Family::ALL.into_iter()).for_each(|family| self.send_changes(family, &before));
        }
    }

    /// Ends the session so that the peer drops its routes at once.
    pub fn cease(&mut self) {
        self.fail(Notification::PEER_DECONFIGURED);
    }

    /// The bytes to send. Call it after every input, and at the next deadline.
    pub fn poll(&mut self, now: Instant) -> Vec<u8> {
        if self.expiry().is_some_and(|at| now >= at) {
            self.fail(Notification::HOLD_TIMER_EXPIRED);
        }
        if self.next_keepalive().is_some_and(|at| now >= at) {
            self.send_keepalive(now);
        }
        std::mem::take(&mut self.output)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.expiry().into_iter().chain(self.next_keepalive()).min()
    }

    fn expiry(&self) -> Option<Instant> {
        Some(self.last_heard + self.hold_time?)
    }

    fn next_keepalive(&self) -> Option<Instant> {
        let hold_time = self.hold_time.filter(|_| self.state != State::OpenSent)?;
        Some(self.last_keepalive + hold_time / 3)
    }

    fn handle(&mut self, message: Message<'_>, now: Instant) -> Result<(), Notification> {
        match (&self.state, message) {
            (_, Message::Notification(error)) => self.close(format!("the peer ended it: {error}")),
            (State::OpenSent, Message::Open(theirs)) => self.accept(theirs, now)?,
            (State::OpenConfirm, Message::Keepalive) => {
                self.state = State::Established;
                for family in Family::ALL {
                    if self.next_hop(family).is_some() {
                        self.send_changes(family, &Routes::new());
                        encode::end_of_rib(&mut self.output, family);
                    }
                }
            }
            (State::Established, Message::RouteRefresh(Some(family))) => {
                self.send_changes(family, &Routes::new());
            }
            (
                State::Established,
                Message::Keepalive | Message::Update(_) | Message::RouteRefresh(_),
            ) => {}
            _ => return Err(Notification::UNEXPECTED_MESSAGE),
        }
        Ok(())
    }

    fn accept(&mut self, theirs: Open, now: Instant) -> Result<(), Notification> {
        if theirs.asn != self.ours.peer_asn {
            return Err(Notification::BAD_PEER_AS);
        }
        if matches!(theirs.hold_seconds, 1 | 2) {
            return Err(Notification::BAD_HOLD_TIME);
        }
        if theirs.identifier == 0 {
            return Err(Notification::BAD_IDENTIFIER);
        }
        let seconds = theirs.hold_seconds.min(self.ours.hold_seconds);
        self.hold_time = (seconds != 0).then(|| Duration::from_secs(seconds.into()));
        (self.theirs, self.state) = (theirs, State::OpenConfirm);
        self.send_keepalive(now);
        Ok(())
    }

    /// None unless both ends have the family.
    fn next_hop(&self, family: Family) -> Option<IpAddr> {
        let mut ours = self.ours.next_hops.iter().copied();
        ours.find(|&ip| Family::of(ip) == family && self.theirs.families.contains(&family))
    }

    fn send_changes(&mut self, family: Family, before: &Routes) {
        let Some(next_hop) = self.next_hop(family) else {
            return;
        };
        let mut by_communities = BTreeMap::<_, Vec<_>>::new();
        for (&prefix, communities) in &*self.routes {
            if Family::of(prefix.addr()) == family && before.get(&prefix) != Some(communities) {
                by_communities.entry(communities).or_default().push(prefix);
            }
        }
        for (communities, prefixes) in by_communities {
            let path = Path {
                external_asn: Some(self.ours.asn).filter(|&asn| asn != self.ours.peer_asn),
                has_four_byte_asns: self.theirs.has_four_byte_asns,
                next_hop,
                communities,
            };
            encode::announce(&mut self.output, &path, &prefixes);
        }
        let gone = (before.keys().copied())
            .filter(|it| Family::of(it.addr()) == family && !self.routes.contains_key(it));
        encode::withdraw(&mut self.output, family, &Vec::from_iter(gone));
    }

    fn send_keepalive(&mut self, now: Instant) {
        encode::message(&mut self.output, kind::KEEPALIVE, &[]);
        self.last_keepalive = now;
    }

    fn fail(&mut self, error: Notification) {
        if !matches!(self.state, State::Closed(_)) {
            encode::notification(&mut self.output, error);
            self.close(format!("this node ended it: {error}"));
        }
    }

    fn close(&mut self, reason: String) {
        (self.state, self.hold_time) = (State::Closed(reason), None);
    }
}
