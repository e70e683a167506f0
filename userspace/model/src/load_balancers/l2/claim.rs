//! One node's part in the claim protocol, for one address.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_abi::{Mac, NodeTagFlags};

use super::message::{Action, Heard, Holder, NodeId, Tag};
use super::placement::Target;
use super::rank::rank;
use crate::objects::Name;

/// How much longer each node waits to claim than the one ranked before it.
const RANK_DELAY: Duration = Duration::from_millis(250);
/// Nodes beyond this place wait no longer. If several claim at once, rank settles it.
const LAST_PLACE: u32 = 12;
/// So many nodes send heartbeats.
const STANDBYS: u32 = 3;
/// A node asks the link this often before it claims.
const ASKS: u8 = 3;
const ASK_PERIOD: Duration = Duration::from_millis(80);
/// A new holder announces this often in quick succession. The period is longer than the second in
/// which Linux ignores a change to a neighbour.
const BURST: u8 = 5;
const BURST_PERIOD: Duration = Duration::from_millis(1100);
const ANNOUNCE_PERIOD: Duration = Duration::from_secs(10);
/// After this long without word of an address, a node asks the link.
const SILENCE: Duration = Duration::from_secs(12);
/// Two holders answer each other no faster than this.
const DEFENCE_PERIOD: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Standby,
    /// It claims once it has asked so many more times.
    Asking(u8),
    /// It takes the address from a holder that is not eligible.
    TakingOver,
    Holding {
        /// The quick announcements that are left.
        burst: u8,
        is_takeover: bool,
    },
}

/// This node.
pub struct Identity {
    pub name: Name,
    pub id: NodeId,
}

pub struct Claim {
    address: IpAddr,
    pub target: Target,
    state: State,
    /// When the state next acts.
    pub deadline: Instant,
    /// The last other holder that was heard.
    other: Option<Holder>,
    /// How many eligible nodes come before this one, that holder aside. None if it is not eligible.
    place: Option<u32>,
    /// What this node knows of who is eligible is newer than that holder's claim. Otherwise the
    /// holder may know better, and two nodes would take the address from each other for ever.
    may_take_over: bool,
    last_announced: Option<Instant>,
}

impl Claim {
    /// `is_held` if the kernel already answers for the address. `other` is who did when this node
    /// was last on the link.
    pub fn new(
        me: &Identity,
        address: IpAddr,
        target: Target,
        is_held: bool,
        other: Option<Holder>,
        now: Instant,
    ) -> Self {
        let mut claim = Self {
            address,
            target,
            state: State::Holding {
                burst: 0,
                is_takeover: false,
            },
            deadline: now,
            other,
            place: None,
            may_take_over: true,
            last_announced: None,
        };
        claim.find_place(me);
        if !is_held {
            claim.ask(now);
        }
        claim
    }

    pub fn is_held(&self) -> bool {
        matches!(self.state, State::Holding { .. })
    }

    pub fn into_other(self) -> Option<Holder> {
        self.other
    }

    /// None while nobody is known to answer.
    pub fn holder(&self, me: &Identity) -> Option<Holder> {
        match self.state {
            State::Holding { .. } => Some(Holder {
                mac: self.target.attachment.mac,
                node: Some(me.name.clone()),
            }),
            _ => self.other.clone(),
        }
    }

    /// Whom to send heartbeats: the holder if this is one of its standbys. A holder sends them to
    /// the node that it replaced, to learn at once when a partition heals.
    pub fn watched(&self) -> Option<Mac> {
        let other = self.other.as_ref()?;
        let is_watched = match self.state {
            State::Standby => self.place.is_some_and(|place| place < STANDBYS),
            State::Holding { .. } => other.node.is_some(),
            State::Asking(_) | State::TakingOver => false,
        };
        is_watched.then_some(other.mac)
    }

    /// The watched node has stopped answering.
    pub fn heartbeats_missed(&mut self, now: Instant) {
        if self.state == State::Standby {
            self.ask(now);
        }
    }

    /// For a target on the same attachment.
    pub fn set_target(&mut self, me: &Identity, target: Target, now: Instant) {
        let (before, was_eligible) = (self.place, self.place.is_some());
        self.target = target;
        self.find_place(me);
        self.may_take_over = true;
        let is_other_eligible = self.other_node().is_some_and(|it| self.is_eligible(it));
        match self.state {
            State::Holding { .. }
                if was_eligible != self.place.is_some() || self.target.eligible.is_empty() =>
            {
                self.hold(false, now)
            }
            State::Holding { .. } => {}
            State::Asking(_) if before == self.place => {}
            State::Standby if is_other_eligible => {}
            // The answer shows whether there is a holder to take over from.
            _ => self.ask(now),
        }
    }

