//! What `fairlead explain` says that a probe will see.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use fairlead_api::{PacketPath, Verdict};

use super::cluster::{BALANCER_PORTS, SECOND_PORT};
use super::{Cluster, Observation, Probe, ProbeResult};
use crate::{DataPlane, Family, Node, POD_PORT};

impl Cluster {
    pub(super) fn predict(&self, probe: &Probe) -> Observation {
        let client = self.host(&probe.from).ip(Family::of(probe.to.ip()));
        let nodes = self.lab().nodes();
        let own = (nodes.iter()).find(|node| self.holds(node, client));
        let addressed = (nodes.iter()).find(|node| self.holds(node, probe.to.ip()));
        // The router sends the addresses of Services to the first node.
        let first = own.or(addressed).unwrap_or(&nodes[0]);
        let source = (probe.from != first.name()).then_some(client);
        let explanation = self.lab().explain(first, source, probe.protocol, probe.to);
        let result = |path: &PacketPath| match path.verdict {
            Verdict::Drop => ProbeResult::Drop,
            Verdict::Reject => ProbeResult::Reject,
            Verdict::Unknown => ProbeResult::Error("unknown".into()),
            Verdict::Forward => {
                let translated = path
                    .hops
                    .iter()
                    .rev()
                    .find_map(|hop| hop.snat)
                    .or(path.snat);
                let source = translated.unwrap_or(explanation.source.address);
                let target = path.backend_address().unwrap_or(probe.to);
                self.arrival(probe, source, target, path.listening.is_none())
            }
        };
        Observation(explanation.paths.iter().map(result).collect())
    }

    fn holds(&self, node: &Node, ip: IpAddr) -> bool {
        node.ips().contains(&ip) || node.pod_range(Family::of(ip)).contains(&ip)
    }

    /// What the lab's servers make of a packet that the data plane delivers.
    fn arrival(
        &self,
        probe: &Probe,
        source: IpAddr,
        target: SocketAddr,
        left_node: bool,
    ) -> ProbeResult {
        let host = self.owner(target.ip());
        let name = match target.port() {
            // The router discards what nobody holds.
            _ if left_node && host == target.ip().to_string() => return ProbeResult::Drop,
            POD_PORT => host,
            SECOND_PORT if host.starts_with("pod") => format!("{host}:{SECOND_PORT}"),
            port if host == "outside" && BALANCER_PORTS.contains(&port) => format!("{host}:{port}"),
            _ if left_node => return ProbeResult::Reject,
            port => return ProbeResult::Error(format!("a socket is said to listen on {port}")),
        };
        ProbeResult::Backend {
            name,
            source: Some(self.owner(source)).filter(|it| *it != probe.from),
        }
    }

    /// Beside another CNI the source may be that one's doing.
    pub(super) fn agrees(&self, predicted: &Observation, seen: &Observation) -> bool {
        let backends = |all: &Observation| {
            BTreeSet::from_iter(all.0.iter().cloned().map(|seen| match seen {
                ProbeResult::Backend { name, .. } => ProbeResult::Backend { name, source: None },
                other => other,
            }))
        };
        match self.lab().data_plane() {
            DataPlane::Fairlead => predicted == seen,
            _ => backends(predicted) == backends(seen),
        }
    }
}
