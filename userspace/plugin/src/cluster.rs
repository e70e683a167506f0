//! Finds the agents' pods, and asks many of them at once.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fairlead_api::{Request, Response};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};

use crate::arguments::Access;
use crate::exec::{Answer, Container, Process, is_refusal};
use crate::progress::Progress;

const AGENTS: &str = "app.kubernetes.io/name=fairlead";
const USUAL_NAMESPACE: &str = "kube-system";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);
/// Each is a connection, and macOS gives a process 256 descriptors.
pub const AT_ONCE: usize = 128;

pub struct Agent {
    pub node: String,
    pub container: Container,
    pub pod: Pod,
}

impl Agent {
    fn of(pod: Pod) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        let node = spec.node_name.clone()?;
        let container = Container {
            namespace: pod.namespace()?,
            pod: pod.name_any(),
            name: "agent",
        };
        Some(Self {
            node,
            container,
            pod,
        })
    }

    /// Why nothing can be run in it, if so.
    fn absence(&self) -> Option<String> {
        let status = self.pod.status.as_ref()?;
        let mut containers = status.container_statuses.iter().flatten();
        let state = containers
            .find(|it| it.name == self.container.name)
            .and_then(|it| it.state.as_ref());
        let why = match state {
            Some(state) if state.running.is_some() => return None,
            None if status.phase.as_deref() == Some("Running") => return None,
            Some(state) => (state.waiting.as_ref().and_then(|it| it.reason.clone()))
                .or(state.terminated.as_ref().and_then(|it| it.reason.clone())),
            None => status.phase.clone(),
        };
        Some(format!(
            "its agent is not running ({})",
            why.unwrap_or_default()
        ))
    }

    fn is_ready(&self) -> bool {
        let mut conditions = self
            .pod
            .status
            .iter()
            .flat_map(|it| it.conditions.iter().flatten());
        conditions.any(|it| it.type_ == "Ready" && it.status == "True")
    }
}

pub struct Cluster {
    pub client: Client,
    agents: BTreeMap<String, Agent>,
    /// Those that `--node` named.
    pub named: Vec<String>,
    /// From `--request-timeout`.
    pub timeout: Option<Duration>,
}

impl Cluster {
    pub async fn find(access: &Access) -> Result<Self> {
        let client = connect(access).await.context("cannot use the kubeconfig")?;
        let namespace = access.agent_namespace.as_deref().unwrap_or(USUAL_NAMESPACE);
        let mut pods = list(Api::namespaced(client.clone(), namespace)).await.with_context(|| {
            format!("cannot list Fairlead's pods in {namespace}; if it is installed elsewhere, give --agent-namespace")
        })?;
        if pods.is_empty() && access.agent_namespace.is_none() {
            pods = list(Api::all(client.clone())).await.unwrap_or_default();
            // Anyone can put the label on a pod, and it would then be sent the policies under test.
            let first = pods.first().map(ResourceExt::namespace);
            let is_one = pods.iter().all(|pod| Some(pod.namespace()) == first);
            ensure!(
                is_one,
                "several namespaces have pods with the label {AGENTS}: give --agent-namespace"
            );
        }
        let mut agents = Vec::from_iter(pods.into_iter().filter_map(Agent::of));
        // While a pod is replaced its node has two, and the last one counts.
        agents.sort_by_key(|it| {
            (
                it.absence().is_none(),
                it.pod.metadata.deletion_timestamp.is_none(),
            )
        });
        let agents = BTreeMap::from_iter(agents.into_iter().map(|it| (it.node.clone(), it)));
        ensure!(
            !agents.is_empty(),
            "no pod in {namespace} has the label {AGENTS}; if Fairlead is installed elsewhere, give --agent-namespace"
        );
        let cluster = Self {
            client,
            agents,
            named: access.node.clone(),
            timeout: access.request_timeout,
        };
        cluster
            .named
            .iter()
            .try_for_each(|node| cluster.agent(node).map(drop))?;
        Ok(cluster)
    }

    pub fn agent(&self, node: &str) -> Result<&Agent> {
        (self.agents.get(node)).with_context(|| format!("the node {node} has no Fairlead pod"))
    }