    /// `node` is the sender's name, if its tag is that of a known node.
    pub fn hear(
        &mut self,
        me: &Identity,
        heard: &Heard,
        node: Option<Name>,
        now: Instant,
        out: &mut Vec<Action>,
    ) {
        let known = self.other.as_ref().filter(|it| it.mac == heard.mac);
        let known = known.and_then(|it| it.node.clone());
        // A switch that answers from its cache does not show that the node is there.
        if heard.tag.is_none() && known.is_some() && !heard.is_announcement {
            return;
        }
        // A deleted Node's kernel answers on.
        let node = node.or(known);
        let flags = heard.tag.map_or(NodeTagFlags::NONE, |tag| tag.flags);
        if self.is_held() {
            if node.is_some() && !heard.is_announcement {
                return self.challenge(me, heard.mac, now, out);
            }
            let keeps = match &node {
                Some(node) => self.outranks(me, node, flags),
                None => heard.tag.is_some() && flags.has(NodeTagFlags::INELIGIBLE),
            };
            if keeps {
                return self.defend(now);
            }
            out.push(Action::Release(self.address, self.target.attachment.device));
            (self.state, self.may_take_over) = (State::Standby, false);
        }
        let holder = Some(Holder {
            mac: heard.mac,
            node,
        });
        if self.other != holder {
            self.may_take_over &= self.other.is_none() && !heard.is_announcement;
            self.other = holder;
            self.find_place(me);
            // One report from every node would flood the API server.
            if self.other_node().is_none() && self.place.is_some_and(|it| it < STANDBYS) {
                out.push(Action::Conflict(self.address, heard.mac));
            }
        }
        let is_unfit = flags.has(NodeTagFlags::INELIGIBLE)
            || (self.may_take_over && self.other_node().is_some_and(|it| !self.is_eligible(it)));
        match self.place.filter(|_| is_unfit) {
            Some(_) if self.state == State::TakingOver => {}
            Some(place) => {
                (self.state, self.deadline) = (State::TakingOver, now + RANK_DELAY * place)
            }
            None => (self.state, self.deadline) = (State::Standby, now + SILENCE),
        }
    }

    /// Takes one step if one is due. Steps are counted and not timed, so a stall of this node is
    /// not taken for the holder's silence.
    pub fn poll(&mut self, me: &Identity, now: Instant, out: &mut Vec<Action>) {
        if now < self.deadline {
            return;
        }
        let attachment = self.target.attachment;
        match self.state {
            State::Standby => self.ask(now),
            State::Asking(0) if self.place.is_none() => {
                (self.state, self.deadline, self.other) = (State::Standby, now + SILENCE, None);
            }
            State::Asking(0) => self.hold(false, now),
            State::Asking(left) => {
                out.push(Action::Ask(self.address, attachment, None));
                (self.state, self.deadline) = (State::Asking(left - 1), now + ASK_PERIOD);
            }
            State::TakingOver => self.hold(true, now),
            // Without a successor there is nobody to wait for.
            State::Holding { .. } if self.target.eligible.is_empty() => {
                out.push(Action::Release(self.address, attachment.device));
                (self.state, self.deadline, self.other) = (State::Standby, now + SILENCE, None);
            }
            State::Holding { burst, is_takeover } => {
                let is_takeover = is_takeover && burst > 0;
                let burst = burst.saturating_sub(1);
                self.state = State::Holding { burst, is_takeover };
                self.deadline = now
                    + if burst > 0 {
                        BURST_PERIOD
                    } else {
                        ANNOUNCE_PERIOD
                    };
                self.last_announced = Some(now);
                let (node, flags) = (me.id, self.flags());
                out.push(Action::Announce(
                    self.address,
                    attachment,
                    Tag { node, flags },
                ));
            }
        }
    }

    fn ask(&mut self, now: Instant) {
        self.state = State::Asking(ASKS);
        self.deadline = now + RANK_DELAY * self.place.unwrap_or(LAST_PLACE);
    }

    fn hold(&mut self, is_takeover: bool, now: Instant) {
        let burst = BURST;
        (self.state, self.deadline) = (State::Holding { burst, is_takeover }, now);
    }

    /// Another node answers too. If it has an agent and the better claim, it announces before this
    /// node does, so the link is not misled meanwhile. One without an agent just stops.
    fn challenge(&mut self, me: &Identity, rival: Mac, now: Instant, out: &mut Vec<Action>) {
        let (node, flags) = (me.id, self.flags());
        let (attachment, tag) = (self.target.attachment, Tag { node, flags });
        out.push(Action::Challenge(self.address, attachment, rival, tag));
        self.hold(flags.has(NodeTagFlags::TAKEOVER), now + 2 * DEFENCE_PERIOD);
    }

    /// The rival's announcement has stopped this node's kernel, and may have misled the link.
    fn defend(&mut self, now: Instant) {
        let at = (self.last_announced).map_or(now, |last| now.max(last + DEFENCE_PERIOD));
        self.hold(self.flags().has(NodeTagFlags::TAKEOVER), at);
    }

    fn flags(&self) -> NodeTagFlags {
        let is_takeover = matches!(self.state, State::Holding { is_takeover, .. } if is_takeover);
        NodeTagFlags::NONE
            .with(NodeTagFlags::INELIGIBLE, self.place.is_none())
            .with(NodeTagFlags::TAKEOVER, is_takeover)
    }

    /// Two holders come to opposite results, since each goes only by what the other says.
    fn outranks(&self, me: &Identity, rival: &str, theirs: NodeTagFlags) -> bool {
        let order = |node: &str, flags: NodeTagFlags| {
            let is_ineligible = flags.has(NodeTagFlags::INELIGIBLE);
            (
                is_ineligible,
                !flags.has(NodeTagFlags::TAKEOVER),
                rank(node, self.address),
            )
        };
        order(&me.name, self.flags()) < order(rival, theirs)
    }

    fn other_node(&self) -> Option<&str> {
        self.other.as_ref()?.node.as_deref()
    }

    fn is_eligible(&self, node: &str) -> bool {
        self.target.eligible.contains(node)
    }

    /// It stops at the last place, so a large cluster costs few hashes.
    fn find_place(&mut self, me: &Identity) {
        let own = rank(&me.name, self.address);
        let before = (self.target.eligible.iter())
            .filter(|&node| Some(&**node) != self.other_node() && rank(node, self.address) < own);
        // Nodes that may not be on the link are not waited for in turn.
        let last = if self.target.are_all_on_link {
            LAST_PLACE
        } else {
            1
        };
        let place = || before.take(last as usize).count() as u32;
        self.place = self.is_eligible(&me.name).then(place);
    }
}
