//! Lists one kind, then watches it, for ever.
//!
//! kube's own watcher retries a 410 status with the same version, and lets one undecodable
//! object spoil a list, so the protocol is spoken here.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_model::objects::{Kind, Object, ObjectKey};
use http_body_util::BodyExt;
use hyper::Request;
use kube::client::Body;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout};

use super::api::{Api, Connection};
use super::failure::{Failure, Outage, Status};
use crate::metrics::Metrics;
use crate::source::{Update, Updates};

/// The API server gives up on a request after 60 s.
const PAGE_TIMEOUT: Duration = Duration::from_secs(65);
/// Keepalives find dead peers. Short watches also find a proxy that has stopped forwarding.
const WATCH_SECONDS: std::ops::Range<u64> = 60..90;
const WATCH_SLACK: Duration = Duration::from_secs(5);
/// Many times the largest object that etcd stores.
const LONGEST_EVENT: usize = 32 << 20;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3);
const ABSENT_CRD_PAUSE: Duration = Duration::from_secs(5);
const ABSENT_API_PAUSE: Duration = Duration::from_secs(60);

pub struct Watcher {
    pub kind: Kind,
    pub selector: Option<(&'static str, String)>,
    /// The last agent left rules in the kernel, which may have come from this kind.
    pub has_rules: bool,
    pub api: Arc<Api>,
    pub outage: Arc<Outage>,
    pub updates: Updates,
    pub metrics: Metrics,
}

#[derive(Default)]
struct Progress {
    /// Where to watch from. Without it the next step is a list.
    version: Option<String>,
    has_listed: bool,
    /// Answers that there is no such API for us.
    absences: u32,
    /// Attempts since a watch last held.
    failures: u32,
    /// One of them was told that its version is too old.
    has_expired: bool,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: Metadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct WatchEvent<'a> {
    r#type: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// What can be read of any object, however odd the rest of it.
#[derive(Default, Deserialize)]
struct Header {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    resource_version: Option<String>,
    r#continue: Option<String>,
}

impl Metadata {
    fn of(object: &RawValue) -> Self {
        let header: Header = serde_json::from_str(object.get()).unwrap_or_default();
        header.metadata
    }

    fn key(&self) -> ObjectKey {
        ObjectKey::new(&self.namespace, &self.name)
    }
}

impl Watcher {
    pub async fn run(self) {
        let mut progress = Progress::default();
        while !self.updates.is_closed() {
            let connection = self.api.connection().await;
            let began = Instant::now();
            let pause = match self.follow(&connection, &mut progress).await {
                // A server that ends each watch at once is not asked again at once.
                Ok(()) => LONGEST_PAUSE.saturating_sub(began.elapsed()) / 2,
                Err(failure) => self.recover(&failure, &connection, &mut progress).await,
            };
            sleep(pause).await;
        }
    }

    /// Returns how long to wait.
    async fn recover(
        &self,
        failure: &Failure,
        via: &Connection,
        progress: &mut Progress,
    ) -> Duration {
        let (kind, url) = (self.kind, &via.url);
        tracing::debug!("cannot follow {kind}s: {}", failure.explain(url));
        progress.failures = progress.failures.saturating_add(1);
        let code = failure.code();
        if kind == Kind::ServiceCidr && !progress.has_listed && lacks_ranges(code, via).await {
            self.outage.working(kind, url);
            return self.do_without(progress).await;
        }
        if kind.is_custom() && self.is_undefined(code, via).await {
            self.outage.working(kind, url);
            return self.await_definition(progress).await;
        }
        // The version is too old for the server, or (after a restore) too new.
        if matches!(code, Some(410 | 504)) {
            progress.version = None;
        }
        // That is how a restarted server greets a watch: no fault, and no reason to wait.
        if code == Some(410) && !std::mem::replace(&mut progress.has_expired, true) {
            return FIRST_PAUSE;
        }
        if failure.calls_for_new_connection() {
            self.api.give_up_on(via).await;
        }
        // A dropped watch, or one dead address of several, is routine.
        if progress.failures as usize > self.api.address_count() + 1 {
            self.outage.failing(kind, failure, url);
        }
        let backoff = FIRST_PAUSE * (1 << (progress.failures - 1).min(8));
        let backoff = backoff
            .min(LONGEST_PAUSE)
            .mul_f32(0.5 + fastrand::f32() / 2.0);
        match failure {
            Failure::Refused {
                retry_after: Some(asked),
                ..
            } => backoff.max(LONGEST_RETRY_AFTER.min(*asked)),
            _ => backoff,
        }
    }

