//! Writes policy to the kernel.
//!
//! New rule lists, new peer sets and changes of membership are written first, where no pod sees
//! them. Then one update of a pod's entry gives it its lists and the revision, so it goes from all
//! of the old state to all of the new.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::iter::once;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use fairlead_abi::{PolicyVerdict, Revision, Rule, RuleKey, RuleListId};
use fairlead_model::policy::{Changes, Enforcement, Reason, RuleList, SetId};

use super::names::DomainNames;
use super::peers::{self, PeerSets};
use super::rules;
use crate::error::{Context, Result};
use crate::locals::Binding;
use crate::maps::Maps;
use crate::writer::lists::ListStore;
use crate::writer::{MapWriter, Resync};

struct Pod {
    desired: Enforcement,
    sets: HashSet<SetId>,
    /// None while `desired` is new.
    binding: Option<Binding>,
    /// Why less than `desired` is allowed.
    fault: Option<String>,
}

pub struct PolicyTables {
    maps: Maps,
    lists: ListStore<RuleKey, Rule, RuleList>,
    /// The pods' lists at the last update. Each counts as a reference.
    referenced: Vec<RuleListId>,
    sets: PeerSets,
    names: DomainNames,
    pods: BTreeMap<IpAddr, Pod>,
    revision: Revision,
}

impl PolicyTables {
    /// Changes nothing. What an earlier agent wrote stays in effect until the first
    /// [`Self::apply`], which must cover every pod, and is freed after it.
    pub fn adopt(maps: &Maps) -> Result<Self> {
        let mut named_sets = Vec::new();
        let lists = ListStore::adopt(&maps.rules, maps.locals_writer.lists_in_use()?, |rules| {
            named_sets.extend(rules.iter().map(|rule| rule.peers));
            // Its peer sets cannot be matched with the model's, so it is never reused.
            None
        })?;
        Ok(Self {
            maps: maps.clone(),
            lists,
            referenced: Vec::new(),
            sets: PeerSets::adopt(&maps.peers, named_sets)?,
            names: DomainNames::adopt(maps)?,
            pods: BTreeMap::new(),
            revision: Revision(0),
        })
    }

    /// Also retries whatever failed before. A pod whose rules do not fit is denied as far as
    /// needed, and listed in [`Self::faults`]. After an error, the agent must restart.
    pub fn apply(&mut self, mut changes: Changes) -> Result<()> {
        self.revision.0 += 1;
        if self.revision == Revision::NEVER {
            let cause = io::Error::other("its revisions are used up, so restart the agent");
            return Err(cause).context(|| "update policy".into());
        }
        changes
            .dns
            .map(|dns| self.names.configure(dns))
            .transpose()?;
        for set in changes.unused_sets {
            self.sets.discard(set);
            self.names.discard(set);
        }
        for (set, entries) in changes.new_sets {
            self.sets.create(set, entries);
        }
        for (set, names) in changes.new_names {
            self.names.create(set, names);
        }
        changes.member_changes.extend(self.names.write());
        let touched = self.sets.write(&changes.member_changes, self.revision);
        for (ip, desired) in changes.pods {
            self.set_desired(ip, desired);
        }

        let mut pods = std::mem::take(&mut self.pods);
        let mut switched = Vec::new();
        for (&ip, pod) in &mut pods {
            let sees_change = !pod.sets.is_disjoint(&touched);
            let is_due = sees_change || pod.binding.is_none() || pod.fault.is_some();
            if is_due && self.switch(ip, pod, sees_change) {
                switched.push(ip.into());
            }
        }
        self.pods = pods;

        let bindings = self.pods.values().filter_map(|pod| pod.binding);
        let used = Vec::from_iter(bindings.flat_map(|it| [it.ingress, it.egress]));
        used.iter().for_each(|list| self.lists.reference(list.0));
        for list in std::mem::replace(&mut self.referenced, used) {
            self.lists.unreference(list.0);
        }
        self.lists.commit();
        self.sets.commit()?;
        self.maps.generation.raise(switched)
    }

    fn set_desired(&mut self, ip: IpAddr, desired: Option<Enforcement>) {
        let Some(desired) = desired else {
            self.pods.remove(&ip);
            return self.maps.locals_writer.unbind(ip);
        };
        let sets = desired.lists().flat_map(|list| list.sets()).collect();
        self.pods.insert(
            ip,
            Pod {
                desired,
                sets,
                binding: None,
                fault: None,
            },
        );
    }

