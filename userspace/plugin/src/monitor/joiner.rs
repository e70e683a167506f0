//! Joins the events that one connection causes at each hook on its way. It has no clock.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_api::{Connection, FlowEvent, Verdict};

/// How long an event waits for those of other nodes.
const HOLD: Duration = Duration::from_secs(1);
/// How long a connection's retransmissions and late events are known as its own.
const MEMORY: Duration = Duration::from_secs(20);
const MAX_REMEMBERED: usize = 100_000;

/// A packet's protocol and ends, between two hooks.
type Wire = (String, [(IpAddr, Option<u16>); 2]);

/// The packet as it reached the hook, and as it left.
fn wires(connection: &Connection) -> [Wire; 2] {
    let Connection {
        source,
        destination,
        backend,
        snat,
        snat_port,
        protocol,
        ..
    } = connection;
    let server = backend.as_ref().unwrap_or(destination);
    let arrived = [source, destination].map(|it| (it.address, it.port));
    let left = [
        (snat.unwrap_or(source.address), snat_port.or(source.port)),
        (server.address, server.port),
    ];
    [arrived, left].map(|ends| (protocol.clone(), ends))
}

struct Joined {
    since: Instant,
    /// With their nodes. Empty once it has been shown.
    events: Vec<(String, FlowEvent)>,
    wires: Vec<Wire>,
    /// What has been shown: the reason, and which nodes' events it held.
    shown: Option<(Option<String>, Vec<String>)>,
}

#[derive(Default)]
pub struct Joiner {
    /// Oldest first. The first has the number `forgotten`, and those before `shown` are out.
    all: VecDeque<Joined>,
    forgotten: usize,
    shown: usize,
    by_wire: HashMap<Wire, usize>,
}

impl Joiner {
    pub fn add(&mut self, node: &str, event: FlowEvent, now: Instant) {
        let wires = wires(&event.connection);
        let known = wires
            .iter()
            .filter_map(|wire| self.by_wire.get(wire).copied());
        let (mut waiting, mut is_repeated) = (Vec::new(), false);
        for number in known {
            match &self.all[number - self.forgotten].shown {
                None => waiting.push(number),
                // The same node forwards the same ports again only for a new connection.
                Some((_, nodes)) if event.verdict == Verdict::Forward => {
                    is_repeated |= !nodes.iter().any(|it| it == node)
                }
                Some((reason, _)) => is_repeated |= *reason == event.reason,
            }
        }
        if is_repeated && waiting.is_empty() {
            return;
        }
        let number = waiting.iter().copied().min().unwrap_or_else(|| {
            self.all.push_back(Joined {
                since: now,
                events: Vec::new(),
                wires: Vec::new(),
                shown: None,
            });
            self.forgotten + self.all.len() - 1
        });
        let (mut events, mut wires) = (vec![(node.to_owned(), event)], Vec::from(wires));
        // The event of a hook in the middle joins two that came before it.
        for other in waiting.into_iter().filter(|&other| other != number) {
            let other = &mut self.all[other - self.forgotten];
            events.append(&mut other.events);
            wires.append(&mut other.wires);
        }
        self.by_wire
            .extend(wires.iter().map(|wire| (wire.clone(), number)));
        let joined = &mut self.all[number - self.forgotten];
        joined.events.append(&mut events);
        joined.wires.append(&mut wires);
    }

    pub fn take_due(&mut self, now: Instant) -> Vec<FlowEvent> {
        let mut due = Vec::new();
        while let Some(joined) = self.all.get_mut(self.shown - self.forgotten)
            && now >= joined.since + HOLD
        {
            let event = combine(std::mem::take(&mut joined.events));
            joined.shown = event
                .as_ref()
                .map(|it| (it.reason.clone(), it.nodes.clone()));
            due.extend(event);
            self.shown += 1;
        }
        while self.forgotten < self.shown
            && (now >= self.all[0].since + MEMORY || self.all.len() > MAX_REMEMBERED)
        {
            for wire in self.all.pop_front().into_iter().flat_map(|it| it.wires) {
                if self.by_wire.get(&wire) == Some(&self.forgotten) {
                    self.by_wire.remove(&wire);
                }
            }
            self.forgotten += 1;
        }
        due
    }
}

/// The first hook's connection, with every hook's policy and the worst verdict.
fn combine(mut events: Vec<(String, FlowEvent)>) -> Option<FlowEvent> {
    let all = Vec::from_iter(events.iter().map(|it| wires(&it.1.connection)));
    // A hook comes later if another hook's translation led to it, or else if it has the server.
    events.sort_by_cached_key(|(node, event)| {
        let [arrived, _] = wires(&event.connection);
        let follows = all.iter().any(|[from, to]| from != to && *to == arrived);
        let server = event
            .connection
            .backend
            .as_ref()
            .unwrap_or(&event.connection.destination);
        (follows, server.node.as_ref() == Some(node))
    });
    let mut whole = events.first()?.1.clone();
    whole.policy.clear();
    for (node, event) in events {
        if event.verdict > whole.verdict {
            (whole.verdict, whole.reason, whole.reply) = (event.verdict, event.reason, event.reply);
        }
        whole.connection.snat = whole.connection.snat.or(event.connection.snat);
        for decision in event.policy {
            if !whole.policy.contains(&decision) {
                whole.policy.push(decision);
            }
        }
        if !whole.nodes.contains(&node) {
            whole.nodes.push(node);
        }
    }
    Some(whole)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn event(source: (u8, u16), destination: u8, more: Value) -> FlowEvent {
        let end = |(host, port)| json!({"address": format!("10.0.0.{host}"), "port": port});
        let mut event = json!({
            "time": "", "verdict": "forward", "protocol": "TCP", "device": "", "policy": [],
            "source": end(source), "destination": end((destination, 80)),
        });
        event
            .as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        serde_json::from_value(event).unwrap()
    }

    #[test]
    fn three_hooks_in_any_order_make_one_event_and_a_retransmission_none() {
        let balanced =
            json!({"service": "shop/web", "backend": {"address": "10.0.0.3", "port": 80}});
        let hooks = [
            ("a", event((1, 1000), 2, balanced)),
            (
                "a",
                event((1, 1000), 3, json!({"snat": "10.0.0.4", "snatPort": 2000})),
            ),
            (
                "b",
                event(
                    (4, 2000),
                    3,
                    json!({"verdict": "drop", "reason": "ingress_policy"}),
                ),
            ),
        ];
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [2, 0, 1]] {
            let (mut joiner, start) = (Joiner::default(), Instant::now());
            order
                .iter()
                .for_each(|&at| joiner.add(hooks[at].0, hooks[at].1.clone(), start));
            joiner.add("a", event((1, 1001), 3, json!({})), start);
            assert_eq!(joiner.take_due(start), []);
            let [whole, other] = &joiner.take_due(start + HOLD)[..] else {
                panic!("{order:?}")
            };
            assert_eq!(
                (whole.verdict, whole.connection.service.as_deref()),
                (Verdict::Drop, Some("shop/web"))
            );
            assert_eq!((whole.nodes.len(), other.verdict), (2, Verdict::Forward));
            joiner.add("b", hooks[2].1.clone(), start + HOLD);
            assert_eq!(joiner.take_due(start + MEMORY), []);
            assert!(joiner.all.is_empty() && joiner.by_wire.is_empty());
        }
    }
}
