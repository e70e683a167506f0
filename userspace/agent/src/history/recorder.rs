//! Moves the programs' counts into the table, and answers from it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use fairlead_abi::{Counter, DropReason, HistoryCount, HistoryEpoch, HistoryFlags, HistoryKey};
use fairlead_api::{Coverage, HistoryRequest, Manifest, Response};
use fairlead_kernel::{Maps, Table as MapTable, flows};
use fairlead_model::objects::ObjectKey;
use fairlead_model::policy::NamedPod;
use jiff::Timestamp;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::spawn_blocking;

use super::naming::{self, Entry, Names};
use super::open_flows::OpenFlows;
use super::series::Time;
use super::table::{End, Key, Row, Table};
use super::{dry_run, file};
use crate::answer::Answer;
use crate::health::Health;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::queries::Queries;

const PERIOD: Duration = Duration::from_secs(10);
/// A run of a program that has read the last epoch is over long before this.
const EPOCH_GRACE: Duration = Duration::from_millis(5);
/// How long a pod's address may wait for its Pod to show it.
const NAMING_SECONDS: u32 = 15;

type Counted = (MapTable<HistoryKey, HistoryCount>, HistoryKey, HistoryCount);

#[derive(Clone)]
pub struct Recorder(Arc<Shared>);

struct Shared {
    node: String,
    state_dir: PathBuf,
    maps: Maps,
    queries: Queries,
    health: Health,
    metrics: Metrics,
    /// None with `--flow-history=false`.
    state: Option<Arc<Mutex<State>>>,
    /// Each reader holds a copy of the table.
    readers: Semaphore,
}

struct State {
    table: Table,
    lost_in_kernel: u64,
    /// The model's count of released addresses at the last two periodic drains.
    released: [u64; 2],
}

fn now() -> Time {
    Timestamp::now().as_second().try_into().unwrap_or_default()
}

impl Recorder {
    pub fn start(
        options: &Options,
        maps: &Maps,
        queries: Queries,
        health: &Health,
        metrics: &Metrics,
    ) -> Result<Self> {
        let stored = file::load(&options.state_dir).unwrap_or_else(|error| {
            tracing::warn!("{error:#}; the history of connections starts again");
            None
        });
        let lost = maps.counter(Counter::HistoryLost)?;
        let (table, lost_in_kernel) = stored.unwrap_or((Table::new(now()), lost));
        let state = State {
            table,
            lost_in_kernel,
            released: [0; 2],
        };
        let epoch = maps.history_epoch.get(&0)?.unwrap_or_default();
        if options.flow_history {
            maps.history_epoch.insert(&0, &epoch.next())?;
        } else {
            maps.history_epoch.insert(&0, &HistoryEpoch::OFF)?;
            // Kept, it would later claim to cover the time in between.
            crate::pods::remove_file(&options.state_dir.join(file::FILE))?;
        }
        let recorder = Self(Arc::new(Shared {
            node: options.node_name.clone(),
            state_dir: options.state_dir.clone(),
            maps: maps.clone(),
            queries,
            health: health.clone(),
            metrics: metrics.clone(),
            state: options.flow_history.then(|| Arc::new(Mutex::new(state))),
            readers: Semaphore::new(2),
        }));
        if options.flow_history {
            tokio::spawn(recorder.clone().keep_draining());
        }
        Ok(recorder)
    }

    async fn keep_draining(self) {
        loop {
            tokio::time::sleep(PERIOD).await;
            let problem = (self.drain(true, |_| ()).await.err())
                .map(|error| format!("the history of connections is behind: {error:#}"));
            self.0.health.set_problem("history", problem);
        }
    }

