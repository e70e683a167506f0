//! The history in the state directory, for the next agent. Like the maps, it ends with the kernel.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufReader, BufWriter, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::series::{Series, Time};
use super::table::{self, End, Key, Row, Table};

pub const FILE: &str = "history.json";
const FORMAT: u32 = 2;

/// Rows name their ends by position.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored<P, R> {
    format: u32,
    since: Time,
    left_out: Series,
    /// The programs' count of what they had no room for, as far as `left_out` has it.
    lost_in_kernel: u64,
    ends: Vec<Arc<End>>,
    rows: Vec<([usize; 2], P, R)>,
}

pub fn save(state_dir: &Path, table: &Table, lost_in_kernel: u64) -> Result<()> {
    let (mut ends, mut positions) = (Vec::new(), HashMap::new());
    let mut position = |end: &Arc<End>| {
        *positions.entry(Arc::as_ptr(end)).or_insert_with(|| {
            ends.push(end.clone());
            ends.len() - 1
        })
    };
    let rows = (table.rows.iter())
        .map(|(key, row)| (key.ends.each_ref().map(&mut position), &key.path, row))
        .collect();
    let stored = Stored {
        format: FORMAT,
        since: table.since,
        left_out: table.left_out.clone(),
        lost_in_kernel,
        ends,
        rows,
    };
    let path = state_dir.join(FILE);
    let write = || {
        let draft = path.with_extension("draft");
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let mut file = BufWriter::new(options.open(&draft)?);
        serde_json::to_writer(&mut file, &stored)?;
        file.flush()?;
        fs::rename(draft, &path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// None if there is no such file.
pub fn load(state_dir: &Path) -> Result<Option<(Table, u64)>> {
    let path = state_dir.join(FILE);
    let read = || {
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let stored: Stored<table::Path, Row> = serde_json::from_reader(BufReader::new(file))?;
        ensure!(stored.format == FORMAT, "it has format {}", stored.format);
        let mut table = Table::new(stored.since);
        table.left_out = stored.left_out;
        for ([client, server], path, row) in stored.rows {
            let end = |at: usize| stored.ends.get(at).cloned().context("a row has no end");
            let ends = [end(client)?, end(server)?];
            table.add(Key { ends, path }, &row);
        }
        anyhow::Ok(Some((table, stored.lost_in_kernel)))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
