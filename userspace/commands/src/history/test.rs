//! `policy test`: the recorded connections that a change of policy would break or newly admit.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;
use fairlead_api::{Admission, MAX_REQUEST_BYTES, PolicyChange, Request};
use serde::Serialize;

use super::collected::{History, Period, counted};
use super::files::Objects;
use super::flows::{FlowSum, sum};
use super::merge::merge;
use crate::output::{Output, Rows, ignore_closed_pipe, note};

const BREAKS_CONNECTIONS: u8 = 3;

#[derive(Debug, Args)]
pub struct TestArguments {
    /// A YAML or JSON file, a directory of them, or - for standard input. Repeat it for more
    #[arg(
        short = 'f',
        long = "filename",
        visible_alias = "file",
        value_name = "FILE",
        required = true,
        value_delimiter = ','
    )]
    files: Vec<PathBuf>,
    /// Read directories' subdirectories too
    #[arg(short = 'R', long)]
    recursive: bool,
    #[command(flatten)]
    period: Period,
}

#[derive(Serialize)]
struct Changed {
    #[serde(flatten)]
    flow: FlowSum,
    #[serde(flatten)]
    change: PolicyChange,
}

impl TestArguments {
    /// `namespace` is for the NetworkPolicies that name none.
    pub fn request(&self, namespace: &str) -> Result<Request> {
        let Objects { manifests, others } = Objects::read(&self.files, self.recursive, namespace)?;
        ensure!(
            !manifests.is_empty() || others > 0,
            "there are no objects to test"
        );
        if others > 0 {
            let others = counted(others as u64, "object");
            note(&format!(
                "Ignoring {others} of other kinds than policies and Namespaces."
            ));
        }
        let history = self.period.request();
        let request = Request::TestPolicy { history, manifests };
        ensure!(
            serde_json::to_vec(&request)?.len() < MAX_REQUEST_BYTES,
            "the policies take more than 1 MiB as JSON: test fewer at a time"
        );
        Ok(request)
    }

    pub fn show(mut history: History, out: &mut Output) -> Result<ExitCode> {
        for warning in &history.warnings {
            note(&format!("warning: {warning}"));
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (record, change) in std::mem::take(&mut history.changes) {
            groups.entry(change).or_default().push(record);
        }
        let mut changed = Vec::new();
        for (change, records) in groups {
            let flows = sum(merge(records)).into_iter();
            changed.extend(flows.map(|flow| Changed {
                flow,
                change: change.clone(),
            }));
        }
        changed.sort_by_key(|it| std::cmp::Reverse(it.change.after));
        let count = |is_it: fn(&PolicyChange) -> bool| {
            changed.iter().filter(|it| is_it(&it.change)).count()
        };
        let broken = count(|it| it.after == Admission::Denied);
        let admitted = count(|it| it.before == Admission::Denied);
        let summary = match changed.len() - broken - admitted {
            _ if changed.is_empty() => "No recorded connection would change.".into(),
            0 => format!("Rows that would break: {broken}. Newly admitted: {admitted}."),
            audited => format!(
                "Rows that would break: {broken}. Newly admitted: {admitted}. Changed only in audit mode: {audited}."
            ),
        };
        let print = || {
            if !changed.is_empty() || !out.is_text() {
                out.list(changed.into_iter().map(Ok))?;
            }
            out.summary(&format!("{summary} {}", history.basis()))
        };
        ignore_closed_pipe(print())?;
        Ok(match broken {
            0 if history.missing.is_empty() => ExitCode::SUCCESS,
            0 => ExitCode::FAILURE,
            _ => BREAKS_CONNECTIONS.into(),
        })
    }
}

impl Rows for Changed {
    fn header(_: bool) -> Vec<&'static str> {
        vec![
            "CHANGE",
            "SOURCE",
            "DESTINATION",
            "PORT",
            "SERVICE",
            "CONNECTIONS",
            "OPEN",
            "LAST",
            "RULE",
        ]
    }

    fn rows(&self, _: bool) -> Vec<Vec<String>> {
        let PolicyChange {
            before,
            after,
            direction,
            why,
        } = &self.change;
        let change = match (before, after) {
            (_, Admission::Denied) => "breaks",
            (_, Admission::Audited) => "audits",
            _ => "admits",
        };
        let mut row = vec![change.to_owned()];
        row.extend(self.flow.cells().into_iter().chain(self.flow.counts()));
        row.push(format!("{direction}: {why}"));
        vec![row]
    }
}
