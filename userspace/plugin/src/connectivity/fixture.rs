//! The test's namespace, and the pods, Service and policy in it.

use std::fmt::Debug;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fairlead_commands::output::note;
use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Namespace, Pod, Service, ServiceAccount};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::cluster::{Agent, Cluster};
use crate::exec::{Container, described};

pub const PORT: u16 = 8080;
pub const SERVICE: &str = "server";
const LABEL: &str = "fairlead.io/connectivity";
/// After this the kubelets stop the pods of a run that was killed, and the next run removes them.
const LIFETIME_SECONDS: i64 = 600;
const START_TIME: Duration = Duration::from_secs(120);

pub struct Fixture<'a> {
    cluster: &'a Cluster,
    /// The client's node and the server's. With one node, both are that.
    nodes: [&'a Agent; 2],
    pub namespace: String,
}

pub struct TestPod {
    pub container: Container,
    pub node: String,
    pub ips: Vec<IpAddr>,
    pub node_ips: Vec<IpAddr>,
}

pub struct Started {
    pub client: TestPod,
    /// Beside the client. Policy keeps it from `guarded`.
    pub stranger: TestPod,
    pub server: TestPod,
    pub guarded: TestPod,
    pub cluster_ips: Vec<IpAddr>,
    pub node_port: u16,
}

/// Tries until `attempt` has a value. Its `Ok(Err(..))` says what it still waits for.
pub async fn wait_for<T>(
    limit: Duration,
    attempt: impl AsyncFn() -> Result<Result<T, String>>,
) -> Result<T> {
    let deadline = tokio::time::Instant::now() + limit;
    loop {
        match attempt().await? {
            Ok(value) => return Ok(value),
            Err(state) if tokio::time::Instant::now() > deadline => {
                bail!("after {} s, {state}", limit.as_secs())
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(500)).await,
        }
    }
}

