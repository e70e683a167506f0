//! The `process_*` metrics that kube-proxy's dashboards use.

use std::fs;

use nix::sys::resource::{Resource, getrlimit};
use nix::time::{ClockId, clock_gettime};

use super::exposition::Page;

pub fn render(page: &mut Page) {
    if let Ok(time) = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID) {
        page.counter(
            "process_cpu_seconds_total",
            "User and system CPU time spent.",
        )
        .sample(&[], std::time::Duration::from(time).as_secs_f64());
    }
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    for (field, name, help) in [
        (
            "VmRSS:",
            "process_resident_memory_bytes",
            "Resident memory.",
        ),
        ("VmSize:", "process_virtual_memory_bytes", "Virtual memory."),
    ] {
        let text = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
        if let Some(kibibytes) = text.and_then(|text| text.trim().parse::<u64>().ok()) {
            page.gauge(name, help).sample(&[], kibibytes * 1024);
        }
    }
    if let Ok(open) = fs::read_dir("/proc/self/fd") {
        page.gauge("process_open_fds", "Open file descriptors.")
            .sample(&[], open.count());
    }
    if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) {
        page.gauge("process_max_fds", "The limit on open file descriptors.")
            .sample(&[], limit);
    }
}
