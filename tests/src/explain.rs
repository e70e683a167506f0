//! `fairlead explain` through the agent's socket, and a check that it changes nothing.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use fairlead_abi::{Counter, DropReason};
use fairlead_api::{
    Client, Destination, ExplainRequest, Explanation, Request, Response, Source, Transport,
    socket_path,
};

use crate::{Lab, Node, Protocol, deadline, eventually};

fn request(from: Option<IpAddr>, protocol: Protocol, to: SocketAddr) -> ExplainRequest {
    let protocol = match protocol {
        Protocol::Tcp => Transport::Tcp,
        Protocol::Udp => Transport::Udp,
    };
    let from = from.map_or(Source::Node, Source::Address);
    ExplainRequest::new(from, Destination::Address(to.ip()), to.port(), protocol)
}

impl Node {
    /// With no source, from the node itself.
    #[track_caller]
    pub fn explain(&self, from: Option<IpAddr>, protocol: Protocol, to: SocketAddr) -> Explanation {
        self.ask_to_explain(request(from, protocol, to))
    }

    #[track_caller]
    fn ask_to_explain(&self, question: ExplainRequest) -> Explanation {
        let agent = Client::new(socket_path(&self.state_dir())).with_timeout(4 * deadline());
        match agent.call(&Request::Explain(question.clone())) {
            Ok(Response::Explanation(explanation)) => *explanation,
            other => panic!("{} was asked {question:?}: {other:?}", self.name()),
        }
    }

    /// Every count, flow and affinity that a new connection could add.
    fn side_effects(&self) -> HashSet<String> {
        let maps = self.maps();
        let counters = [Counter::PolicyAllowed, Counter::PolicyAudited];
        let mut side_effects =
            HashSet::from(counters.map(|it| format!("{it:?} {:?}", maps.counter(it))));
        side_effects.extend(
            DropReason::ALL
                .iter()
                .map(|&it| format!("{it:?} {:?}", maps.drops(it))),
        );
        side_effects.extend(maps.affinity.entries().map(|entry| format!("{entry:?}")));
        // The agent connects to the API server whenever it likes, so those flows do not count.
        let (to_api_server, others): (Vec<_>, Vec<_>) = (crate::SeenFlow::all(&maps).into_iter())
            .partition(|it| it.original.1.port() == crate::control_plane::PORT);
        let created = self.counter(Counter::FlowsCreated);
        let created = created.wrapping_sub(to_api_server.len() as u64);
        side_effects.insert(format!("FlowsCreated {created}"));
        side_effects
            .extend((others.iter()).map(|it| format!("{:?} {:?}", it.protocol, it.original)));
        side_effects
    }
}

impl Lab {
    /// What `kubectl fairlead explain` says, with the agents' sockets in place of `exec`.
    #[track_caller]
    pub fn explain(
        &self,
        first: &Node,
        from: Option<IpAddr>,
        protocol: Protocol,
        to: SocketAddr,
    ) -> Explanation {
        let ask = async |name: &str, request| {
            let node = self.nodes().iter().find(|it| it.name() == name);
            Ok(node
                .context("there is no such node")?
                .ask_to_explain(request))
        };
        let whole =
            kubectl_fairlead::explain::follow(&ask, first.name(), request(from, protocol, to));
        futures::executor::block_on(whole).expect("asking the first node")
    }

    /// Panics unless `work` can run without adding to any node's flows and counters. Real
    /// packets may still be in flight, so it gets more than one try.
    #[track_caller]
    pub fn without_side_effects<T>(&self, mut work: impl FnMut() -> T) -> T {
        let side_effects = || Vec::from_iter(self.nodes().iter().map(Node::side_effects));
        let mut attempt = || {
            let (before, outcome, after) = (side_effects(), work(), side_effects());
            let new = after
                .iter()
                .zip(&before)
                .find_map(|(after, before)| after.difference(before).next());
            new.map_or(Ok(outcome), |effect| Err(format!("this is new: {effect}")))
        };
        // The first try may be slow, since it loads the programs.
        attempt().unwrap_or_else(|_| eventually("flows and counters to stay as they are", attempt))
    }
}
