//! What allocation, L2 and BGP last said, for `fairlead status`, `service show` and the metrics.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use fairlead_abi::Mac;
use fairlead_api::{
    Announcement, BgpAnnouncement, BgpSession, BgpState, L2Announcement, LoadBalancerStatus,
    PoolStatus, ServiceInfo,
};
use fairlead_model::load_balancers::bgp::Routes;
use fairlead_model::load_balancers::l2::Holder;
use parking_lot::Mutex;

use super::ViewSender;

#[derive(Default)]
pub struct SharedStatus {
    view: ViewSender,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    leader: Option<String>,
    holders: BTreeMap<IpAddr, Option<Holder>>,
    routes: Arc<Routes>,
    sessions: BTreeMap<SocketAddr, SessionEntry>,
}

struct SessionEntry {
    session: BgpSession,
    /// When it last went up or down.
    since: Instant,
    /// The routes of a family that it lacks.
    unsent: usize,
}

pub fn show_mac(mac: Mac) -> String {
    mac.0.map(|byte| format!("{byte:02x}")).join(":")
}

impl SharedStatus {
    pub(super) fn view_sender(&self) -> ViewSender {
        self.view.clone()
    }

    pub(super) fn set_leader(&self, leader: Option<&str>) {
        self.state.lock().leader = leader.map(Into::into);
    }

    pub(super) fn set_holders(&self, holders: Vec<(IpAddr, Option<Holder>)>) {
        self.state.lock().holders = holders.into_iter().collect();
    }

    pub(super) fn set_routes(&self, routes: Arc<Routes>) {
        self.state.lock().routes = routes;
    }

    pub(super) fn set_session(&self, session: BgpSession, unsent: usize) {
        let (sessions, peer) = (&mut self.state.lock().sessions, session.peer);
        let before = sessions
            .get(&peer)
            .filter(|it| is_up(&it.session) == is_up(&session));
        let since = before.map_or_else(Instant::now, |it| it.since);
        let entry = SessionEntry {
            session,
            since,
            unsent,
        };
        sessions.insert(peer, entry);
    }

    pub(super) fn remove_session(&self, peer: SocketAddr) {
        self.state.lock().sessions.remove(&peer);
    }

    /// A session may lack a family if another has it.
    pub fn problem(&self) -> Option<String> {
        let state = self.state.lock();
        let up = Vec::from_iter(state.sessions.values().filter(|it| is_up(&it.session)));
        let sent: u64 = up.iter().map(|it| it.session.routes).sum();
        let lacking = up.iter().find(|it| it.unsent > 0)?;
        (sent < state.routes.len() as u64).then(|| {
            format!(
                "{} routes are not sent to {}: the session lacks their family. Turn it on in the \
                 router, and give the node's device an address of it",
                lacking.unsent, lacking.session.peer
            )
        })
    }

    pub fn status(&self, node: &str) -> LoadBalancerStatus {
        let (view, state) = (
            self.view.borrow().clone().unwrap_or_default(),
            self.state.lock(),
        );
        let pools = view.usage.iter().map(|usage| PoolStatus {
            name: usage.pool.to_string(),
            family: usage.family.label().into(),
            used: usage.used,
            free: usage.free,
        });
        let is_own = |holder: &Holder| holder.node.as_deref() == Some(node);
        let held = (state.holders.iter()).filter(|(_, it)| it.as_ref().is_some_and(is_own));
        LoadBalancerStatus {
            leader: state.leader.clone(),
            pools: pools.collect(),
            pending: view.pending as u64,
            l2: held.map(|(&ip, _)| ip).collect(),
            routes: state.routes.keys().copied().collect(),
            sessions: state.sessions(),
        }
    }

    /// Adds who announces the Service's addresses.
    pub fn describe(&self, service: &mut ServiceInfo) {
        let (view, state) = (
            self.view.borrow().clone().unwrap_or_default(),
            self.state.lock(),
        );
        let name = (&*service.namespace, &*service.name);
        let own = view.addresses.iter().filter(|(_, it)| {
            (it.services.iter()).any(|it| (&*it.key.namespace, &*it.key.name) == name)
        });
        let announcements = own.map(|(&address, announced)| {
            let holder = state.holders.get(&address);
            let nodes = announced.eligible.iter().filter(|_| announced.is_served);
            Announcement {
                address,
                pool: announced.pool.to_string(),
                l2: announced.by.l2.then(|| L2Announcement {
                    on_link: holder.is_some(),
                    mac: holder.and_then(|it| Some(show_mac(it.as_ref()?.mac))),
                    node: holder.and_then(|it| Some(it.as_ref()?.node.as_ref()?.to_string())),
                }),
                bgp: announced.by.bgp.then(|| BgpAnnouncement {
                    nodes: nodes.map(ToString::to_string).collect(),
                    sessions: state.sessions(),
                }),
            }
        });
        service.announcements = announcements.collect();
    }
}

impl State {
    fn sessions(&self) -> Vec<BgpSession> {
        Vec::from_iter(self.sessions.values().map(|entry| BgpSession {
            seconds: entry.since.elapsed().as_secs(),
            ..entry.session.clone()
        }))
    }
}

fn is_up(session: &BgpSession) -> bool {
    session.state == BgpState::Established
}
