//! A node on our link may still send directly while our route to it takes the tunnel. A strict
//! `rp_filter` on that link would drop its packets, so they enter by the host device, which has a
//! loose one. IPv6 has no such filter.

use fairlead_abi::RangeFlags;

use crate::outcome::Outcome;
use crate::packet::{Packet, Redirect};
use crate::tables::{DEVICES, Tables};
use crate::work::Work;
use crate::{addresses, flows};

/// Takes a packet of `work.entry` that came from the network and is about to enter the stack.
#[inline(never)]
pub fn enter_stack<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Outcome {
    let tuple = &work.headers.key.tuple;
    let source = addresses::range_flags(tables, &mut work.keys.range, &tuple.source);
    if !source.has(RangeFlags::TUNNELLED_NEIGHBOUR) {
        return Outcome::Pass;
    }
    // On any other device the filter is right to drop it.
    let by_primary_device = tables
        .get(DEVICES, &packet.device())
        .is_some_and(|device| device.source.v4 == work.settings.node.v4);
    // To the neighbour's own address, only our pod range takes the tunnel.
    let returns_by_tunnel = source.has(RangeFlags::PODS)
        || addresses::range_flags(tables, &mut work.keys.range, &tuple.destination)
            .has(RangeFlags::LOCAL_PODS);
    if !(by_primary_device && returns_by_tunnel && packet.set_macs(&[work.settings.host_mac; 2])) {
        return Outcome::Pass;
    }
    // The flow's next packet must come here too, and not take the fast path.
    flows::forget_next_hop(tables, work);
    packet.redirect(work.settings.host_device, Redirect::Ingress);
    Outcome::Redirected
}
