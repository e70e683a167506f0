//! The agent's Prometheus metrics. Every label set is bounded.

mod datapath;
pub(crate) mod load_balancers;
mod process;
mod registry;
mod series;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_abi::DropReason;
use fairlead_api::{DatapathStatus, ObjectCounts};
use fairlead_core::change::{Report, SyncKind};
use fairlead_model::address::Family;
use fairlead_model::probing::Fault;
use jiff::Timestamp;
use parking_lot::Mutex;

use registry::Registry;
use series::{Fairlead, KubeProxy};

/// At most this many faults of other nodes get a series of their own.
const MAX_PEER_FAULT_SERIES: usize = 100;
/// The drops of more namespaces are counted under the empty one.
const MAX_NAMESPACES: usize = 256;

/// A cheap handle on the agent's metrics. One sync serves both IP families, so it is recorded
/// under each.
#[derive(Clone)]
pub struct Metrics(Arc<Inner>);

struct Inner {
    started: Timestamp,
    registry: Registry,
    kube_proxy: KubeProxy,
    fairlead: Fairlead,
    state: Mutex<State>,
}

/// Values that become series only at a scrape.
#[derive(Default)]
struct State {
    objects: ObjectCounts,
    api_server_heard: Option<Instant>,
    peer_faults: Vec<Fault>,
    pings: u64,
    namespaces_with_drops: HashSet<String>,
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::default();
        let metrics = Self(Arc::new(Inner {
            started: Timestamp::now(),
            kube_proxy: KubeProxy::new(&registry),
            fairlead: Fairlead::new(&registry),
            registry,
            state: Mutex::default(),
        }));
        for family in Family::ALL {
            metrics.set_no_local_endpoints(family, 0, 0);
        }
        metrics
    }
}

impl Metrics {
    /// Records what one of the core's reports says of metrics.
    pub fn record(&self, report: &Report) {
        let (kube_proxy, fairlead) = (&self.0.kube_proxy, &self.0.fairlead);
        match *report {
            Report::Queued {
                services,
                slices,
                totals,
            } => {
                for (changes, count) in [
                    (&kube_proxy.services, services),
                    (&kube_proxy.endpoints, slices),
                ] {
                    changes.pending.add(count as f64);
                    changes.total.inc_by(count);
                }
                set_to_now(&kube_proxy.last_queued);
                self.0.state.lock().objects = totals;
            }
            Report::Synced(kind, took) => self.synced(kind, took),
            Report::SyncFailed => {
                fairlead.sync_failures.inc();
                kube_proxy.sync_failures.iter().for_each(|it| it.inc());
            }
            // A change from before the agent started says nothing of its speed.
            Report::Programmed(family, triggered) if triggered >= self.0.started => {
                let took = Timestamp::now().duration_since(triggered).as_secs_f64();
                // The control plane's clock may be ahead of ours.
                kube_proxy.programming[family as usize].observe(took.max(0.0));
            }
            Report::Repaired(count) => fairlead.repairs.inc_by(count),
            Report::ServicesFailed(count) => fairlead.services_failed.set(count as f64),
            Report::NoLocalEndpoints {
                family,
                internal,
                external,
            } => self.set_no_local_endpoints(family, internal, external),
            Report::PolicyFailures { policies, pods } => {
                fairlead.policies_invalid.set(policies as f64);
                fairlead.policy_pods_failed.set(pods as f64);
            }
            _ => {}
        }
    }

    fn synced(&self, kind: SyncKind, took: Duration) {
        let series = &self.0.kube_proxy;
        let of_kind = match kind {
            SyncKind::Full => &series.full_sync,
            SyncKind::Partial => &series.partial_sync,
        };
        for histogram in series.sync.iter().chain(of_kind) {
            histogram.observe(took.as_secs_f64());
        }
        set_to_now(&series.last_sync);
        series.services.pending.set(0.0);
        series.endpoints.pending.set(0.0);
    }

    /// How many Service ports have a Local policy, endpoints, and none on this node.
    fn set_no_local_endpoints(&self, family: Family, internal: u64, external: u64) {
        let ports = &self.0.kube_proxy.no_local_endpoints;
        for (policy, count) in [("internal", internal), ("external", external)] {
            (ports.with_label_values(&[family.label(), policy])).set(count as f64);
        }
    }

    /// A sweep of the flow tables reclaimed this many idle flows.
    pub fn flows_swept(&self, reclaimed: u64, took: Duration) {
        self.0.fairlead.flows_reclaimed.inc_by(reclaimed);
        for histogram in &self.0.kube_proxy.flow_sweep {
            histogram.observe(took.as_secs_f64());
        }
    }

    pub fn dropped(&self, namespace: &str, reason: DropReason, packets: u32) {
        let known = &mut self.0.state.lock().namespaces_with_drops;
        if known.len() < MAX_NAMESPACES {
            known.insert(namespace.into());
        }
        let namespace = if known.contains(namespace) {
            namespace
        } else {
            ""
        };
        let drops = &self.0.fairlead.namespace_drops;
        (drops.with_label_values(&[namespace, reason.label()])).inc_by(packets.into());
    }

    pub fn probes_sent(&self, count: u64) {
        self.0.fairlead.probes_sent.inc_by(count);
    }

    /// What probes find wrong with the paths to other nodes.
    pub fn set_peer_faults(&self, faults: &[Fault]) {
        self.0.state.lock().peer_faults = faults.to_vec();
    }

    /// The API server sent something, if only a bookmark.
    pub fn api_server_heard(&self) {
        self.0.state.lock().api_server_heard = Some(Instant::now());
    }

