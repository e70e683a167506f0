//! Address pools, as `--load-balancer-pool` gives them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::bgp::Community;
use crate::address::{Family, parse_cidr, parse_ip};
use crate::objects::{LoadBalancerRequest, Name, Service};

/// So that a route's attributes leave room for its prefix in an UPDATE.
const MAX_COMMUNITIES: usize = 64;

/// No host has an address in these, and the last two hold IPv4's.
const NOT_UNICAST: [&str; 9] = [
    "0.0.0.0/8",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "fe80::/10",
    "ff00::/8",
    "::/96",
    "::/64",
];

/// Addresses of one family, with both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range {
    pub first: IpAddr,
    pub last: IpAddr,
}

impl Range {
    pub fn family(self) -> Family {
        Family::of(self.first)
    }

    pub fn contains(self, ip: IpAddr) -> bool {
        (self.first..=self.last).contains(&ip)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    pub fn size(self) -> u128 {
        (bits(self.last) - bits(self.first)).saturating_add(1)
    }

    /// The part that follows `ip`.
    pub(super) fn after(self, ip: IpAddr) -> Option<Self> {
        let first = match ip {
            _ if ip >= self.last => return None,
            IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() + 1).into(),
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() + 1).into(),
        };
        Some(Self { first, ..self })
    }

    fn parse(text: &str) -> Result<Self, String> {
        if let Some(net) = parse_cidr(text) {
            return Ok(net.into());
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (parse_ip(first.trim()).zip(parse_ip(last.trim())))
            .ok_or_else(|| format!("{text:?} is neither a CIDR nor a range FIRST-LAST"))?;
        if Family::of(first) != Family::of(last) {
            return Err(format!("the range {text:?} mixes IPv4 and IPv6"));
        }
        if first > last {
            return Err(format!("the range {text:?} ends before it starts"));
        }
        Ok(Self { first, last })
    }
}

fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

impl From<IpNet> for Range {
    fn from(net: IpNet) -> Self {
        let (first, last) = (net.network(), net.broadcast());
        Self { first, last }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

/// How the network learns where an address is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Announce {
    pub l2: bool,
    pub bgp: bool,
}

impl Announce {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut announce = Self::default();
        for word in text.split([',', '+']).map(str::trim) {
            match word {
                "l2" => announce.l2 = true,
                "bgp" => announce.bgp = true,
                "none" | "" => {}
                _ => return Err(format!("{word:?} is not l2, bgp or none")),
            }
        }
        Ok(announce)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    pub name: Name,
    pub ranges: Vec<Range>,
    /// It also serves Services that ask for no pool and no address.
    pub auto_assign: bool,
    /// None follows `--announce`.
    pub announce: Option<Announce>,
    pub communities: Vec<Community>,
}

impl Pool {
    /// Reads `NAME=LIST`. The list has CIDRs, ranges and `KEY=VALUE` settings.
    pub fn parse(text: &str) -> Result<Self, String> {
        let is_name = |name: &str| {
            let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
            !name.is_empty() && name.chars().all(is_plain)
        };
        let (name, list) = (text.trim().split_once('='))
            .filter(|(name, _)| is_name(name))
            .ok_or("a pool is NAME=LIST, such as main=192.0.2.16/28,192.0.2.40-192.0.2.49")?;
        let mut pool = Self {
            name: name.into(),
            ranges: Vec::new(),
            auto_assign: true,
            announce: None,
            communities: Vec::new(),
        };
        let mut entries = list.split(',').map(str::trim).filter(|it| !it.is_empty());
        let outcome = entries.try_for_each(|entry| pool.add(entry));
        match outcome {
            Err(error) => Err(format!("pool {name}: {error}")),
            Ok(()) if pool.ranges.is_empty() => Err(format!("pool {name} has no addresses")),
            Ok(()) => Ok(pool),
        }
    }

    fn add(&mut self, entry: &str) -> Result<(), String> {
        match entry.split_once('=') {
            Some(("announce", how)) => self.announce = Some(Announce::parse(how)?),
            Some(("auto-assign", "true")) => self.auto_assign = true,
            Some(("auto-assign", "false")) => self.auto_assign = false,
            Some(("community", _)) if self.communities.len() == MAX_COMMUNITIES => {
                return Err(format!("it has more than {MAX_COMMUNITIES} communities"));
            }
            Some(("community", text)) => self.communities.push(text.parse()?),
            Some(_) => {
                return Err(format!(
                    "{entry:?} is not announce=l2+bgp, auto-assign=false or community=ASN:N"
                ));
            }
            None => {
                let range = Range::parse(entry)?;
                let mut reserved = NOT_UNICAST.into_iter().filter_map(parse_cidr);
                if let Some(net) = reserved.find(|&net| range.overlaps(net.into())) {
                    return Err(format!("{entry} overlaps {net}, which is not for hosts"));
                }
                if self.overlaps(range) {
                    return Err(format!("{entry} overlaps another of its ranges"));
                }
                self.ranges.push(range);
            }
        }
        Ok(())
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(ip))
    }