impl<'a> Fixture<'a> {
    pub async fn create(cluster: &'a Cluster) -> Result<Self> {
        let mut ready = cluster.ready();
        let first = ready
            .next()
            .context("no node has a ready agent: see `kubectl fairlead status`")?;
        let nodes = [first, ready.next().unwrap_or(first)];
        let namespaces = Api::<Namespace>::all(cluster.client.clone());
        let earlier = namespaces.list(&ListParams::default().labels(LABEL)).await;
        for old in earlier.into_iter().flatten() {
            let age = old
                .creation_timestamp()
                .map(|it| Timestamp::now().as_second() - it.0.as_second());
            if age > Some(LIFETIME_SECONDS) && old.name_any().starts_with("fairlead-connectivity-")
            {
                let _ = namespaces
                    .delete(&old.name_any(), &DeleteParams::default())
                    .await;
            }
        }
        let object = json!({"metadata": {"generateName": "fairlead-connectivity-", "labels": {LABEL: "true"}}});
        let created = namespaces
            .create(&PostParams::default(), &serde_json::from_value(object)?)
            .await;
        let namespace = created
            .map_err(described)
            .context("cannot create a namespace for the test")?
            .name_any();
        note(&format!(
            "starting pods in the namespace {namespace}, on {} and {}",
            nodes[0].node, nodes[1].node
        ));
        Ok(Self {
            cluster,
            nodes,
            namespace,
        })
    }

    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.cluster.client.clone(), &self.namespace)
    }

    async fn add<K>(&self, object: Value) -> Result<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + Debug
            + Serialize
            + DeserializeOwned,
    {
        let created = self
            .api()
            .create(&PostParams::default(), &serde_json::from_value(object)?)
            .await;
        created
            .map_err(described)
            .with_context(|| format!("cannot create a {}", K::kind(&())))
    }

    pub async fn start(&self) -> Result<Started> {
        let role = |name| json!({"matchLabels": {"role": name}});
        // A namespace's default account appears only a moment after it.
        self.add::<ServiceAccount>(json!({"metadata": {"name": "test"}}))
            .await?;
        self.add::<NetworkPolicy>(json!({
            "metadata": {"name": "guarded"},
            "spec": {"podSelector": role("guarded"), "ingress": [{"from": [{"podSelector": role("client")}]}]},
        }))
        .await?;
        let ports = ["TCP", "UDP"]
            .map(|it| json!({"name": it.to_lowercase(), "protocol": it, "port": PORT}));
        let service = self.add::<Service>(json!({
            "metadata": {"name": SERVICE},
            "spec": {"type": "NodePort", "ipFamilyPolicy": "PreferDualStack", "selector": {"role": "server"}, "ports": ports},
        }));
        let service = service.await?.spec.unwrap_or_default();
        let [near, far] = self.nodes;
        let (client, stranger, server, guarded) = tokio::try_join!(
            self.pod("client", near),
            self.pod("stranger", near),
            self.pod("server", far),
            self.pod("guarded", far),
        )?;
        let node_port = service
            .ports
            .iter()
            .flatten()
            .find_map(|it| it.node_port?.try_into().ok());
        Ok(Started {
            client,
            stranger,
            server,
            guarded,
            cluster_ips: service
                .cluster_ips
                .iter()
                .flatten()
                .filter_map(|it| it.parse().ok())
                .collect(),
            node_port: node_port.context("the Service has no NodePort")?,
        })
    }

    /// It runs the image that the node's agent does, so nothing is pulled.
    async fn pod(&self, name: &str, agent: &Agent) -> Result<TestPod> {
        let containers = agent.pod.spec.iter().flat_map(|it| &it.containers);
        let image = containers
            .filter(|it| it.name == agent.container.name)
            .find_map(|it| it.image.as_ref());
        let container = json!({
            "name": "test",
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["fairlead", "probe", "serve", PORT.to_string()],
            "readinessProbe": {"tcpSocket": {"port": PORT}, "periodSeconds": 1, "timeoutSeconds": 5},
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": 65534,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        });
        self.add::<Pod>(json!({
            "metadata": {"name": name, "labels": {"role": name}},
            "spec": {
                "nodeName": agent.node,
                "tolerations": [{"operator": "Exists"}],
                "serviceAccountName": "test",
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "activeDeadlineSeconds": LIFETIME_SECONDS,
                "terminationGracePeriodSeconds": 1,
                "containers": [container],
            },
        }))
        .await?;
        let is_ready = async || {
            let status = self
                .api::<Pod>()
                .get(name)
                .await
                .map_err(described)?
                .status
                .unwrap_or_default();
            let container = status.container_statuses.iter().flatten().next();
            if container.is_some_and(|it| it.ready) {
                return Ok(Ok(status));
            }
            let waiting = container
                .and_then(|it| it.state.as_ref()?.waiting.clone())
                .unwrap_or_default();
            let why = [
                status.phase,
                status.message,
                waiting.reason,
                waiting.message,
            ];
            Ok(Err(format!(
                "the pod {name} on {} is not ready ({}): see `kubectl fairlead doctor`",
                agent.node,
                Vec::from_iter(why.into_iter().flatten()).join(": ")
            )))
        };
        let status = wait_for(START_TIME, is_ready).await?;
        Ok(TestPod {
            container: Container {
                namespace: self.namespace.clone(),
                pod: name.into(),
                name: "test",
            },
            node: agent.node.clone(),
            ips: status
                .pod_ips
                .iter()
                .flatten()
                .filter_map(|it| it.ip.parse().ok())
                .collect(),
            node_ips: status
                .host_ips
                .iter()
                .flatten()
                .filter_map(|it| it.ip.parse().ok())
                .collect(),
        })
    }

    pub async fn remove(&self) -> Result<()> {
        let namespaces = Api::<Namespace>::all(self.cluster.client.clone());
        let is_gone = async || {
            let found = namespaces
                .get_opt(&self.namespace)
                .await
                .map_err(described)?;
            Ok(found.map_or(Ok(()), |_| Err("it is still terminating".to_owned())))
        };
        let remove = async {
            (namespaces
                .delete(&self.namespace, &DeleteParams::default())
                .await)
                .map_err(described)?;
            wait_for(START_TIME, is_gone).await
        };
        (remove.await).with_context(|| format!("cannot remove the namespace {}", self.namespace))
    }
}
