//! What `fairlead explain` can say of the nodes whose programs it does not run.

use std::net::SocketAddr;

use anyhow::Result;
use fairlead_abi::DropReason;
use fairlead_api::{
    Destination, Encapsulation, ExplainRequest, Failure, FlowEndpoint, NextNode, PacketPath,
    PolicyDecision, Source, Verdict,
};
use fairlead_kernel::tracer::{Connection, Outcome, Trace, TraceResult};
use fairlead_model::objects::Direction;
use fairlead_model::policy::PolicyQuery;

use super::debugger::Debugger;
use super::explain::failure;
use super::names::{self, Names};
use crate::options::Mode;

impl Debugger {
    pub(super) async fn next_node(
        &self,
        request: &ExplainRequest,
        trace: &Trace,
        path: &PacketPath,
        names: &Names,
    ) -> Result<Option<NextNode>> {
        let node = names.endpoint_at(trace.destination).node;
        let (Outcome::Network { encapsulated, .. }, Some(node), None) = (
            &trace.outcome,
            node.filter(|it| *it != self.node),
            &path.failure,
        ) else {
            return Ok(None);
        };
        let mut request = ExplainRequest {
            from: Source::Address(trace.source),
            to: Destination::Address(trace.destination.ip()),
            port: trace.destination.port(),
            protocol: request.protocol,
            ipv6: None,
            is_followed: true,
            encapsulation: None,
        };
        if let (true, Some(event), Some(settings)) = (
            encapsulated,
            trace.frontend_event(),
            self.maps.settings.get(&0)?,
        ) {
            request.to = Destination::Address(event.arrived.destination.ip());
            request.port = event.arrived.destination_port.number();
            let own = settings.node;
            request.encapsulation = Some(Encapsulation {
                node: if trace.source.is_ipv4() {
                    own.v4.ip()
                } else {
                    own.v6.ip()
                },
                backend: trace.destination,
            });
        }
        Ok(Some(NextNode { node, request }))
    }

    /// Says which selectors did not match and, unless the client will ask them, adds the predicted
    /// verdicts of the client's and the server's nodes.
    pub(super) async fn add_policy(
        &self,
        request: &ExplainRequest,
        connection: Connection,
        result: &TraceResult,
        (source, destination): (&FlowEndpoint, &FlowEndpoint),
        paths: &mut [PacketPath],
    ) -> Result<()> {
        // The path, the direction, the ends, and whether the verdict is to be modelled.
        let mut wanted = Vec::<(usize, Direction, _, SocketAddr, bool)>::new();
        for (index, (trace, path)) in result.traces.iter().zip(&*paths).enumerate() {
            for direction in Direction::BOTH {
                let is_isolated = |it: &PolicyDecision| {
                    it.direction == direction.to_string() && !it.allowed && it.rule.is_none()
                };
                if path.policy.iter().any(is_isolated) {
                    wanted.push((index, direction, result.source, trace.destination, false));
                }
            }
            let server = path.backend.as_ref().unwrap_or(destination);
            if !request.is_followed && path.next.is_some() && self.remote_pod(server).is_some() {
                wanted.push((
                    index,
                    Direction::Ingress,
                    trace.source,
                    trace.destination,
                    true,
                ));
            }
            if !request.is_followed && self.remote_pod(source).is_some() {
                wanted.push((
                    index,
                    Direction::Egress,
                    source.address,
                    connection.destination,
                    true,
                ));
            }
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let copied = self.queries.core(move |core| {
            let query =
                |(index, direction, client, server, is_modelled): (_, _, _, SocketAddr, _)| {
                    let query = PolicyQuery {
                        client: core.policies().party(client),
                        server: core.policies().party(server.ip()),
                        protocol: connection.protocol,
                        port: server.port(),
                    };
                    (index, direction, query, is_modelled)
                };
            (
                core.policies().dry_run(),
                Vec::from_iter(wanted.into_iter().map(query)),
            )
        });
        let (mut model, queries) = copied.await?;
        for (index, direction, query, is_modelled) in queries {
            let path: &mut PacketPath = &mut paths[index];
            if let Some(verdict) = model.predict(direction, &query).filter(|_| is_modelled) {
                let decision = PolicyDecision {
                    modelled: true,
                    audited: verdict.audited,
                    ..names::decision(direction, verdict.allowed, Some(&verdict.reason))
                };
                add_modelled(path, direction, decision);
            }
            let mut denials = path.policy.iter_mut().filter(|it| !it.allowed);
            if let Some(denial) = denials.find(|it| it.direction == direction.to_string()) {
                denial.mismatches = model.mismatches(direction, &query);
            }
        }
        Ok(())
    }

    /// Takes back `forward` where another node decides, and the objects do not tell how.
    pub(super) async fn mark_unknown(
        &self,
        source: &FlowEndpoint,
        names: &Names,
        paths: &mut [PacketPath],
    ) -> Result<()> {
        let has_policies = (self.queries).core(|core| core.policies().policies().next().is_some());
        let has_policies = has_policies.await?;
        for path in paths.iter_mut().filter(|it| it.verdict == Verdict::Forward) {
            let Some(NextNode { request, .. }) = &path.next else {
                continue;
            };
            let Destination::Address(to) = request.to else {
                continue;
            };
            let to = request.encapsulation.map_or(to, |it| it.backend.ip());
            let is_known = if names.is_nodes_own(to) {
                // A pod meets that node's frontends here. Any other client meets them there.
                path.backend.is_some() || source.pod.is_some()
            } else {
                let is_there =
                    path.backend.is_some() || !self.has_api_server || self.mode == Mode::Proxy;
                names.endpoint(to, None).pod.is_some() || (is_there && !has_policies)
            };
            if !is_known {
                path.verdict = Verdict::Unknown;
            }
        }
        Ok(())
    }
}

fn add_modelled(path: &mut PacketPath, direction: Direction, decision: PolicyDecision) {
    let (place, reason) = match direction {
        Direction::Egress => (0, DropReason::EgressPolicy),
        Direction::Ingress => (path.policy.len(), DropReason::IngressPolicy),
    };
    if !decision.allowed && !decision.audited {
        path.verdict = Verdict::Drop;
        path.failure = Some(Failure {
            modelled: true,
            ..failure(reason, Some(&decision))
        });
    }
    path.policy.insert(place, decision);
}
