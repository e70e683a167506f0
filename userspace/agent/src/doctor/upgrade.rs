//! Predicts the effect of this release's new defaults on a node that runs an earlier one.

mod changes;
mod objects;
mod old_agent;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::Result;
use fairlead_api::Status;
use fairlead_kernel::Maps;
use serde_json::Value;

use super::finding::{Outcome, ok, warning};
use super::target::Target;
use crate::source::kube;
use changes::{Change, Changes};

const MAX_NAMES: usize = 10;

pub fn changed_defaults(
    target: &Target,
    status: Option<&Status>,
    is_proxy: bool,
) -> Result<Outcome> {
    let Changes(mut changes) = match status {
        Some(status) if !status.version.starts_with("0.1.") => {
            return Ok(ok(format!(
                "version {} has today's defaults",
                status.version
            )));
        }
        Some(status) if status.ready => old_agent::changes(target)?,
        _ => {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?;
            let (kubeconfig, urls) = (target.kubeconfig.clone(), &target.api_servers);
            match runtime.block_on(kube::list_once(kubeconfig, urls, objects::KINDS)) {
                Ok(all) => objects::changes(&all),
                Err(_) if Maps::pinned_settings(&target.bpffs).is_err() => {
                    return Ok(ok("no earlier release has run on this node"));
                }
                Err(error) => {
                    return Ok(warning(
                        format!("not checked: {error:#}"),
                        "before an upgrade, run this beside the agent or pass --kubeconfig FILE",
                    ));
                }
            }
        }
    };
    let settings = agent_settings().unwrap_or_default();
    let (ours, kube_proxys) = (&settings["fairlead"], &settings["kubeproxy.config.k8s.io"]);
    changes.retain(|change, _| match change {
        _ if is_proxy && change.needs_full_mode() => false,
        Change::ExternalIps => ours["externalIPCIDRs"].is_null(),
        Change::PodSource => kube_proxys["Linux"]["MasqueradeAll"] != true,
        _ => true,
    });
    if changes.is_empty() {
        return Ok(ok(
            "the new defaults for Services and policy change nothing here",
        ));
    }
    let details = changes.iter().map(|(change, names)| {
        let named = Vec::from_iter(names.iter().take(MAX_NAMES).map(String::as_str)).join(", ");
        match names.len().saturating_sub(MAX_NAMES) {
            0 => format!("{} {named}", change.text().0),
            more => format!("{} {named} and {more} more", change.text().0),
        }
    });
    let steps = changes.keys().map(|change| change.text().1);
    Ok(warning(
        Vec::from_iter(details).join("; "),
        Vec::from_iter(steps).join("\n"),
    ))
}

/// The running agent's `/configz`, if it is at the default address. Its socket does not report flags.
fn agent_settings() -> Option<Value> {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let addresses: [SocketAddr; 2] = [
        (Ipv4Addr::LOCALHOST, 10249).into(),
        (Ipv6Addr::LOCALHOST, 10249).into(),
    ];
    let mut stream =
        (addresses.iter()).find_map(|address| TcpStream::connect_timeout(address, TIMEOUT).ok())?;
    stream.set_read_timeout(Some(TIMEOUT)).ok()?;
    stream.write_all(b"GET /configz HTTP/1.0\r\n\r\n").ok()?;
    let mut answer = String::new();
    stream.take(1 << 20).read_to_string(&mut answer).ok()?;
    serde_json::from_str(answer.split_once("\r\n\r\n")?.1).ok()
}
