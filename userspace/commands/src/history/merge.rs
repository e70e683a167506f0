//! Joins the records that a connection leaves at each hook on its way, so that it counts once.
//!
//! The first hook knows the client and the Service. The server's hook knows the final verdict.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_api::{Record, Verdict};

pub fn merge(records: impl IntoIterator<Item = Record>) -> Vec<Record> {
    let mut merged = Vec::new();
    let mut groups = BTreeMap::<_, [Vec<Record>; 2]>::new();
    for record in records {
        if record.is_first && (record.is_delivered || record.verdict != Verdict::Forward) {
            merged.push(record);
            continue;
        }
        let source = match record.snat_node.as_ref().filter(|_| record.is_first) {
            Some(node) => format!("node/{node}"),
            None => record.source.to_string(),
        };
        let key = (
            source,
            record.destination.to_string(),
            record.port,
            record.protocol.clone(),
        );
        groups.entry(key).or_default()[usize::from(!record.is_first)].push(record);
    }
    for [sent, arrived] in groups.into_values() {
        match sent.is_empty() {
            true => merged.extend(arrived),
            false => join(sent, arrived, &mut merged),
        }
    }
    merged
}

fn join(sent: Vec<Record>, arrived: Vec<Record>, merged: &mut Vec<Record>) {
    let (admitted, mut dropped): (Vec<_>, Vec<_>) =
        (arrived.into_iter()).partition(|it| it.verdict == Verdict::Forward);
    let is_audited = admitted.iter().any(|it| it.audited);
    let mut admitted: u64 = admitted.iter().map(|it| it.connections).sum();
    // A drop's count may include retransmissions, so it is only an upper bound.
    dropped.sort_by_key(|it| std::cmp::Reverse(it.connections));
    let mut explained = BTreeSet::new();
    for mut record in sent {
        let mut unanswered = record.connections.saturating_sub(admitted);
        admitted -= record.connections - unanswered;
        for drop in &mut dropped {
            let count = unanswered.min(drop.connections);
            if count > 0 {
                (unanswered, drop.connections) = (unanswered - count, drop.connections - count);
                record.connections -= count;
                explained.insert(drop.reason.clone());
                merged.push(Record {
                    verdict: drop.verdict,
                    reason: drop.reason.clone(),
                    connections: count,
                    open: 0,
                    last_seen: drop.last_seen,
                    ..record.clone()
                });
            }
        }
        record.audited |= is_audited;
        merged.extend((record.connections + record.open > 0).then_some(record));
    }
    // These hit connections that had been admitted.
    merged.extend((dropped.into_iter()).filter(|it| !explained.contains(&it.reason)));
}
