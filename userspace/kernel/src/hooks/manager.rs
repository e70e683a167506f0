//! Attaches, swaps and detaches programs, by TCX or by `clsact`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use fairlead_abi::IfIndex;
use fairlead_model::network::Link as Device;
use parking_lot::{Mutex, MutexGuard};

use super::device_class::DeviceClass;
use super::hook::Hook;
use super::pinned_links::PinnedLinks;
use crate::error::{Context, Error, Result};
use crate::netlink::Netlink;
use crate::pins::Pins;
use crate::programs::Programs;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcMechanism {
    /// TCX where the kernel has it.
    Auto,
    Tcx,
    Clsact,
}

/// One of our programs, as found on a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub device: String,
    pub hook: Hook,
    /// None for a program that an earlier agent loaded.
    pub program: Option<&'static str>,
    pub clsact: bool,
}

pub struct Hooks {
    programs: Programs,
    pinned: PinnedLinks,
    may_fall_back: bool,
    clsact: AtomicBool,
    without_xdp: Mutex<BTreeMap<String, String>>,
}

impl Hooks {
    pub fn new(programs: &Programs, pins: &Pins, mechanism: TcMechanism) -> Self {
        Self {
            programs: programs.clone(),
            pinned: PinnedLinks::of(pins),
            may_fall_back: mechanism == TcMechanism::Auto,
            clsact: AtomicBool::new(mechanism == TcMechanism::Clsact),
            without_xdp: Mutex::default(),
        }
    }

    /// Whether TC programs are attached as `clsact` filters. It is known after the first is.
    pub(crate) fn uses_clsact(&self) -> bool {
        self.clsact.load(Ordering::Relaxed)
    }

    /// The uplinks that have no XDP program, each with the reason.
    pub fn without_xdp(&self) -> BTreeMap<String, String> {
        self.lock_without_xdp().clone()
    }

    pub(crate) fn lock_without_xdp(&self) -> MutexGuard<'_, BTreeMap<String, String>> {
        self.without_xdp.lock()
    }

    /// Makes the device's program our one attachment on a hook. Returns whether anything changed.
    pub fn attach(&self, netlink: &mut Netlink, device: &Device, hook: Hook) -> Result<bool> {
        let program = DeviceClass::of(device).program(hook);
        self.try_attach(netlink, device.index, hook, program)
            .map_err(|error| match error {
                Error::Io { action, cause } => Error::Io {
                    action: format!("attach {program} to {:?}: cannot {action}", device.name),
                    cause,
                },
                error => error,
            })
    }

    fn try_attach(
        &self,
        netlink: &mut Netlink,
        device: IfIndex,
        hook: Hook,
        name: &str,
    ) -> Result<bool> {
        let (fd, id) = (self.programs.fd(name)?, self.programs.id(name)?);
        let Hook::Tc(direction) = hook else {
            return self.pinned.attach(device, hook, fd, id);
        };
        // The other mechanism's attachment is removed after ours is added, so no packet is missed.
        if !self.uses_clsact() {
            match self.pinned.attach(device, hook, fd, id) {
                Ok(changed) => {
                    if changed {
                        netlink.remove_filter(device, direction)?;
                    }
                    return Ok(changed);
                }
                Err(error) if error.is(libc::EINVAL) && self.may_fall_back => {
                    if !self.clsact.swap(true, Ordering::Relaxed) {
                        tracing::info!("this kernel has no TCX: attaching with clsact filters");
                    }
                }
                Err(error) => return Err(error),
            }
        }
        let changed = netlink.filter(device, direction)? != Some(id);
        if changed && let Err(error) = netlink.set_filter(device, direction, (name, fd)) {
            // A device that has gained an `ingress` qdisc since can only keep its TCX link.
            return match self.has_link(device, hook) {
                true => self.pinned.attach(device, hook, fd, id),
                false => Err(error),
            };
        }
        Ok(self.pinned.detach(device, hook)? || changed)
    }

    pub(crate) fn has_link(&self, device: IfIndex, hook: Hook) -> bool {
        self.pinned.open(device, hook).is_some()
    }

    /// Returns whether there was anything of ours on the hook.
    pub fn detach(&self, netlink: &mut Netlink, device: IfIndex, hook: Hook) -> Result<bool> {
        self.pinned.detach_any(netlink, device, hook)
    }

    /// Drops the pins of a device that is gone.
    pub fn forget(&self, device: IfIndex) -> Result<()> {
        Hook::ALL
            .into_iter()
            .try_for_each(|hook| self.pinned.detach(device, hook).map(drop))
    }

    /// Drops the pins of all devices that were deleted, or moved to another namespace.
    pub fn forget_removed(
        &self,
        netlink: &mut Netlink,
        known: impl Fn(IfIndex) -> bool,
    ) -> Result<()> {
        for device in self.pinned.devices()? {
            // It may also be newer than the caller's knowledge.
            if !known(device) && !netlink.has_link(device)? {
                self.forget(device)?;
            }
        }
        Ok(())
    }

    pub fn attachments(&self, netlink: &mut Netlink) -> Result<Vec<Attachment>> {
        let mut found = Vec::new();
        for device in netlink.links()?.into_values() {
            for hook in Hook::ALL {
                let linked = self
                    .pinned
                    .open(device.index, hook)
                    .map(|(_, id)| (id, false));
                let filtered = match hook {
                    Hook::Tc(direction) => netlink.filter(device.index, direction)?,
                    Hook::NativeXdp | Hook::GenericXdp => None,
                };
                for (id, clsact) in linked.into_iter().chain(filtered.map(|id| (id, true))) {
                    let program = self.programs.name_of(id);
                    found.push(Attachment {
                        device: device.name.clone(),
                        hook,
                        program,
                        clsact,
                    });
                }
            }
        }
        Ok(found)
    }
}

/// Gives every hook that has a program of ours its counterpart in `programs`, by the same
/// mechanism. No hook changes unless the verifier accepts all of them.
pub(crate) fn swap_all(netlink: &mut Netlink, pins: &Pins, programs: &Programs) -> Result<()> {
    let (pinned, devices) = (PinnedLinks::of(pins), netlink.links()?);
    for device in devices.values() {
        for hook in Hook::ALL {
            if let Ok(Some(_)) = pinned.program(netlink, device.index, hook) {
                programs.fd(DeviceClass::of(device).program(hook))?;
            }
        }
    }
    for device in devices.into_values() {
        for hook in Hook::ALL {
            let name = DeviceClass::of(&device).program(hook);
            let mut swap = || {
                if let Some((link, _)) = pinned.open(device.index, hook) {
                    link.update(programs.fd(name)?)
                        .context(|| format!("swap {name} on {:?}", device.name))?;
                }
                if let Hook::Tc(direction) = hook
                    && netlink.filter(device.index, direction)?.is_some()
                {
                    netlink.set_filter(device.index, direction, (name, programs.fd(name)?))?;
                }
                Ok(())
            };
            // A pod may go at any time.
            if let Err(error) = swap()
                && netlink.has_link(device.index)?
            {
                return Err(error);
            }
        }
    }
    Ok(())
}