    /// A role may leave out what the cluster lacks. But policies that exist and cannot be read
    /// must not pass for none.
    async fn is_undefined(&self, code: Option<u16>, via: &Connection) -> bool {
        let discovery = Request::get(format!("/apis/{}", self.kind.api_version()));
        code == Some(404)
            || code == Some(403)
                && matches!(
                    timeout(PAGE_TIMEOUT, via.send(discovery, Vec::new())).await,
                    Ok(Err(Failure::Refused { code: 404, .. }))
                )
    }

    /// Does without a kind whose CRD is not installed. Returns when to look again.
    async fn await_definition(&self, progress: &mut Progress) -> Duration {
        (progress.version, progress.failures) = (None, 0);
        progress.absences = progress.absences.saturating_add(1);
        // Policies that were there are not dropped on one server's word.
        let enough = if progress.has_listed || self.has_rules {
            3
        } else {
            1
        };
        if progress.absences == enough {
            tracing::debug!("the cluster does not define {}", self.kind);
            self.send(Update::none_of(self.kind)).await;
        }
        match self.kind {
            _ if progress.absences < enough => LONGEST_PAUSE,
            Kind::ClusterNetworkPolicy => ABSENT_CRD_PAUSE,
            _ => ABSENT_CRD_PAUSE * 4,
        }
    }

    /// Lets the agent start with none of this kind. Returns when to look again.
    async fn do_without(&self, progress: &mut Progress) -> Duration {
        progress.absences = progress.absences.saturating_add(1);
        if progress.absences == 1 {
            tracing::info!(
                "ServiceCIDRs are absent or forbidden, so each ClusterIP is handled alone; \
                 --service-cidr gives the ranges"
            );
            self.send(Update::none_of(self.kind)).await;
        }
        // A server that is still starting, or a role that is still being bound, is soon over it.
        match progress.absences {
            ..30 => LONGEST_PAUSE,
            _ => ABSENT_API_PAUSE,
        }
    }

    async fn follow(&self, via: &Connection, progress: &mut Progress) -> Result<(), Failure> {
        if progress.version.is_none() {
            progress.version = Some(self.list(via).await?);
            (progress.has_listed, progress.absences) = (true, 0);
        }
        let seconds = fastrand::u64(WATCH_SECONDS);
        let patience = Duration::from_secs(seconds) + WATCH_SLACK;
        let watch = timeout(patience, self.watch(via, seconds, progress));
        watch.await.map_err(Failure::timed_out)?
    }

    /// Sends the whole list or nothing, and returns its version.
    async fn list(&self, via: &Connection) -> Result<String, Failure> {
        let (mut objects, mut unreadable) = (Vec::new(), Vec::new());
        // A page is held whole, and Nodes and Pods are large.
        let limit = if matches!(self.kind, Kind::Node | Kind::Pod) {
            "100"
        } else {
            "500"
        };
        let mut next = String::new();
        loop {
            let fetch = async {
                let body = self
                    .get(via, &[("limit", limit), ("continue", &next)])
                    .await?;
                body.collect_bytes().await.map_err(Failure::broken)
            };
            let bytes = timeout(PAGE_TIMEOUT, fetch)
                .await
                .map_err(Failure::timed_out)??;
            let page: Page = serde_json::from_slice(&bytes).map_err(Failure::broken)?;
            // Without this check, any JSON with `metadata` would pass for an empty cluster.
            let version = (page.metadata.resource_version)
                .ok_or_else(|| Failure::Broken("its answer is not a list".into()))?;
            for item in page.items.into_iter().flatten() {
                match self.decode(item) {
                    Some(object) => objects.push(object),
                    None => unreadable.push((self.kind, Metadata::of(item).key())),
                }
            }
            next = page.metadata.r#continue.unwrap_or_default();
            if next.is_empty() {
                let kinds = vec![self.kind];
                self.send(Update::Replace {
                    kinds,
                    objects,
                    unreadable,
                })
                .await;
                return Ok(version);
            }
        }
    }

