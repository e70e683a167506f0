//! Puts back the rules and peers that others have removed or changed, in steps short enough to
//! fit between changes.

use fairlead_abi::RuleListId;
use fairlead_model::policy::SetId;
use ipnet::IpNet;

use super::PolicyTables;
use crate::Result;

/// One pass over what was written. That may change between its steps.
pub struct Resync {
    checks: Vec<Check>,
    repaired: u64,
}

enum Check {
    List(RuleListId),
    /// From after this prefix.
    Set(SetId, Option<IpNet>),
}

impl Resync {
    /// The entries that were wrong or missing, so far.
    pub fn repaired(&self) -> u64 {
        self.repaired
    }
}

impl PolicyTables {
    pub fn start_resync(&self) -> Resync {
        // The last goes first: a missing rule denies, but a missing peer may escape a denial.
        let sets = self.sets.ids().map(|set| Check::Set(set, None));
        Resync {
            checks: self.lists.ids().map(Check::List).chain(sets).collect(),
            repaired: 0,
        }
    }

    /// Takes one step, and returns whether the pass is over. It can go on after an error.
    pub fn continue_resync(&self, resync: &mut Resync) -> Result<bool> {
        let repaired = match resync.checks.pop() {
            None => return Ok(true),
            Some(Check::List(id)) => self.lists.repair(id, &self.sets)?,
            Some(Check::Set(set, after)) => {
                let (repaired, last) = self.sets.repair(set, after)?;
                (resync.checks).extend(last.map(|_| Check::Set(set, last)));
                repaired
            }
        };
        resync.repaired += repaired;
        if repaired > 0 {
            self.generation.raise()?;
        }
        Ok(false)
    }
}