    pub fn overlaps(&self, other: Range) -> bool {
        self.ranges.iter().any(|range| range.overlaps(other))
    }

    pub fn ranges_of(&self, family: Family) -> impl Iterator<Item = Range> {
        (self.ranges.iter().copied()).filter(move |range| range.family() == family)
    }
}

/// The default has no pool, which turns allocation and announcing off.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub pools: Vec<Pool>,
    /// None serves the Services without a class.
    pub class: Option<Name>,
    /// For pools that do not say.
    pub announce: Announce,
    /// The node's pod ranges are announced by BGP.
    pub announces_pods: bool,
    /// The API servers and BGP peers. A pool may have one by mistake.
    pub needed_hosts: Vec<IpAddr>,
}

impl Config {
    pub fn is_on(&self) -> bool {
        !self.pools.is_empty() || self.announces_pods
    }

    pub fn pool_of(&self, ip: IpAddr) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.contains(ip))
    }

    pub fn announce(&self, pool: &Pool) -> Announce {
        pool.announce.unwrap_or(self.announce)
    }

    /// None unless the Service is a LoadBalancer of our class.
    pub fn request_of<'a>(&self, service: &'a Service) -> Option<&'a LoadBalancerRequest> {
        (service.load_balancer.as_deref()).filter(|request| request.class == self.class)
    }

    /// The addresses of our pools that the Service has frontends on.
    pub fn addresses_of(&self, service: &Service) -> impl Iterator<Item = (IpAddr, &Pool)> {
        let is_ours = self.request_of(service).is_some();
        let has_cluster_ip =
            |ip: &IpAddr| (service.cluster_ips.iter()).any(|other| other.is_ipv4() == ip.is_ipv4());
        (service.load_balancer_ips.iter().copied())
            .filter(move |ip| is_ours && has_cluster_ip(ip))
            .filter_map(|ip| Some((ip, self.pool_of(ip)?)))
    }

    /// Checks the pools against each other.
    pub fn check(&self) -> Result<(), String> {
        for (index, pool) in self.pools.iter().enumerate() {
            let name = &pool.name;
            for earlier in &self.pools[..index] {
                if earlier.name == *name {
                    return Err(format!("pool {name} is given twice"));
                }
                if let Some(range) = pool.ranges.iter().find(|&&it| earlier.overlaps(it)) {
                    let other = &earlier.name;
                    return Err(format!("pool {name} overlaps pool {other} in {range}"));
                }
            }
        }
        Ok(())
    }

    /// Checks the pools against the cluster's ranges of one kind, such as `pod`.
    pub fn check_against(&self, kind: &str, ranges: &[IpNet]) -> Result<(), String> {
        for pool in &self.pools {
            if let Some(range) = ranges.iter().find(|&&range| pool.overlaps(range.into())) {
                return Err(format!(
                    "pool {} overlaps the {kind} range {range}: give the pool other addresses",
                    pool.name
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_has_ranges_and_settings() {
        let text = "a=192.0.2.0/30, 192.0.2.9-192.0.2.11,2001:db8::/64,192.0.2.77,\
                    announce=l2+bgp,auto-assign=false,community=65000:1";
        let pool = Pool::parse(text).unwrap();
        let sizes = Vec::from_iter(pool.ranges.iter().map(|it| it.size()));
        assert_eq!(sizes, [4, 3, 1 << 64, 1]);
        assert_eq!(pool.announce, Announce::parse("bgp,l2").ok());
        assert_eq!((pool.auto_assign, pool.communities.len()), (false, 1));
    }

    #[test]
    fn a_bad_pool_is_refused_by_name() {
        for (list, words) in [
            ("", "no addresses"),
            ("192.0.2.0/33", "neither a CIDR"),
            ("192.0.2.9-192.0.2.1", "ends before"),
            ("192.0.2.9-2001:db8::1", "mixes"),
            ("192.0.2.0/24,192.0.2.5", "another of its ranges"),
            ("0.0.0.0/0", "not for hosts"),
            ("ff02::/120", "not for hosts"),
            ("192.0.2.0/24,announce=arp", "not l2"),
            ("192.0.2.0/24,community=70000:1", "community"),
            ("192.0.2.0/24,colour=red", "colour"),
        ] {
            let error = Pool::parse(&format!("edge={list}")).unwrap_err();
            assert!(
                error.contains("pool edge") && error.contains(words),
                "{error}"
            );
        }
        let check = |texts: [&str; 2]| {
            let pools = texts.map(|it| Pool::parse(it).unwrap()).into();
            let default = Config::default();
            Config { pools, ..default }.check()
        };
        assert_eq!(check(["a=192.0.2.0/25", "b=192.0.2.128/25"]), Ok(()));
        let overlap = check(["a=192.0.2.0/25", "b=192.0.2.127-192.0.2.130"]);
        assert!(overlap.unwrap_err().contains("pool b overlaps pool a"));
        let twice = check(["a=192.0.2.1", "a=192.0.2.2"]);
        assert_eq!(twice.unwrap_err(), "pool a is given twice");
    }
}
