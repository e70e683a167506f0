//! How requests fail, and saying so once rather than on every try.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use fairlead_model::objects::Kind;
use hyper::Uri;
use serde::Deserialize;

use crate::health::Health;

/// The API's account of an error.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub code: u16,
    pub message: String,
}

#[derive(Debug)]
pub enum Failure {
    /// No answer came, or only part of one, or nonsense.
    Broken(String),
    Refused {
        code: u16,
        message: String,
        retry_after: Option<Duration>,
    },
}

impl Failure {
    /// Keeps the root cause, as the layers above it say nothing.
    pub fn broken(error: impl Error + 'static) -> Self {
        let mut cause: &dyn Error = &error;
        while let Some(deeper) = cause.source() {
            cause = deeper;
        }
        if cause.is::<tokio::time::error::Elapsed>() {
            return Self::timed_out(cause);
        }
        Self::Broken(cause.to_string())
    }

    pub fn timed_out<E>(_: E) -> Self {
        Self::Broken("no answer in time".into())
    }

    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Broken(_) => None,
            Self::Refused { code, .. } => Some(*code),
        }
    }

    /// Whether another address, or fresh credentials, might do better.
    pub fn calls_for_new_connection(&self) -> bool {
        matches!(self.code(), None | Some(401 | 429 | 500..))
    }

    pub fn explain(&self, url: &Uri) -> String {
        let (code, message) = match self {
            Self::Refused { code, message, .. } => (code, message),
            Self::Broken(cause) => {
                return format!(
                    "cannot reach the API server at {url}: {cause}. Check that it is running and \
                     that --api-server or the kubeconfig gives its own address, since nothing \
                     serves the kubernetes ClusterIP before Fairlead runs"
                );
            }
        };
        let remedy = match code {
            401 => "Check the agent's token or client certificate",
            403 => {
                "Allow the agent to list and watch services, endpointslices, nodes and \
                 servicecidrs, and to create events; in full mode also to get, list and watch \
                 pods, namespaces, networkpolicies and all of policy.networking.k8s.io"
            }
            429 => "It is overloaded or starting; if this lasts, check its flow control settings",
            _ => "Check its health and its log",
        };
        format!("the API server at {url} answers {code} {message:.300?}. {remedy}")
    }
}

/// The failures of all watchers, so that one outage is one message.
pub struct Outage {
    health: Health,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    failing: BTreeMap<Kind, String>,
    logged: BTreeSet<Option<u16>>,
}

impl Outage {
    const TOPIC: &str = "api-server";

    pub fn new(health: Health) -> Self {
        let state = Mutex::default();
        Self { health, state }
    }

    pub fn failing(&self, kind: Kind, failure: &Failure, url: &Uri) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let message = failure.explain(url);
        if state.logged.insert(failure.code()) {
            tracing::error!("{message}. Fairlead keeps trying, and leaves the data path as it is");
        }
        self.health.set_problem(Self::TOPIC, Some(message.clone()));
        state.failing.insert(kind, message);
    }

    pub fn working(&self, kind: Kind, url: &Uri) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.failing.remove(&kind).is_none() {
            return;
        }
        let remaining = state.failing.values().next().cloned();
        if remaining.is_none() {
            state.logged.clear();
            tracing::info!("following the API server at {url} again");
        }
        self.health.set_problem(Self::TOPIC, remaining);
    }
}
