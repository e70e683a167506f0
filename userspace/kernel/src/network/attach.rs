//! Gives each device the programs of its role, and no others.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use fairlead_abi::IfIndex;
use fairlead_abi::maps::programs::{
    FROM_HOST, FROM_IP_DEVICE, FROM_NETWORK, TO_IP_DEVICE, TO_NETWORK, XDP,
};
use fairlead_model::network::{Host, Link, LinkKind, Plan, Role, is_pod_device};

use super::Tally;
use crate::error::Result;
use crate::hooks::{Hook, Hooks};
use crate::netlink::Netlink;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpMode {
    /// Native, on the uplinks whose driver takes it.
    Auto,
    Native,
    Generic,
    Off,
}

pub(super) struct Attacher {
    hooks: Arc<Hooks>,
    xdp: XdpMode,
    /// Trying may reset a card, so it is not done again until the device changes: its MTU then,
    /// and the problem to report.
    xdp_refusals: BTreeMap<IfIndex, (u32, Option<String>)>,
    /// Attaching XDP resets some cards, which then lose their addresses for a moment. Were that to
    /// take the programs off, the card would reset for ever. So an uplink stays one.
    uplinks: HashSet<IfIndex>,
    /// Each uplink there has been, to tell when one is made again.
    uplinks_by_name: HashMap<String, IfIndex>,
    /// Hooks that are known to have nothing of ours.
    bare: HashSet<(IfIndex, &'static str)>,
}

impl Attacher {
    pub(super) fn new(hooks: Arc<Hooks>, xdp: XdpMode) -> Self {
        Self {
            hooks,
            xdp,
            xdp_refusals: BTreeMap::new(),
            uplinks: HashSet::new(),
            uplinks_by_name: HashMap::new(),
            bare: HashSet::new(),
        }
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = String> {
        self.xdp_refusals
            .values()
            .filter_map(|(_, problem)| problem.clone())
    }

    pub(super) fn apply(
        &mut self,
        netlink: &mut Netlink,
        plan: &Plan,
        host: &Host,
        tally: &mut Tally,
    ) -> Result<()> {
        self.bare
            .retain(|(index, _)| host.links.contains_key(index));
        let stands_alone = |link: &Link| link.master.is_none();
        self.uplinks
            .retain(|index| host.links.get(index).is_some_and(stands_alone));
        let uplinks = plan.hooks.iter().filter(|(_, role)| **role == Role::Uplink);
        self.uplinks.extend(uplinks.map(|(index, _)| index));
        self.xdp_refusals
            .retain(|index, (mtu, _)| host.links.get(index).is_some_and(|link| link.mtu == *mtu));
        for link in host
            .links
            .values()
            .filter(|link| !is_pod_device(&link.name))
        {
            let uplink = self.uplinks.contains(&link.index).then_some(Role::Uplink);
            if uplink.is_some() {
                let earlier = self.uplinks_by_name.insert(link.name.clone(), link.index);
                tally.remade_uplinks += u64::from(earlier.is_some_and(|it| it != link.index));
            }
            let role = uplink.or(plan.hooks.get(&link.index).copied());
            let wanted = self.programs_for(link, role);
            for hook in Hook::ALL {
                let key = (link.index, hook.label());
                if wanted.iter().any(|&(wanted, _)| wanted == hook) {
                    self.bare.remove(&key);
                } else if !self.bare.contains(&key) {
                    let detached = self.hooks.detach(netlink, link.index, hook);
                    self.bare.extend(detached.is_ok().then_some(key));
                    tally.note(detached);
                }
            }
            for (hook, program) in wanted {
                match self.hooks.attach(netlink, link, hook, program) {
                    // It went away meanwhile, and another pass is due.
                    Err(error) if error.is(libc::ENODEV) => {}
                    Err(error) if program == XDP => self.note_refusal(link, &error),
                    Err(error) if matches!(role, Some(Role::Host | Role::Uplink)) => {
                        tally.vital_failure.get_or_insert(error);
                    }
                    outcome => tally.note(outcome),
                }
            }
        }
        self.hooks
            .forget_departed(netlink, |index| host.links.contains_key(&index))
    }

    /// Egress first: it undoes what ingress does, and XDP relies on both.
    fn programs_for(&self, link: &Link, role: Option<Role>) -> Vec<(Hook, &'static str)> {
        let mut programs = match role {
            None => return Vec::new(),
            Some(Role::Host) => return vec![(Hook::EGRESS, FROM_HOST)],
            Some(_) if !link.ethernet => {
                return vec![
                    (Hook::EGRESS, TO_IP_DEVICE),
                    (Hook::INGRESS, FROM_IP_DEVICE),
                ];
            }
            Some(_) => vec![(Hook::EGRESS, TO_NETWORK), (Hook::INGRESS, FROM_NETWORK)],
        };
        let has_driver = matches!(link.kind, LinkKind::Plain | LinkKind::Bond);
        let xdp = match self.xdp {
            XdpMode::Auto => has_driver.then_some(Hook::NativeXdp),
            XdpMode::Native => Some(Hook::NativeXdp),
            XdpMode::Generic => Some(Hook::GenericXdp),
            XdpMode::Off => None,
        };
        if role == Some(Role::Uplink) && !self.xdp_refusals.contains_key(&link.index) {
            programs.extend(xdp.map(|hook| (hook, XDP)));
        }
        programs
    }

    fn note_refusal(&mut self, link: &Link, error: &crate::Error) {
        let outcome = format!("{error}. TC does all the work on that device");
        let problem = if self.xdp == XdpMode::Auto {
            tracing::info!("{outcome}");
            None
        } else {
            Some(format!(
                "{outcome}: lower its MTU, remove its XDP program, or use --xdp off"
            ))
        };
        self.xdp_refusals.insert(link.index, (link.mtu, problem));
    }
}
