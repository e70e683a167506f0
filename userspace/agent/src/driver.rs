//! Runs the core: the one loop that reads the clock, feeds it inputs and carries out its changes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fairlead_api::cni::{CniRequest, CniResponse};
use fairlead_core::Core;
use fairlead_core::change::{Change, RequestId};
use fairlead_core::input::Input;
use tokio::sync::{mpsc, oneshot};

use crate::health::Health;
use crate::node::prober::ProbeTargets;
use crate::queries::{Clients, Query, ReadPolicy};
use crate::source::Update;
use crate::source::kube::PodReader;
use crate::threads::{Worker, exit_on_panic};
use crate::writers::{NetworkWriter, PodWriter, PolicyWriter, ReportWriter, ServiceWriter};

/// The length of each queue into the driver, and so the most inputs that one write covers.
pub const QUEUE: usize = 1024;

pub struct Driver {
    pub core: Core,
    /// Writes on this thread, in short chunks: a hop to another would slow every Service update.
    pub services: ServiceWriter,
    pub policy: Worker<PolicyWriter>,
    pub network: Worker<NetworkWriter>,
    pub pods: Worker<PodWriter>,
    /// Work for CNI requests runs on the blocking pool, so that pods are added in parallel.
    pub cni_writer: PodWriter,
    pub probe_targets: ProbeTargets,
    pub load_balancers: crate::load_balancers::ViewSender,
    pub reports: ReportWriter,
    /// `None` with `--manifests`.
    pub pod_reader: Option<PodReader>,
    /// Where the writers' results go.
    pub results: mpsc::Sender<Input>,
    pub replies: HashMap<RequestId, oneshot::Sender<CniResponse>>,
    pub last_request: RequestId,
}

impl Driver {
    /// Returns only if the agent cannot go on.
    pub async fn run(
        mut self,
        mut updates: mpsc::Receiver<Update>,
        mut inputs: mpsc::Receiver<Input>,
        mut clients: Clients,
    ) -> Result<()> {
        let (mut new_updates, mut new_inputs) = (Vec::new(), Vec::new());
        let mut policy_queries = Vec::<ReadPolicy>::new();
        loop {
            self.handle(Input::Tick);
            let written = self.carry_out_changes()?;
            // A large Service sync takes many writes. Pods are added and deleted between them.
            if let Some(result) = written {
                for input in (0..inputs.len()).filter_map(|_| inputs.try_recv().ok()) {
                    self.handle(input);
                }
                if let Ok((request, reply)) = clients.cni.try_recv() {
                    self.handle_cni(request, reply);
                }
                self.handle(result);
                continue;
            }
            // They queue behind the write of every change that came before them.
            if !self.core.is_policy_update_waiting() {
                for read in policy_queries.drain(..) {
                    self.policy.submit(|writer| read(&writer.tables))?;
                }
            }
            tokio::select! {
                count = updates.recv_many(&mut new_updates, QUEUE) => {
                    ensure!(count > 0, "the source of objects has stopped: report this as a bug");
                    new_updates.drain(..).for_each(|update| self.handle(Input::Objects(update)));
                }
                _ = inputs.recv_many(&mut new_inputs, QUEUE) => {
                    new_inputs.drain(..).for_each(|input| self.handle(input));
                }
                Some((request, reply)) = clients.cni.recv() => self.handle_cni(request, reply),
                Some(query) = clients.queries.recv() => match query {
                    Query::Core(read) => read(&self.core, &self.services.tables),
                    Query::PolicyTables(read) => policy_queries.push(read),
                    Query::CheckNetwork => self.handle(Input::Kernel(fairlead_core::input::KernelEvent::HostChanged)),
                },
                () = until(self.core.next_deadline()) => {}
            }
        }
    }

    fn handle(&mut self, input: Input) {
        self.core.handle(input, Instant::now());
    }

    fn handle_cni(&mut self, request: CniRequest, reply: oneshot::Sender<CniResponse>) {
        self.last_request.0 += 1;
        self.replies.insert(self.last_request, reply);
        self.handle(Input::Cni(self.last_request, request));
    }

    /// Returns the result of the Service write, if there was one. The core starts no other until
    /// it has that result.
    fn carry_out_changes(&mut self) -> Result<Option<Input>> {
        let mut written = None;
        while let changes = self.core.take_changes()
            && !changes.is_empty()
        {
            for change in changes {
                written = self.carry_out(change)?.or(written);
            }
        }
        Ok(written)
    }

    fn carry_out(&mut self, change: Change) -> Result<Option<Input>> {
        match change {
            Change::WriteServices(write) => {
                return Ok(Some(Input::ServicesWritten(self.services.write(write))));
            }
            Change::WritePolicy(write) => {
                self.submit(&self.policy, |it| Input::PolicyWritten(it.write(write)))?
            }
            Change::WriteNetwork(write) => {
                self.submit(&self.network, |it| Input::NetworkWritten(it.write(write)))?
            }
            Change::WritePod(write) if write.is_urgent => {
                let (writer, results) = (self.cni_writer.clone(), self.results.clone());
                tokio::task::spawn_blocking(exit_on_panic(move || {
                    let _ = results.blocking_send(Input::PodWritten(writer.write(write)));
                }));
            }
            Change::WritePod(write) => {
                self.submit(&self.pods, |it| Input::PodWritten(it.write(write)))?
            }
            Change::RemoveStrayPods(in_use) => {
                self.submit(&self.pods, move |it| {
                    Input::StrayPodsRemoved(it.remove_strays(&in_use))
                })?;
            }
            Change::LookUpPod(id, key) => {
                if let Some(reader) = self.pod_reader.clone() {
                    let results = self.results.clone();
                    tokio::spawn(async move {
                        let answer = reader.get(&key).await;
                        let _ = results.send(Input::PodLookedUp(id, answer)).await;
                    });
                }
            }
            Change::SetProbeTargets(targets) => self.probe_targets.set(targets),
            Change::SetLoadBalancers(view) => drop(self.load_balancers.send_replace(Some(view))),
            // A client that has left gets no reply, which is no error.
            Change::Reply(id, response) => {
                drop(self.replies.remove(&id).map(|it| it.send(response)))
            }
            Change::Report(report) => self.reports.write(report),
            Change::Exit(reason) => bail!(reason),
        }
        Ok(None)
    }

    fn submit<W: Send + 'static>(
        &self,
        worker: &Worker<W>,
        write: impl FnOnce(&mut W) -> Input + Send + 'static,
    ) -> Result<()> {
        let results = self.results.clone();
        worker.submit(move |writer| drop(results.blocking_send(write(writer))))
    }
}

/// Yields even if the deadline has passed, so that a signal is seen between the steps of a resync.
async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) if deadline <= Instant::now() => tokio::task::yield_now().await,
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// Starts the health clock for updates that the driver has not taken, which a stuck one cannot do.
pub async fn watch_backlog(updates: mpsc::WeakSender<Update>, health: Health) {
    let has_backlog = || {
        updates
            .upgrade()
            .map(|it| it.capacity() < it.max_capacity())
    };
    while let Some(has_backlog) = has_backlog() {
        if has_backlog {
            health.queued();
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
