//! `fairlead pod list` and `fairlead policy list`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use fairlead_abi::{Local, LocalFlags};
use fairlead_api::{PodInfo, PolicyInfo, Response, RuleInfo};
use fairlead_kernel::hooks::Hook;
use fairlead_kernel::inventory::{self, AttachedProgram};
use fairlead_model::objects::{Direction, ObjectKey, Policy, PolicyId, Tier};
use fairlead_model::policy::{Enforcement, Reason, RuleList};

use super::debugger::{Debugger, blocking};
use crate::answer::Answer;

/// The desired state of one address of a local pod.
struct DesiredPod {
    ip: IpAddr,
    key: ObjectKey,
    enforcement: Enforcement,
    fault: Option<String>,
}

impl Debugger {
    pub async fn list_pods(&self, namespace: Option<&str>, answer: &mut Answer) -> Result<()> {
        let desired = self.desired_pods().await?;
        let (locals, bpffs) = (self.maps.locals.clone(), self.bpffs.clone());
        let (mut entries, attached) = blocking(move || {
            let entries = locals
                .entries()
                .map(|it| it.map(|(ip, local)| (ip.ip(), local)));
            let entries: HashMap<_, _> = entries.collect::<Result<_, _>>()?;
            Ok((entries, inventory::attached_programs(&bpffs)?))
        })
        .await?;
        entries.retain(|_, local| local.flags.has(LocalFlags::POD));

        let mut pods = BTreeMap::<_, PodInfo>::new();
        for desired in &desired {
            let entry = entries.remove(&desired.ip);
            // The device tells apart pods without names, and two sandboxes of one pod.
            let pod = pods
                .entry((&desired.key, entry.map(|it| it.device)))
                .or_default();
            describe_pod(desired, entry, &attached, pod);
        }
        let strays = entries.into_keys().map(|ip| PodInfo {
            addresses: vec![ip],
            problems: vec!["it is in the kernel, but is no pod of this agent".into()],
            ..PodInfo::default()
        });
        for pod in pods.into_values().chain(strays) {
            if namespace.is_none_or(|it| it == pod.namespace) {
                answer.send(Response::Pod(Box::new(pod))).await?;
            }
        }
        Ok(())
    }

    /// With a namespace, the policies of the whole cluster are listed too: they may apply to it.
    pub async fn list_policies(&self, namespace: Option<&str>, answer: &mut Answer) -> Result<()> {
        let all = self
            .queries
            .core(|core| Vec::from_iter(core.policies().policies().cloned()));
        let (mut all, desired) = (all.await?, self.desired_pods().await?);
        all.retain(|it| {
            it.tier != Tier::NetworkPolicy || namespace.is_none_or(|ns| *ns == *it.id.key.namespace)
        });
        all.sort_by_key(|policy| (policy.tier, policy.priority));
        let mut selected = HashMap::<&PolicyId, Vec<&DesiredPod>>::new();
        for pod in &desired {
            for id in pod.enforcement.lists().flat_map(|list| &list.policies) {
                selected.entry(id).or_default().push(pod);
            }
        }
        for policy in all {
            let pods = selected.get(&policy.id).map_or(&[][..], Vec::as_slice);
            let mut info = describe_policy(&policy, pods);
            let notes = (self.queries).core(move |core| core.policies().empty_selectors(&policy));
            info.notes = notes.await?;
            answer.send(Response::Policy(Box::new(info))).await?;
        }
        Ok(())
    }

    async fn desired_pods(&self) -> Result<Vec<DesiredPod>> {
        // A pod's rules are compiled for a write, so wait for the writes that are due.
        self.queries.policy_tables(|_| ()).await?;
        let pods = self
            .queries
            .core(|core| core.policies().local_pods().clone())
            .await?;
        let desired = self.queries.policy_tables(|tables| {
            let faults: HashMap<_, _> = tables.faults().collect();
            let desired = pods.into_iter().map(|(ip, pod)| DesiredPod {
                ip,
                key: pod.key,
                enforcement: pod.enforcement.unwrap_or_default(),
                fault: match (faults.get(&ip), tables.is_programmed(ip)) {
                    (Some(fault), _) => Some(fault.to_string()),
                    (None, Ok(true)) => None,
                    (None, Ok(false)) => Some("the kernel has other rules".into()),
                    (None, Err(error)) => Some(error.to_string()),
                },
            });
            desired.collect()
        });
        desired.await
    }
}

fn describe_pod(
    desired: &DesiredPod,
    entry: Option<Local>,
    attached: &[AttachedProgram],
    pod: &mut PodInfo,
) {
    let Enforcement {
        ingress, egress, ..
    } = &desired.enforcement;
    let names = |list: &Option<Arc<RuleList>>| {
        let ids = list.iter().flat_map(|list| &list.policies);
        ids.map(ToString::to_string).collect()
    };
    (pod.namespace, pod.name) = (
        desired.key.namespace.to_string(),
        desired.key.name.to_string(),
    );
    (pod.ingress_policies, pod.egress_policies, pod.audit) =
        (names(ingress), names(egress), desired.enforcement.audits());
    pod.addresses.push(desired.ip);

    let mut problems = Vec::new();
    if desired
        .enforcement
        .lists()
        .any(|list| list.reasons == [Reason::AwaitingObject])
    {
        problems.push(format!("traffic denied: {}", Reason::AwaitingObject));
    }
    match entry {
        None => problems.push(format!("{} is not in the kernel", desired.ip)),
        Some(entry) => {
            let on_device = || attached.iter().filter(|it| it.device.index == entry.device);
            pod.device = on_device().next().map(|it| it.device.name.clone());
            for hook in [Hook::INGRESS, Hook::EGRESS] {
                if !on_device().any(|it| it.hook == hook) {
                    problems.push(format!("its device has no {} program", hook.label()));
                }
            }
            problems.extend(desired.fault.clone());
        }
    }
    problems.retain(|problem| !pod.problems.contains(problem));
    pod.problems.extend(problems);
}

fn describe_policy(policy: &Policy, pods: &[&DesiredPod]) -> PolicyInfo {
    let rules = |direction| {
        let rules = policy.rules(direction)?.iter().map(|rule| RuleInfo {
            name: rule.name.as_deref().map(Into::into),
            action: format!("{:?}", rule.action),
            peers: rule.peers.iter().map(ToString::to_string).collect(),
            ports: rule.ports.iter().map(ToString::to_string).collect(),
        });
        Some(rules.collect())
    };
    let failed = pods
        .iter()
        .filter_map(|pod| Some(format!("pod {}: {}", pod.key, pod.fault.as_ref()?)));
    let faults = policy.faults.iter().map(|fault| fault.message.clone());
    let names = BTreeSet::from_iter(pods.iter().map(|pod| pod.key.to_string()));
    PolicyInfo {
        kind: policy.id.kind.to_string(),
        namespace: policy.id.key.namespace.to_string(),
        name: policy.id.key.name.to_string(),
        tier: format!("{:?}", policy.tier),
        priority: (policy.tier != Tier::NetworkPolicy).then_some(policy.priority),
        subject: policy.subject.to_string(),
        pods: names.into_iter().collect(),
        ingress: rules(Direction::Ingress),
        egress: rules(Direction::Egress),
        notes: Vec::new(),
        problems: faults.chain(BTreeSet::from_iter(failed)).collect(),
    }
}
