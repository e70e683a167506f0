//! `fairlead explain`: what the programs did with a made-up packet, in Kubernetes terms.

use anyhow::{Result, bail};
use fairlead_abi::maps::programs::FROM_POD;
use fairlead_abi::{
    Action, ChoiceFlags, Client, DropReason, Event, EventFlags, FlowFlags, FrontendKey, Port,
    Scope, SettingsFlags,
};
use fairlead_api::{
    ExitKind, ExplainRequest, Explanation, Failure, FlowEndpoint, FrontendMatch, PacketPath,
    PathExit, PolicyDecision, Verdict,
};
use fairlead_kernel::tracer::{Connection, Listener, Outcome, Trace, TraceResult};
use fairlead_model::network::WIREGUARD_DEVICE;
use fairlead_model::objects::{Direction, ObjectKey, protocol_name};
use fairlead_model::services::{Plan, Warning};

use super::debugger::Debugger;
use super::names::{NameQuery, Names};
use super::{causes, monitor};
use crate::options::Mode;

impl Debugger {
    pub async fn explain(&self, request: &ExplainRequest) -> Result<Explanation> {
        let (connection, resolved) = self.resolve(request).await?;
        let assumed = resolved
            .as_ref()
            .map(|it| it.ids.clone())
            .unwrap_or_default();
        let result = self
            .tracer
            .trace(self.bpffs.clone(), connection, assumed)
            .await?;
        let balancing = result.traces.iter().find_map(Trace::frontend_event);
        let mut wanted = NameQuery::default();
        wanted
            .addresses
            .extend([result.source, connection.destination.ip()]);
        (result.traces.iter().flat_map(Trace::events))
            .for_each(|it| monitor::add_names_to(it, &mut wanted));
        let names = self.names(wanted).await?;

        let source = names.endpoint(result.source, None);
        let admitted_by = result
            .traces
            .iter()
            .flat_map(Trace::events)
            .find_map(|it| names.domain(it.egress.name));
        let destination = FlowEndpoint {
            name: resolved
                .as_ref()
                .map(|it| it.name.to_string())
                .or(admitted_by),
            ..names.endpoint_at(connection.destination)
        };
        if let Some(pod) = self.remote_pod(&source).filter(|_| !request.is_followed) {
            let node = source.node.as_deref().unwrap_or("its node");
            let passes_by = |trace: &Trace| matches!(trace.outcome, Outcome::Network { .. });
            match balancing {
                Some(it) if it.frontend.scope == Scope::ADDRESS && destination.node.is_none() => {
                    bail!("pod {pod} meets Services on its own node, not here: run this on {node}")
                }
                None if destination.address.is_loopback()
                    || result.traces.iter().any(passes_by) =>
                {
                    bail!("this connection of pod {pod} does not come here: run this on {node}")
                }
                _ => {}
            }
        }
        let plan = match balancing
            .and_then(|event| names.service(&event.frontend))
            .cloned()
        {
            Some(key) => {
                self.queries
                    .core(move |core| core.services().plan(&key))
                    .await?
            }
            None => None,
        };
        let mut paths = Vec::from_iter(
            result
                .traces
                .iter()
                .map(|it| packet_path(it, &result, &names)),
        );
        for (trace, path) in result.traces.iter().zip(&mut paths) {
            model_reply(trace, path);
            self.add_encryption(trace, path)?;
            path.next = self.next_node(request, trace, path, &names).await?;
        }
        let ends = (&source, &destination);
        self.add_policy(request, connection, &result, ends, &mut paths)
            .await?;
        if !request.is_followed {
            self.mark_unknown(&source, &names, &mut paths).await?;
        }

        let mut notes = self.notes(&result, &destination, plan.as_ref());
        notes.extend(self.domain_notes(connection, resolved.as_ref()).await?);
        if let (Some(pod), Some(node)) = (self.remote_pod(&source), &source.node)
            && !request.is_followed
            && balancing.is_some_and(|it| it.frontend.scope != Scope::EXTERNAL_IP)
        {
            notes.push(format!(
                "pod {pod} usually meets this frontend on its own node: run explain on {node}"
            ));
        }
        if balancing.is_none()
            && let Some(service) = self.narrowed_service(connection).await?
        {
            notes.push(format!(
                "Service {service} has this external IP: {}",
                Warning::ExternalIpsNarrowed
            ));
        }

        let mut explanation = Explanation {
            verdict: Verdict::Unknown,
            mixed: false,
            node: self.node.clone(),
            protocol: request.protocol,
            frontend: balancing.map(|event| frontend(event, plan.as_ref(), result.is_sticky)),
            notes,
            source,
            destination,
            paths,
        };
        explanation.conclude();
        Ok(explanation)
    }

