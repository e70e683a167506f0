//! Random clusters around the packet rig's node, drawn from so few values that things collide.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use fairlead_lab::Family;
use fairlead_lab::addresses::{gateway, pod_range};
use fairlead_lab::rig::{other_node_ip, outside_ip, pod_ip, remote_pod_ip};
use fairlead_model::objects::{Kind, Object, ObjectKey};
use fairlead_model::policy::Policies;
use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::reference::{World, identity, text};
use super::{cluster_policy, namespace, network_policy};

pub const LOCAL_PODS: u32 = 4;
pub const PORTS: RangeInclusive<u16> = 80..=103;
const REMOTE_ADDRESSES: u32 = 6;
const NAMESPACES: [&str; 3] = ["a", "b", "c"];
const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];
const PORT_NAMES: [&str; 2] = ["web", "dns"];

/// A world, and a model that is told of each change to it.
pub struct Cluster {
    pub world: World,
    pub model: Policies,
    pub random: Rng,
    /// Names pods, and gives each a later creation time.
    clock: u32,
}

pub fn decode(object: &Value) -> Object {
    let kind = Kind::of(text(&object["apiVersion"]), text(&object["kind"])).unwrap();
    Object::decode(kind, object).unwrap()
}

impl Cluster {
    pub fn new(seed: u64) -> Self {
        let mut cluster = Self {
            world: World::default(),
            model: Policies::new(Default::default()),
            random: Rng::with_seed(seed),
            clock: 0,
        };
        NAMESPACES
            .into_iter()
            .for_each(|name| cluster.label_namespace(name));
        (0..2).for_each(|node| cluster.label_node(node));
        (0..LOCAL_PODS).for_each(|pod| cluster.replace_local_pod(pod));
        (0..cluster.random.u32(5..40)).for_each(|_| cluster.change());
        cluster
    }

    pub fn change(&mut self) {
        let (local, node) = (self.random.u32(..LOCAL_PODS), self.random.u32(..2));
        let (namespace, number) = (self.pick(NAMESPACES), self.random.u8(..5));
        match self.random.u8(..20) {
            0..2 => self.label_namespace(namespace),
            2 => self.label_node(node),
            3 => self.replace_local_pod(local),
            4..6 => self.label_local_pod(local),
            6..11 => {
                let pod = self.remote_pod(namespace, number);
                self.apply(pod);
            }
            11..15 => {
                let spec = self.network_spec();
                self.apply(network_policy(&format!("{namespace}/np{number}"), spec));
            }
            15..18 => {
                let spec = self.cluster_spec();
                self.apply(cluster_policy(&format!("cnp{number}"), spec));
            }
            _ => {
                let ids = self.world.objects.keys();
                let ids = Vec::from_iter(
                    ids.filter(|id| id[2].contains("np") || id[2].starts_with("remote")),
                );
                self.random
                    .choice(ids)
                    .cloned()
                    .into_iter()
                    .for_each(|id| self.delete(id));
            }
        }
    }

    /// Any address that a local pod may meet, other than its own node's.
    pub fn address(&mut self, family: Family) -> IpAddr {
        match self.random.u8(..10) {
            0..2 => pod_ip(family, self.random.u32(..LOCAL_PODS)),
            2 => other_node_ip(family, 1),
            3 => self.pick([outside_ip(family), gateway(pod_range(family, 1))]),
            _ => remote_pod_ip(family, self.random.u32(..REMOTE_ADDRESSES)),
        }
    }

