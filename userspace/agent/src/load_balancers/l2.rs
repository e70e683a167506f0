//! Runs the model's claim protocol with packet sockets, the responder's map and a clock.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_core::change::Event;
use fairlead_kernel::Result;
use fairlead_kernel::load_balancers::{NeighbourSocket, Responders};
use fairlead_model::address::Family;
use fairlead_model::load_balancers::View;
use fairlead_model::load_balancers::l2::{self, Action, Claims, NodeId, Tag};
use fairlead_model::objects::Kind;
use tokio::time::{sleep, sleep_until};

use super::status::show_mac;
use super::{Views, next_view};
use crate::health::Heartbeat;
use crate::observer::Observer;
use crate::source::kube::Events;

const TOPIC: &str = "l2";
const RETRY_PERIOD: Duration = Duration::from_secs(5);
const REPORT_PERIOD: Duration = Duration::from_millis(200);

/// Until the first view, the kernel answers for what it answered for before.
pub async fn run(
    observer: Arc<Observer>,
    mut responders: Responders,
    events: Events,
    mut views: Views,
) {
    loop {
        views.mark_changed();
        let view = next_view(&mut views).await;
        let outcome = match Announcer::open(&observer, &mut responders, &events) {
            Ok(mut announcer) => announcer.run(view, &mut views).await,
            Err(error) => Err(error),
        };
        let Err(error) = outcome;
        let remedy = match error.is(nix::libc::EPERM) {
            true => ". Add NET_RAW to the container's securityContext.capabilities",
            false => "",
        };
        let problem = format!("this node claims no load-balancer address: {error}{remedy}");
        tracing::error!("{problem}");
        observer.health.set_problem(TOPIC, Some(problem));
        sleep(RETRY_PERIOD).await;
    }
}

struct Announcer<'a> {
    observer: &'a Observer,
    events: &'a Events,
    responders: &'a mut Responders,
    /// Indexed by `Family`.
    sockets: [NeighbourSocket; 2],
    claims: Claims,
    /// For requests.
    tag: Tag,
    view: Arc<View>,
    /// What has been announced, and not released since.
    held: BTreeSet<IpAddr>,
    must_sync_groups: bool,
}

impl<'a> Announcer<'a> {
    fn open(
        observer: &'a Observer,
        responders: &'a mut Responders,
        events: &'a Events,
    ) -> Result<Self> {
        // Listen first, so that no announcement falls between.
        let sockets = [
            NeighbourSocket::open(Family::V4)?,
            NeighbourSocket::open(Family::V6)?,
        ];
        let name = observer.options.node_name.as_str();
        let (node, flags) = (NodeId::of(name), Default::default());
        observer.health.set_problem(TOPIC, None);
        Ok(Self {
            claims: Claims::new(name.into(), responders.adopt()?, Instant::now()),
            observer,
            events,
            responders,
            sockets,
            tag: Tag { node, flags },
            view: Arc::default(),
            held: BTreeSet::new(),
            must_sync_groups: true,
        })
    }

    async fn run(
        &mut self,
        first: Arc<View>,
        views: &mut Views,
    ) -> Result<std::convert::Infallible> {
        let heartbeat = self.observer.health.heartbeat("L2");
        let (mut view, mut next_report) = (Some(first), Instant::now());
        loop {
            if let Some(view) = view.take() {
                self.set_view(view)?;
            }
            // Before the sockets are read, so that a stall of this thread is not taken for loss.
            let now = Instant::now();
            for socket in &self.sockets {
                let heard = socket.receive();
                heard.iter().for_each(|heard| self.claims.hear(heard, now));
            }
            self.act(now);
            let deadline = self.claims.next_deadline();
            if now >= next_report || deadline.is_none() {
                heartbeat.beat();
                self.report();
                next_report = now + REPORT_PERIOD;
            }
            let [v4, v6] = &self.sockets;
            // What a flood leaves in a socket is read at the next deadline.
            tokio::select! {
                next = next_view(views) => view = Some(next),
                ready = v4.readable() => ready?,
                ready = v6.readable() => ready?,
                () = sleep_until(deadline.unwrap_or(now + Heartbeat::PERIOD).into()) => {}
            }
        }
    }