    fn add_encryption(&self, trace: &Trace, path: &mut PacketPath) -> Result<()> {
        let settings = self.maps.settings.get(&0)?;
        if let (Outcome::Network { device, .. }, Some(exit)) = (&trace.outcome, &mut path.exit)
            && settings.is_some_and(|it| it.flags.has(SettingsFlags::ENCRYPTION))
        {
            exit.encrypted = Some(device == WIREGUARD_DEVICE);
        }
        Ok(())
    }

    /// The Service that has the destination as a narrowed external IP.
    async fn narrowed_service(&self, connection: Connection) -> Result<Option<ObjectKey>> {
        let key = FrontendKey {
            address: connection.destination.ip().into(),
            port: Port::new(connection.destination.port()),
            protocol: connection.protocol,
            scope: Scope::EXTERNAL_IP,
        };
        let found = self.queries.core(move |core| {
            let services = core.services();
            let plan = services.plan(services.owner(&key)?)?;
            let mut frontends = plan.ports.iter().flat_map(|port| &port.frontends);
            (frontends.any(|it| it.target.key() == key)).then(|| plan.service.key.clone())
        });
        found.await
    }

    pub(super) fn remote_pod<'a>(&self, endpoint: &'a FlowEndpoint) -> Option<&'a String> {
        endpoint
            .pod
            .as_ref()
            .filter(|_| endpoint.node.as_ref() != Some(&self.node))
    }

    fn notes(
        &self,
        result: &TraceResult,
        destination: &FlowEndpoint,
        plan: Option<&Plan>,
    ) -> Vec<String> {
        let mut notes = Vec::new();
        let trace = result.traces.first();
        let balancing = trace.and_then(Trace::frontend_event);
        if result.untried > 0 {
            notes.push(format!("{} more backends were not tried", result.untried));
        }
        if let (Some(plan), Some(event)) = (plan, balancing) {
            let service = &plan.service;
            if event.frontend.port == Port::NONE {
                let ports = service
                    .ports
                    .iter()
                    .map(|it| format!("{}/{}", it.port, protocol_name(it.protocol)));
                notes.push(format!(
                    "the Service's ports are {}",
                    Vec::from_iter(ports).join(", ")
                ));
            }
            if event.drop_reason == DropReason::SourceRange as u8 {
                notes.push(format!("the Service admits {:?}", service.source_ranges));
            }
            let warnings = plan.warnings.iter();
            notes.extend(
                warnings
                    .filter(|it| **it != Warning::ExternalIpsNarrowed)
                    .map(ToString::to_string),
            );
        }
        if balancing.is_none()
            && destination.pod.is_none()
            && trace.is_some_and(|it| it.outcome == Outcome::Node)
        {
            notes.push(
                "no frontend matches, so it is up to whatever listens on the node's port".into(),
            );
        }
        if trace.is_some_and(|it| it.steps.is_empty()) {
            notes.push("the packet meets none of Fairlead's programs".into());
        }
        if self.mode == Mode::Proxy {
            notes.push("the other CNI's policy and masquerade are not shown".into());
        }
        notes
    }
}

/// Beside another CNI, a connection may be balanced from one other node to a third without SNAT.
fn model_reply(trace: &Trace, path: &mut PacketPath) {
    let Outcome::Network {
        device,
        gateway: Some(_),
        encapsulated: false,
    } = &trace.outcome
    else {
        return;
    };
    let turns_back = matches!(&trace.steps[..], [came, _] if came.device == *device);
    if turns_back && path.backend.is_some() && path.snat.is_none() && path.failure.is_none() {
        path.verdict = Verdict::Drop;
        path.failure = Some(Failure {
            reason: "reply_bypasses_node".into(),
            cause: "the backend would answer the client directly, from its own address".into(),
            remedy: "connect to the Service at the client's own node, or by its ClusterIP".into(),
            modelled: true,
        });
    }
}

fn packet_path(trace: &Trace, result: &TraceResult, names: &Names) -> PacketPath {
    let policy = decisions(trace, names);
    let way_out = |kind, device: Option<&String>, gateway| {
        Ok(PathExit {
            kind,
            device: device.cloned(),
            gateway,
            encrypted: None,
        })
    };
    let outcome = match &trace.outcome {
        Outcome::Pod { device } => way_out(ExitKind::Pod, Some(device), None),
        Outcome::Node => way_out(ExitKind::Node, None, None),
        Outcome::Network {
            device,
            gateway,
            encapsulated: false,
        } => way_out(ExitKind::Network, Some(device), *gateway),
        Outcome::Network {
            device,
            gateway,
            encapsulated: true,
        } => way_out(ExitKind::DirectReturn, Some(device), *gateway),
        Outcome::Dropped { reason, answered } => Err((*reason, *answered)),
        Outcome::Unrouted { answered } => Err((DropReason::NoRoute, *answered)),
    };
    let denial = policy.iter().find(|it| !it.allowed && !it.audited);
    let is_refused = trace.listener.is_some_and(|it| it != Listener::Found);
    PacketPath {
        verdict: match outcome {
            Ok(_) if is_refused => Verdict::Reject,
            Ok(_) => Verdict::Forward,
            Err((_, true)) => Verdict::Reject,
            Err((_, false)) => Verdict::Drop,
        },
        backend: trace.backend().map(|backend| names.endpoint_at(backend)),
        snat: Some(trace.source).filter(|&source| source != result.source),
        hooks: (trace.steps.iter())
            .map(|it| format!("{}@{}", it.program, it.device))
            .collect(),
        failure: match outcome {
            Err((reason, _)) => Some(failure(reason, denial)),
            Ok(_) => is_refused.then(|| not_listening(trace)),
        },
        listening: trace.listener.map(|_| !is_refused),
        hops: Vec::new(),
        next: None,
        exit: outcome.ok(),
        policy,
    }
}

