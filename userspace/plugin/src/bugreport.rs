//! `kubectl fairlead bugreport`: one archive, with a folder for each node.

use std::io::{BufWriter, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use fairlead_commands::archive::{self, Destination};
use fairlead_commands::output::note;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::LogParams;

use crate::cluster::{Agent, Cluster, within};
use crate::exec::described;

/// Each with its name.
type Files = Vec<(String, Vec<u8>)>;

/// Each node's report is held in memory.
const AT_ONCE: usize = 16;
const REPORT_TIME: Duration = Duration::from_secs(120);
const LOG_LINES: i64 = 10_000;

pub async fn write(cluster: &Cluster, file: Option<PathBuf>) -> Result<()> {
    let time = Timestamp::now();
    let (to, name): (Box<dyn Write>, _) = match Destination::open(file, time)? {
        Destination::File(file, name) => (Box::new(file), name),
        Destination::Stdout => (Box::new(std::io::stdout()), "standard output".into()),
    };
    let mut builder = tar::Builder::new(BufWriter::new(to));
    let mut add = |node: &str, name: &str, bytes: &[u8]| {
        let mut header = archive::header(time);
        header.set_size(bytes.len() as u64);
        builder.append_data(
            &mut header,
            format!("{}/{node}/{name}", archive::FOLDER),
            bytes,
        )
    };
    let collect = async |agent: &Agent| {
        let report = async {
            let mut process = cluster
                .start(agent, &["bugreport", "--file", "-"], None)
                .await?;
            parts(&process.finish().await?.successful()?)
        };
        let pods = Api::<Pod>::namespaced(cluster.client.clone(), &agent.container.namespace);
        let tail = LogParams {
            container: Some(agent.container.name.into()),
            tail_lines: Some(LOG_LINES),
            ..LogParams::default()
        };
        let log = async {
            pods.logs(&agent.container.pod, &tail)
                .await
                .map_err(described)
        };
        let (report, log) = tokio::join!(
            within(cluster.patience() + REPORT_TIME, report),
            within(cluster.patience(), log)
        );
        match report {
            Err(error) if crate::exec::is_refusal(&error) => Err(error),
            report => Ok((report, log)),
        }
    };
    let mut lacks_logs = false;
    let store = |Agent { node, .. }: &Agent, outcome: Result<(Result<Files>, Result<String>)>| {
        let (report, log) = outcome?;
        let unwritable = || format!("cannot write {name}");
        let mut files = report.unwrap_or_else(|error| {
            note(&format!("warning: {node}: {error:#}"));
            vec![("error.txt".into(), format!("{error:#}\n").into())]
        });
        lacks_logs |= log.is_err();
        files.push(match log {
            Ok(log) => ("agent.log".into(), log.into()),
            Err(error) => ("agent.log.error.txt".into(), format!("{error:#}\n").into()),
        });
        (files
            .iter()
            .try_for_each(|(file, bytes)| add(node, file, bytes)))
        .with_context(unwritable)
    };
    cluster.for_each(AT_ONCE, collect, store).await?;
    (builder.into_inner().and_then(|mut to| to.flush()))
        .with_context(|| format!("cannot write {name}"))?;
    let logs = if lacks_logs {
        "; some agents' logs are missing, which need `get` on pods/log"
    } else {
        ""
    };
    note(&format!("wrote {name}{logs}"));
    Ok(())
}

/// The files of one node's archive. None may lead out of that node's folder.
fn parts(report: &[u8]) -> Result<Vec<(String, Vec<u8>)>> {
    let mut files = Vec::new();
    for entry in tar::Archive::new(report).entries()? {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let names = path
            .split(['/', '\\'])
            .skip(1)
            .filter(|name| !matches!(*name, "" | "." | ".."));
        entry.read_to_end(&mut bytes)?;
        files.push((Vec::from_iter(names).join("/"), bytes));
    }
    Ok(files)
}
