//! `/healthz`, `/livez` and `/readyz`.

use std::collections::BTreeMap;
use std::sync::Arc;

use fairlead_model::address::Family;
use jiff::Timestamp;
use serde::Serialize;

use super::message::{Request, Response, json, not_found};
use crate::health::Report;
use crate::observer::Observer;

/// What kube-proxy shows for a sync that never happened.
const NEVER: &str = "0001-01-01T00:00:00Z";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Body {
    last_updated: String,
    current_time: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_eligible: Option<bool>,
    healthy: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    status: BTreeMap<&'static str, FamilyStatus>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
struct FamilyStatus {
    last_updated: Timestamp,
    healthy: bool,
}

pub async fn handle(observer: Arc<Observer>, request: Request) -> Response {
    let report = observer.health.report();
    match request.uri().path() {
        "/healthz" => {
            let response = probe(report, Some(report.node_eligible));
            observer
                .metrics
                .healthz_answered(response.status().as_u16());
            response
        }
        "/livez" => {
            let response = probe(report, None);
            observer.metrics.livez_answered(response.status().as_u16());
            response
        }
        "/readyz" => {
            let ready = report.ready && !observer.health.awaits_bgp();
            json(ready, &serde_json::json!({ "ready": ready }))
        }
        _ => not_found(),
    }
}

fn probe(report: Report, node_eligible: Option<bool>) -> Response {
    let Report {
        healthy, last_sync, ..
    } = report;
    let good = healthy && node_eligible != Some(false);
    let current_time = Timestamp::now();
    let last_updated = if good { Some(current_time) } else { last_sync };
    let status = last_sync.into_iter().flat_map(|last_updated| {
        Family::ALL.map(|family| {
            (
                family.label(),
                FamilyStatus {
                    last_updated,
                    healthy,
                },
            )
        })
    });
    let body = Body {
        last_updated: last_updated.map_or(NEVER.into(), |time| time.to_string()),
        current_time,
        node_eligible,
        healthy,
        status: status.collect(),
    };
    json(good, &body)
}