fn not_listening(trace: &Trace) -> Failure {
    let to = trace.destination;
    let remedy = match trace.listener {
        Some(Listener::OnLoopback) => {
            "a socket has that port on loopback only: bind it to all addresses"
        }
        _ => {
            "check the port, which for a Service is its targetPort, and that the server listens in this family"
        }
    };
    Failure {
        reason: "not_listening".into(),
        cause: format!("the packet arrives, but no socket listens on {to}"),
        remedy: remedy.into(),
        modelled: false,
    }
}

pub(super) fn failure(reason: DropReason, denial: Option<&PolicyDecision>) -> Failure {
    let (cause, remedy) = causes::of(reason);
    Failure {
        reason: reason.label().into(),
        cause: cause.into(),
        remedy: match denial.map(|it| (&it.policies[..], &it.rule)) {
            Some(([policy], Some(rule))) => {
                format!("change {rule} of {policy}, or put a rule before it")
            }
            Some(([], _)) => "see the pod's problems in `fairlead pod list`".into(),
            _ => remedy.into(),
        },
        modelled: false,
    }
}

/// The policy verdicts of a trace. An empty rule list counts only if the packet got as far as
/// policy.
fn decisions(trace: &Trace, names: &Names) -> Vec<PolicyDecision> {
    let is = |event: &Event, reason| event.drop_reason == reason as u8;
    let was_evaluated = |event: &Event| {
        event.flags.has(EventFlags::OPENED)
            || is(event, DropReason::EgressPolicy)
            || is(event, DropReason::IngressPolicy)
    };
    let mut decisions = Vec::new();
    let from_pod = trace.steps.iter().find(|step| step.program == FROM_POD);
    if let Some(event) = from_pod.and_then(|step| step.event).filter(was_evaluated) {
        decisions.push(names.decision(Direction::Egress, &event.egress));
    }
    if let Some(event) = trace.events().last()
        && (matches!(trace.outcome, Outcome::Pod { .. }) || is(event, DropReason::IngressPolicy))
    {
        let mut decision = names.decision(Direction::Ingress, &event.ingress);
        if event.flow_flags.has(FlowFlags::FROM_NODE) {
            decision.why = "a node may always reach its own pods".into();
        }
        decisions.push(decision);
    }
    decisions
}

fn frontend(event: &Event, plan: Option<&Plan>, is_sticky: bool) -> FrontendMatch {
    let matched = (plan.iter().flat_map(|plan| &plan.ports)).find_map(|port| {
        Some((
            port,
            port.frontends
                .iter()
                .find(|it| it.target.key() == event.frontend)?,
        ))
    });
    let has_chosen = event.flags.has(EventFlags::CHOICE);
    let selection = matched.filter(|_| has_chosen && event.choice.action == Action::FORWARD);
    let selection =
        selection.map(
            |(port, _)| {
                match event.choice.flags.has(ChoiceFlags::LOCAL_LIST) {
            _ if is_sticky => "the one that ClientIP affinity holds this client to".into(),
            true if port.selection.local_is_draining => {
                "draining endpoints on this node, as the traffic policy is Local and none is ready"
                    .into()
            }
            true => "ready endpoints on this node, as the traffic policy is Local".into(),
            false => port.selection.topology.to_string(),
        }
            },
        );
    let clients = [
        (Client::Pod, "pod"),
        (Client::Node, "node"),
        (Client::Outside, "outside"),
    ];
    let client = clients
        .iter()
        .find(|(client, _)| has_chosen && *client as u8 == event.client);
    FrontendMatch {
        kind: match matched {
            Some((_, frontend)) => frontend.target.kind.label().into(),
            // Only hostPorts belong to no Service port.
            None if event.service_port.0 == 0 => "HostPort".into(),
            None => "Unknown".into(),
        },
        service: plan.map(|plan| plan.service.key.to_string()),
        port_name: (matched.and_then(|(port, _)| port.port.as_ref()))
            .map(|port| port.name.to_string())
            .filter(|name| !name.is_empty()),
        client: client.map(|(_, name)| (*name).into()),
        selection,
    }
}
