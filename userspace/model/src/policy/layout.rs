//! Turns rules into a list of steps that is short enough for a flow's first packet to evaluate
//! quickly.

use std::collections::BTreeMap;

use fairlead_abi::Protocol;

use super::list::{Peers, Reason, RuleList, Step, StepAction};
use super::sets::{Definition, Sets, Term};
use crate::objects::{Block, DomainName, PolicyId, PortRange};

/// Up to this many terms keep sets of their own, which other lists can share.
const MAX_UNMERGED_TERMS: usize = 3;
/// Up to this many port ranges are tried in turn.
const MAX_LINEAR_RANGES: usize = 6;
/// Stands for the end of the tier until that is known.
pub const LEAVE_TIER: StepAction = StepAction::Jump(u32::MAX);

/// The peers that match on one port range, each with the first rule that names it.
#[derive(Default)]
pub struct PeerGroup {
    pub anyone: Option<Reason>,
    pub terms: BTreeMap<Term, Reason>,
    pub blocks: BTreeMap<Block, Reason>,
    pub names: BTreeMap<DomainName, Reason>,
    pub unknown: Option<Reason>,
}

/// Rules with one action, among which order makes no difference.
pub type RuleGroup = BTreeMap<PortRange, PeerGroup>;

pub struct Layout<'a> {
    sets: &'a mut Sets,
    list: RuleList,
}

impl<'a> Layout<'a> {
    pub fn new(sets: &'a mut Sets, policies: Vec<PolicyId>) -> Self {
        Self {
            sets,
            list: RuleList {
                policies,
                ..RuleList::default()
            },
        }
    }

    pub fn finish(mut self, then: StepAction, reason: Reason) -> RuleList {
        self.always(Peers::Anyone, then, reason);
        self.list
    }

    pub fn always(&mut self, peers: Peers, then: StepAction, reason: Reason) {
        self.push(PortRange::EVERYTHING, peers, then, [reason]);
    }

    pub fn end_tier(&mut self) {
        let next = self.here();
        let passes = self
            .list
            .steps
            .iter_mut()
            .filter(|step| step.then == LEAVE_TIER);
        passes.for_each(|step| step.then = next);
    }

    pub fn run(&mut self, run: RuleGroup, then: StepAction) {
        let ranges = Vec::from_iter(run);
        for ranges in ranges.chunk_by(|(one, _), (other, _)| one.protocol == other.protocol) {
            let protocol = ranges[0].0.protocol;
            if ranges.len() <= MAX_LINEAR_RANGES {
                self.search(protocol, ranges, then);
                continue;
            }
            let enter = self.jump(PortRange::all_of(protocol));
            let skip = self.jump(PortRange::EVERYTHING);
            self.set_jump_target(enter);
            self.search(protocol, ranges, then);
            self.set_jump_target(skip);
        }
    }

    /// A binary search over ranges that are sorted by their first port, and may overlap.
    fn search(&mut self, protocol: Protocol, ranges: &[(PortRange, PeerGroup)], then: StepAction) {
        if ranges.len() <= MAX_LINEAR_RANGES {
            return ranges
                .iter()
                .for_each(|(ports, group)| self.add_peers(*ports, group, then));
        }
        let (low, high) = ranges.split_at(ranges.len() / 2);
        let range = |first, last| PortRange {
            protocol,
            first,
            last,
        };
        let above = low
            .iter()
            .map(|(ports, _)| ports.last)
            .max()
            .and_then(|it| it.checked_add(1));
        let below = high[0].0.first.checked_sub(1);
        let halves = [
            (low, above.map(|first| range(first, u16::MAX))),
            (high, below.map(|last| range(0, last))),
        ];
        for (half, outside) in halves {
            let skip = outside.map(|ports| self.jump(ports));
            self.search(protocol, half, then);
            skip.into_iter().for_each(|skip| self.set_jump_target(skip));
        }
    }

    fn add_peers(&mut self, ports: PortRange, group: &PeerGroup, then: StepAction) {
        if let Some(reason) = &group.anyone {
            return self.push(ports, Peers::Anyone, then, [reason.clone()]);
        }
        // A copy of a broad term in each merged set would cost far more than its own step.
        let (broad, narrow): (Vec<_>, Vec<_>) = group.terms.iter().partition(|it| it.0.is_broad());
        for terms in [narrow, broad] {
            let chunk_size = if terms.len() > MAX_UNMERGED_TERMS {
                terms.len()
            } else {
                1
            };
            for merged in terms.chunks(chunk_size) {
                let definition = Definition::Terms(merged.iter().map(|it| it.0.clone()).collect());
                let peers = Peers::In(self.sets.id_of(definition));
                self.push(ports, peers, then, merged.iter().map(|it| it.1.clone()));
            }
        }
        if !group.blocks.is_empty() {
            let set = self
                .sets
                .id_of(Definition::Blocks(group.blocks.keys().cloned().collect()));
            self.push(ports, Peers::In(set), then, group.blocks.values().cloned());
            let gateways = group.blocks.keys().cloned().map(Term::Gateways);
            let set = self.sets.id_of(Definition::Terms(gateways.collect()));
            self.push(ports, Peers::In(set), then, group.blocks.values().cloned());
        }
        if !group.names.is_empty() {
            let set = (self.sets).id_of(Definition::Names(group.names.keys().cloned().collect()));
            self.push(
                ports,
                Peers::Names(set),
                then,
                group.names.values().cloned(),
            );
        }
        if let Some(reason) = &group.unknown {
            let known = self.sets.id_of(Definition::Terms(vec![Term::Known]));
            self.push(ports, Peers::Unknown(known), then, [reason.clone()]);
        }
    }

    fn push(
        &mut self,
        ports: PortRange,
        peers: Peers,
        then: StepAction,
        reasons: impl IntoIterator<Item = Reason>,
    ) {
        let reason = self.list.reasons.len() as u32;
        self.list.reasons.extend(reasons);
        self.list.steps.push(Step {
            ports,
            peers,
            then,
            reason,
        });
    }

    /// Adds a jump, to be given its target by [`Self::set_jump_target`].
    fn jump(&mut self, ports: PortRange) -> usize {
        self.push(ports, Peers::Anyone, StepAction::Deny, []);
        self.list.steps.len() - 1
    }

    fn set_jump_target(&mut self, jump: usize) {
        self.list.steps[jump].then = self.here();
    }

    fn here(&self) -> StepAction {
        StepAction::Jump(self.list.steps.len() as u32)
    }
}