    pub fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.random.choice(choices).unwrap()
    }

    /// Half are among the few that pods give names to.
    pub fn port(&mut self) -> u16 {
        let range = self.pick([PORTS, 80..=82]);
        self.random.u16(range)
    }

    fn apply(&mut self, object: Value) {
        self.model.apply(decode(&object));
        self.world.apply(object);
    }

    fn delete(&mut self, id: [String; 3]) {
        let object = self.world.objects.remove(&id).unwrap();
        self.model
            .delete(decode(&object).kind(), &ObjectKey::new(&id[1], &id[2]));
    }

    /// Mostly a few, and now and then enough to be merged or searched.
    fn several(&mut self, least: usize, mut make: impl FnMut(&mut Self) -> Value) -> Value {
        let most = if self.random.u8(..8) == 0 { 24 } else { 2 };
        (0..self.random.usize(least..=most))
            .map(|_| make(self))
            .collect()
    }

    fn labels(&mut self) -> Value {
        let labels = ["x", "y"].map(|key| (key, self.random.u8(..4)));
        labels
            .iter()
            .filter(|it| it.1 != 0)
            .map(|it| (it.0, it.1.to_string()))
            .collect()
    }

    fn selector(&mut self) -> Value {
        let (key, values) = (
            self.pick(["x", "y"]),
            self.pick([&["1"][..], &["2"], &["3", "1"]]),
        );
        let operator = self.pick(["In", "NotIn"]);
        let presence = json!({"key": self.pick(["x", "y"]), "operator": self.pick(["Exists", "DoesNotExist"])});
        match self.random.u8(..6) {
            0..2 => json!({}),
            2 => json!({"matchLabels": self.labels()}),
            3 => json!({"matchLabels": {key: values[0]}, "matchExpressions": [presence]}),
            4 => json!({"matchExpressions": [presence]}),
            _ => {
                json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
            }
        }
    }

    fn namespace_selector(&mut self) -> Value {
        match self.random.u8(..3) {
            0 => json!({"matchLabels": {"kubernetes.io/metadata.name": self.pick(NAMESPACES)}}),
            _ => self.selector(),
        }
    }

    fn label_namespace(&mut self, name: &str) {
        let labels = self.labels();
        self.apply(namespace(name, labels));
    }

    fn label_node(&mut self, node: u32) {
        let address =
            |family| json!({"type": "InternalIP", "address": other_node_ip(family, node)});
        let object = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": format!("node{node}"), "labels": self.labels()},
            "spec": {"podCIDRs": Family::BOTH.map(|family| pod_range(family, node as usize))},
            "status": {"addresses": Family::BOTH.map(address)},
        });
        self.apply(object);
    }

    fn pod(&mut self, namespace: &str, name: &str) -> Value {
        let mut container = || {
            let ports = (0..self.random.u8(..3)).map(|_| {
                let (name, protocol) = (self.pick(PORT_NAMES), self.pick(PROTOCOLS));
                json!({"name": name, "protocol": protocol, "containerPort": self.random.u16(80..=82)})
            });
            json!({"ports": Vec::from_iter(ports)})
        };
        let (main, mut init) = (container(), container());
        init["restartPolicy"] = self.pick([json!("Always"), Value::Null]);
        self.clock += 1;
        let created = format!("{}-01-01T00:00:00Z", 2000 + self.clock);
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": namespace, "name": name, "labels": self.labels(), "creationTimestamp": created},
            "spec": {"containers": [main], "initContainers": [init]},
        })
    }

    /// Some show an address that another pod has now, a local one too.
    fn remote_pod(&mut self, namespace: &str, number: u8) -> Value {
        let mut pod = self.pod(namespace, &format!("remote{number}"));
        let mut address: (fn(Family, u32) -> IpAddr, _) =
            (remote_pod_ip, self.random.u32(..REMOTE_ADDRESSES));
        match self.random.u8(..12) {
            0 => pod["status"]["phase"] = self.pick(["Succeeded", "Failed"]).into(),
            1 => pod["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into(),
            2 => address = (pod_ip, self.random.u32(..LOCAL_PODS)),
            3 => {
                pod["spec"]["hostNetwork"] = true.into();
                address = (other_node_ip, 1);
            }
            _ => {}
        }
        pod["status"]["podIPs"] =
            json!(Family::BOTH.map(|it| json!({"ip": address.0(it, address.1)})));
        pod
    }

    fn label_local_pod(&mut self, pod: u32) {
        let [namespace, name] = self.world.attached[&pod_ip(Family::V4, pod)].clone();
        let object = self.pod(&namespace, &name);
        self.apply(object);
    }

    fn replace_local_pod(&mut self, pod: u32) {
        let (namespace, name) = (self.pick(NAMESPACES), format!("local{}", self.clock));
        let object = self.pod(namespace, &name);
        let [_, id @ ..] = identity(&object);
        for ip in Family::BOTH.map(|family| pod_ip(family, pod)) {
            self.model.detach(ip);
            self.model
                .attach(ip, ObjectKey::new(namespace, &name), None);
            self.world.attached.insert(ip, id.clone());
        }
        self.apply(object);
    }

    fn around(&mut self, ip: IpAddr) -> IpNet {
        let (whole, host_bits) = (IpNet::from(ip), self.pick([0, 1, 2, 8, 12, 128]));
        IpNet::new_assert(ip, whole.prefix_len().saturating_sub(host_bits)).trunc()
    }

    fn cidr(&mut self) -> IpNet {
        let family = self.pick(Family::BOTH);
        let ip = self.address(family);
        self.around(ip)
    }

    fn network_peer(&mut self) -> Value {
        match self.random.u8(..5) {
            0 => json!({"podSelector": self.selector()}),
            1 => json!({"namespaceSelector": self.namespace_selector()}),
            2 => {
                json!({"namespaceSelector": self.namespace_selector(), "podSelector": self.selector()})
            }
            _ => {
                let cidr = self.cidr();
                let others = (0..3).map(|_| self.cidr());
                let except = Vec::from_iter(others.filter(|it| cidr.contains(it) && *it != cidr));
                json!({"ipBlock": {"cidr": cidr, "except": except}})
            }
        }
    }

    fn network_port(&mut self) -> Value {
        let (protocol, port) = (self.pick(["TCP", "TCP", "TCP", "UDP", "SCTP"]), self.port());
        match self.random.u8(..12) {
            0 => json!({"protocol": protocol}),
            1..4 => json!({"protocol": protocol, "port": self.pick(PORT_NAMES)}),
            4..6 => {
                json!({"protocol": protocol, "port": port, "endPort": port + self.pick([0, 1, 5, 65000])})
            }
            6..9 => json!({"port": port}),
            _ => json!({"protocol": protocol, "port": port}),
        }
    }

    fn network_spec(&mut self) -> Value {
        let types = self.pick([&[][..], &["Ingress"], &["Egress"], &["Ingress", "Egress"]]);
        let mut spec = json!({"podSelector": self.selector(), "policyTypes": types});
        for (direction, side) in [("ingress", "from"), ("egress", "to")] {
            let rules = (0..self.random.u8(..3)).map(|_| {
                json!({side: self.several(0, Self::network_peer), "ports": self.several(0, Self::network_port)})
            });
            spec[direction] = rules.collect();
        }
        spec
    }

    fn choice_of_pods(&mut self) -> Value {
        match self.random.u8(..3) {
            0 => json!({"namespaces": self.namespace_selector()}),
            1 => json!({"pods": {"podSelector": self.selector()}}),
            _ => {
                json!({"pods": {"namespaceSelector": self.namespace_selector(), "podSelector": self.selector()}})
            }
        }
    }

    fn cluster_rule(&mut self, side: &str, usual_action: &str) -> Value {
        let reaches_out = side == "to" && self.random.bool();
        let peers = self.several(1, |this| match this.random.u8(..100) {
            0 => json!({"fromALaterApi": {}}),
            1..30 if reaches_out => json!({"nodes": this.selector()}),
            30..70 if reaches_out => json!({"networks": [this.cidr(), this.cidr()]}),
            _ => this.choice_of_pods(),
        });
        let protocols = self.several(0, |this| {
            let (protocol, port) = (this.pick(["tcp", "tcp", "udp", "sctp"]), this.port());
            match this.random.u8(..4) {
                0 if !reaches_out => json!({"destinationNamedPort": this.pick(PORT_NAMES)}),
                1 => json!({protocol: {"destinationPort": {"range": {"start": port, "end": port + 4}}}}),
                _ => json!({protocol: {"destinationPort": {"number": port}}}),
            }
        });
        let action = if usual_action.is_empty() {
            self.pick(["Accept", "Deny", "Pass"])
        } else {
            usual_action
        };
        json!({"action": action, side: peers, "protocols": protocols})
    }

    fn cluster_spec(&mut self) -> Value {
        let usual_action = self.pick(["", "", "", "Accept", "Deny", "Pass"]);
        json!({
            "tier": self.pick(["Admin", "Baseline"]),
            "priority": self.random.u8(..3),
            "subject": self.choice_of_pods(),
            "ingress": self.several(0, |this| this.cluster_rule("from", usual_action)),
            "egress": self.several(0, |this| this.cluster_rule("to", usual_action)),
        })
    }
}
