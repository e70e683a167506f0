//! Clears this node's `NetworkUnavailable` condition, which keeps the scheduler away from it.
//!
//! Cloud providers and other network plugins set it, and expect the network plugin to clear it.

use std::cell::Cell;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::json;

use super::api::Api;
use super::node_patch::{NodePatch, Purpose};
use crate::health::Health;

/// It never waits. The default, for `--manifests`, writes nothing.
#[derive(Default)]
pub struct NetworkCondition {
    patch: NodePatch,
    is_set: Cell<bool>,
    can_add_pods: Cell<bool>,
}

impl NetworkCondition {
    pub(super) fn spawn(api: Arc<Api>, node: String, health: Health) -> Self {
        let purpose = Purpose {
            topic: "node-condition",
            success: "cleared the Node's NetworkUnavailable condition",
            failure: "cannot clear the Node's NetworkUnavailable condition, so no pods are scheduled here",
        };
        Self {
            patch: NodePatch::spawn(api, node, health, purpose),
            ..Self::default()
        }
    }

    /// Whether the Node, as last seen, has the condition.
    pub fn observe(&self, is_set: bool) {
        self.update(&self.is_set, is_set);
    }

    pub fn set_can_add_pods(&self, can_add_pods: bool) {
        self.update(&self.can_add_pods, can_add_pods);
    }

    fn update(&self, field: &Cell<bool>, value: bool) {
        if field.replace(value) == value {
            return;
        }
        let now = format!("{:.0}", Timestamp::now());
        // A strategic merge goes by the conditions' types, and so leaves the kubelet's alone.
        let patch = json!({"status": {"conditions": [{
            "type": "NetworkUnavailable",
            "status": "False",
            "reason": "FairleadIsUp",
            "message": "Fairlead has set up this node's network",
            "lastHeartbeatTime": now,
            "lastTransitionTime": now,
        }]}});
        (self.patch).set((self.is_set.get() && self.can_add_pods.get()).then_some(patch));
    }
}