    /// Returns what `read` makes of the table, and the rows that stay in the kernel for now.
    async fn drain<T: Send + 'static>(
        &self,
        is_periodic: bool,
        read: impl FnOnce(&Table) -> T + Send + 'static,
    ) -> Result<(T, Vec<(Key, Row)>)> {
        let Some(state) = self.0.state.clone() else {
            anyhow::bail!("this agent keeps no history: it runs with --flow-history=false");
        };
        let (mut state, this) = (state.lock_owned().await, self.0.clone());
        // Until every object is listed, an address without a pod means nothing.
        let is_ready = this.health.report().ready;
        let maps = this.maps.clone();
        let counted = spawn_blocking(move || end_epoch(&maps)).await??;
        let keys = Vec::from_iter(counted.iter().map(|it| (it.1, it.2.name)));
        let names = Names::look_up(&this.queries, &this.node, &keys, state.released[0]).await?;
        if is_periodic && is_ready {
            state.released = [state.released[1], names.released];
        }
        let settle = move || {
            let (tick, now) = (flows::now()?, now());
            let (mut waiting, mut settled) = (Vec::new(), Vec::new());
            for (map, counted, count) in &counted {
                let age = tick.since(count.last_seen);
                let (key, row) = names.row(
                    counted,
                    count.name,
                    now.saturating_sub(age),
                    count.connections,
                );
                let is_unnamed = |end: &Arc<End>| matches!(**end, End::Cluster(_));
                let may_get_a_name =
                    key.path.service.is_none() || counted.server != counted.frontend;
                if !is_ready
                    || (age < NAMING_SECONDS && may_get_a_name && key.ends.iter().any(is_unnamed))
                {
                    waiting.push((key, row));
                    continue;
                }
                if let Some(reason) = DropReason::from_number(counted.drop_reason) {
                    this.metrics
                        .dropped(namespace_of_drop(&key, reason), reason, count.packets);
                }
                state.table.add(key, &row);
                settled.push((map, counted));
            }
            let lost = this.maps.counter(Counter::HistoryLost)?;
            let newly_lost =
                lost.saturating_sub(std::mem::replace(&mut state.lost_in_kernel, lost));
            if newly_lost > 0 {
                (state.table.left_out).add(now, newly_lost.try_into().unwrap_or(u32::MAX));
            }
            state.table.trim(now);
            // First, so that a kill in between counts a connection twice and loses none.
            let is_stale =
                !settled.is_empty() || newly_lost > 0 || !this.state_dir.join(file::FILE).exists();
            let saved = is_stale.then(|| file::save(&this.state_dir, &state.table, lost));
            (settled.into_iter()).try_for_each(|(map, key)| map.remove(key).map(drop))?;
            if is_periodic {
                saved.transpose()?;
            }
            anyhow::Ok((read(&state.table), waiting))
        };
        spawn_blocking(settle).await?
    }

    async fn entries(&self, request: &HistoryRequest) -> Result<(Vec<Entry>, Coverage)> {
        let (mut table, waiting) = self.drain(false, Table::clone).await?;
        (waiting.into_iter()).for_each(|(key, row)| table.add(key, &row));
        let (maps, now) = (self.0.maps.clone(), now());
        let open = spawn_blocking(move || OpenFlows::read(&maps)).await??;
        let keys = Vec::from_iter(open.counts.keys().copied());
        let names = Names::look_up(&self.0.queries, &self.0.node, &keys, u64::MAX).await?;
        let mut open_counts = BTreeMap::<Key, u64>::new();
        for (&(ref counted, name), &count) in &open.counts {
            let (key, row) = names.row(counted, name, now, 0);
            if !counted.is_nodes_own() || key.ends[1].namespace().is_some() {
                table.add(key.clone(), &row);
                *open_counts.entry(key).or_default() += u64::from(count);
            }
        }

        let asked = request
            .since_seconds
            .map(|it| it.try_into().unwrap_or(Time::MAX));
        let start = asked.map_or(0, |seconds| now.saturating_sub(seconds));
        let mut coverage = Coverage {
            connections: 0,
            node: self.0.node.clone(),
            seconds: now.saturating_sub(table.since.max(start)).into(),
            left_out: table.left_out.since(start) + open.left_out,
            pod_workload: self.workload_of(request.pod.as_deref()).await?,
        };
        let is_wanted = |key: &Key| {
            let service = key
                .path
                .service
                .as_ref()
                .and_then(|it| it.0.split('/').next());
            let mut namespaces = key
                .ends
                .iter()
                .filter_map(|it| it.namespace())
                .chain(service);
            (request.namespace.as_deref()).is_none_or(|wanted| namespaces.any(|it| it == wanted))
        };
        let entries =
            (table.rows.into_iter().filter(|(key, _)| is_wanted(key))).map(|(key, row)| Entry {
                connections: row.connections.since(start),
                open: open_counts.get(&key).copied().unwrap_or(0),
                key,
                row,
            });
        let entries = Vec::from_iter(entries.filter(|it| it.connections + it.open > 0));
        let first = entries.iter().filter(|it| it.has(HistoryFlags::FIRST));
        coverage.connections = first.map(|it| it.connections.max(it.open)).sum();
        Ok((entries, coverage))
    }

    async fn workload_of(&self, pod: Option<&str>) -> Result<Option<String>> {
        let Some((namespace, name)) = pod.and_then(|it| it.split_once('/')) else {
            return Ok(None);
        };
        let key = ObjectKey::new(namespace, name);
        let found =
            (self.0.queries).core(move |core| core.store().pod(&key)?.profile.workload.clone());
        Ok(found.await?.map(|it| it.to_string()))
    }

    async fn own_node(&self) -> Result<dry_run::OwnNode> {
        let name = self.0.node.clone();
        let node = (self.0.queries).core(move |core| core.store().node(&name).cloned());
        Ok(dry_run::OwnNode(node.await?.unwrap_or_default()))
    }

    pub async fn list(&self, request: &HistoryRequest, answer: &mut Answer) -> Result<()> {
        let _reader = self.0.readers.acquire().await?;
        let ((entries, coverage), node) = (self.entries(request).await?, self.own_node().await?);
        for entry in entries {
            answer
                .send(Response::Record(Box::new(node.record(&entry))))
                .await?;
        }
        Ok(answer.send(Response::Coverage(coverage)).await?)
    }

    pub async fn test_policy(
        &self,
        request: &HistoryRequest,
        manifests: &[Manifest],
        answer: &mut Answer,
    ) -> Result<()> {
        ensure!(self.0.health.report().ready, crate::queries::STARTING);
        let _reader = self.0.readers.acquire().await?;
        let objects = dry_run::decode(manifests)?;
        for message in dry_run::warnings(&objects, &self.0.queries).await? {
            answer.send(Response::Warning { message }).await?;
        }
        let ((entries, coverage), node) = (self.entries(request).await?, self.own_node().await?);
        let models = (self.0.queries).core(|core| [(); 2].map(|()| core.policies().dry_run()));
        let mut models = models.await?;
        objects
            .into_iter()
            .for_each(|object| models[1].apply(object));
        let (names, warnings) = dry_run::resolve_names(&models, &entries, &self.0.maps).await?;
        for message in warnings {
            answer.send(Response::Warning { message }).await?;
        }
        let changes = spawn_blocking(move || node.changes(models, &names, &entries)).await?;
        for (record, change) in changes {
            let record = Box::new(record);
            answer.send(Response::Change { record, change }).await?;
        }
        Ok(answer.send(Response::Coverage(coverage)).await?)
    }

    /// Each set of labels that the pods of these namespaces have.
    pub async fn list_workloads(&self, namespaces: Vec<String>, answer: &mut Answer) -> Result<()> {
        let namespaces = HashSet::<String>::from_iter(namespaces);
        let pods = self.0.queries.core(move |core| {
            let mut seen = HashSet::new();
            let pods = (core.store().pods())
                .filter(|pod| !pod.addresses.is_empty() && seen.insert(pod.profile.clone()))
                .filter(|pod| namespaces.contains(&*pod.profile.namespace));
            Vec::from_iter(pods.map(|pod| NamedPod {
                key: pod.key(),
                profile: Some(pod.profile.clone()),
            }))
        });
        for end in BTreeSet::from_iter(pods.await?.iter().map(naming::workload_of)) {
            answer.send(Response::Workload(naming::peer(&end))).await?;
        }
        Ok(())
    }
}

