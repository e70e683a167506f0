//! The claim protocol for all of a node's addresses, as a state machine with no I/O and no clock.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_abi::{IfIndex, Mac};

use super::claim::{Claim, Identity};
use super::message::{Action, Heard, Holder, NodeId};
use super::placement::Target;
use crate::objects::Name;

const HEARTBEAT_PERIOD: Duration = Duration::from_millis(250);
/// After so many unanswered heartbeats, a standby asks the whole link.
const MISSES: u8 = 3;
/// How long a holder is remembered once its address is on no running link of this node.
const MEMORY: Duration = Duration::from_secs(3600);

/// A holder gets one heartbeat for all its addresses, which take turns.
#[derive(Default)]
struct Heartbeat {
    unanswered: u8,
    turn: usize,
}

pub struct Claims {
    me: Identity,
    names: HashMap<NodeId, Name>,
    claims: BTreeMap<IpAddr, Claim>,
    /// What the kernel answered for when the agent started, until the first targets are set.
    adopted: Vec<(IpAddr, IfIndex)>,
    /// A port has carrier before it forwards. So a node whose link returns may claim what another
    /// holds, and has to know whom to challenge.
    last_holders: HashMap<(IpAddr, IfIndex), (Holder, Instant)>,
    heartbeats: HashMap<(IfIndex, Mac), Heartbeat>,
    next_heartbeat: Instant,
    actions: Vec<Action>,
}

impl Claims {
    pub fn new(name: Name, adopted: Vec<(IpAddr, IfIndex)>, now: Instant) -> Self {
        let id = NodeId::of(&name);
        Self {
            me: Identity { name, id },
            names: HashMap::new(),
            claims: BTreeMap::new(),
            adopted,
            last_holders: HashMap::new(),
            heartbeats: HashMap::new(),
            next_heartbeat: now,
            actions: Vec::new(),
        }
    }

    pub fn set_nodes(&mut self, names: impl Iterator<Item = Name>) {
        self.names = names.map(|name| (NodeId::of(&name), name)).collect();
    }

    pub fn set_targets(&mut self, targets: BTreeMap<IpAddr, Target>, now: Instant) {
        let mut held = HashMap::<_, _>::from_iter(self.adopted.drain(..));
        let mut before = std::mem::take(&mut self.claims);
        // Most addresses share one set of nodes, which may be large.
        let mut compared = HashMap::new();
        for (address, target) in targets {
            let device = target.attachment.device;
            let claim = match before.remove(&address) {
                Some(mut claim) if claim.target.attachment == target.attachment => {
                    let (old, new) = (claim.target.eligible.clone(), &target.eligible);
                    let entry = compared.entry((Arc::as_ptr(&old), Arc::as_ptr(new)));
                    // The entry keeps the old set, so that its pointer is not used again.
                    if entry.or_insert_with(|| (old == *new, old)).0
                        && claim.target.are_all_on_link == target.are_all_on_link
                    {
                        claim.target = target;
                    } else {
                        claim.set_target(&self.me, target, now);
                    }
                    claim
                }
                old => {
                    let old = old.filter(Claim::is_held);
                    held.extend(old.map(|it| (address, it.target.attachment.device)));
                    let is_held = held.get(&address) == Some(&device);
                    if is_held {
                        held.remove(&address);
                    }
                    let other = self.last_holders.remove(&(address, device)).map(|it| it.0);
                    Claim::new(&self.me, address, target, is_held, other, now)
                }
            };
            self.claims.insert(address, claim);
        }
        self.last_holders.retain(|_, (_, at)| now < *at + MEMORY);
        for (address, claim) in before {
            let device = claim.target.attachment.device;
            if claim.is_held() {
                self.actions.push(Action::Release(address, device));
            } else if let Some(holder) = claim.into_other() {
                self.last_holders.insert((address, device), (holder, now));
            }
        }
        let released = (held.into_iter()).map(|(ip, device)| Action::Release(ip, device));
        self.actions.extend(released);
    }

    pub fn hear(&mut self, heard: &Heard, now: Instant) {
        let Some(claim) = self.claims.get_mut(&heard.address) else {
            return;
        };
        let attachment = claim.target.attachment;
        if heard.device != attachment.device || heard.mac == attachment.mac {
            return;
        }
        let node = heard.tag.and_then(|tag| self.names.get(&tag.node)).cloned();
        let is_node = |it: Holder| it.mac == heard.mac && it.node.is_some();
        let is_cached = heard.tag.is_none() && claim.holder(&self.me).is_some_and(is_node);
        if let Some(heartbeat) = self.heartbeats.get_mut(&(heard.device, heard.mac))
            && !is_cached
        {
            heartbeat.unanswered = 0;
        }
        claim.hear(&self.me, heard, node, now, &mut self.actions);
    }

    /// What to do now, in order. Call it after every input, and at the next deadline.
    pub fn poll(&mut self, now: Instant) -> Vec<Action> {
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + HEARTBEAT_PERIOD;
            self.send_heartbeats(now);
        }
        for claim in self.claims.values_mut() {
            while claim.deadline <= now {
                claim.poll(&self.me, now, &mut self.actions);
            }
        }
        std::mem::take(&mut self.actions)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let first = self.claims.values().map(|claim| claim.deadline).min()?;
        Some(first.min(self.next_heartbeat))
    }

    /// Each address that is on one of this node's links.
    pub fn holders(&self) -> impl Iterator<Item = (IpAddr, Option<Holder>)> {
        (self.claims.iter()).map(|(&address, claim)| (address, claim.holder(&self.me)))
    }

    fn send_heartbeats(&mut self, now: Instant) {
        let mut watched = HashMap::<_, Vec<_>>::new();
        for (&address, claim) in &mut self.claims {
            if let Some(mac) = claim.watched() {
                let holder = (claim.target.attachment.device, mac);
                watched.entry(holder).or_default().push((address, claim));
            }
        }
        (self.heartbeats).retain(|holder, _| watched.contains_key(holder));
        for ((device, mac), mut claims) in watched {
            let heartbeat = self.heartbeats.entry((device, mac)).or_default();
            if heartbeat.unanswered >= MISSES {
                heartbeat.unanswered = 0;
                (claims.iter_mut()).for_each(|(_, claim)| claim.heartbeats_missed(now));
            }
            heartbeat.unanswered += 1;
            heartbeat.turn = heartbeat.turn.wrapping_add(1);
            // A node is not expected to answer for what this one holds, so those take turns apart.
            let (held, others): (Vec<_>, Vec<_>) = claims.iter().partition(|it| it.1.is_held());
            for claims in [held, others].iter().filter(|it| !it.is_empty()) {
                let (address, claim) = claims[heartbeat.turn % claims.len()];
                (self.actions).push(Action::Ask(*address, claim.target.attachment, Some(mac)));
            }
        }
    }
}
