//! The agents' answers about their history, and how much they cover.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use clap::Args;
use fairlead_api::{Coverage, HistoryRequest, Peer, PolicyChange, Record, Response};
use jiff::{Span, SpanRelativeTo};

use crate::status::age;

#[derive(Debug, Args)]
pub struct Period {
    /// Only this far back, such as 90s, 1h or 2d [default: all that is kept]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    since: Option<u64>,
}

impl Period {
    pub fn request(&self) -> HistoryRequest {
        HistoryRequest {
            since_seconds: self.since,
            ..HistoryRequest::default()
        }
    }
}

fn seconds(text: &str) -> Result<u64, &'static str> {
    let span = text.trim().parse::<Span>().ok();
    let duration = span.and_then(|it| it.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    (duration.and_then(|it| it.as_secs().try_into().ok()))
        .ok_or("give a duration such as 90s, 1h or 2d")
}

#[derive(Debug, Default)]
pub struct History {
    pub records: Vec<Record>,
    pub changes: Vec<(Record, PolicyChange)>,
    pub workloads: Vec<Peer>,
    pub coverage: Vec<Coverage>,
    pub warnings: BTreeSet<String>,
    /// The nodes that did not answer.
    pub missing: Vec<String>,
}

impl History {
    pub fn add(&mut self, response: Response) -> Result<()> {
        match response {
            Response::Record(record) => self.records.push(*record),
            Response::Change { record, change } => self.changes.push((*record, change)),
            Response::Workload(workload) => self.workloads.push(workload),
            Response::Coverage(coverage) => self.coverage.push(coverage),
            Response::Warning { message } => drop(self.warnings.insert(message)),
            Response::Listening => {}
            _ => bail!("the agent's answer is not its history"),
        }
        Ok(())
    }

    /// How much history this is, in sentences.
    pub fn basis(&self) -> String {
        let total = |of: fn(&Coverage) -> u64| self.coverage.iter().map(of).sum::<u64>();
        let periods = || self.coverage.iter().map(|it| it.seconds);
        let shortest = self.coverage.iter().min_by_key(|it| it.seconds);
        let longest = periods().max().unwrap_or(0);
        let mut text = format!(
            "Based on {} over the last {}, from {}.",
            counted(total(|it| it.connections), "connection"),
            age(longest),
            counted(self.coverage.len() as u64, "node"),
        );
        if let Some(shortest) = shortest.filter(|it| it.seconds + 60 < longest / 10 * 9) {
            text += &format!(
                " The history of {} is only {} long.",
                shortest.node,
                age(shortest.seconds)
            );
        }
        let full = self.coverage.iter().filter(|it| it.left_out > 0);
        if let nodes @ [_, ..] = &Vec::from_iter(full.map(|it| &it.node))[..] {
            let (count, nodes) = (total(|it| it.left_out), crate::service::joined(nodes, 5));
            text += &format!(" {count} more were left out for lack of room, on {nodes}.");
        }
        if !self.missing.is_empty() {
            let nodes = crate::service::joined(&self.missing, 5);
            text += &format!(" It lacks the nodes that did not answer: {nodes}.");
        }
        text
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
