//! Reports what is wrong with policy: logs, Events, gauges and `fairlead status`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::IpAddr;

use fairlead_abi::LocalFlags;
use fairlead_model::objects::{Kind, Namespace, ObjectKey, Policy};
use fairlead_model::policy::Resolvers;
use fairlead_model::policy::{
    MAX_NAMESPACE_PEERS, MAX_NAMESPACE_RULES, MAX_PAIRS, Policies, Reason,
};

use crate::change::{Event, Outbox, Report};

const MAX_NAMED: usize = 20;
/// An annotation may be far longer than an Event's message.
const MAX_QUOTED: usize = 63;

pub struct Reporter {
    node: String,
    /// The pods that were last reported as not fully programmed.
    failed: BTreeSet<ObjectKey>,
}

impl Reporter {
    pub fn new(node: &str) -> Self {
        Self {
            node: node.to_owned(),
            failed: BTreeSet::new(),
        }
    }

    pub fn policy_changed(old: Option<&Policy>, new: &Policy, out: &mut Outbox) {
        let known = old.map_or(&[][..], |old| &old.faults);
        for fault in new.faults.iter().filter(|fault| !known.contains(fault)) {
            tracing::warn!("{}: {}", new.id, fault.message);
            out.report(event(new, fault.reason, fault.message.clone()));
        }
    }

    pub fn namespace_changed(old: Option<&Namespace>, new: &Namespace, out: &mut Outbox) {
        let known = old.and_then(|old| old.unknown_mode.as_ref());
        let Some(mode) = new.unknown_mode.as_ref().filter(|it| Some(*it) != known) else {
            return;
        };
        let message = format!(
            "ignoring the fairlead.io/policy-mode {mode:?}: write audit or enforce, in lower case",
            mode = String::from_iter(mode.chars().take(MAX_QUOTED))
        );
        tracing::warn!("Namespace {}: {message}", new.name);
        out.report(Report::Event(Event {
            kind: Kind::Namespace,
            key: ObjectKey::cluster_scoped(new.name.clone()),
            uid: new.uid.clone(),
            reason: "UnknownPolicyMode",
            message,
        }));
    }

    /// Reports the outcome of a write. `faults` has the error for each pod address that failed.
    pub fn written(
        &mut self,
        model: &Policies,
        faults: &BTreeMap<IpAddr, String>,
        out: &mut Outbox,
    ) {
        let first_fault = |it: &Policy| Some(format!("{}: {}", it.id, it.faults.first()?.message));
        let invalid = Vec::from_iter(model.policies().filter_map(|it| first_fault(it)));
        out.problem(
            "policies",
            summary("policies that fail closed", invalid.iter()),
        );

        let awaiting: BTreeSet<_> = (model.local_pods().iter())
            .filter(|(_, pod)| pod.denies_all_because(&Reason::AwaitingObject))
            .map(|(ip, pod)| match &*pod.key.name {
                "" => ip.to_string(),
                _ => pod.key.to_string(),
            })
            .collect();
        let what = "pods whose traffic is denied until their Pod and Namespace are seen";
        out.problem("policy-objects", summary(what, awaiting.iter()));

        self.report_failed_pods(model, faults, out);
        out.report(Report::PolicyFailures {
            policies: invalid.len() as u64,
            pods: self.failed.len() as u64,
        });
    }

    /// Without one, rules with names would admit nothing and nobody would know why.
    pub fn resolvers(model: &Policies, resolvers: &Resolvers, out: &mut Outbox) {
        let mut pods = (model.local_pods().values()).filter_map(|pod| pod.enforcement.as_ref());
        let is_lacking = resolvers.current().resolvers.is_empty()
            && pods.any(|it| it.flags.has(LocalFlags::DOMAIN_NAMES));
        let problem = is_lacking.then(|| {
            let listed = Vec::from_iter(resolvers.listed().iter().map(ToString::to_string));
            format!(
                "domainNames admit nothing, since no Service of --dns-resolvers ({}) has a ClusterIP: \
                 name the cluster's DNS Service there",
                listed.join(", ")
            )
        });
        out.problem("dns-resolvers", problem);
    }

    fn report_failed_pods(
        &mut self,
        model: &Policies,
        faults: &BTreeMap<IpAddr, String>,
        out: &mut Outbox,
    ) {
        let too_many = format!(
            "its rules have over {MAX_PAIRS} pairs of a peer and a port, or take its namespace \
             over {MAX_NAMESPACE_RULES} rules or {MAX_NAMESPACE_PEERS} peers on this node"
        );
        let too_large = (model.local_pods().iter())
            .filter(|(_, pod)| pod.denies_all_because(&Reason::NotProgrammed))
            .map(|(ip, _)| (ip, &too_many));
        let failed: BTreeMap<_, _> = (faults.iter().chain(too_large))
            .filter_map(|(ip, cause)| {
                let pod = model.local_pods().get(ip)?;
                Some((&pod.key, (pod, cause)))
            })
            .collect();
        let mut published = BTreeSet::new();
        for (key, (pod, cause)) in failed.iter().filter(|(key, _)| !self.failed.contains(key)) {
            let lists = pod.enforcement.iter().flat_map(|it| it.lists());
            let ids = BTreeSet::from_iter(lists.flat_map(|list| &list.policies));
            let policies = summary("policies", ids.iter()).unwrap_or_default();
            tracing::error!(
                "cannot program all of pod {key}'s {policies}, so some allowed traffic is denied: \
                 {cause}. Make them smaller, or check the agent's memory limit; Fairlead keeps trying"
            );
            let new =
                (ids.into_iter()).filter(|id| published.len() < MAX_NAMED && published.insert(*id));
            for policy in new.filter_map(|id| model.policy(id)) {
                let message = format!("node {}: {cause}", self.node);
                out.report(event(policy, "NotProgrammed", message));
            }
        }
        if failed.is_empty() && !self.failed.is_empty() {
            tracing::info!("every pod's policy is in the kernel again");
        }
        let named = (failed.iter()).map(|(key, (_, cause))| format!("{key}: {cause}"));
        let what = "pods whose policy is not fully programmed";
        out.problem("policy-tables", summary(what, named));
        self.failed = failed.into_keys().cloned().collect();
    }
}

fn event(policy: &Policy, reason: &'static str, message: String) -> Report {
    Report::Event(Event {
        kind: policy.id.kind,
        key: policy.id.key.clone(),
        uid: policy.uid.clone(),
        reason,
        message,
    })
}

fn summary(what: &str, items: impl ExactSizeIterator<Item: Display>) -> Option<String> {
    let more = if items.len() > MAX_NAMED { "; ..." } else { "" };
    let named = Vec::from_iter(items.take(MAX_NAMED).map(|item| item.to_string()));
    (!named.is_empty()).then(|| format!("{what} ({}{more})", named.join("; ")))
}
