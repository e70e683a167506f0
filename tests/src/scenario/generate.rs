//! Random scenarios. A seed always gives the same one.

use fastrand::Rng;
use serde_json::{Value, json};

use super::cluster::ZONES;
use crate::Family;
use crate::addresses::{cluster_range, node_subnet, outside_subnet, pod_range};

const BACKENDS: [&str; 11] = [
    "pod1a", "pod1b", "pod2a", "pod2b", "pod3a", "pod3b", "pod4a", "pod4b", "node1", "node3",
    "outside",
];
const CLIENTS: [&str; 12] = [
    "client1", "client2", "client3", "client4", "pod1a", "pod3a", "node1", "node2", "node3",
    "outside", "outside", "outside",
];
const CHECKS: usize = 12;

/// A scenario as a file would hold it, with two changes, and with checks that expect nothing.
pub fn generate(seed: u64) -> Value {
    let mut rng = Rng::with_seed(seed);
    let kind = pick(
        &mut rng,
        &["ClusterIP", "NodePort", "LoadBalancer", "LoadBalancer"],
    );
    let families = pick(
        &mut rng,
        &[
            &Family::BOTH[..],
            &Family::BOTH,
            &[Family::V6, Family::V4],
            &[Family::V4],
            &[Family::V6],
        ],
    );
    let mut generator = Generator {
        rng,
        kind,
        families,
    };
    let mut scenario = generator.step(&format!("seed {seed}"), true, true);
    scenario["families"] = families.iter().map(Family::to_string).collect();
    scenario["then"] = json!([
        generator.step("new endpoints", false, true),
        generator.last_step()
    ]);
    scenario
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[usize::from(rng.u8(..u8::try_from(choices.len()).expect("few choices")))]
}

struct Generator {
    rng: Rng,
    kind: &'static str,
    families: &'static [Family],
}

impl Generator {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        pick(&mut self.rng, choices)
    }

    fn one_in(&mut self, n: u8) -> bool {
        self.rng.u8(..n) == 0
    }

    fn last_step(&mut self) -> Value {
        let new_endpoints = self.rng.bool();
        let mut step = self.step("a new spec", true, new_endpoints);
        step["deleted"] = self.one_in(12).into();
        if step["deleted"] == true {
            // The router would send a balancer's address back, until its hop limit ends the loop.
            let checks = step["checks"].as_array_mut().expect("a step has checks");
            checks.retain(|check| check["to"] == "clusterIP" || check["to"] == "nodePort");
        }
        step
    }

    fn step(&mut self, name: &str, new_spec: bool, new_endpoints: bool) -> Value {
        let checks: Vec<_> = (0..CHECKS).map(|_| self.check()).collect();
        let mut step = json!({"name": name, "checks": checks});
        if new_spec {
            step["spec"] = self.spec();
        }
        if new_endpoints {
            step["slices"] = self.slices();
        }
        step
    }

    fn spec(&mut self) -> Value {
        let mut spec = json!({"type": self.kind, "internalTrafficPolicy": self.pick(&["Cluster", "Cluster", "Local"])});
        if self.kind != "ClusterIP" {
            spec["externalTrafficPolicy"] = self.pick(&["Cluster", "Local"]).into();
        }
        if self.kind == "LoadBalancer" {
            let count = self.pick(&[0, 0, 1, 2, 4]);
            spec["loadBalancerSourceRanges"] = (0..count).map(|_| self.source_range()).collect();
        }
        spec
    }

    fn source_range(&mut self) -> String {
        let family = self.pick(&Family::BOTH);
        let ranges = [
            outside_subnet(family),
            node_subnet(family, 0),
            cluster_range(family),
            pod_range(family, 0),
            family.everything(),
        ];
        self.pick(&ranges).to_string()
    }

    fn slices(&mut self) -> Value {
        let mut hosts = BACKENDS;
        self.rng.shuffle(&mut hosts);
        let count = self.pick(&[0, 1, 2, 3, 3, 4, 4, 5]);
        let troubled = self.one_in(4);
        let (zone_hints, node_hints) = (self.rng.bool(), self.one_in(3));
        let mut slices = [Vec::new(), Vec::new()];
        for host in &hosts[..count] {
            let state = if troubled || self.one_in(5) {
                self.pick(&["notReady", "draining", "draining", "stopped", "published"])
            } else {
                "ready"
            };
            let mut endpoint = json!({"host": host, "state": state});
            if zone_hints && !self.one_in(10) {
                endpoint["forZones"] = json!(self.pick(&[&["a"][..], &["b"], &["c"], &["a", "b"]]));
            }
            if node_hints && !self.one_in(10) {
                endpoint["forNodes"] = json!([self.node()]);
            }
            // The same endpoint in two slices is allowed. Two that disagree have no defined result.
            for &slice in self.pick(&[&[0][..], &[0], &[1], &[0, 1]]) {
                slices[slice].push(endpoint.clone());
            }
        }
        slices
            .into_iter()
            .map(|endpoints| json!({"endpoints": endpoints}))
            .collect()
    }

    fn node(&mut self) -> String {
        format!("node{}", self.rng.u64(1..=ZONES.len() as u64))
    }

    fn check(&mut self) -> Value {
        let from = self.pick(&CLIENTS);
        let to = match self.kind {
            "ClusterIP" => "clusterIP",
            "NodePort" => self.pick(&["clusterIP", "nodePort"]),
            _ => self.pick(&[
                "clusterIP",
                "nodePort",
                "externalIP",
                "loadBalancerIP",
                "loadBalancerIP",
            ]),
        };
        // From a pod to another node's port, kube-proxy can lose the replies: a file covers that.
        let own_node = from
            .chars()
            .find(char::is_ascii_digit)
            .filter(|_| !from.starts_with("node"));
        let at = own_node.map_or_else(|| self.node(), |number| format!("node{number}"));
        let (family, protocol) = (
            self.pick(self.families).to_string(),
            self.pick(&["TCP", "UDP"]),
        );
        json!({"from": from, "to": to, "at": at, "family": family, "protocol": protocol})
    }
}