    async fn watch(
        &self,
        via: &Connection,
        seconds: u64,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &seconds.to_string()),
            (
                "resourceVersion",
                progress.version.as_deref().unwrap_or_default(),
            ),
        ];
        let mut body = self.get(via, &query).await?;
        // Errors also come as a watch's first event, so a 200 alone proves nothing.
        let mut held = std::pin::pin!(sleep(Duration::from_secs(1)));
        let mut line = Vec::new();
        loop {
            let frame = tokio::select! {
                frame = body.frame() => frame,
                () = &mut held, if progress.failures > 0 => {
                    (progress.failures, progress.has_expired) = (0, false);
                    self.outage.working(self.kind, &via.url);
                    continue;
                }
            };
            let Some(frame) = frame else { return Ok(()) };
            let data = frame
                .map_err(Failure::broken)?
                .into_data()
                .unwrap_or_default();
            for piece in data.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > LONGEST_EVENT {
                    progress.version = None;
                    return Err(Failure::Broken("it sent an endless event".into()));
                }
                if line.ends_with(b"\n") {
                    self.handle(std::mem::take(&mut line).trim_ascii(), progress)
                        .await?;
                }
            }
        }
    }

    async fn handle(&self, line: &[u8], progress: &mut Progress) -> Result<(), Failure> {
        if line.is_empty() {
            return Ok(());
        }
        self.metrics.api_server_heard();
        let event: WatchEvent = serde_json::from_slice(line).map_err(|error| {
            // Whatever it said is lost, and only a list can make up for it.
            progress.version = None;
            Failure::broken(error)
        })?;
        let metadata = Metadata::of(event.object);
        match event.r#type.as_str() {
            "ADDED" | "MODIFIED" => {
                if let Some(object) = self.decode(event.object) {
                    self.send(Update::Apply(object)).await;
                }
            }
            "DELETED" => self.send(Update::Delete(self.kind, metadata.key())).await,
            "ERROR" => {
                let status: Status = serde_json::from_str(event.object.get()).unwrap_or_default();
                if status.code != 429 {
                    progress.version = None;
                }
                return Err(Failure::Refused {
                    code: status.code,
                    message: status.message,
                    retry_after: None,
                });
            }
            _ => {}
        }
        if metadata.resource_version.is_some() {
            progress.version = metadata.resource_version;
        }
        Ok(())
    }

    fn decode(&self, object: &RawValue) -> Option<Object> {
        let decoded = Object::decode(self.kind, object).inspect_err(|error| {
            let (kind, key) = (self.kind, Metadata::of(object).key());
            tracing::warn!("cannot read {kind} {key}, so its last good version stays: {error}");
        });
        decoded.ok()
    }

    async fn get(&self, via: &Connection, query: &[(&str, &str)]) -> Result<Body, Failure> {
        let path = match self.kind {
            Kind::Service => "/api/v1/services",
            Kind::EndpointSlice => "/apis/discovery.k8s.io/v1/endpointslices",
            Kind::Node => "/api/v1/nodes",
            Kind::ServiceCidr => "/apis/networking.k8s.io/v1/servicecidrs",
            Kind::Pod => "/api/v1/pods",
            Kind::Namespace => "/api/v1/namespaces",
            Kind::NetworkPolicy => "/apis/networking.k8s.io/v1/networkpolicies",
            Kind::ClusterNetworkPolicy => {
                "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies"
            }
            Kind::AdminNetworkPolicy => {
                "/apis/policy.networking.k8s.io/v1alpha1/adminnetworkpolicies"
            }
            Kind::BaselineAdminNetworkPolicy => {
                "/apis/policy.networking.k8s.io/v1alpha1/baselineadminnetworkpolicies"
            }
        };
        let selector = self.selector.iter().map(|(name, value)| (*name, &**value));
        let given = query.iter().copied().filter(|(_, value)| !value.is_empty());
        let uri = form_urlencoded::Serializer::for_suffix(format!("{path}?"), path.len() + 1)
            .extend_pairs(given.chain(selector))
            .finish();
        let body = via.send(Request::get(uri), Vec::new()).await?;
        self.metrics.api_server_heard();
        Ok(body)
    }

    async fn send(&self, update: Update) {
        // The channel closes only when the agent is exiting.
        let _ = self.updates.send(update).await;
    }
}

/// Older clusters have no ServiceCIDRs, and older roles do not grant them. But a server that
/// forbids Services too has said nothing about either.
async fn lacks_ranges(code: Option<u16>, via: &Connection) -> bool {
    let services = Request::get("/api/v1/services?limit=1");
    code == Some(404)
        || code == Some(403)
            && matches!(
                timeout(PAGE_TIMEOUT, via.send(services, Vec::new())).await,
                Ok(Ok(_))
            )
}
