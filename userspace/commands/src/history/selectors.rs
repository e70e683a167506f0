//! The shortest label selector that tells a workload from the others of its namespace.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_api::Peer;

pub type Labels = BTreeMap<String, String>;

/// Labels that name a workload, the best first.
const NAMING: [&str; 7] = [
    "app.kubernetes.io/name",
    "app",
    "k8s-app",
    "name",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/component",
    "component",
];

/// Each workload's sets of labels, by namespace.
#[derive(Default)]
pub struct Workloads(BTreeMap<String, BTreeMap<String, BTreeSet<Labels>>>);

impl Workloads {
    pub fn add(&mut self, peer: &Peer) {
        if let (Some(namespace), Some(name)) = (&peer.namespace, &peer.workload) {
            let known = self.0.entry(namespace.clone()).or_default();
            known
                .entry(name.clone())
                .or_default()
                .insert(peer.labels.clone());
        }
    }

    pub fn labels(&self, namespace: &str, workload: &str) -> Option<&BTreeSet<Labels>> {
        self.0.get(namespace)?.get(workload)
    }

    /// The selector, and the other workloads that no label could keep out of it.
    pub fn selector(&self, namespace: &str, workload: &str) -> (Labels, BTreeSet<&str>) {
        let all = self.0.get(namespace).into_iter().flatten();
        let (own, mut others): (Vec<_>, Vec<_>) = all
            .flat_map(|(name, sets)| sets.iter().map(move |labels| (&**name, labels)))
            .partition(|(name, _)| *name == workload);
        let has =
            |labels: &Labels, (key, value): (&String, &String)| labels.get(key) == Some(value);
        let first = own.first().into_iter().flat_map(|it| it.1);
        let mut shared =
            Vec::from_iter(first.filter(|&label| own.iter().all(|it| has(it.1, label))));
        shared.sort_by_key(|(key, _)| {
            // A label that names a release or a replica would not match the next one.
            let is_passing = ["version", "chart", "revision", "hash", "-index", "pod-name"]
                .iter()
                .any(|it| key.contains(it));
            (
                is_passing,
                NAMING
                    .iter()
                    .position(|it| it == key)
                    .unwrap_or(NAMING.len()),
            )
        });
        let mut selector = Labels::new();
        for label in shared {
            if selector.is_empty() || others.iter().any(|it| !has(it.1, label)) {
                others.retain(|it| has(it.1, label));
                selector.insert(label.0.clone(), label.1.clone());
            }
        }
        (selector, others.into_iter().map(|it| it.0).collect())
    }
}
