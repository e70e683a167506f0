//! How the socket's clients reach the driver: read-only queries, and CNI requests.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fairlead_api::cni::{CniRequest, CniResponse};
use fairlead_core::Core;
use fairlead_kernel::policy::PolicyTables;
use fairlead_kernel::services::ServiceTables;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::timeout;

const QUEUE: usize = 16;
/// Less than the client waits, so that it learns why.
const TIMEOUT: Duration = Duration::from_secs(25);
pub const STARTING: &str = "the agent is busy or still starting: see `fairlead status`";
const STOPPING: &str = "the agent is stopping";

type ReadCore = Box<dyn FnOnce(&Core, &ServiceTables) + Send>;
pub type ReadPolicy = Box<dyn FnOnce(&PolicyTables) + Send>;

pub enum Query {
    Core(ReadCore),
    PolicyTables(ReadPolicy),
    /// Something has changed that netlink does not announce.
    CheckNetwork,
}

/// The driver's end. CNI has a queue of its own, so that no query delays a pod.
pub struct Clients {
    pub queries: mpsc::Receiver<Query>,
    pub cni: mpsc::Receiver<(CniRequest, oneshot::Sender<CniResponse>)>,
}

/// The socket's end. The driver or a writer waits while a query runs, so keep each one short.
#[derive(Clone)]
pub struct Queries {
    queries: mpsc::Sender<Query>,
    cni: mpsc::Sender<(CniRequest, oneshot::Sender<CniResponse>)>,
    /// Keeps all but one query out of the policy writer's queue.
    policy_lock: Arc<Mutex<()>>,
}

pub fn channel() -> (Queries, Clients) {
    let (queries, cni) = (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
    let sender = Queries {
        queries: queries.0,
        cni: cni.0,
        policy_lock: Arc::default(),
    };
    (
        sender,
        Clients {
            queries: queries.1,
            cni: cni.1,
        },
    )
}

impl Queries {
    pub async fn cni(&self, request: CniRequest) -> Result<CniResponse> {
        let (reply, response) = oneshot::channel();
        // If it cannot be sent, `reply` is dropped with it.
        let _ = self.cni.send((request, reply)).await;
        response.await.ok().context(STOPPING)
    }

    pub async fn check_network(&self) {
        let _ = self.queries.send(Query::CheckNetwork).await;
    }

    pub async fn core<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Core) -> T + Send + 'static,
    ) -> Result<T> {
        self.services(|core, _| read(core)).await
    }

    pub async fn services<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Core, &ServiceTables) -> T + Send + 'static,
    ) -> Result<T> {
        self.ask(async |reply| {
            Query::Core(Box::new(|core, tables| {
                drop(reply.send(read(core, tables)))
            }))
        })
        .await
    }

    /// It runs once the changes that the agent has seen so far are written.
    pub async fn policy_tables<T: Send + 'static>(
        &self,
        read: impl FnOnce(&PolicyTables) -> T + Send + 'static,
    ) -> Result<T> {
        let lock = self.policy_lock.clone();
        self.ask(async |reply| {
            let guard = lock.lock_owned().await;
            Query::PolicyTables(Box::new(|tables| drop((reply.send(read(tables)), guard))))
        })
        .await
    }

    async fn ask<T>(&self, query: impl AsyncFnOnce(oneshot::Sender<T>) -> Query) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let asking = async {
            let _ = self.queries.send(query(reply).await).await;
            answer.await.ok().context(STOPPING)
        };
        timeout(TIMEOUT, asking).await.ok().context(STARTING)?
    }
}
