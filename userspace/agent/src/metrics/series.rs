//! The name, labels and buckets of every metric that the agent records as it runs.

use fairlead_model::address::Family;
use prometheus::core::{MetricVec, MetricVecBuilder};
use prometheus::{Gauge, GaugeVec, Histogram, HistogramVec, IntCounter, IntCounterVec};

use super::registry::Registry;

/// One series for each IP family, indexed by [`Family`].
pub type PerFamily<M> = [M; 2];

/// Changes to Services, or to EndpointSlices.
pub struct Changes {
    pub pending: Gauge,
    pub total: IntCounter,
}

/// The metrics that kube-proxy has too, under its names.
pub struct KubeProxy {
    pub sync: PerFamily<Histogram>,
    pub full_sync: PerFamily<Histogram>,
    pub partial_sync: PerFamily<Histogram>,
    pub flow_sweep: PerFamily<Histogram>,
    pub programming: PerFamily<Histogram>,
    pub last_sync: PerFamily<Gauge>,
    pub last_queued: PerFamily<Gauge>,
    pub sync_failures: PerFamily<IntCounter>,
    pub services: Changes,
    pub endpoints: Changes,
    pub no_local_endpoints: GaugeVec,
    pub healthz: IntCounterVec,
    pub livez: IntCounterVec,
}

pub struct Fairlead {
    pub sync_failures: IntCounter,
    pub flows_reclaimed: IntCounter,
    pub repairs: IntCounter,
    pub services_failed: Gauge,
    pub policies_invalid: Gauge,
    pub policy_pods_failed: Gauge,
    pub manifest_errors: Gauge,
    pub probes_sent: IntCounter,
    pub namespace_drops: IntCounterVec,
    pub cni_requests: HistogramVec,
}

impl KubeProxy {
    pub fn new(registry: &Registry) -> Self {
        let durations = |name, buckets, help| {
            let name = format!("kubeproxy_{name}_duration_seconds");
            per_family(registry.histograms(&name, &["ip_family"], buckets, help))
        };
        let latency = |name, help| durations(name, latency_buckets(), help);
        let rules = |name: &str| format!("kubeproxy_sync_proxy_rules_{name}");
        let time = |name, help| per_family(registry.gauges(&rules(name), &["ip_family"], help));
        let changes = |of| Changes {
            pending: registry.gauge(
                &rules(&format!("{of}_changes_pending")),
                "Changes that wait for a sync.",
            ),
            total: registry.counter(&rules(&format!("{of}_changes_total")), "Changes seen."),
        };
        let responses = |name| registry.counters(name, &["code"], "Responses, by HTTP status.");
        Self {
            sync: latency("sync_proxy_rules", "Duration of a sync."),
            full_sync: latency("sync_full_proxy_rules", "Duration of a full sync."),
            partial_sync: latency("sync_partial_proxy_rules", "Duration of a partial sync."),
            flow_sweep: latency(
                "conntrack_reconciler_sync",
                "Duration of a flow table sweep.",
            ),
            programming: durations(
                "network_programming",
                programming_buckets(),
                "Time from a change to a pod or Service until it is in the kernel.",
            ),
            last_sync: time("last_timestamp_seconds", "When the last sync succeeded."),
            last_queued: time(
                "last_queued_timestamp_seconds",
                "When a sync was last queued.",
            ),
            sync_failures: per_family(registry.counters(
                &rules("nftables_sync_failures_total"),
                &["ip_family"],
                "Syncs that failed, under the name that alerts for kube-proxy use.",
            )),
            services: changes("service"),
            endpoints: changes("endpoint"),
            no_local_endpoints: registry.gauges(
                &rules("no_local_endpoints_total"),
                &["ip_family", "traffic_policy"],
                "Service ports with a Local traffic policy whose endpoints are all on other nodes.",
            ),
            healthz: responses("kubeproxy_proxy_healthz_total"),
            livez: responses("kubeproxy_proxy_livez_total"),
        }
    }
}

impl Fairlead {
    pub fn new(registry: &Registry) -> Self {
        let build = registry.gauges("fairlead_build_info", &["version"], "The agent's version.");
        (build.with_label_values(&[env!("CARGO_PKG_VERSION")])).set(1.0);
        Self {
            sync_failures: registry.counter("fairlead_sync_failures_total", "Syncs that failed."),
            flows_reclaimed: registry.counter(
                "fairlead_flows_reclaimed_total",
                "Idle flows that the agent removed.",
            ),
            repairs: registry.counter(
                "fairlead_repairs_total",
                "Kernel entries that a resync repaired.",
            ),
            services_failed: registry.gauge(
                "fairlead_services_failed",
                "Services that could not be written to the kernel.",
            ),
            policies_invalid: registry.gauge(
                "fairlead_policies_invalid",
                "Policies with a part that is unreadable or unsupported, and fails closed.",
            ),
            policy_pods_failed: registry.gauge(
                "fairlead_policy_pods_failed",
                "Pods whose rules could not be written to the kernel, and fail closed.",
            ),
            manifest_errors: registry.gauge(
                "fairlead_manifest_errors",
                "Files and documents that cannot be read.",
            ),
            probes_sent: registry.counter("fairlead_probes_sent_total", "Probes sent to peers."),
            namespace_drops: registry.counters(
                "fairlead_namespace_drops_total",
                &["namespace", "reason"],
                "Packets dropped or rejected, by the namespace of the pod or Service concerned.",
            ),
            cni_requests: registry.histograms(
                "fairlead_cni_request_duration_seconds",
                &["command", "result"],
                latency_buckets(),
                "Duration of a CNI request.",
            ),
        }
    }
}

fn per_family<T: MetricVecBuilder>(metric: MetricVec<T>) -> PerFamily<T::M> {
    Family::ALL.map(|family| metric.with_label_values(&[family.label()]))
}

/// From 1 ms, doubling to 16.384 s.
fn latency_buckets() -> Vec<f64> {
    (0..15).map(|step| f64::from(1 << step) / 1000.0).collect()
}

fn programming_buckets() -> Vec<f64> {
    let seconds = (1..60)
        .chain((60..120).step_by(5))
        .chain((120..=300).step_by(30));
    Vec::from_iter([0.25, 0.5].into_iter().chain(seconds.map(f64::from)))
}
