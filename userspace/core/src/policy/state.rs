//! Decides what the policy writer writes, and when.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use fairlead_model::objects::{Kind, Object};
use fairlead_model::policy::{self, Policies, Resolvers};
use fairlead_model::store::Delta;

use super::report::Reporter;
use crate::change::{Change, MapWrite, Outbox};
use crate::config::Config;
use crate::input::{MapOutcome, MapResult};
use crate::pod_record::{Pod, identify};
use crate::schedule::{Pass, Schedule, Ticket};

pub struct PolicyState {
    pub model: Policies,
    pub schedule: Schedule,
    /// The addresses whose rules were not fully in force after the last write, and why.
    faults: BTreeMap<IpAddr, String>,
    resolvers: Resolvers,
    reporter: Reporter,
}

impl PolicyState {
    pub fn new(config: &Config) -> Self {
        Self {
            model: Policies::new(policy::Config {
                audit: config.audit,
                objects_are_optional: !config.has_api_server,
            }),
            schedule: Schedule::new(config.sync_period),
            faults: BTreeMap::new(),
            resolvers: Resolvers::new(config.dns.clone()),
            reporter: Reporter::new(config.node_name()),
        }
    }

    /// The first write replaces an earlier agent's rules, so it is needed even without policies.
    pub fn activate(&mut self, now: Instant) {
        self.schedule.request(Pass::Update);
        self.schedule.enable_resync(now);
    }

    pub fn object_changed(&mut self, delta: &Delta, out: &mut Outbox) {
        if delta.kind == Kind::Service
            && (self.resolvers)
                .service_changed(&delta.key, delta.both(Object::as_service).1.map(|it| &**it))
        {
            self.schedule.request(Pass::Update);
        }
        if !delta.kind.is_for_policy() && delta.kind != Kind::Node {
            return;
        }
        if let (old, Some(new)) = delta.both(Object::as_policy) {
            Reporter::policy_changed(old.map(|it| &**it), new, out);
        }
        if let (old, Some(new)) = delta.both(Object::as_namespace) {
            Reporter::namespace_changed(old.map(|it| &**it), new, out);
        }
        match delta.new.clone() {
            Some(object) => self.model.apply(object),
            None => self.model.delete(delta.kind, &delta.key),
        }
        self.schedule.request(Pass::Update);
    }

    /// This node gave the pod its addresses. The ticket tells when its rules have been written.
    pub fn attach(&mut self, pod: &Pod) -> Ticket {
        let (key, uid) = identify(&pod.pod);
        pod.ips()
            .for_each(|ip| self.model.attach(ip, key.clone(), uid));
        self.schedule.request_ticket()
    }

    /// Call it once no entry in the kernel has the pod's addresses.
    pub fn detach(&mut self, pod: &Pod) {
        pod.ips().for_each(|ip| self.model.detach(ip));
        self.schedule.request(Pass::Update);
    }

    /// Why the pod's rules are not fully in force, if they are not.
    pub fn fault(&self, pod: &Pod) -> Option<&String> {
        pod.ips().find_map(|ip| self.faults.get(&ip))
    }

    pub fn poll(&mut self, now: Instant, out: &mut Outbox) {
        let write = match self.schedule.start(now) {
            None => return,
            Some(Pass::Release) => MapWrite::Release,
            Some(Pass::Resync) => MapWrite::Resync,
            // The writer retries what failed with every update.
            Some(_) => MapWrite::Update(policy::Changes {
                dns: self.resolvers.take_change(),
                ..self.model.take_changes()
            }),
        };
        out.push(Change::WritePolicy(write));
    }

    pub fn written(
        &mut self,
        result: MapResult<BTreeMap<IpAddr, String>>,
        now: Instant,
        out: &mut Outbox,
    ) {
        if let Some(at) = result.next_release {
            self.schedule.request_at(Pass::Release, at);
        }
        match (result.outcome, self.schedule.running()) {
            (Ok(MapOutcome::Updated(faults)), _) => {
                let took = self.schedule.finish(now);
                self.schedule.set_converged(faults.is_empty(), took, now);
                self.reporter.written(&self.model, &faults, out);
                Reporter::resolvers(&self.model, &self.resolvers, out);
                return self.faults = faults;
            }
            (Ok(MapOutcome::Released), _) => {}
            (Ok(MapOutcome::ResyncContinues), _) => self.schedule.continue_resync(now),
            (Ok(MapOutcome::ResyncFinished { repaired }), _) => {
                out.repaired(repaired, "the policy maps");
                self.schedule.finish_resync(now);
            }
            (Err(error), Some(Pass::Resync)) => {
                tracing::warn!("cannot repair the policy tables: {error}");
                self.schedule.continue_resync(now);
            }
            // The writer no longer knows what the maps hold. The pass is left unfinished, so that
            // no ADD takes it for a success.
            (Err(error), _) => return out.push(Change::Exit(error.to_string())),
        }
        self.schedule.finish(now);
    }
}
