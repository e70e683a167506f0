//! Enforces network policy for the local pods at a connection's ends. The client's egress rules see
//! the destination after DNAT. The server's ingress rules see the source as it reached this node.

use bytemuck::{Zeroable, must_cast_ref};
use fairlead_abi::{
    Address, Counter, DnsKey, DropReason, FlowFlags, Learned, LearnedName, Local, LocalFlags,
    NameId, PeerKey, PeerSetId, PolicyVerdict, Protocol, RangeFlags, RangeKey, Rule, RuleAction,
    RuleFlags, RuleKey, RuleListId, Side,
};

use crate::addresses;
use crate::entry::Entry;
use crate::outcome::{Step, ensure};
use crate::pod_routes::PodRoute;
use crate::tables::{LOCALS, PEERS, RULES, Tables};

/// Bounds the loop over a list, even a damaged one whose `next` indexes form a cycle.
const MAX_RULES_TRIED: u32 = 1 << 18;

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Policy {
    /// The results, for reports.
    pub egress: PolicyVerdict,
    pub ingress: PolicyVerdict,
    client_flags: LocalFlags,
    cursor: Cursor,
}

/// The state of the loop over one pod's rule list.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Cursor {
    pod: Address,
    local: Local,
    peer: PeerKey,
    peer_range: RangeKey,
    rule: Rule,
    verdict: PolicyVerdict,
    /// The server's port, in host order.
    port: u16,
    protocol: Protocol,
    /// For a rule with names: how many of the peer's have been tried. The flow's own is the first.
    names_tried: u8,
    flow_name: NameId,
    name: PeerKey,
    learned: DnsKey,
}

impl Policy {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.egress = PolicyVerdict::zeroed();
        self.ingress = PolicyVerdict::zeroed();
        self.client_flags = LocalFlags::NONE;
    }

    #[inline(always)]
    pub fn client_has_names(&self) -> bool {
        self.client_flags.has(LocalFlags::DOMAIN_NAMES)
    }

    /// Whether audit mode let a denied connection through.
    #[inline(always)]
    pub fn is_audited(&self) -> bool {
        self.egress.audited | self.ingress.audited != 0
    }

    /// `entry` may be either direction of the flow.
    #[inline(never)]
    pub fn enforce<const N: usize, T: Tables>(
        &mut self,
        tables: &mut T,
        entry: &Entry<N>,
        pod_route: &PodRoute,
    ) -> Step {
        let flow = &entry.flow;
        let (sender, receiver) = (entry.key.side == Side::POD, flow.reverse_side == Side::POD);
        let (client_is_pod, server_is_pod) = if flow.flags.has(FlowFlags::REPLY) {
            (receiver, sender)
        } else {
            (sender, receiver)
        };
        let from_node = flow.flags.has(FlowFlags::FROM_NODE);
        if client_is_pod {
            self.evaluate::<N, T, true>(tables, entry, pod_route)?;
        }
        if server_is_pod && !from_node {
            self.evaluate::<N, T, false>(tables, entry, pod_route)?;
        }
        Ok(())
    }

    /// Evaluates the client's egress rules, or the server's ingress rules.
    #[inline(never)]
    fn evaluate<const N: usize, T: Tables, const EGRESS: bool>(
        &mut self,
        tables: &mut T,
        entry: &Entry<N>,
        pod_route: &PodRoute,
    ) -> Step {
        let (arrived, translated) = (&entry.key.tuple, &entry.flow.translated);
        let is_reply = entry.flow.flags.has(FlowFlags::REPLY);
        let (pod, peer) = if EGRESS == is_reply {
            (&translated.destination, &arrived.source)
        } else {
            (&arrived.source, &translated.destination)
        };
        let cursor = &mut self.cursor;
        cursor.pod = pod.widen();
        if let Some(gateway_pod) = pod_route.gateway_pod() {
            cursor.pod = *gateway_pod;
        }
        let is_known = tables.read(LOCALS, &cursor.pod, &mut cursor.local);
        ensure(is_known, DropReason::NoSuchPod)?;
        let list = if EGRESS {
            self.client_flags = cursor.local.flags;
            (cursor.flow_name, cursor.names_tried) = (entry.flow.name, 0);
            cursor.local.egress_rules
        } else {
            cursor.local.ingress_rules
        };
        if list == RuleListId::OPEN {
            return Ok(());
        }
        cursor.peer.prefix_bits = PeerKey::WHOLE;
        cursor.peer.address = peer.widen();
        cursor.protocol = entry.key.protocol;
        cursor.port = if is_reply {
            arrived.source_port
        } else {
            translated.destination_port
        }
        .number();
        cursor.verdict = PolicyVerdict {
            list,
            ..PolicyVerdict::zeroed()
        };
        tables.repeat(MAX_RULES_TRIED, |tables, _| {
            self.cursor.try_rule::<T, EGRESS>(tables)
        });

        let mut verdict = self.cursor.verdict;
        let allowed = verdict.action == RuleAction::ALLOW;
        let audits = self.cursor.local.flags.has(LocalFlags::AUDIT) || verdict.audited != 0;
        verdict.audited = u8::from(!allowed && audits);
        let (result, reason) = if EGRESS {
            (&mut self.egress, DropReason::EgressPolicy)
        } else {
            (&mut self.ingress, DropReason::IngressPolicy)
        };
        *result = verdict;
        ensure(allowed || audits, reason)?;
        tables.count(if allowed {
            Counter::PolicyAllowed
        } else {
            Counter::PolicyAudited
        });
        Ok(())
    }
}