    /// Those of the nodes that `--node` named, or else all.
    pub fn chosen(&self) -> impl Iterator<Item = &Agent> {
        (self.agents.values()).filter(|it| self.named.is_empty() || self.named.contains(&it.node))
    }

    pub fn ready(&self) -> impl Iterator<Item = &Agent> {
        self.chosen().filter(|it| it.is_ready())
    }

    pub fn patience(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// Starts `fairlead` with these arguments in the agent's container.
    pub async fn start(
        &self,
        agent: &Agent,
        arguments: &[&str],
        input: Option<&[u8]>,
    ) -> Result<Process> {
        if let Some(why) = agent.absence() {
            bail!(why);
        }
        Process::start(&self.client, &agent.container, arguments, input).await
    }

    pub async fn stream(&self, agent: &Agent, request: &Request) -> Result<Answer> {
        let line = serde_json::to_string(request)? + "\n";
        let begin = async {
            Answer::begin(self.start(agent, &["query"], Some(line.as_bytes())).await?).await
        };
        within(self.patience(), begin).await
    }

    pub async fn ask(&self, agent: &Agent, request: &Request) -> Result<Vec<Response>> {
        let (mut answer, mut responses) = (self.stream(agent, request).await?, Vec::new());
        while let Some(response) = answer.next().await? {
            responses.push(response);
        }
        Ok(responses)
    }

    /// For what every agent knows. Returns the one that answered.
    pub async fn ask_any(&self, request: &Request) -> Result<(&Agent, Vec<Response>)> {
        let mut candidates = Vec::from_iter(self.agents.values());
        candidates.sort_by_key(|it| !it.is_ready());
        let asked = candidates.into_iter().take(3).map(|agent| {
            Box::pin(async move { anyhow::Ok((agent, self.ask(agent, request).await?)) })
        });
        Ok(futures::future::select_ok(asked).await?.0)
    }

    /// Gives `each` the outcome of `work` for every chosen agent, as it comes. A refusal by the API
    /// server would be the same for all, so it ends the whole.
    pub async fn for_each<'a, T>(
        &'a self,
        at_once: usize,
        work: impl AsyncFn(&'a Agent) -> Result<T>,
        mut each: impl FnMut(&'a Agent, Result<T>) -> Result<()>,
    ) -> Result<()> {
        let (work, mut progress) = (&work, Progress::new(self.chosen().count()));
        let asked =
            stream::iter(self.chosen()).map(|agent| async move { (agent, work(agent).await) });
        let mut asked = asked.buffer_unordered(at_once);
        while let Some((agent, outcome)) = asked.next().await {
            match outcome {
                Err(error) if is_refusal(&error) => return Err(error),
                outcome => each(agent, outcome)?,
            }
            progress.advance();
        }
        Ok(())
    }
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = tokio::time::timeout(limit, work).await;
    outcome.map_err(|_| anyhow!("no answer within {} s", limit.as_secs_f32()))?
}

async fn connect(access: &Access) -> Result<Client> {
    let options = KubeConfigOptions {
        context: access.context.clone(),
        ..KubeConfigOptions::default()
    };
    let mut config = match (&access.kubeconfig, &access.context) {
        (Some(path), _) => {
            Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
        }
        (None, Some(_)) => Config::from_kubeconfig(&options).await?,
        (None, None) => Config::infer().await?,
    };
    config.connect_timeout = Some(access.request_timeout.unwrap_or(DEFAULT_TIMEOUT));
    Ok(config.try_into()?)
}

async fn list(pods: Api<Pod>) -> Result<Vec<Pod>> {
    let (mut found, mut page) = (Vec::new(), ListParams::default().labels(AGENTS).limit(500));
    loop {
        let listed = within(4 * DEFAULT_TIMEOUT, async {
            pods.list(&page).await.map_err(crate::exec::described)
        });
        let listed = listed.await?;
        found.extend(listed.items.into_iter().map(|mut pod| {
            pod.metadata.managed_fields = None;
            pod
        }));
        match listed.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page.continue_token = Some(token),
            None => return Ok(found),
        }
    }
}
