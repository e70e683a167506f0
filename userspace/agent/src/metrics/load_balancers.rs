//! The metrics of load balancers on bare metal. Their labels come from the flags.

use fairlead_api::{BgpState, LoadBalancerStatus};

use super::registry::Registry;

/// The series without labels are always there, for the chart's alerts.
pub fn render(status: &LoadBalancerStatus, node: &str) -> String {
    let scrape = Registry::default();
    let is_up = |state| state == BgpState::Established;
    for (name, value, help) in [
        (
            "fairlead_load_balancer_leader",
            usize::from(status.leader.as_deref() == Some(node)),
            "1 on the node that the Lease names.",
        ),
        (
            "fairlead_load_balancer_services_pending",
            status.pending as usize,
            "LoadBalancer Services of our class without an address.",
        ),
        (
            "fairlead_load_balancer_pools_full",
            status.pools.iter().filter(|it| it.free == 0).count(),
            "Pools with no free address, counted once for each family.",
        ),
        (
            "fairlead_l2_addresses",
            status.l2.len(),
            "Addresses for which this node answers ARP and neighbour discovery.",
        ),
        (
            "fairlead_bgp_sessions_down",
            status.sessions.iter().filter(|it| !is_up(it.state)).count(),
            "This node's BGP sessions that are not established.",
        ),
    ] {
        scrape.gauge(name, help).set(value as f64);
    }
    let addresses = scrape.gauges(
        "fairlead_load_balancer_pool_addresses",
        &["pool", "ip_family", "state"],
        "A pool's addresses, used and free.",
    );
    for pool in &status.pools {
        for (state, count) in [("used", pool.used), ("free", pool.free)] {
            (addresses.with_label_values(&[&*pool.name, &pool.family, state])).set(count as f64);
        }
    }
    let up = scrape.gauges(
        "fairlead_bgp_session_up",
        &["peer"],
        "1 while it is established.",
    );
    let routes = scrape.gauges(
        "fairlead_bgp_routes",
        &["peer"],
        "Routes announced to a peer.",
    );
    for session in &status.sessions {
        let peer = [session.peer.to_string()];
        up.with_label_values(&peer).set(is_up(session.state).into());
        routes.with_label_values(&peer).set(session.routes as f64);
    }
    scrape.encode()
}
