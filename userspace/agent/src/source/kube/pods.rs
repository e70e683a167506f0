//! Asks the API server about one pod.

use std::sync::Arc;
use std::time::Duration;

use fairlead_model::objects::{ObjectKey, Pod};
use form_urlencoded::byte_serialize;
use hyper::Request;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::api::Api;
use super::failure::Failure;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct PodReader {
    api: Arc<Api>,
    runtime: Handle,
}

impl PodReader {
    pub(super) fn new(api: Arc<Api>) -> Self {
        Self {
            api,
            runtime: Handle::current(),
        }
    }

    /// Blocks. None if the API server says that there is no such pod.
    pub fn get(&self, key: &ObjectKey) -> Result<Option<Pod>, String> {
        let escape = |text: &str| String::from_iter(byte_serialize(text.as_bytes()));
        let (namespace, name) = (escape(&key.namespace), escape(&key.name));
        let request = Request::get(format!("/api/v1/namespaces/{namespace}/pods/{name}"));
        self.runtime.block_on(async {
            let via = self.api.connection().await;
            let fetch = async {
                let body = via.send(request, Vec::new()).await?;
                let bytes = body.collect_bytes().await.map_err(Failure::broken)?;
                serde_json::from_slice(&bytes).map_err(Failure::broken)
            };
            match timeout(PATIENCE, fetch)
                .await
                .map_err(Failure::timed_out)
                .flatten()
            {
                Ok(pod) => Ok(Some(pod)),
                Err(Failure::Refused { code: 404, .. }) => Ok(None),
                Err(failure) => Err(failure.explain(&via.url)),
            }
        })
    }
}
