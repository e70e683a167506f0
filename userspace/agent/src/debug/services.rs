//! Answers `fairlead service list` and `fairlead service show`.

use std::net::SocketAddr;
use std::ops::Bound;

use anyhow::Result;
use fairlead_api::{
    self as api, BackendList, FrontendInfo, Handling, ObjectName, PortInfo, Response, ServiceInfo,
};
use fairlead_core::Core;
use fairlead_kernel::services::ServiceTables;
use fairlead_model::objects::{Keyword, ObjectKey, protocol_name};
use fairlead_model::services::{FrontendKind, FrontendPlan, List, PortPlan, Verdict, Warning};

use crate::answer::Answer;
use crate::queries::Queries;

const PAGE: usize = 64;

pub async fn get(queries: &Queries, name: &ObjectName) -> Result<Option<ServiceInfo>> {
    let key = ObjectKey::new(&name.namespace, &name.name);
    queries
        .services(move |core, tables| View { core, tables }.describe(&key))
        .await
}

/// Asks for the next page only when the client has taken the last one.
pub async fn list(queries: &Queries, namespace: Option<String>, answer: &mut Answer) -> Result<()> {
    let first = namespace.as_deref().map(|it| ObjectKey::new(it, ""));
    let mut start = first.map_or(Bound::Unbounded, Bound::Included);
    loop {
        let namespace = namespace.clone();
        let page = queries.services(move |core, tables| {
            View { core, tables }.page(start.as_ref(), namespace.as_deref())
        });
        let page = page.await?;
        let Some(last) = page.last() else {
            return Ok(());
        };
        start = Bound::Excluded(ObjectKey::new(&last.namespace, &last.name));
        for service in page {
            answer.send(Response::Service(Box::new(service))).await?;
        }
    }
}

/// The desired state, and the maps to compare it with.
struct View<'a> {
    core: &'a Core,
    tables: &'a ServiceTables,
}

impl View<'_> {
    fn page(&self, start: Bound<&ObjectKey>, namespace: Option<&str>) -> Vec<ServiceInfo> {
        (self.core.services().services(start))
            .take_while(|it| namespace.is_none_or(|wanted| *wanted == *it.key.namespace))
            .filter(|service| service.not_proxied.is_none())
            .filter_map(|service| self.describe(&service.key))
            .take(PAGE)
            .collect()
    }

    fn describe(&self, key: &ObjectKey) -> Option<ServiceInfo> {
        let plan = self.core.services().plan(key)?;
        let service = &plan.service;
        let mut problems = Vec::new();
        problems.extend(service.not_proxied.map(|why| format!("not served: {why}")));
        problems.extend(service.skipped.iter().map(|it| format!("ignoring {it}")));
        let (notes, warnings): (Vec<_>, Vec<_>) =
            (plan.warnings.iter()).partition(|it| **it == Warning::ExternalIpsNarrowed);
        problems.extend(warnings.iter().map(ToString::to_string));
        problems.extend(self.core.service_failure(key).cloned());
        if self.core.has_written_services() {
            match self.tables.differences(&plan) {
                Ok(found) => problems.extend(found.iter().take(8).map(ToString::to_string)),
                Err(error) => problems.push(error.to_string()),
            }
        } else {
            problems.push("not written yet: the agent's view of the cluster is incomplete".into());
        }
        Some(ServiceInfo {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            service_type: service.service_type.label().into(),
            internal_traffic_policy: service.internal_policy.label().into(),
            external_traffic_policy: service.external_policy.label().into(),
            algorithm: plan.algorithm.label().into(),
            forwarding: plan.forwarding.label().into(),
            affinity_seconds: Some(service.affinity_seconds).filter(|&seconds| seconds != 0),
            health_check_node_port: service.health_check_port,
            ports: plan
                .ports
                .iter()
                .filter_map(|it| self.port_info(it))
                .collect(),
            announcements: Vec::new(),
            notes: notes.iter().map(ToString::to_string).collect(),
            problems,
        })
    }

    fn port_info(&self, plan: &PortPlan) -> Option<PortInfo> {
        let port = plan.port.as_ref()?;
        let in_use = |list| match plan.uses(list) {
            true => plan.selection.list(list).to_vec(),
            false => Vec::new(),
        };
        Some(PortInfo {
            name: port.name.to_string(),
            protocol: protocol_name(port.protocol).into(),
            family: plan.family.label().into(),
            frontends: (plan.frontends.iter().map(|it| self.frontend_info(plan, it))).collect(),
            cluster_backends: in_use(List::Cluster),
            selection: plan.selection.topology.to_string(),
            local_backends: in_use(List::Local),
        })
    }

    fn frontend_info(&self, port: &PortPlan, plan: &FrontendPlan) -> FrontendInfo {
        let mut verdicts = plan.verdicts;
        if let Verdict::Forward { list, snat } = &mut verdicts.pod {
            let is_pod = |backend: &SocketAddr| self.core.services().ranges().is_pod(backend.ip());
            *snat &= !(plan.keeps_pod_source && port.selection.list(*list).iter().all(is_pod));
        }
        let is_skipped_here =
            plan.target.is_narrowed && !self.tables.is_own(plan.target.address.ip());
        let from_inside = |verdict| match is_skipped_here {
            true => Handling::Untranslated,
            false => handling(verdict),
        };
        FrontendInfo {
            kind: match plan.target.kind {
                FrontendKind::ClusterIp => api::FrontendKind::ClusterIP,
                FrontendKind::LoadBalancer => api::FrontendKind::LoadBalancer,
                FrontendKind::ExternalIp => api::FrontendKind::ExternalIP,
                FrontendKind::NodePort => api::FrontendKind::NodePort,
            },
            address: plan.target.address.ip(),
            port: plan.target.address.port(),
            source_ranges: match plan.restricted {
                true => port.source_ranges.clone(),
                false => Vec::new(),
            },
            from_pod: from_inside(verdicts.pod),
            from_node: from_inside(verdicts.node),
            from_outside: handling(verdicts.outside),
        }
    }
}

fn handling(verdict: Verdict) -> Handling {
    match verdict {
        Verdict::Reject => Handling::Reject,
        Verdict::Drop => Handling::Drop,
        Verdict::Forward { list, snat } => Handling::Forward {
            backends: match list {
                List::Cluster => BackendList::Cluster,
                List::Local => BackendList::Local,
            },
            snat,
        },
    }
}
