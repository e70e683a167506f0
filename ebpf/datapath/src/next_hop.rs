//! Resolves a flow's next hop: device, MACs and MTU. A next hop holds until the second ends, so
//! flows follow a changed MAC or a lost gateway without the agent.

use bytemuck::Zeroable;
use fairlead_abi::{DeviceFlags, DropReason, Exit, FlowFlags, IfIndex, Mac, NextHopId, Tick};

use crate::outcome::{Outcome, Step, ensure};
use crate::packet::{Hook, Packet, Routed};
use crate::tables::{DEVICES, Tables};
use crate::work::{NEIGHBOUR_SLOTS, Work, WorkFlags};
use crate::{addresses, fib, next_hop_table, vxlan};

/// The kernel notices a dead or changed neighbour only when packets use its neighbour table. XDP
/// cannot, so it leaves TC one packet for each next hop this often.
const NEIGHBOUR_USE_SECONDS: u32 = 5;
/// That packet reaches TC at the end of the driver's poll, which takes at most this many. If XDP
/// renewed the next hop before, TC would not use the neighbour table either.
const NAPI_BUDGET: u32 = 64;

/// Looks up the route of `work.entry`, into `work.routes.flow`.
#[inline(never)]
pub fn look_up<const N: usize, P: Packet>(packet: &mut P, work: &mut Work<N>) -> bool {
    let routed = fib::route_flow(packet, &work.settings, &work.entry, &mut work.routes.flow);
    work.set(WorkFlags::ROUTED, routed != Routed::NoRoute);
    work.set(WorkFlags::NEIGHBOUR_KNOWN, routed == Routed::Resolved);
    routed != Routed::NoRoute
}

/// Brings the next hop of `work.entry` up to date.
#[inline(never)]
pub fn refresh<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    // Without a next hop, such a flow never takes the fast path.
    if P::HOOK.precedes_prerouting() && work.probes_prerouting() {
        work.entry.flow.next_hop_id = NextHopId::NONE;
        return Ok(());
    }
    let flow = &mut work.entry.flow;
    if matches!(flow.exit, Exit::PASS | Exit::DIVERTED) {
        flow.next_hop_id = NextHopId::PASS;
        return Ok(());
    }
    if next_hop_table::read(tables, flow.next_hop_id, work.now, &mut flow.next_hop) {
        return Ok(());
    }
    flow.next_hop_id = NextHopId::NONE;
    match flow.exit {
        Exit::POD => {
            let pod = addresses::local(tables, &mut work.keys.local, &flow.translated.destination)
                .ok_or(Outcome::Drop(DropReason::NoSuchPod))?;
            ensure(pod.device == flow.next_hop.device, DropReason::NoSuchPod)?;
            flow.next_hop.destination_mac = pod.pod_mac;
            flow.next_hop.source_mac = pod.host_mac;
            flow.next_hop.mtu = pod.mtu.into();
        }
        Exit::HOST => to_stack(tables, work),
        _ => {
            to_network(packet, tables, work)?;
            if !work.has(WorkFlags::NEIGHBOUR_KNOWN) {
                return Ok(());
            }
        }
    }
    let flow = &mut work.entry.flow;
    flow.next_hop.resolved_at = work.now;
    if P::HOOK == Hook::Xdp && work.routes.renewals_to_skip != 0 {
        work.routes.renewals_to_skip -= 1;
    } else if next_hop_table::share(tables, &flow.next_hop, &mut flow.next_hop_id) {
        // Another packet has used the neighbour table in this second.
        work.set(WorkFlags::ROUTED, false);
    }
    Ok(())
}

/// A packet that the stack is to forward enters by the host device. One for the node itself enters
/// by the device that its request left by, or else by `lo`, which firewalls accept and exempt from
/// reverse-path checks.
#[inline(always)]
fn to_stack<const N: usize, T: Tables>(tables: &mut T, work: &mut Work<N>) {
    let flow = &mut work.entry.flow;
    // Another client must not pass the firewall as loopback traffic.
    let is_for_node = flow.flags.has(FlowFlags::FROM_NODE)
        && (flow.flags.has(FlowFlags::REPLY) || !flow.flags.has(FlowFlags::SNAT_ON_EXIT));
    let mut mac = Mac::zeroed();
    if !is_for_node {
        flow.next_hop.device = work.settings.host_device;
        mac = work.settings.host_mac;
    } else if (tables.get(DEVICES, &flow.next_hop.device))
        .is_none_or(|device| device.flags.has(DeviceFlags::BRIDGE_PORT))
    {
        flow.next_hop.device = IfIndex::LOOPBACK;
    }
    flow.next_hop.destination_mac = mac;
    flow.next_hop.source_mac = mac;
}

#[inline(always)]
fn to_network<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> Step {
    let is_routed = work.has(WorkFlags::ROUTED) || look_up(packet, work);
    ensure(is_routed, DropReason::NoRoute)?;
    let (flow, route) = (&mut work.entry.flow, &work.routes.flow);
    flow.next_hop.device = route.device;
    let overhead = if flow.exit == Exit::TUNNEL {
        vxlan::overhead::<N>() as u16
    } else {
        0
    };
    let device = tables.get(DEVICES, &route.device);
    if (device.as_ref()).is_some_and(|device| device.flags.has(DeviceFlags::MULTIPOINT)) {
        work.flags = work.flags.with(WorkFlags::NEIGHBOUR_KNOWN, false) | WorkFlags::MULTIPOINT;
    }
    if !work.flags.has(WorkFlags::NEIGHBOUR_KNOWN) {
        flow.next_hop.resolved_at = Tick(0);
        let mtu = device.map_or(u16::MAX, |device| device.mtu.saturating_sub(overhead));
        flow.next_hop.mtu = mtu.into();
        return if P::HOOK == Hook::Xdp {
            Err(Outcome::Pass)
        } else {
            Ok(())
        };
    }
    if P::HOOK == Hook::Xdp {
        let folded = (route.destination.0.iter()).fold(0, |all, word| all ^ word);
        let slot = (folded.wrapping_mul(0x9e37_79b1) >> 24) as usize % NEIGHBOUR_SLOTS;
        let last_use = &mut work.routes.neighbour_used[slot];
        // All CPUs do it in the same second, or one would renew the next hop ahead of the other.
        if work.now.0 / NEIGHBOUR_USE_SECONDS != last_use.0 / NEIGHBOUR_USE_SECONDS {
            *last_use = work.now;
            work.routes.renewals_to_skip = NAPI_BUDGET;
            return Err(Outcome::Pass);
        }
    }
    flow.next_hop.destination_mac = route.destination_mac;
    flow.next_hop.source_mac = route.source_mac;
    flow.next_hop.mtu = route.mtu.saturating_sub(overhead).into();
    let [first, second, third, fourth] = route.destination.0;
    flow.next_hop.neighbour = [first ^ third, second ^ fourth];
    Ok(())
}