    /// How many files and documents of `--manifests` cannot be read at present.
    pub fn set_manifest_errors(&self, count: u64) {
        self.0.fairlead.manifest_errors.set(count as f64);
    }

    pub fn cni_request(&self, command: &'static str, succeeded: bool, took: Duration) {
        let result = if succeeded { "success" } else { "error" };
        let requests = &self.0.fairlead.cni_requests;
        (requests.with_label_values(&[command, result])).observe(took.as_secs_f64());
    }

    pub(crate) fn healthz_answered(&self, code: u16) {
        let responses = &self.0.kube_proxy.healthz;
        responses.with_label_values(&[code.to_string()]).inc();
    }

    pub(crate) fn livez_answered(&self, code: u16) {
        let responses = &self.0.kube_proxy.livez;
        responses.with_label_values(&[code.to_string()]).inc();
    }

    pub(crate) fn pinged(&self) {
        self.0.state.lock().pings += 1;
    }

    pub(crate) fn started(&self) -> Timestamp {
        self.0.started
    }

    pub(crate) fn objects(&self) -> ObjectCounts {
        self.0.state.lock().objects
    }

    pub(crate) fn since_api_server_heard(&self) -> Option<Duration> {
        self.0
            .state
            .lock()
            .api_server_heard
            .map(|heard| heard.elapsed())
    }

    /// The page `/metrics`.
    pub(crate) fn render(&self, ready: bool, datapath: &DatapathStatus) -> String {
        let scrape = self.scrape();
        let help = "1 once the first full state is in the kernel.";
        scrape.gauge("fairlead_ready", help).set(ready.into());
        self.0.state.lock().collect(&scrape);
        datapath::collect(&scrape, datapath);
        process::collect(&scrape);
        let mut page = self.0.registry.encode() + &scrape.encode();
        // The encoder omits a metric without series, and one of the chart's alerts queries this.
        const PEER_FAULT: &str = "# TYPE fairlead_peer_fault gauge\n";
        if !page.contains(PEER_FAULT) {
            page += PEER_FAULT;
        }
        page
    }

    /// The page `/metrics/slis`.
    pub(crate) fn render_slis(&self) -> String {
        let (scrape, pings) = (self.scrape(), self.0.state.lock().pings);
        if pings > 0 {
            let (labels, values) = (["name", "type", "status"], ["ping", "healthz", "success"]);
            let last = scrape.gauges("kubernetes_healthcheck", &labels[..2], "The last result.");
            last.with_label_values(&values[..2]).set(1.0);
            let all = scrape.counters("kubernetes_healthchecks_total", &labels, "All results.");
            all.with_label_values(&values).inc_by(pings);
        }
        scrape.encode()
    }

    /// A registry for one scrape, with the series that both pages have.
    fn scrape(&self) -> Registry {
        let registry = Registry::default();
        let started = registry.gauge("process_start_time_seconds", "Start time, in Unix time.");
        started.set(unix_time(self.0.started));
        registry
    }
}

impl State {
    fn collect(&self, scrape: &Registry) {
        let objects = scrape.gauges("fairlead_objects", &["kind"], "Objects known to the agent.");
        for (kind, count) in [
            ("EndpointSlice", self.objects.endpoint_slices),
            ("Node", self.objects.nodes),
            ("Service", self.objects.services),
        ] {
            objects.with_label_values(&[kind]).set(count as f64);
        }
        if let Some(heard) = self.api_server_heard {
            let help = "Time since the API server last sent anything.";
            let silence = scrape.gauge("fairlead_api_server_silence_seconds", help);
            silence.set(heard.elapsed().as_secs_f64());
        }
        let total = scrape.gauge(
            "fairlead_peer_faults",
            "Faults on the paths to other nodes.",
        );
        total.set(self.peer_faults.len() as f64);
        let help = "1 for each of the first 100 faults.";
        let each = scrape.gauges("fairlead_peer_fault", &["cause", "peer"], help);
        for fault in self.peer_faults.iter().take(MAX_PEER_FAULT_SERIES) {
            (each.with_label_values(&[fault.cause.label(), &fault.node])).set(1.0);
        }
    }
}

fn set_to_now(gauges: &[prometheus::Gauge]) {
    gauges
        .iter()
        .for_each(|it| it.set(unix_time(Timestamp::now())));
}

fn unix_time(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_cumulative_and_labels_escaped() {
        let registry = Registry::default();
        let histogram = registry.histograms("h", &[], vec![0.5, 1.0], "Help.");
        for seconds in [0.5, 0.75, 2.0] {
            histogram.with_label_values::<&str>(&[]).observe(seconds);
        }
        let gauge = registry.gauges("i", &["b", "a"], "Help.");
        gauge.with_label_values(&["c", "\"\n\\"]).set(1.0);
        let expected = r#"# HELP h Help.
# TYPE h histogram
h_bucket{le="0.5"} 1
h_bucket{le="1"} 2
h_bucket{le="+Inf"} 3
h_sum 3.25
h_count 3
# HELP i Help.
# TYPE i gauge
i{a="\"\n\\",b="c"} 1
"#;
        assert_eq!(registry.encode(), expected);
    }

    #[test]
    fn cpu_time_has_fractions_of_a_second() {
        let seconds = || {
            let page = Metrics::default().render(true, &DatapathStatus::default());
            let mut lines = page.lines();
            let value = lines.find_map(|line| line.strip_prefix("process_cpu_seconds_total "));
            value.unwrap().parse::<f64>().unwrap()
        };
        assert!(seconds() < seconds());
    }
}
