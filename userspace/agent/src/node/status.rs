//! What the kernel holds, for `fairlead status` and the metrics.

use fairlead_abi::{Counter, DropReason};
use fairlead_api::{Attachment, DatapathStatus, MapFill};
use fairlead_kernel::hooks::{self, Hook, Hooks};
use fairlead_kernel::netlink::Netlink;
use fairlead_kernel::{Counting, Maps, Result, flows};

/// A part that cannot be read is left empty.
pub fn read(maps: &Maps, hooks: &Hooks, counting: Counting) -> DatapathStatus {
    let attachments = Netlink::open().and_then(|mut netlink| hooks.attachments(&mut netlink));
    let fill = or_empty(maps.fill_by(counting))
        .into_iter()
        .map(|fill| MapFill {
            name: fill.name.into(),
            entries: fill.entries as u64,
            capacity: fill.capacity.into(),
        });
    let counters = Counter::ALL
        .iter()
        .map(|&of| Ok((of.label().into(), maps.counter(of)?)));
    let drops = DropReason::ALL
        .iter()
        .map(|&of| Ok((of.label().into(), maps.drops(of)?)));
    let last = or_empty(maps.last_unencrypted.get(&0)).filter(|it| it.0 != 0);
    DatapathStatus {
        seconds_since_unencrypted: last.map(|it| or_empty(flows::now()).since(it).into()),
        attachments: or_empty(attachments).into_iter().map(describe).collect(),
        without_xdp: hooks.without_xdp(),
        maps: fill.collect(),
        counters: or_empty(counters.collect()),
        drops: or_empty(drops.collect()),
    }
}

fn or_empty<T: Default>(outcome: Result<T>) -> T {
    outcome
        .inspect_err(|error| tracing::warn!("{error}"))
        .unwrap_or_default()
}

fn describe(found: hooks::Attachment) -> Attachment {
    let (hook, mechanism) = match found.hook {
        Hook::Tc(_) if found.clsact => (found.hook.label(), "clsact"),
        Hook::Tc(_) => (found.hook.label(), "tcx"),
        Hook::NativeXdp => ("xdp", "native"),
        Hook::GenericXdp => ("xdp", "generic"),
    };
    Attachment {
        device: found.device,
        hook: hook.into(),
        program: found.program.unwrap_or("earlier").into(),
        mechanism: mechanism.into(),
    }
}
