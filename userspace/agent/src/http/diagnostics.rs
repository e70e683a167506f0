//! The pages on the metrics address.

use std::sync::Arc;

use fairlead_kernel::Counting;
use http_body_util::{BodyExt, Limited};
use hyper::{Method, StatusCode};

use super::message::{Request, Response, json, not_found, respond, text};
use crate::observer::Observer;
use crate::{config, logging};

const EXPOSITION: &str = "text/plain; version=0.0.4; charset=utf-8";
const UNSTABLE: &str = "Warning: This endpoint is not meant to be machine parseable, has no \
    formatting compatibility guarantees and is for debugging purposes only.";

pub async fn handle(observer: Arc<Observer>, request: Request) -> Response {
    let ok = StatusCode::OK;
    match request.uri().path() {
        "/metrics" => {
            let datapath = observer.datapath(Counting::Recent).await;
            let page = observer
                .metrics
                .render(observer.health.report().ready, &datapath);
            let node = &observer.options.node_name;
            let status = observer.load_balancers.status(node);
            let page = page + &crate::metrics::load_balancers::render(&status, node);
            respond(ok, EXPOSITION, page)
        }
        "/metrics/slis" => respond(ok, EXPOSITION, observer.metrics.render_slis()),
        "/healthz" | "/healthz/ping" => {
            observer.metrics.pinged();
            text(ok, "ok")
        }
        "/proxyMode" => text(ok, config::PROXY_MODE),
        "/configz" => json(true, &config::configz(&observer.options)),
        "/flagz" => text(ok, flagz(&observer)),
        "/statusz" => text(ok, statusz(&observer)),
        "/debug/flags/v" if observer.options.profiling => set_verbosity(request).await,
        _ => not_found(),
    }
}

fn flagz(observer: &Observer) -> String {
    let flags = observer.options.flags.iter();
    let lines = flags.map(|(name, value)| format!("{name}={}\n", fairlead_api::printable(value)));
    format!(
        "\nfairlead flagz\n{UNSTABLE}\n\n{}",
        lines.collect::<String>()
    )
}

fn statusz(observer: &Observer) -> String {
    let up = observer.started.elapsed().as_secs();
    format!(
        "\nfairlead statusz\n{UNSTABLE}\n\n\
         Started: {}\n\
         Up: {} hr {:02} min {:02} sec\n\
         Binary version: {}\n\
         Paths: /configz /flagz /healthz /metrics /metrics/slis /proxyMode\n",
        observer
            .metrics
            .started()
            .strftime("%a %b %e %H:%M:%S UTC %Y"),
        up / 3600,
        up / 60 % 60,
        up % 60,
        env!("CARGO_PKG_VERSION"),
    )
}

async fn set_verbosity(request: Request) -> Response {
    if request.method() != Method::PUT {
        return text(StatusCode::NOT_ACCEPTABLE, "unsupported http method\n");
    }
    let body = Limited::new(request.into_body(), 64)
        .collect()
        .await
        .map(|body| body.to_bytes());
    match body
        .ok()
        .and_then(|body| str::from_utf8(&body).ok()?.trim().parse().ok())
    {
        Some(verbosity) => {
            logging::set_verbosity(verbosity);
            let done = format!("successfully set klog.logging.verbosity to {verbosity}\n");
            text(StatusCode::OK, done)
        }
        None => text(
            StatusCode::BAD_REQUEST,
            "the body must be a number from 0 to 255\n",
        ),
    }
}