impl Cursor {
    /// Tries one rule, and returns whether to continue. The verdict is deny until a rule allows.
    #[inline(always)]
    fn try_rule<T: Tables, const EGRESS: bool>(&mut self, tables: &mut T) -> bool {
        let key = RuleKey {
            list: self.verdict.list,
            index: self.verdict.index,
        };
        let Some(rule) = tables.get(RULES, &key) else {
            return false;
        };
        let port_matches = rule.protocol == Protocol::ANY
            || (rule.protocol == self.protocol
                && (rule.first_port..=rule.last_port).contains(&self.port));
        if port_matches {
            self.rule = *rule;
        }
        if EGRESS && port_matches && self.rule.flags.has(RuleFlags::DOMAIN_NAMES) {
            if !self.name_matches(tables) {
                return true;
            }
        } else if !port_matches || !self.peer_matches(tables) {
            self.verdict.index = self.verdict.index.wrapping_add(1);
            return true;
        }
        if self.rule.action == RuleAction::PASS {
            self.verdict.index = self.rule.next;
            return true;
        }
        if self.rule.flags.has(RuleFlags::AUDIT) {
            self.verdict.audited = 1;
        } else {
            self.verdict.action = self.rule.action;
        }
        self.verdict.origin = self.rule.origin;
        false
    }

    /// Tries one name, and goes on to the next rule after the last. So a rule costs the same with any
    /// number of names.
    #[inline(never)]
    fn name_matches<T: Tables>(&mut self, tables: &mut T) -> bool {
        self.verdict.name = self.flow_name;
        if self.names_tried != 0 {
            self.learned = DnsKey::of(self.peer.address);
            let (now, index) = (tables.now(), usize::from(self.names_tried - 1));
            let learned = (tables.get_dns(&self.local.device, &self.learned))
                .and_then(|it| must_cast_ref::<_, Learned>(it).0.get(index).copied());
            let Some(learned) = learned.filter(|&it| it != LearnedName::zeroed()) else {
                (self.verdict.name, self.names_tried) = (NameId::NONE, 0);
                self.verdict.index = self.verdict.index.wrapping_add(1);
                return false;
            };
            self.verdict.name = if now <= learned.until() {
                learned.name()
            } else {
                NameId::NONE
            };
        }
        self.names_tried = self.names_tried.wrapping_add(1);
        (self.name.prefix_bits, self.name.set) = (PeerKey::WHOLE, self.rule.peers);
        self.name.address = self.verdict.name.address();
        if self.verdict.name != NameId::NONE
            && let Some(peer) = tables.get(PEERS, &self.name)
            && (peer.since.0..peer.until.0).contains(&self.local.revision.0)
        {
            self.rule.origin.0 = self.rule.origin.0.wrapping_add(peer.origin.0);
            return true;
        }
        self.verdict.name = NameId::NONE;
        false
    }

    #[inline(never)]
    fn peer_matches<T: Tables>(&mut self, tables: &mut T) -> bool {
        if self.rule.flags.has(RuleFlags::ONLY_SELF) && self.pod != self.peer.address {
            return false;
        }
        if self.rule.peers == PeerSetId::ANYONE {
            return true;
        }
        self.peer.set = self.rule.peers;
        let wants_members = !self.rule.flags.has(RuleFlags::UNKNOWN_PODS);
        if let Some(peer) = tables.get(PEERS, &self.peer)
            && (peer.since.0..peer.until.0).contains(&self.local.revision.0)
        {
            self.rule.origin.0 = self.rule.origin.0.wrapping_add(peer.origin.0);
            return wants_members;
        }
        !wants_members
            && addresses::range_flags(tables, &mut self.peer_range, &self.peer.address)
                .has(RangeFlags::PODS)
    }
}
