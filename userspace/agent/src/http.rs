//! The HTTP endpoints that surround kube-proxy.

mod diagnostics;
mod health_checks;
mod probes;
mod server;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Full;
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use serde::Serialize;

pub use health_checks::{HealthCheck, HealthChecks};
use server::Connections;

use crate::surface::Observer;

type Request = hyper::Request<hyper::body::Incoming>;
type Response = hyper::Response<Full<Bytes>>;

/// How long to wait before trying a taken port again.
const BIND_RETRY: Duration = Duration::from_secs(5);

/// Starts the health and metrics servers on the current runtime.
pub(crate) fn start(observer: &Arc<Observer>) -> Result<()> {
    let options = &observer.options;
    if let Some(address) = options.healthz_bind_address {
        spawn(observer, "--healthz-bind-address", address, probes::answer)?;
    }
    if let Some(address) = options.metrics_bind_address {
        spawn(
            observer,
            "--metrics-bind-address",
            address,
            diagnostics::answer,
        )?;
    }
    Ok(())
}

fn spawn<F: Future<Output = Response> + Send + 'static>(
    observer: &Arc<Observer>,
    flag: &'static str,
    address: SocketAddr,
    answer: fn(Arc<Observer>, Request) -> F,
) -> Result<()> {
    let bind = move || {
        server::listen_on_both_families(address).with_context(|| {
            format!(
                "cannot listen on {address} (stop what does, such as kube-proxy, or change {flag})"
            )
        })
    };
    let mut bound = match bind() {
        Err(error) if observer.options.bind_address_hard_fail => return Err(error),
        bound => bound,
    };
    if let Err(error) = &bound {
        tracing::warn!("{error:#}; retrying every {} s", BIND_RETRY.as_secs());
        observer
            .health
            .set_problem(flag, Some(format!("{error:#}")));
    }
    let observer = observer.clone();
    tokio::spawn(async move {
        let listener = loop {
            if let Ok(listener) = bound {
                break listener;
            }
            tokio::time::sleep(BIND_RETRY).await;
            bound = bind().inspect(|_| tracing::info!("now listening on {address}"));
        };
        observer.health.set_problem(flag, None);
        let answer = move |request| answer(observer.clone(), request);
        server::serve(listener, Connections::new(64), answer).await;
    });
    Ok(())
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    respond(status, "text/plain; charset=utf-8", body)
}

fn not_found() -> Response {
    text(StatusCode::NOT_FOUND, "404 page not found\n")
}

/// 200 or 503, with a JSON body either way.
fn json(good: bool, body: &impl Serialize) -> Response {
    let status = if good {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    respond(
        status,
        "application/json",
        serde_json::to_vec(body).unwrap_or_default(),
    )
}