    fn set_view(&mut self, view: Arc<View>) -> Result<()> {
        if !view.nodes.keys().eq(self.view.nodes.keys()) {
            self.claims.set_nodes(view.nodes.keys().cloned());
        }
        let (links, addresses) = self.responders.host()?;
        let targets = l2::targets(&view, &self.observer.options.node_name, &links, &addresses);
        self.claims.set_targets(targets, Instant::now());
        (self.view, self.must_sync_groups) = (view, true);
        Ok(())
    }

    fn act(&mut self, now: Instant) {
        let (mut has_written, mut error) = (false, None);
        for action in self.claims.poll(now) {
            has_written |= matches!(action, Action::Announce(..));
            error = self.carry_out(action).err().or(error);
        }
        if has_written || error.is_some() {
            let problem =
                error.map(|it| format!("cannot answer for a load-balancer address: {it}"));
            self.observer.health.set_problem(TOPIC, problem);
        }
        if std::mem::take(&mut self.must_sync_groups) {
            let problem = self.responders.sync_groups().err().map(|error| {
                format!("some IPv6 addresses may not resolve: {error}. Raise net.core.optmem_max")
            });
            self.observer.health.set_problem("l2-groups", problem);
        }
    }

    fn carry_out(&mut self, action: Action) -> Result<()> {
        let sent = match action {
            Action::Announce(ip, on, tag) => {
                self.responders.hold(ip, on, tag)?;
                if self.held.insert(ip) {
                    tracing::info!(address = %ip, "answering");
                    self.must_sync_groups |= ip.is_ipv6();
                }
                self.socket(ip).announce(ip, on, None, tag)
            }
            Action::Challenge(ip, on, to, tag) => self.socket(ip).announce(ip, on, Some(to), tag),
            Action::Release(ip, device) => {
                tracing::info!(address = %ip, "no longer answering");
                self.held.remove(&ip);
                self.must_sync_groups |= ip.is_ipv6();
                return self.responders.release(ip, device);
            }
            Action::Ask(ip, on, to) => {
                let tag = self.tag;
                self.socket(ip).ask(ip, on, to, tag)
            }
            Action::Conflict(ip, mac) => {
                self.report_conflict(ip, &show_mac(mac));
                Ok(())
            }
        };
        // It counts as lost.
        sent.unwrap_or_else(|error| tracing::debug!("{error}"));
        Ok(())
    }

    fn socket(&mut self, ip: IpAddr) -> &mut NeighbourSocket {
        &mut self.sockets[Family::of(ip) as usize]
    }

    fn report_conflict(&self, ip: IpAddr, mac: &str) {
        let message = conflict(ip, mac);
        tracing::warn!("{message}");
        for service in self
            .view
            .addresses
            .get(&ip)
            .iter()
            .flat_map(|it| &it.services)
        {
            self.events.publish(Event {
                kind: Kind::Service,
                key: service.key.clone(),
                uid: service.uid.clone(),
                reason: "AddressInUse",
                message: message.clone(),
            });
        }
    }

    fn report(&self) {
        let holders = Vec::from_iter(self.claims.holders());
        let foreign = holders.iter().find_map(|(ip, holder)| {
            let holder = holder.as_ref().filter(|it| it.node.is_none())?;
            Some(conflict(*ip, &show_mac(holder.mac)))
        });
        self.observer.health.set_problem("l2-conflict", foreign);
        self.observer.load_balancers.set_holders(holders);
    }
}

fn conflict(ip: IpAddr, mac: &str) -> String {
    format!(
        "{mac} answers for {ip} and is no Fairlead node, so no node claims the address until it \
         stops. Take the address off that host, or out of the pool"
    )
}
