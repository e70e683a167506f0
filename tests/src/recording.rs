//! The pinned maps of a node in format 1, as a file, so that a test needs no earlier binaries.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Namespace, Node};

#[derive(Serialize, Deserialize)]
pub struct Recording {
    pub maps: BTreeMap<String, RecordedMap>,
    /// Each direction of the established flows, as that release's `map dump` decoded it: the
    /// protocol, the side, and the source and destination before and after translation.
    pub flows: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct RecordedMap {
    /// The arguments of `bpftool map create`.
    pub shape: String,
    /// Each is a key and a value, in hexadecimal. Counters have none, since they depend on the CPUs.
    pub entries: Vec<String>,
}

fn json(text: String) -> Value {
    serde_json::from_str(&text).expect("JSON")
}

fn hexadecimal(bytes: &Value) -> String {
    let bytes = bytes.as_array().expect("bytes").iter();
    bytes
        .map(|it| it.as_str().expect("a byte").trim_start_matches("0x"))
        .collect()
}

impl Recording {
    pub fn of(node: &Node) -> Self {
        let directory = node.bpffs().join("maps/v1");
        let mut maps = BTreeMap::new();
        let dump = |name| json(node.fairlead(&["map", "dump", name, "-o", "json"]));
        let describe = |flow: &Value| {
            let (key, value) = (&flow["key"], &flow["value"]);
            let words = [
                &key["protocol"],
                &key["side"],
                &key["from"],
                &key["to"],
                &value["from"],
                &value["to"],
            ];
            words.map(|it| it.as_str().expect("text")).join(" ")
        };
        let flows = || {
            let dumps = ["flows_v4", "flows_v6"].map(dump);
            Vec::from_iter(
                dumps
                    .iter()
                    .flat_map(|it| it.as_array().expect("a list"))
                    .map(describe),
            )
        };
        let before = flows();
        for name in node.run(&format!("ls {}", directory.display())).lines() {
            let pin = directory.join(name);
            let info = json(node.run(&format!("bpftool -j map show pinned {}", pin.display())));
            let shape = format!(
                "type {} key {} value {} entries {} flags {}",
                info["type"].as_str().expect("a type"),
                info["bytes_key"],
                info["bytes_value"],
                info["max_entries"],
                info["flags"],
            );
            let entries = Self::entries(node, &pin);
            maps.insert(name.to_owned(), RecordedMap { shape, entries });
        }
        // Those that were there throughout.
        let mut flows = flows();
        flows.retain(|flow| before.contains(flow));
        Self { maps, flows }
    }

    pub fn entries(namespace: &Namespace, pin: &Path) -> Vec<String> {
        let dump = json(namespace.run(&format!("bpftool -j map dump pinned {}", pin.display())));
        let plain = dump
            .as_array()
            .expect("a list")
            .iter()
            .filter(|it| it["value"].is_array());
        Vec::from_iter(
            plain.map(|it| format!("{} {}", hexadecimal(&it["key"]), hexadecimal(&it["value"]))),
        )
    }

    pub fn save(&self, file: &Path) {
        let text = serde_json::to_string_pretty(self).expect("JSON");
        fs::write(file, text + "\n").expect("saving the maps");
    }

    /// Pins the maps under `bpffs`, which must be on a BPF file system in that namespace.
    pub fn restore(&self, namespace: &Namespace, bpffs: &Path) {
        let directory = bpffs.join("maps/v1");
        namespace.run(&format!("mkdir -p {}", directory.display()));
        let spaced = |hex: &str| {
            Vec::from_iter((0..hex.len()).step_by(2).map(|at| &hex[at..at + 2])).join(" ")
        };
        let mut commands = String::new();
        for (name, map) in &self.maps {
            let path = directory.join(name).display().to_string();
            commands += &format!("map create {path} {} name {name}\n", map.shape);
            for (key, value) in map.entries.iter().filter_map(|it| it.split_once(' ')) {
                commands += &format!(
                    "map update pinned {path} key hex {} value hex {}\n",
                    spaced(key),
                    spaced(value)
                );
            }
        }
        namespace.run_with_input("bpftool batch file -", &commands);
    }
}
