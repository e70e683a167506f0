//! Which IP families get a whole flow table. Its memory is taken at once, and before the agent has
//! seen any object, so the choice rests on the node's addresses and the flags.

use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use fairlead_abi::Settings;
use fairlead_kernel::Maps;
use fairlead_kernel::netlink::Netlink;
use fairlead_model::address::Family;

use crate::options::Options;

const PERIOD: Duration = Duration::from_secs(1);

pub fn unused(options: &Options) -> Result<Vec<Family>> {
    let held = Netlink::open()?.addresses()?.into_iter().map(|it| it.ip());
    let ranges = (options.cluster_cidrs.iter()).chain(&options.service_cidrs);
    let settings = Maps::pinned_settings(&options.bpffs).ok().flatten();
    let used = Vec::from_iter(
        (held
            .filter(is_routable)
            .chain(ranges.map(|range| range.addr())))
        .chain(settings.iter().flat_map(addresses))
        .map(Family::of),
    );
    Ok(Vec::from_iter(
        Family::ALL.into_iter().filter(|it| !used.contains(it)),
    ))
}

fn is_routable(ip: &IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    }
}

fn addresses(Settings { node, gateway, .. }: &Settings) -> impl Iterator<Item = IpAddr> + use<> {
    let all = [node.v4.ip(), node.v6.ip(), gateway.v4.ip(), gateway.v6.ip()];
    all.into_iter().filter(|ip| !ip.is_unspecified())
}

/// If the node comes to use one of these families, the agent runs itself again, which resizes that
/// table. It returns only if it cannot.
pub async fn restart_when_used(unused: &[Family], maps: &Maps) -> anyhow::Error {
    if unused.is_empty() {
        return std::future::pending().await;
    }
    let family = loop {
        tokio::time::sleep(PERIOD).await;
        let settings = maps.settings.get(&0).ok().flatten();
        let mut used = settings.iter().flat_map(addresses).map(Family::of);
        if let Some(family) = used.find(|it| unused.contains(it)) {
            break family.label();
        }
    };
    tracing::info!("the node now uses {family}: restarting, to enlarge that flow table");
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    let error = Command::new("/proc/self/exe")
        .arg0(name)
        .args(arguments)
        .exec();
    anyhow::anyhow!("exiting, to be started again with a flow table for {family}: {error}")
}
