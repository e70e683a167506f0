//! The model's rule lists in the layout of the rules map.

use fairlead_abi::{Origin, PeerSetId, Rule, RuleAction, RuleFlags, RuleKey, RuleListId};
use fairlead_model::policy::{Peers, RuleList, Step, StepAction};

use super::peers::PeerSets;
use crate::writer::lists::ListKey;

impl ListKey for RuleKey {
    fn of(id: u32, index: u32) -> Self {
        let list = RuleListId(id);
        Self { list, index }
    }

    fn id_and_index(&self) -> (u32, u32) {
        (self.list.0, self.index)
    }
}

pub fn encode(list: &RuleList, sets: &PeerSets) -> Vec<Rule> {
    list.steps.iter().map(|step| rule(step, sets)).collect()
}

fn rule(step: &Step, sets: &PeerSets) -> Rule {
    let (action, next) = match step.then {
        StepAction::Allow | StepAction::Audit => (RuleAction::ALLOW, 0),
        StepAction::Deny => (RuleAction::DENY, 0),
        StepAction::Jump(next) => (RuleAction::PASS, next),
    };
    let set = step.peers.set();
    Rule {
        peers: set.map_or(PeerSetId::ANYONE, |set| {
            sets.id(set).unwrap_or(PeerSetId::NOBODY)
        }),
        first_port: step.ports.first,
        last_port: step.ports.last,
        protocol: step.ports.protocol,
        action,
        flags: match step.peers {
            Peers::Anyone | Peers::In(_) => RuleFlags::NONE,
            Peers::Itself => RuleFlags::ONLY_SELF,
            Peers::Names(_) => RuleFlags::DOMAIN_NAMES,
            Peers::Unknown(_) => RuleFlags::UNKNOWN_PODS,
        }
        .with(RuleFlags::AUDIT, step.then == StepAction::Audit),
        next,
        origin: Origin(step.reason),
    }
}
