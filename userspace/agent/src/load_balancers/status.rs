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
use fairlead_model::address::Family;
use fairlead_model::load_balancers::bgp::{Peer, Routes};
use fairlead_model::load_balancers::l2::Holder;
use fairlead_model::objects::Node;
use ipnet::IpNet;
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
    /// Whether it carries each `Family`.
    families: [bool; 2],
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

    pub(super) fn set_session(&self, session: BgpSession, families: [bool; 2]) {
        let (sessions, peer) = (&mut self.state.lock().sessions, session.peer);
        let before = sessions
            .get(&peer)
            .filter(|it| is_up(&it.session) == is_up(&session));
        let since = before.map_or_else(Instant::now, |it| it.since);
        let entry = SessionEntry {
            session,
            since,
            families,
        };
        sessions.insert(peer, entry);
    }

    pub(super) fn remove_session(&self, peer: SocketAddr) {
        self.state.lock().sessions.remove(&peer);
    }

    /// A session may lack a family if another has it.
    pub fn problem(&self) -> Option<String> {
        let state = self.state.lock();
        let unsent = state.routes.keys().filter(|it| !state.carries(it));
        let unsent = Vec::from_iter(unsent);
        let family = Family::of(unsent.first()?.addr());
        (state.sessions.values().any(|it| is_up(&it.session))).then(|| {
            format!(
                "{} routes are not sent: no BGP session carries {family}. Turn it on in the router, \
                 and give the node's device an address of it",
                unsent.len()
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
            routes: (state.routes.keys().copied())
                .filter(|it| state.carries(it))
                .collect(),
            sessions: state.sessions(),
        }
    }

    /// Adds who announces the Service's addresses.
    pub fn describe(&self, service: &mut ServiceInfo, peers: &[Peer]) {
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
            let nodes = announced.eligible.iter().filter(|&name| {
                let has_peer = |node: &Arc<Node>| peers.iter().any(|it| it.selects(node));
                announced.is_served && view.nodes.get(name).is_some_and(has_peer)
            });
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
    fn carries(&self, route: &IpNet) -> bool {
        (self.sessions.values()).any(|it| it.families[Family::of(route.addr()) as usize])
    }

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

#[test]
fn a_family_that_no_session_carries_is_a_problem() {
    let status = SharedStatus::default();
    let routes = ["192.0.2.1/32", "2001:db8::1/128"].map(|it| (it.parse().unwrap(), Vec::new()));
    status.set_routes(Arc::new(routes.into()));
    let establish = |port, families| {
        let session = BgpSession {
            peer: ([192, 0, 2, 9], port).into(),
            asn: 1,
            state: BgpState::Established,
            seconds: 0,
            routes: 1,
            graceful_restart: true,
            error: None,
        };
        status.set_session(session, families);
        (status.problem().is_some(), status.status("").routes.len())
    };
    assert_eq!(establish(1, [true, false]), (true, 1));
    assert_eq!(establish(2, [true, false]), (true, 1));
    assert_eq!(establish(2, [false, true]), (false, 2));
}
