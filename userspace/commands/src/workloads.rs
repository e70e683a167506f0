//! `fairlead pod list` and `fairlead policy list`.

use fairlead_api::{PodInfo, PolicyInfo};

use crate::output::Rows;
use crate::service::joined;

impl Rows for PodInfo {
    fn header(_: bool) -> Vec<&'static str> {
        vec![
            "NAMESPACE",
            "NAME",
            "ADDRESSES",
            "DEVICE",
            "INGRESS",
            "EGRESS",
            "PROBLEMS",
        ]
    }

    fn rows(&self, wide: bool) -> Vec<Vec<String>> {
        let policies = |all: &[String]| {
            let names = Vec::from_iter(all.iter().filter_map(|it| it.rsplit(' ').next()));
            let names = joined(&names, if wide { usize::MAX } else { 2 });
            match (all.is_empty(), self.audit) {
                (true, _) => "<open>".into(),
                (false, true) => format!("audit:{names}"),
                (false, false) => names,
            }
        };
        vec![vec![
            self.namespace.clone(),
            self.name.clone(),
            joined(&self.addresses, usize::MAX),
            self.device.clone().unwrap_or_default(),
            policies(&self.ingress_policies),
            policies(&self.egress_policies),
            self.problems.join("; "),
        ]]
    }
}

impl Rows for PolicyInfo {
    fn header(_: bool) -> Vec<&'static str> {
        vec![
            "NAMESPACE",
            "NAME",
            "TIER",
            "PODS",
            "RULE",
            "ACTION",
            "PORTS",
            "PEERS",
        ]
    }

    /// One for its subject, one for each rule, one for what a NetworkPolicy leaves denied, and one for each note and problem.
    fn rows(&self, wide: bool) -> Vec<Vec<String>> {
        let tier = self
            .priority
            .map_or(self.tier.clone(), |it| format!("{}/{it}", self.tier));
        let pods = if wide {
            self.pods.join(",")
        } else {
            self.pods.len().to_string()
        };
        let mut rules = vec![["<selects>", "", "", &self.subject].map(Into::into)];
        for (direction, all) in [("ingress", &self.ingress), ("egress", &self.egress)] {
            for (index, rule) in all.iter().flatten().enumerate() {
                let (ports, peers) = (rule.ports.join(","), rule.peers.join("; "));
                rules.push([
                    format!("{direction}[{index}]"),
                    rule.action.clone(),
                    ports,
                    peers,
                ]);
            }
            if all.is_some() && self.tier == "NetworkPolicy" {
                rules.push([direction, "Isolate", "", ""].map(Into::into));
            }
        }
        rules.extend((self.notes.iter()).map(|it| ["<note>", "", "", it].map(Into::into)));
        rules.extend(
            self.problems
                .iter()
                .map(|it| ["<problem>", "", "", it].map(Into::into)),
        );
        let start = [self.namespace.clone(), self.name.clone(), tier, pods];
        rules
            .into_iter()
            .map(|rule| [start.clone(), rule].concat())
            .collect()
    }
}
