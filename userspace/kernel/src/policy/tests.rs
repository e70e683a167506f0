//! The writer over small, real maps.

use std::net::IpAddr;
use std::time::Instant;

use fairlead_abi::maps::TableId;
use fairlead_abi::{IfIndex, Local, LocalFlags, PolicyVerdict, RuleAction, RuleKey, RuleListId};
use fairlead_model::objects::{Kind, Object, ObjectKey};
use fairlead_model::policy::{Config, Policies, Reason};
use serde_json::{Value, json};

use super::*;
use crate::locals::LocalsWriter;
use crate::maps::Maps;
use crate::test_maps;
use crate::writer::{GRACE, MapWriter};

struct Node(Maps);

struct Agent {
    model: Policies,
    tables: PolicyTables,
    entries: LocalsWriter,
}

fn local(number: u8) -> IpAddr {
    [10, 0, 0, number].into()
}

fn wiring(device: u32) -> Local {
    Local {
        device: IfIndex(device),
        flags: LocalFlags::POD,
        ..Local::default()
    }
}

impl Node {
    fn with_room(rules: u32, peers: u32) -> Self {
        Self(test_maps::maps(&[
            (TableId::Rules, rules),
            (TableId::Peers, peers),
        ]))
    }

    /// With the local pods 1 and 2, in namespaces of those names.
    fn start(&self) -> Agent {
        // A new agent has not bound any pod yet.
        let (mut maps, entries) = (
            self.0.clone(),
            LocalsWriter::new(self.0.locals.clone(), self.0.pods.clone(), self.0.dns()),
        );
        maps.locals_writer = entries.clone();
        let tables = PolicyTables::adopt(&maps).unwrap();
        let mut model = Policies::new(Config {
            objects_are_optional: true,
            audit: false,
        });
        for pod in [1, 2] {
            model.attach(local(pod), ObjectKey::new(&pod.to_string(), "local"), None);
            entries.wire(local(pod), wiring(pod.into())).unwrap();
        }
        Agent {
            model,
            tables,
            entries,
        }
    }

    fn list(&self, pod: u8) -> RuleListId {
        self.0
            .locals
            .get(&local(pod).into())
            .unwrap()
            .unwrap()
            .ingress_rules
    }

    fn fill(&self) -> (usize, usize) {
        (self.0.rules.count().unwrap(), self.0.peers.count().unwrap())
    }
}

impl Agent {
    fn put(&mut self, kind: Kind, namespace: &str, name: &str, mut object: Value) {
        object["metadata"] = json!({"namespace": namespace, "name": name});
        self.model.apply(Object::decode(kind, object).unwrap());
    }

    fn add_peers(&mut self, count: u8) {
        for peer in 0..count {
            let status = json!({"status": {"podIP": format!("10.0.1.{peer}")}});
            self.put(Kind::Pod, "peers", &peer.to_string(), status);
        }
    }

    fn remove_peers(&mut self, peers: std::ops::Range<u8>) {
        peers.for_each(|peer| {
            self.model
                .delete(Kind::Pod, &ObjectKey::new("peers", &peer.to_string()))
        });
    }

    fn allow_peers(&mut self, namespace: &str, ports: u16) {
        let ports = Vec::from_iter((1..=ports).map(|port| json!({"port": port})));
        let rule = json!({"from": [{"namespaceSelector": named("peers")}], "ports": ports});
        self.put(
            Kind::NetworkPolicy,
            namespace,
            "allow",
            json!({"spec": {"ingress": [rule]}}),
        );
    }

    fn write(&mut self) {
        self.tables.apply(self.model.take_changes()).unwrap();
    }

    fn write_and_free(&mut self) {
        self.write();
        self.tables.release(Instant::now() + GRACE).unwrap();
    }

    fn faults(&self) -> Vec<IpAddr> {
        self.tables.faults().map(|(ip, _)| ip).collect()
    }
}

fn named(namespace: &str) -> Value {
    json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}})
}

#[test]
fn a_new_pod_is_closed_until_its_policy_is_written() {
    let node = Node::with_room(16, 16);
    let mut agent = node.start();
    assert_eq!(node.list(1), RuleListId::CLOSED);
    agent.write();
    assert_eq!(node.list(1), RuleListId::OPEN);
    agent.entries.remove(local(1)).unwrap();
    agent.entries.wire(local(1), wiring(7)).unwrap();
    assert_eq!(node.list(1), RuleListId::CLOSED);
}

#[test]
fn pods_share_lists_and_sets_and_what_is_replaced_outlives_its_last_packet() {
    let node = Node::with_room(16, 16);
    let mut agent = node.start();
    agent
        .model
        .attach(local(2), ObjectKey::new("1", "replica"), None);
    agent.add_peers(3);
    agent.allow_peers("1", 1);
    agent.write_and_free();
    assert_eq!((node.list(1), node.fill()), (node.list(2), (3, 3)));

    let (first, generation) = (node.list(1), node.0.generation.current().unwrap());
    agent.write();
    assert_eq!(node.0.generation.current().unwrap(), generation);
    agent.allow_peers("1", 2);
    agent.remove_peers(0..2);
    agent.write();
    agent.add_peers(1);
    agent.write();
    agent.tables.release(Instant::now() - GRACE).unwrap();
    assert!(node.list(1) != first && node.0.generation.current().unwrap() != generation);
    assert_eq!(node.fill(), (3 + 4, 3));
    agent.write_and_free();
    assert_eq!(node.fill(), (4, 2));
}

