//! A flow as the packet's direction sees it. The steps of the slow path work on this.

use bytemuck::Zeroable;
use fairlead_abi::{
    Backend, Direction, Exit, FlowFlags, FlowKey, Generation, IfIndex, NameId, NextHop, NextHopId,
    Path, ProtocolState, Side, Tick, Tuple,
};

use crate::flow_table::{Cursor, slot};

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Entry<const N: usize> {
    pub key: FlowKey<N>,
    pub flow: View<N>,
}

/// The `reverse_` fields are about the opposite direction.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct View<const N: usize> {
    pub translated: Tuple<N>,
    /// Until it is resolved, only its device is set: to the half's.
    pub next_hop: NextHop,
    pub generation: Generation,
    /// Only UDP's is taken from here.
    pub protocol_state: ProtocolState,
    pub reverse_device: IfIndex,
    pub next_hop_id: NextHopId,
    pub exit: Exit,
    pub flags: FlowFlags,
    pub reverse_side: Side,
    pub reverse_exit: Exit,
    pub name: NameId,
}

impl<const N: usize> View<N> {
    /// The translated destination.
    #[inline(always)]
    pub fn backend(&self) -> Backend {
        Backend {
            address: self.translated.destination.widen(),
            port: self.translated.destination_port,
            reserved: 0,
        }
    }
}

/// Field by field, since a whole new value would be built on the stack.
#[inline(always)]
fn reverse<const N: usize>(from: &Tuple<N>, to: &mut Tuple<N>) {
    to.source = from.destination;
    to.destination = from.source;
    to.source_port = from.destination_port;
    to.destination_port = from.source_port;
}

impl<const N: usize> Entry<N> {
    /// Whether this is the client's direction of a flow that waits for the prerouting rules, or
    /// that one of them redirected.
    #[inline(always)]
    pub fn is_untranslated(&self) -> bool {
        self.flow.flags.has(FlowFlags::UNTRANSLATED) && !self.flow.flags.has(FlowFlags::REPLY)
    }

    /// Takes the flow that a cursor has found.
    #[inline(never)]
    pub fn load(&mut self, found: &Cursor<N>, now: Tick) {
        let (flow, view) = (&found.flow, &mut self.flow);
        let (this, other) = (
            flow.half(found.direction),
            flow.half(found.direction.opposite()),
        );
        reverse(&other.tuple, &mut view.translated);
        view.next_hop = NextHop::zeroed();
        view.next_hop.device = this.device;
        view.next_hop_id = match slot::keeps_next_hops(found.slot, flow.last_seen, now) {
            true => this.path.next_hop,
            false => NextHopId::NONE,
        };
        view.generation = this.generation;
        view.protocol_state = flow.protocol_state;
        view.exit = this.path.exit;
        view.flags = (flow.flags).with(FlowFlags::REPLY, found.direction == Direction::REPLY);
        view.reverse_device = other.device;
        view.reverse_side = other.path.side;
        view.reverse_exit = other.path.exit;
        view.name = flow.name;
    }

    /// Makes `new.flow` a flow of which this is the client's direction, but for its state.
    #[inline(always)]
    pub fn store(&self, new: &mut Cursor<N>) {
        let (view, flow) = (&self.flow, &mut new.flow);
        (flow.protocol, flow.flags, flow.name) = (self.key.protocol, view.flags, view.name);
        flow.protocol_state = view.protocol_state;
        let [original, reply] = &mut flow.halves;
        original.tuple = self.key.tuple;
        original.path = Path {
            side: self.key.side,
            exit: view.exit,
            next_hop: view.next_hop_id,
        };
        (original.device, original.generation) = (view.next_hop.device, view.generation);
        reverse(&view.translated, &mut reply.tuple);
        reply.path = Path {
            side: view.reverse_side,
            exit: view.reverse_exit,
            next_hop: NextHopId::NONE,
        };
        (reply.device, reply.generation) = (view.reverse_device, view.generation);
    }
}
