//! `flows`: connections summed by source, destination, port and verdict.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use clap::Args;
use fairlead_api::{Filter, HistoryRequest, Peer, Record, Verdict};
use jiff::Timestamp;
use serde::Serialize;

use super::collected::{History, Period};
use super::html;
use super::merge::merge;
use crate::output::{Format, Output, Rows, note};
use crate::service::joined;
use crate::status::age;
use crate::targets::{Selection, Verdicts};

#[derive(Debug, Args)]
pub struct FlowsArguments {
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    verdicts: Verdicts,
}

impl FlowsArguments {
    pub fn request(&self, namespace: Option<String>) -> HistoryRequest {
        let filter = self.selection.filter(namespace);
        HistoryRequest {
            namespace: filter.namespace,
            pod: filter.pod,
            ..self.period.request()
        }
    }

    pub fn show(
        &self,
        mut history: History,
        namespace: Option<String>,
        out: &mut Output,
    ) -> Result<()> {
        let filter = self.selection.filter(namespace);
        let workload = (history.coverage.iter()).find_map(|it| it.pod_workload.clone());
        let mut records = merge(std::mem::take(&mut history.records));
        records.retain(|it| {
            self.verdicts.admits(it.verdict, it.audited) && admits(&filter, workload.as_ref(), it)
        });
        let (flows, basis) = (sum(records), history.basis());
        if out.format == Format::Html {
            return html::write(&flows, &basis, out);
        }
        out.list(flows.into_iter().map(Ok))?;
        out.flush()?;
        note(&basis);
        Ok(())
    }
}

/// A record names only its last few pods, so beyond those the pod's workload stands for it.
fn admits(filter: &Filter, workload: Option<&String>, record: &Record) -> bool {
    let has_pod = |wanted: &String| {
        let (namespace, name) = wanted.split_once('/').unwrap_or_default();
        [&record.source, &record.destination].iter().any(|peer| {
            let is_cut = peer.pods.len() >= fairlead_api::MAX_NAMED_PODS;
            peer.namespace.as_deref() == Some(namespace)
                && (peer.pods.iter().any(|it| it == name)
                    || (is_cut && peer.workload.as_ref() == workload))
        })
    };
    filter.pod.as_ref().is_none_or(has_pod)
        && (filter.service.is_none() || filter.service == record.service)
        && (filter.port.is_none() || [record.port, record.service_port].contains(&filter.port))
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FlowSum {
    pub source: Peer,
    pub destination: Peer,
    pub port: Option<u16>,
    pub protocol: String,
    pub verdict: Verdict,
    pub reason: Option<String>,
    pub audited: bool,
    pub services: BTreeSet<String>,
    pub connections: u64,
    pub open: u64,
    pub last_seen: Timestamp,
}

pub fn sum(records: Vec<Record>) -> Vec<FlowSum> {
    let mut sums = BTreeMap::new();
    for record in records {
        let ends = [&record.source, &record.destination];
        let key = (
            ends.map(|it| (it.workload.is_none(), it.to_string())),
            (record.port, record.protocol.clone()),
            (record.verdict, record.reason.clone(), record.audited),
        );
        let unnamed = |peer: &Peer| Peer {
            pods: Vec::new(),
            labels: BTreeMap::new(),
            ..peer.clone()
        };
        let sum = sums.entry(key).or_insert_with(|| FlowSum {
            source: unnamed(&record.source),
            destination: unnamed(&record.destination),
            port: record.port,
            protocol: record.protocol.clone(),
            verdict: record.verdict,
            reason: record.reason.clone(),
            audited: record.audited,
            services: BTreeSet::new(),
            connections: 0,
            open: 0,
            last_seen: Timestamp::UNIX_EPOCH,
        });
        for (peer, seen) in [&mut sum.source, &mut sum.destination]
            .into_iter()
            .zip(ends)
        {
            for pod in &seen.pods {
                if let Err(place) = peer.pods.binary_search(pod) {
                    peer.pods.insert(place, pod.clone());
                }
            }
        }
        sum.services.extend(record.service);
        sum.connections += record.connections;
        sum.open += record.open;
        let last_seen = Timestamp::from_second(record.last_seen).unwrap_or_default();
        sum.last_seen = sum.last_seen.max(last_seen);
    }
    sums.into_values().collect()
}

impl FlowSum {
    /// Its source, destination, port and Services.
    pub fn cells(&self) -> Vec<String> {
        vec![
            self.source.to_string(),
            self.destination.to_string(),
            (self.port).map_or(self.protocol.clone(), |port| {
                format!("{port}/{}", self.protocol)
            }),
            joined(&Vec::from_iter(&self.services), 2),
        ]
    }

    pub fn counts(&self) -> [String; 3] {
        let idle = Timestamp::now().as_second() - self.last_seen.as_second();
        let idle = age(idle.try_into().unwrap_or(0));
        [self.connections.to_string(), self.open.to_string(), idle]
    }
}

impl Rows for FlowSum {
    fn header(wide: bool) -> Vec<&'static str> {
        let mut header = vec![
            "SOURCE",
            "DESTINATION",
            "PORT",
            "SERVICE",
            "VERDICT",
            "REASON",
        ];
        header.extend(["CONNECTIONS", "OPEN", "LAST"]);
        header.extend(["SOURCE-PODS", "DESTINATION-PODS"].iter().filter(|_| wide));
        header
    }

    fn rows(&self, wide: bool) -> Vec<Vec<String>> {
        let reason = (self.reason.clone()).or(self.audited.then(|| "audited".into()));
        let mut row = self.cells();
        row.extend([self.verdict.label().into(), reason.unwrap_or_default()]);
        row.extend(self.counts());
        let pods = [&self.source, &self.destination].map(|it| joined(&it.pods, 8));
        row.extend(pods.into_iter().filter(|_| wide));
        vec![row]
    }
}