#[test]
fn a_new_agent_changes_nothing_until_it_writes_and_then_uses_other_ids() {
    let node = Node::with_room(16, 16);
    let start = || {
        let mut agent = node.start();
        agent.add_peers(3);
        agent.allow_peers("1", 1);
        let block = json!({"ipBlock": {"cidr": "::/0", "except": ["fd00::/8"]}});
        agent.put(
            Kind::NetworkPolicy,
            "2",
            "v6",
            json!({"spec": {"ingress": [{"from": [block]}]}}),
        );
        agent
    };
    start().write_and_free();
    let (old, (rules, peers)) = ([1, 2].map(|pod| node.list(pod)), node.fill());

    let mut agent = start();
    agent.tables.release(Instant::now() + GRACE).unwrap();
    assert_eq!(
        ([1, 2].map(|pod| node.list(pod)), node.fill()),
        (old, (rules, peers))
    );
    agent.write();
    assert!(!old.contains(&node.list(1)) && !old.contains(&node.list(2)));
    assert_eq!(node.fill(), (2 * rules, 2 * peers));
    agent.write_and_free();
    assert_eq!(node.fill(), (rules, peers));
}

#[test]
fn a_resync_puts_back_what_others_removed_and_has_flows_evaluated_again() {
    let node = Node::with_room(16, 1024);
    let mut agent = node.start();
    agent.add_peers(255);
    agent.allow_peers("1", 2);
    let except = Vec::from_iter((0..300).map(|net| format!("fd00:{net}::/32")));
    let from = json!([{"ipBlock": {"cidr": "::/0", "except": except}}]);
    let spec = json!({"spec": {"ingress": [{"from": from}]}});
    agent.put(Kind::NetworkPolicy, "2", "blocks", spec);
    agent.write_and_free();
    agent.remove_peers(0..5);
    agent.write_and_free();
    let resync = || {
        let mut resync = agent.tables.start_resync();
        while !resync.step(&agent.tables).unwrap() {}
        resync.repaired() as usize
    };
    let (whole, generation) = (node.fill(), node.0.generation.current().unwrap());
    assert_eq!(resync(), 0);
    assert_eq!(node.0.generation.current().unwrap(), generation);
    assert!(agent.tables.is_programmed(local(1)).unwrap());

    // Without an exception, its block still matches.
    for (key, _) in Vec::from_iter(node.0.peers.entries().flatten()) {
        if key.prefix_bits > 32 {
            node.0.peers.remove(&key).unwrap();
        }
    }
    let list = node.list(1);
    node.0.rules.remove(&RuleKey { list, index: 1 }).unwrap();
    assert!(!agent.tables.is_programmed(local(1)).unwrap());
    let missing = whole.1 - node.fill().1 + 1;
    assert!(missing > 550);
    assert_eq!((resync(), node.fill(), resync()), (missing, whole, 0));
    assert!(node.0.generation.current().unwrap() != generation);
}

#[test]
fn a_list_that_does_not_fit_closes_its_pod_alone() {
    let node = Node::with_room(6, 16);
    let mut agent = node.start();
    agent.allow_peers("1", 5);
    agent.allow_peers("2", 1);
    agent.write_and_free();
    assert_eq!((node.list(1), node.fill().0), (RuleListId::CLOSED, 3));
    assert_eq!(agent.faults(), [local(1)]);
    let verdict = PolicyVerdict {
        list: node.list(1),
        action: RuleAction::DENY,
        ..PolicyVerdict::default()
    };
    assert_eq!(agent.tables.reason(&verdict), Some(Reason::NotProgrammed));

    agent.allow_peers("1", 1);
    agent.write();
    assert!(agent.faults().is_empty() && node.list(1) != RuleListId::CLOSED);
}

#[test]
fn a_set_that_does_not_fit_closes_a_pod_only_if_it_denies() {
    let node = Node::with_room(16, 12);
    let mut agent = node.start();
    agent.allow_peers("1", 1);
    let deny = json!([{"action": "Deny", "from": [{"namespaces": named("peers")}]}]);
    let spec = json!({"tier": "Admin", "priority": 0, "subject": {"namespaces": named("2")}, "ingress": deny});
    agent.put(
        Kind::ClusterNetworkPolicy,
        "",
        "deny",
        json!({"spec": spec}),
    );
    agent.write_and_free();
    let lists = [1, 2].map(|pod| node.list(pod));

    agent.add_peers(20);
    agent.write_and_free();
    assert_eq!(
        [1, 2].map(|pod| node.list(pod)),
        [lists[0], RuleListId::CLOSED]
    );
    assert_eq!(agent.faults(), [local(1), local(2)]);
    assert!(
        agent
            .tables
            .faults()
            .all(|(_, fault)| fault.contains("is full"))
    );

    agent.remove_peers(2..20);
    agent.write_and_free();
    agent.write_and_free();
    assert!(agent.faults().is_empty() && node.list(2) != RuleListId::CLOSED);
    // The two peers are in their own set, and with the local pods among the known.
    assert_eq!(node.fill().1, 2 + 4);
}

#[test]
fn a_list_that_is_used_again_within_the_grace_period_is_not_freed() {
    let node = Node::with_room(16, 16);
    let mut agent = node.start();
    for ports in [1, 2, 1] {
        agent.allow_peers("1", ports);
        agent.write();
    }
    agent.write_and_free();
    assert!(agent.tables.is_programmed(local(1)).unwrap());
    assert_eq!((node.fill().0, agent.tables.next_release()), (3, None));
}