/// Starts a new epoch, and reads the counts of the earlier ones, which no longer change.
fn end_epoch(maps: &Maps) -> Result<Vec<Counted>> {
    let epoch = maps.history_epoch.get(&0)?.unwrap_or_default().next();
    maps.history_epoch.insert(&0, &epoch)?;
    std::thread::sleep(EPOCH_GRACE);
    let mut counted = Vec::new();
    for map in [&maps.history, &maps.outside_history] {
        for entry in map.entries() {
            let (key, count) = entry?;
            counted.extend((key.epoch != epoch.in_key()).then(|| (map.clone(), key, count)));
        }
    }
    counted.sort_by_key(|(.., count)| count.last_seen);
    Ok(counted)
}

/// That of the pod whose rules or packet it was, or of the Service that could not serve it.
fn namespace_of_drop(key: &Key, reason: DropReason) -> &str {
    let [client, server] = key.ends.each_ref().map(|end| end.namespace());
    let service = key
        .path
        .service
        .as_ref()
        .and_then(|it| it.0.split('/').next());
    let is_at_server = HistoryFlags(key.path.flags).has(HistoryFlags::TO_POD);
    let namespace = match reason {
        DropReason::EgressPolicy | DropReason::ForgedSource | DropReason::NotUnicast => client,
        DropReason::IngressPolicy => server,
        _ if is_at_server => server,
        _ => service.or(client).or(server),
    };
    namespace.unwrap_or_default()
}