    /// Returns whether open flows need to be evaluated again.
    fn switch(&mut self, ip: IpAddr, pod: &mut Pod, sees_change: bool) -> bool {
        let was_complete = pod.fault.is_none();
        pod.fault = pod
            .sets
            .iter()
            .find_map(|&set| self.sets.fault(set).or(self.names.fault(set)))
            .cloned();
        let (ingress, egress) = match pod.binding {
            Some(old) if was_complete && pod.fault.is_none() => (old.ingress, old.egress),
            _ => (
                self.list(pod.desired.ingress.as_ref(), &mut pod.fault),
                self.list(pod.desired.egress.as_ref(), &mut pod.fault),
            ),
        };
        let revision = match pod.binding {
            _ if pod.sets.is_empty() => Revision(0),
            Some(old) if !sees_change => old.revision,
            _ => self.revision,
        };
        let binding = Binding {
            ingress,
            egress,
            revision,
            flags: pod.desired.flags,
        };
        pod.binding = Some(binding);
        self.maps
            .locals_writer
            .bind(ip, binding)
            .unwrap_or_else(|error| {
                pod.fault = Some(error.to_string());
                true
            })
    }

    /// A list denies everything if it does not fit, or if it has a set that denies and lacks
    /// members. An incomplete set that only allows is safe to use.
    fn list(&mut self, list: Option<&Arc<RuleList>>, fault: &mut Option<String>) -> RuleListId {
        let Some(list) = list else {
            return RuleListId::OPEN;
        };
        if list
            .restricting_sets()
            .any(|set| self.sets.fault(set).is_some())
        {
            return RuleListId::CLOSED;
        }
        let id = self
            .lists
            .intern(list.clone(), |it| rules::encode(it, &self.sets));
        id.map(RuleListId).unwrap_or_else(|error| {
            *fault = Some(error.to_string());
            RuleListId::CLOSED
        })
    }

    pub fn names(&self) -> &DomainNames {
        &self.names
    }

    /// The addresses whose rules are not fully programmed, and why.
    pub fn faults(&self) -> impl Iterator<Item = (IpAddr, &str)> {
        self.pods
            .iter()
            .filter_map(|(&ip, pod)| Some((ip, pod.fault.as_deref()?)))
    }

    /// Whether the kernel holds for an address the lists and the revision that were written.
    pub fn is_programmed(&self, ip: IpAddr) -> Result<bool> {
        let Some(binding) = self.pods.get(&ip).and_then(|pod| pod.binding) else {
            return Ok(false);
        };
        for list in [binding.ingress, binding.egress] {
            for (key, rule) in self.desired_rules(list.0) {
                if self.maps.rules.get(&key)? != Some(rule) {
                    return Ok(false);
                }
            }
        }
        self.maps.locals_writer.is_bound(ip, binding)
    }

    fn desired_rules(&self, id: u32) -> Vec<(RuleKey, Rule)> {
        self.lists.desired(id, |it| rules::encode(it, &self.sets))
    }

    /// None for a list of an earlier agent, or one that was replaced more than a grace period ago.
    pub fn reason(&self, verdict: &PolicyVerdict) -> Option<Reason> {
        match verdict.list {
            RuleListId::OPEN => Some(Reason::NotIsolated),
            RuleListId::CLOSED => Some(Reason::NotProgrammed),
            list => self
                .lists
                .source(list.0)?
                .reasons
                .get(verdict.origin.0 as usize)
                .cloned(),
        }
    }
}

impl MapWriter for PolicyTables {
    fn next_release(&self) -> Option<Instant> {
        let both = [self.lists.next_release(), self.sets.next_release()];
        both.into_iter().flatten().min()
    }

    fn release(&mut self, now: Instant) -> Result<()> {
        self.lists.release(now).and(self.sets.release(now))
    }

    /// Peers go first: a missing rule denies, but a missing peer may escape a denial.
    fn start_resync(&self) -> Resync<Self> {
        let sets = self.sets.ids().map(|set| (set, None));
        let peers = |it: &Self, (set, after)| it.sets.desired(set, after);
        Resync::new(&self.maps.generation)
            .restore_in_parts(&self.maps.peers, sets, peers, peers::is_same)
            .restore(&self.maps.rules, self.lists.ids(), Self::desired_rules)
            .restore(&self.maps.domain_names, self.names.ids(), |it, id| {
                it.names.desired(id)
            })
            .restore(&self.maps.dns_settings, once(()), |it, ()| {
                it.names.desired_settings()
            })
            .prune(&self.maps.resolvers, |it, ip| {
                it.names.resolvers().contains_key(ip)
            })
            .restore(&self.maps.resolvers, once(()), |it, ()| {
                Vec::from_iter(it.names.resolvers().clone())
            })
    }
}
