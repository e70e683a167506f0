//! Whether the next step of encryption is safe.

use std::collections::BTreeMap;

use fairlead_api::{EncryptionStatus, Status};
use serde::Serialize;

use crate::service::joined;

/// Probes make every path send something within this time, up to a few hundred nodes.
const QUIET_SECONDS: u64 = 30;

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// The values of `encryption` that the cluster can go to now.
    pub safe_steps: Vec<&'static str>,
    pub summary: String,
}

pub fn describe(status: &EncryptionStatus) -> String {
    let mut text = format!("{}, {} peers", status.step, status.peers);
    text.extend(
        status
            .public_key
            .as_ref()
            .map(|key| format!(", public key {key}")),
    );
    if status.without_key > 0 {
        let names = status.nodes_without_key.join(", ");
        text += &format!("; {} without a key: {names}", status.without_key);
    }
    text
}

/// `nodes` has each agent's node, and its status if it answered. None if encryption is off everywhere.
pub fn rollout(nodes: &[(&str, Option<&Status>)]) -> Option<Rollout> {
    let mut steps = BTreeMap::<_, Vec<_>>::new();
    for (node, status) in nodes {
        let ready = status.filter(|it| it.ready);
        let step = ready.map(|it| it.encryption.as_ref().map_or("off", |it| &it.step));
        steps
            .entry(step.unwrap_or("not ready"))
            .or_default()
            .push(node);
    }
    let statuses = || {
        nodes
            .iter()
            .filter_map(|&(node, status)| Some((node, status?)))
    };
    statuses().find(|(_, it)| it.encryption.is_some())?;
    let (back, next) = match Vec::from_iter(steps.keys().copied())[..] {
        ["accept"] => ("off", Some("send")),
        ["send"] => ("accept", Some("strict")),
        ["strict"] => ("send", None),
        _ => {
            let each = steps
                .iter()
                .map(|(step, nodes)| format!("{step} on {}", joined(nodes, 5)));
            return Some(Rollout {
                safe_steps: Vec::new(),
                summary: format!(
                    "{}. Wait until all nodes agree.",
                    Vec::from_iter(each).join("; ")
                ),
            });
        }
    };
    let mut without_key = Vec::from_iter(
        (statuses().flat_map(|(_, it)| &it.encryption)).flat_map(|it| &it.nodes_without_key),
    );
    without_key.sort();
    without_key.dedup();
    let is_noisy = |it: &Status| {
        it.datapath
            .seconds_since_unencrypted
            .is_some_and(|it| it < QUIET_SECONDS)
    };
    let noisy = Vec::from_iter(statuses().filter(|it| is_noisy(it.1)).map(|it| it.0));
    let unanswered =
        statuses().filter(|(_, it)| it.encryption.iter().any(|it| it.without_handshake > 0));
    let unanswered = Vec::from_iter(unanswered.map(|it| it.0));
    let obstacle = if !without_key.is_empty() {
        Some(format!("there is no key for {}", joined(&without_key, 5)))
    } else if !unanswered.is_empty() {
        Some(format!(
            "some peers of {} have not answered on UDP port 61820",
            joined(&unanswered, 5)
        ))
    } else {
        (next == Some("strict") && !noisy.is_empty()).then(|| {
            format!(
                "{} had unencrypted pod traffic in the last {QUIET_SECONDS} s",
                joined(&noisy, 5)
            )
        })
    };
    let advice = match (next, &obstacle) {
        (Some(next), None) => format!(" It is safe to go on to {next}."),
        (Some(next), Some(obstacle)) => format!(" Do not go on to {next} yet: {obstacle}."),
        (None, Some(obstacle)) => format!(" Some pods are cut off: {obstacle}."),
        (None, None) => String::new(),
    };
    Some(Rollout {
        safe_steps: next
            .filter(|_| obstacle.is_none())
            .into_iter()
            .chain([back])
            .collect(),
        summary: format!("{} on every node.{advice}", steps.keys().next()?),
    })
}

#[test]
fn a_step_is_safe_once_all_nodes_agree_and_nothing_is_plain() {
    let node = |step: &str, without_key: &[&str], quiet: u64| {
        let mut status = Status {
            ready: true,
            encryption: (step != "off").then(|| EncryptionStatus {
                step: step.into(),
                nodes_without_key: without_key.iter().map(|&it| it.into()).collect(),
                ..EncryptionStatus::default()
            }),
            ..Status::default()
        };
        status.datapath.seconds_since_unencrypted = Some(quiet);
        Some(status)
    };
    let safe = |[a, b]: [Option<Status>; 2]| {
        rollout(&[("a", a.as_ref()), ("b", b.as_ref())]).map(|it| it.safe_steps.join(" "))
    };
    assert_eq!(safe([node("off", &[], 0), None]), None);
    let mut blocked = node("accept", &[], 0);
    let status = blocked.as_mut().and_then(|it| it.encryption.as_mut());
    status.unwrap().without_handshake = 1;
    for (nodes, expected) in [
        ([blocked, node("accept", &[], 0)], "off"),
        ([node("accept", &[], 0), node("off", &[], 0)], ""),
        ([node("accept", &[], 0), None], ""),
        ([node("accept", &["c"], 0), node("accept", &[], 0)], "off"),
        ([node("accept", &[], 0), node("accept", &[], 0)], "send off"),
        ([node("send", &[], 99), node("send", &[], 3)], "accept"),
        (
            [node("send", &[], 99), node("send", &[], 30)],
            "strict accept",
        ),
        ([node("strict", &[], 0), node("strict", &[], 0)], "send"),
    ] {
        assert_eq!(safe(nodes).as_deref(), Some(expected));
    }
}
