//! The address plan. Labs are sealed, so they all use the same one.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::Deserialize;

/// Displays as Kubernetes spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub enum Family {
    #[serde(rename = "IPv4")]
    V4,
    #[serde(rename = "IPv6")]
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    pub fn loopback(self) -> IpAddr {
        self.pick(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())
    }

    pub fn everything(self) -> IpNet {
        net(self.pick("0.0.0.0/0", "::/0"))
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.pick("IPv4", "IPv6"))
    }
}

fn net(text: &str) -> IpNet {
    text.parse().expect("the address plan holds valid ranges")
}

/// The `n`th address of a range.
pub fn nth(range: IpNet, n: u32) -> IpAddr {
    match range.network() {
        IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits() + n).into(),
        IpAddr::V6(first) => Ipv6Addr::from_bits(first.to_bits() + u128::from(n)).into(),
    }
}

/// The router's address on a link, or a node's in its pod range.
pub fn gateway(range: IpNet) -> IpAddr {
    nth(range, 1)
}

/// A link between nodes and the router.
pub fn node_subnet(family: Family, subnet: usize) -> IpNet {
    let n = 10 + subnet;
    net(&family.pick(
        format!("192.168.{n}.0/24"),
        format!("fd00:192:168:{n}::/64"),
    ))
}

/// The link between the router and the outside client.
pub fn outside_subnet(family: Family) -> IpNet {
    net(family.pick("203.0.113.0/24", "2001:db8:113::/64"))
}

/// All pod addresses.
pub fn cluster_range(family: Family) -> IpNet {
    net(family.pick("10.244.0.0/16", "fd00:10:244::/48"))
}

/// The pod addresses of the node with this index.
pub fn pod_range(family: Family, node: usize) -> IpNet {
    let n = node + 1;
    net(&family.pick(format!("10.244.{n}.0/24"), format!("fd00:10:244:{n}::/64")))
}

/// ClusterIPs.
pub fn service_range(family: Family) -> IpNet {
    net(family.pick("10.96.0.0/16", "fd00:10:96::/112"))
}

/// For `externalIPs`.
pub fn external_range(family: Family) -> IpNet {
    net(family.pick("198.18.0.0/16", "2001:db8:18::/112"))
}

/// For load balancers' addresses.
pub fn load_balancer_range(family: Family) -> IpNet {
    net(family.pick("198.19.0.0/16", "2001:db8:19::/112"))
}

/// One range for each family, as flags take them.
pub fn comma_separated(families: &[Family], range: impl Fn(Family) -> IpNet) -> String {
    let ranges: Vec<_> = families
        .iter()
        .map(|&family| range(family).to_string())
        .collect();
    ranges.join(",")
}
