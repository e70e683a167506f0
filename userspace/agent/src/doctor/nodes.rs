//! Whether other nodes' pods can be reached, and what probing would change before an upgrade.

use anyhow::Result;
use fairlead_api::Status;
use fairlead_kernel::netlink::Netlink;
use fairlead_kernel::network::probes::unanswered_pings;
use fairlead_model::address::gateway_of;
use fairlead_model::network::{HOST_DEVICE, Route, TUNNEL_DEVICE, WIREGUARD_DEVICE};
use fairlead_model::probing::PROBLEM_PREFIX;
use ipnet::IpNet;

use super::finding::{Outcome, ok, warning};

/// For each family. Two tries a second stay within the agent's limit of 100 probes.
const MAX_PINGS: usize = 25;
/// The last release whose agent sent no probes.
const WITHOUT_PROBES: &str = "0.1.";

struct PeerRoute {
    range: IpNet,
    by_tunnel: bool,
}

pub fn check(status: Option<&Status>, is_proxy: bool) -> Result<Outcome> {
    if is_proxy {
        return Ok(ok("not probed in proxy mode"));
    }
    let mut netlink = Netlink::open()?;
    let tunnel = netlink.link(TUNNEL_DEVICE)?.map(|link| link.index);
    let routes = netlink.routes()?.node.into_iter();
    let wireguard = netlink.link(WIREGUARD_DEVICE)?.map(|link| link.index);
    let is_encrypted = |route: &Route| wireguard.is_some() && route.device == wireguard;
    let routes = (routes.filter(|(_, route)| route.gateway.is_some() || is_encrypted(route))).map(
        |(range, route)| {
            let by_tunnel = route.device == tunnel || is_encrypted(&route);
            PeerRoute { range, by_tunnel }
        },
    );
    let mut routes = Vec::from_iter(routes);
    routes.sort_by_key(|route| (route.by_tunnel, route.range));
    let direct = routes.iter().filter(|route| !route.by_tunnel).count();
    let summary = format!(
        "pod ranges of other nodes: {direct} direct, {} through the tunnel",
        routes.len() - direct
    );
    let Some(status) = status.filter(|it| !it.version.starts_with(WITHOUT_PROBES)) else {
        return predict(&mut netlink, &routes, &summary, tunnel.is_some());
    };
    let problems = status.problems.iter();
    let problems = Vec::from_iter(problems.filter_map(|it| it.strip_prefix(PROBLEM_PREFIX)));
    Ok(match problems.is_empty() {
        true => ok(format!("{summary}, and probes find no fault")),
        false => warning(
            problems.join("; "),
            "run `fairlead doctor` on those nodes too: if they report others, the fault is theirs",
        ),
    })
}

/// No agent probes, so this pings some of the ranges by their routes.
fn predict(
    netlink: &mut Netlink,
    routes: &[PeerRoute],
    summary: &str,
    has_tunnel: bool,
) -> Result<Outcome> {
    let Some(device) = netlink.link(HOST_DEVICE)?.filter(|_| !routes.is_empty()) else {
        return Ok(ok("no routes to other nodes' pods yet"));
    };
    let (mut pinged, mut moved, mut reported) = (0, Vec::new(), Vec::new());
    let addresses = netlink.addresses()?.into_iter();
    for own in addresses.filter(|it| it.device == device.index && it.usable) {
        let of_family = |route: &&PeerRoute| route.range.addr().is_ipv4() == own.ip().is_ipv4();
        let sample = Vec::from_iter(routes.iter().filter(of_family).take(MAX_PINGS));
        let gateways = sample.iter().map(|route| gateway_of(route.range));
        let silent = unanswered_pings(own.ip(), gateways, device.mtu)?;
        pinged += sample.len();
        for route in (sample.iter()).filter(|route| silent.contains(&gateway_of(route.range))) {
            match has_tunnel && !route.by_tunnel {
                true => moved.push(route.range.to_string()),
                false => reported.push(route.range.to_string()),
            }
        }
    }
    let outcomes = [
        (moved, "would move to the tunnel if only that answers"),
        (reported, "would be reported if probes get no answer either"),
    ];
    let outcomes = (outcomes.iter().filter(|(ranges, _)| !ranges.is_empty()))
        .map(|(ranges, outcome)| format!("{} {outcome}", ranges.join(", ")));
    let outcomes = Vec::from_iter(outcomes).join("; ");
    Ok(match outcomes.is_empty() {
        true => ok(format!(
            "{summary}. All {pinged} that were pinged answer, so probes would change none of them"
        )),
        false => warning(
            format!("{summary}. Some do not answer a ping of full size: {outcomes}"),
            "open the tunnel's UDP port between the nodes, and check the network's MTU",
        ),
    })
}
