//! The flags for load balancers on bare metal.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use clap::Args;
use fairlead_model::load_balancers::bgp::{self, Peer};
use fairlead_model::load_balancers::{Announce, Config, Pool};
use ipnet::IpNet;

use super::values;

/// One comma-separated value. The alias keeps clap from treating it as a repeated flag.
type List<T> = Vec<T>;

const HEADING: &str = "Load balancers";
const OWN_NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

#[derive(Clone, Debug, Args)]
pub(super) struct LoadBalancerFlags {
    /// Addresses for LoadBalancer Services: CIDRs and FIRST-LAST ranges. Repeat it for more pools
    #[arg(long, value_name = "NAME=LIST", value_parser = Pool::parse, value_delimiter = ';',
        help_heading = HEADING)]
    load_balancer_pool: Vec<Pool>,
    /// Serve this loadBalancerClass [default: Services without one]
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    load_balancer_class: Option<String>,
    /// How long after its last renewal another node takes over giving out addresses
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = seconds::<2, 600>,
        help_heading = HEADING)]
    load_balancer_lease_duration: Duration,
    /// `l2`, `bgp` or both, for pools that do not say otherwise [default: none]
    #[arg(long, value_name = "LIST", value_parser = Announce::parse, help_heading = HEADING)]
    announce: Vec<Announce>,
    /// The nodes' AS number
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..),
        help_heading = HEADING)]
    bgp_asn: Option<u32>,
    /// A router to announce to. Repeat it for more routers
    #[arg(long, value_name = "ASN@ADDRESS", value_parser = Peer::parse_list, value_delimiter = ';',
        help_heading = HEADING)]
    bgp_peer: Vec<List<Peer>>,
    /// Holds the TCP MD5 key for peers that name no other
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    bgp_password_file: Option<PathBuf>,
    /// Also announce the node's pod CIDRs
    #[arg(long, help_heading = HEADING)]
    bgp_pod_cidrs: Option<bool>,
    /// How long a router waits for a silent node
    #[arg(long, value_name = "DURATION", default_value = "9s", value_parser = seconds::<3, 65535>,
        help_heading = HEADING)]
    bgp_hold_time: Duration,
    /// How long a router keeps routes while the agent restarts; 0 turns graceful restart off
    #[arg(long, value_name = "DURATION", default_value = "120s", value_parser = seconds::<0, 4095>,
        help_heading = HEADING)]
    bgp_restart_time: Duration,
    /// Where the agent's Leases are [default: the pod's own, else kube-system]
    #[arg(long, value_name = "NAME", value_parser = namespace, help_heading = "Objects")]
    namespace: Option<String>,
}

#[derive(Clone, Debug)]
pub struct LoadBalancerOptions {
    pub config: Config,
    pub lease_duration: Duration,
    /// None without peers.
    pub bgp: Option<bgp::Config>,
}

impl LoadBalancerFlags {
    pub fn namespace(&self) -> String {
        let own = || namespace(std::fs::read_to_string(OWN_NAMESPACE).ok()?.trim()).ok();
        (self.namespace.clone().or_else(own)).unwrap_or_else(|| "kube-system".into())
    }

    /// The ranges are those of other flags. `allowed` is empty if any address is.
    pub fn resolve(
        &self,
        pods: &[IpNet],
        services: &[IpNet],
        allowed: &[IpNet],
        api_servers: &[String],
    ) -> Result<LoadBalancerOptions> {
        let class = self.load_balancer_class.as_deref();
        let peers = self.bgp_peer.iter().flatten().map(|it| it.address.ip());
        let host = |url: &String| {
            let url = url.parse::<hyper::Uri>().ok()?;
            values::address(url.host()?.trim_matches(['[', ']'])).ok()
        };
        let config = Config {
            pools: self.load_balancer_pool.clone(),
            class: class.filter(|it| !it.is_empty()).map(Into::into),
            announce: Announce {
                l2: self.announce.iter().any(|it| it.l2),
                bgp: self.announce.iter().any(|it| it.bgp),
            },
            needed_hosts: peers.chain(api_servers.iter().filter_map(host)).collect(),
            announces_pods: self.bgp_pod_cidrs.unwrap_or(false),
        };
        (config.check())
            .and_then(|()| config.check_against("pod", pods))
            .and_then(|()| config.check_against("Service", services))
            .map_err(Error::msg)?;
        let (bgp, allowed) = (self.bgp()?, IpNet::aggregate(&allowed.to_vec()));
        for pool in &config.pools {
            let name = &pool.name;
            ensure!(
                bgp.is_some() || !config.announce(pool).bgp,
                "pool {name} is announced by BGP, which needs --bgp-asn and --bgp-peer"
            );
            let is_allowed = |first, last| {
                allowed
                    .iter()
                    .any(|it| it.contains(first) && it.contains(last))
            };
            ensure!(
                allowed.is_empty() || pool.ranges.iter().all(|it| is_allowed(&it.first, &it.last)),
                "pool {name} is not within --load-balancer-ip-cidrs, so it would not be served"
            );
        }
        ensure!(
            bgp.is_some() || !config.announces_pods,
            "--bgp-pod-cidrs needs --bgp-asn and --bgp-peer"
        );
        Ok(LoadBalancerOptions {
            bgp: bgp.filter(|_| config.is_on()),
            config,
            lease_duration: self.load_balancer_lease_duration,
        })
    }

    fn bgp(&self) -> Result<Option<bgp::Config>> {
        let mut peers = self.bgp_peer.concat();
        if peers.is_empty() {
            return Ok(None);
        }
        let mut seen = std::collections::HashSet::new();
        for peer in &mut peers {
            ensure!(
                seen.insert(peer.address),
                "--bgp-peer {} is given twice",
                peer.address
            );
            peer.password_file = peer.password_file.take().or(self.bgp_password_file.clone());
        }
        Ok(Some(bgp::Config {
            asn: self
                .bgp_asn
                .context("--bgp-peer needs --bgp-asn, the nodes' own number")?,
            peers,
            hold_time: self.bgp_hold_time,
            restart_time: self.bgp_restart_time,
        }))
    }
}

fn seconds<const LEAST: u64, const MOST: u64>(text: &str) -> Result<Duration, String> {
    let time = values::duration(text)?;
    let fits = time.subsec_nanos() == 0 && (LEAST..=MOST).contains(&time.as_secs());
    (fits.then_some(time))
        .ok_or_else(|| format!("it must be whole seconds, from {LEAST} to {MOST}"))
}

fn namespace(text: &str) -> Result<String, String> {
    let is_plain = |it: u8| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-';
    let is_name = (1..=63).contains(&text.len()) && text.bytes().all(is_plain);
    (is_name.then(|| text.into())).ok_or_else(|| format!("{text:?} is not a namespace's name"))
}
