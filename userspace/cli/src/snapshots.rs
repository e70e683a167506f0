//! Pins the tables and the JSON. Each file in `snapshots/` starts with a value as JSON, which must
//! survive a round trip, and goes on after a line of `---` with what people are shown.

use anyhow::Result;
use fairlead_api::{Finding, FlowEvent, FlowInfo, PodInfo, PolicyInfo, Severity};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use fairlead_commands::output::{Format, Output, Rows, printed};
use fairlead_commands::{doctor, explain, flows};

use crate::{decode, pins};

#[track_caller]
fn check<T>(name: &str, value: &T, print: impl Fn(&T, &mut Output) -> Result<()>, json: Value) {
    let [table, wide] =
        [Format::Table, Format::Wide].map(|it| printed(it, |out| print(value, out)).unwrap());
    let shown = format!("{json:#}\n---\n{table}---\n{wide}");
    if std::env::var_os("FAIRLEAD_UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(path(name), &shown).unwrap();
    }
    let pinned = std::fs::read_to_string(path(name)).unwrap();
    assert!(
        shown == pinned,
        "{name} is now this; FAIRLEAD_UPDATE_SNAPSHOTS=1 accepts it:\n{shown}"
    );
}

fn path(name: &str) -> String {
    format!("{}/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"))
}

#[track_caller]
fn round_trip<T: Serialize + DeserializeOwned>(
    name: &str,
    print: impl Fn(&T, &mut Output) -> Result<()>,
) {
    let text = std::fs::read_to_string(path(name)).unwrap();
    let value: T = serde_json::from_str(text.split("\n---\n").next().unwrap()).unwrap();
    check(name, &value, print, json!(value));
}

fn list<T: Serialize + Rows + Clone>(items: &impl AsRef<[T]>, out: &mut Output) -> Result<()> {
    out.list(items.as_ref().iter().cloned().map(Ok))
}

#[test]
fn what_the_agent_answers() {
    round_trip("explain", explain::print);
    round_trip::<Vec<FlowEvent>>("monitor", |all, out| {
        all.iter().try_for_each(|it| flows::print(it, out))
    });
    round_trip::<Vec<FlowInfo>>("conntrack", list);
    round_trip::<Vec<PodInfo>>("pod", list);
    round_trip::<Vec<PolicyInfo>>("policy", list);
}

#[test]
fn what_is_read_from_the_node() {
    let programs = [pins::ProgramInfo {
        id: 7,
        name: Some("from_pod".into()),
        device: "flp0123456789ab".into(),
        hook: "ingress",
        mechanism: "tcx",
        tag: Some("00112233445566ff".into()),
        loaded_at: Some("2026-01-02T03:04:05Z".into()),
        translated_bytes: Some(80),
        jited_bytes: Some(60),
        map_ids: vec![3, 4],
    }];
    check("prog", &programs, list, json!(programs));
    let maps = [pins::MapInfo {
        id: 3,
        name: "backends",
        kind: "hash",
        key_bytes: 8,
        value_bytes: 20,
        entries: 2,
        capacity: 64,
    }];
    check("map", &maps, list, json!(maps));
    let value =
        json!({"flags": [], "pod": {"count": 2, "flags": ["snat", "hashed"]}, "node": "drop"});
    let entries = [decode::Entry {
        key: json!("10.0.0.0/8"),
        value,
    }];
    check("dump", &entries, list, json!(entries));
    let findings = [
        Finding {
            check: "kernel".into(),
            result: Severity::Ok,
            detail: "Linux 6.1.0".into(),
            remedy: None,
        },
        Finding {
            check: "mtu".into(),
            result: Severity::Warning,
            detail: "low\x1b".into(),
            remedy: Some("raise it".into()),
        },
    ];
    check(
        "doctor",
        &findings,
        |all, out| doctor::show(all, out),
        json!(findings),
    );
}
