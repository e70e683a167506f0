//! Which of the node's addresses serve NodePorts.

use std::net::IpAddr;

use fairlead_model::address::Family;
use ipnet::IpNet;

use super::values;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePortAddresses {
    pub primary: bool,
    pub localhost: bool,
    pub all: bool,
    pub cidrs: Vec<IpNet>,
}

impl NodePortAddresses {
    pub fn parse(entries: &[impl AsRef<str>]) -> Result<Self, String> {
        let mut list = Self::default();
        for entry in entries {
            match entry.as_ref().trim() {
                "primary" => list.primary = true,
                "localhost" => list.localhost = true,
                "all" => list.all = true,
                other => list.cidrs.push(values::cidr(other).map_err(|_| {
                    format!("{other:?} is not a CIDR, `primary`, `localhost` or `all`")
                })?),
            }
        }
        Ok(list)
    }

    /// Whether `address`, one of the node's own, serves NodePorts.
    pub fn admits(&self, address: IpAddr, primary: &[IpAddr]) -> bool {
        let mut holding = self.cidrs.iter().filter(|cidr| cidr.contains(&address));
        if address.is_loopback() {
            // Only when asked for by name: `0.0.0.0/0` must not open the loopback.
            return self.localhost || holding.any(|cidr| cidr.network().is_loopback());
        }
        self.admits_all(Family::of(address))
            || (self.primary && primary.contains(&address))
            || holding.next().is_some()
    }

    /// Whether every address of a family serves NodePorts, loopback aside.
    pub fn admits_all(&self, family: Family) -> bool {
        let mut own = self
            .cidrs
            .iter()
            .filter(|cidr| Family::of(cidr.addr()) == family);
        // As in kube-proxy, a list of CIDRs does not restrict a family that it leaves out.
        let left_out = !self.primary && !self.localhost && own.clone().next().is_none();
        self.all || left_out || own.any(|cidr| cidr.prefix_len() == 0)
    }

    pub fn entries(&self) -> Vec<String> {
        [
            (self.primary, "primary"),
            (self.localhost, "localhost"),
            (self.all, "all"),
        ]
        .into_iter()
        .filter(|(given, _)| *given)
        .map(|(_, keyword)| keyword.to_owned())
        .chain(self.cidrs.iter().map(IpNet::to_string))
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keywords_and_cidrs_admit_addresses() {
        let addresses = [
            "10.0.0.1",
            "10.9.0.1",
            "fd00::1",
            "fd09::1",
            "127.0.0.1",
            "::1",
        ]
        .map(|address| address.parse::<IpAddr>().unwrap());
        let primary = [addresses[0], addresses[2]];
        for (list, expected) in [
            ("primary", "x.x..."),
            ("all", "xxxx.."),
            ("localhost", "....xx"),
            ("primary,localhost", "x.x.xx"),
            ("10.9.0.0/16", ".xxx.."),
            ("primary,10.9.0.0/16", "xxx..."),
            ("0.0.0.0/0,fd09::/16", "xx.x.."),
            ("127.0.0.0/8,fd09::/16", "...xx."),
        ] {
            let parsed = NodePortAddresses::parse(&list.split(',').collect::<Vec<_>>()).unwrap();
            let mark = |address| {
                if parsed.admits(address, &primary) {
                    'x'
                } else {
                    '.'
                }
            };
            assert_eq!(String::from_iter(addresses.map(mark)), expected, "{list}");
        }
    }
}
