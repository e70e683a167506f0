//! The writer of the locals map and of what is kept by device: the pods map and the DNS tables.
//!
//! The node's addresses come from its network plan. A pod's entry has two parts with different
//! sources: its device, and its policy.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_abi::{Address, Local, LocalFlags, PodKey, Revision, RuleListId};
use parking_lot::Mutex;

use crate::dns_tables::DnsTables;
use crate::error::Result;
use crate::table::Table;
use crate::writer::diff::WriteStats;

/// Policy's part of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    pub ingress: RuleListId,
    pub egress: RuleListId,
    pub revision: Revision,
    /// Among `POLICY_FLAGS`.
    pub flags: LocalFlags,
}

const POLICY_FLAGS: LocalFlags = LocalFlags(
    LocalFlags::AUDIT.0
        | LocalFlags::KEEPS_SOURCE.0
        | LocalFlags::PROTECTED.0
        | LocalFlags::NO_DETOUR.0
        | LocalFlags::DOMAIN_NAMES.0,
);

impl Binding {
    const CLOSED: Self = Self {
        ingress: RuleListId::CLOSED,
        egress: RuleListId::CLOSED,
        revision: Revision(0),
        flags: LocalFlags::NONE,
    };

    fn of(local: Local) -> Self {
        Self {
            ingress: local.ingress_rules,
            egress: local.egress_rules,
            revision: local.revision,
            flags: LocalFlags(local.flags.0 & POLICY_FLAGS.0),
        }
    }

    fn apply_to(self, local: Local) -> Local {
        Local {
            ingress_rules: self.ingress,
            egress_rules: self.egress,
            revision: self.revision,
            flags: local.flags.with(POLICY_FLAGS, false) | self.flags,
            ..local
        }
    }
}

/// Clones share a lock, so that writing one part of an entry never undoes the other.
#[derive(Clone, Debug)]
pub struct LocalsWriter {
    locals: Table<Address, Local>,
    by_device: Table<PodKey, Address>,
    dns: DnsTables,
    bindings: Arc<Mutex<HashMap<IpAddr, Binding>>>,
}

impl LocalsWriter {
    pub(crate) fn new(
        locals: Table<Address, Local>,
        by_device: Table<PodKey, Address>,
        dns: DnsTables,
    ) -> Self {
        Self {
            locals,
            by_device,
            dns,
            bindings: Arc::default(),
        }
    }

    /// Writes a pod's device, and returns whether that was a change. Until policy is bound to
    /// the address, a pod keeps the rules that it has, and a new one is denied everything.
    pub fn wire(&self, ip: IpAddr, wiring: Local) -> Result<bool> {
        let bindings = self.bindings.lock();
        let old = self.locals.get(&ip.into())?;
        let kept = old
            .filter(|old| old.device == wiring.device)
            .map(Binding::of);
        let new = bindings
            .get(&ip)
            .copied()
            .or(kept)
            .unwrap_or(Binding::CLOSED)
            .apply_to(wiring);
        if let Some(gone) = old.filter(|old| old.device != new.device) {
            self.dns.set(gone.device, None)?;
        }
        let has_table = self.ensure_dns_table(new);
        if old != Some(new) {
            self.locals.insert(&ip.into(), &new)?;
        }
        (self.by_device).ensure(&PodKey::new(new.device, ip.is_ipv4()), &ip.into())?;
        has_table.map(|()| old != Some(new))
    }

    /// The table stays as long as the pod, so that replacing a policy forgets nothing. Without one,
    /// the rules are in force and their names match nothing.
    fn ensure_dns_table(&self, pod: Local) -> Result<()> {
        match pod.flags.has(LocalFlags::DOMAIN_NAMES) {
            true => self.dns.ensure(pod.device),
            false => Ok(()),
        }
    }

    /// Makes the entries that are not pods' equal to `desired`.
    pub fn set_node_addresses(
        &self,
        desired: &HashMap<Address, Local>,
        stats: &mut WriteStats,
    ) -> Result<()> {
        stats
            .reconcile(&self.locals, desired, |it| !it.flags.has(LocalFlags::POD))
            .map(drop)
    }

    pub fn remove(&self, ip: IpAddr) -> Result<()> {
        let mut bindings = self.bindings.lock();
        bindings.remove(&ip);
        if let Some(local) = self.locals.get(&ip.into())? {
            self.dns.set(local.device, None)?;
            self.by_device
                .remove(&PodKey::new(local.device, ip.is_ipv4()))?;
        }
        self.locals.remove(&ip.into()).map(drop)
    }

    /// Returns whether there was an entry to change. If not, [`Self::wire`] will apply it.
    pub fn bind(&self, ip: IpAddr, binding: Binding) -> Result<bool> {
        let mut bindings = self.bindings.lock();
        bindings.insert(ip, binding);
        let old = self.locals.get(&ip.into())?;
        let Some(old) = old.filter(|old| old.flags.has(LocalFlags::POD)) else {
            return Ok(false);
        };
        let new = binding.apply_to(old);
        let has_table = self.ensure_dns_table(new);
        if new != old {
            self.locals.insert(&ip.into(), &new)?;
        }
        has_table.map(|()| new != old)
    }

    pub fn is_bound(&self, ip: IpAddr, binding: Binding) -> Result<bool> {
        Ok(self.locals.get(&ip.into())?.map(Binding::of) == Some(binding))
    }

    pub fn unbind(&self, ip: IpAddr) {
        self.bindings.lock().remove(&ip);
    }

    pub fn lists_in_use(&self) -> Result<Vec<u32>> {
        let lists = |(_, local): (_, Local)| [local.ingress_rules.0, local.egress_rules.0];
        let entries: Result<Vec<_>> = self
            .locals
            .entries()
            .map(|entry| entry.map(lists))
            .collect();
        entries.map(Vec::into_flattened)
    }
}
