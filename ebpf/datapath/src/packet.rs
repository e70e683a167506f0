//! What the logic needs from the packet and from the hook that it is on.

use bytemuck::{Pod, Zeroable};
use fairlead_abi::{Addr, IfIndex, Mac, Port, Protocol, Side, Tuple, V6};

use crate::dns;
use crate::tables::Tables;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    FromPod,
    ToPod,
    FromNetwork,
    ToNetwork,
    /// Egress of the host device and of `lo`.
    FromHost,
    /// Runs before `FromNetwork`, and passes it whatever XDP cannot finish, unmodified.
    Xdp,
}

impl Hook {
    #[inline(always)]
    pub const fn side(self) -> Side {
        match self {
            Self::FromPod => Side::POD,
            Self::FromNetwork | Self::Xdp => Side::NETWORK,
            Self::ToPod | Self::ToNetwork | Self::FromHost => Side::STACK,
        }
    }

    #[inline(always)]
    pub const fn is_ingress(self) -> bool {
        !matches!(self.side(), Side::STACK)
    }

    /// Whether a packet that this hook passes goes on to netfilter's prerouting.
    #[inline(always)]
    pub const fn precedes_prerouting(self) -> bool {
        matches!(self, Self::FromPod | Self::FromNetwork)
    }
}

/// Whom a received frame is addressed to, as in the kernel's `pkt_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketType {
    Host,
    /// Or broadcast.
    Multicast,
    OtherHost,
}

/// Why a packet was queued to arrive again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requeued {
    /// To go through prerouting untranslated.
    Probe,
    /// To be balanced if that probe got through.
    Copy,
}

/// Whether a write changes the sum of the packet's bytes, which the NIC may have put in `skb->csum`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sum {
    /// A checksum in the packet makes up for it.
    Kept,
    Changed,
}

/// One's complement differences to fold into a transport checksum.
#[derive(Clone, Copy)]
pub struct ChecksumChange {
    pub pseudo_header: u16,
    pub header: u16,
    /// UDP's rule: zero means no checksum.
    pub optional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redirect {
    /// Out of the device.
    Egress,
    /// Into the device, as if it had received the packet.
    Ingress,
    /// Into the other end of a veth. Only from an ingress hook.
    Peer,
}

/// A route lookup and its answer, laid out as the kernel's `struct bpf_fib_lookup`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RouteQuery {
    pub family: u8,
    pub protocol: Protocol,
    pub source_port: Port,
    pub destination_port: Port,
    /// In: a length to check. Out: the route's MTU.
    pub mtu: u16,
    /// In: where the packet came from. Out: where it goes.
    pub device: IfIndex,
    pub class: u32,
    /// IPv4 takes the first word.
    pub source: Addr<V6>,
    /// Out: the next hop.
    pub destination: Addr<V6>,
    pub vlan: u32,
    pub source_mac: Mac,
    pub destination_mac: Mac,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routed {
    Resolved,
    /// The device and next hop are known, but not its MAC or the MTU.
    NoNeighbour,
    NoRoute,
}

/// Laid out as the kernel's `struct bpf_redir_neigh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Neighbour {
    pub family: u32,
    pub address: Addr<V6>,
}

/// The first bytes of a frame, in place. Every access must lie within them, and be to one integer.
pub trait Window {
    /// Whether there are this many, which must be a constant.
    fn has(&self, bytes: u32) -> bool;
    fn read<T: Pod>(&self, offset: u32) -> T;
    /// It leaves `skb->csum` as it is: see [`Packet::add_to_sum`].
    fn write<T: Pod>(&mut self, offset: u32, value: T);
}

/// Offsets count from the start of the frame. A method that returns `bool` says if it worked.
pub trait Packet {
    const HOOK: Hook;
    /// The length of the link header: Ethernet's, or 0.
    const LINK_BYTES: u32;

    /// The EtherType in host order, or 0 for a frame of some VLAN.
    fn ether_type(&self) -> u16;
    fn length(&self) -> u32;
    /// The payload of each segment if this is a GSO packet, else 0.
    fn segment_size(&self) -> u32;
    fn device(&self) -> IfIndex;
    /// Whether the node itself sent this, rather than forwarding it. For a fragment that is not
    /// enough to trust it: see `Headers::is_from_node`.
    fn is_from_node(&self) -> bool;
    /// Whether one of the node's sockets owns this.
    #[inline(always)]
    fn has_socket(&self) -> bool {
        false
    }

    /// Whether the node is forwarding this out of the device that it came by.
    #[inline(always)]
    fn leaves_by_input_device(&self) -> bool {
        false
    }
    /// XDP cannot tell, and compares MACs instead.
    #[inline(always)]
    fn packet_type(&self) -> PacketType {
        PacketType::Host
    }
    /// Makes the stack take this frame whatever its destination MAC.
    #[inline(always)]
    fn set_type_host(&mut self) {}
    /// Whether a socket of the node is bound to exactly this destination.
    #[inline(always)]
    fn has_bound_socket<const N: usize>(&self, _: &Tuple<N>, _: Protocol) -> bool {
        false
    }
    /// Whether any socket of the node would take this packet, or may.
    #[inline(always)]
    fn has_listener<const N: usize>(&self, _: &Tuple<N>, _: Protocol) -> bool {
        false
    }
    /// Sets or clears [`fairlead_abi::MASQUERADE_MARK`].
    #[inline(always)]
    fn set_masquerade_mark(&mut self, _on: bool) {}
    /// Replaces the route that the packet carries, so the stack looks one up when it receives the
    /// packet. Routing rules can match the id.
    #[inline(always)]
    fn set_tunnel_id(&mut self, _id: u32) -> bool {
        false
    }

    /// Tags the packet for our chain in prerouting.
    #[inline(always)]
    fn set_priority(&mut self, _priority: u32) {}
    /// Tags the packet, and so the copies that `requeue_copy` makes of it.
    #[inline(always)]
    fn set_requeued(&mut self, _why: Option<Requeued>) -> bool {
        false
    }
    /// Reads and clears that tag.
    #[inline(always)]
    fn take_requeued(&mut self) -> Option<Requeued> {
        None
    }

    #[inline(always)]
    fn is_requeued(&self) -> bool {
        false
    }

    /// None if that many bytes are not in the first buffer. `bytes` must be a constant.
    fn window(&mut self, bytes: u32) -> Option<impl Window>;
    /// Makes up, in a sum that the NIC has supplied, for this change to the packet's bytes.
    #[inline(always)]
    fn add_to_sum(&mut self, _difference: u16) {}
    fn load<T: Pod>(&self, offset: u32, into: &mut T) -> bool;
    fn store<T: Pod>(&mut self, offset: u32, value: &T, sum: Sum) -> bool;
    /// Like `load`, for the first `length` bytes of `into`.
    fn load_part<T: Pod>(&self, offset: u32, into: &mut T, length: u32) -> bool;
    fn store_part<T: Pod>(&mut self, offset: u32, value: &T, length: u32) -> bool;
    /// Runs [`dns::read`], which the programs have as a function that the verifier checks once.
    #[inline(always)]
    fn read_answer<const N: usize>(
        &self,
        tables: &mut impl Tables,
        reader: &mut dns::Reader,
    ) -> bool
    where
        Self: Sized,
    {
        dns::read(|offset, byte| self.load(offset, byte), tables, reader)
    }
    fn patch_checksum(&mut self, offset: u32, change: ChecksumChange) -> bool;
    /// Writes the destination and source MAC, adding an Ethernet header if there is none. That
    /// moves every offset, so it comes last.
    fn set_macs(&mut self, macs: &[Mac; 2]) -> bool;
    /// Opens a gap after the link header for outer IP, UDP, VXLAN and Ethernet headers.
    fn grow_for_vxlan(&mut self, bytes: u32, ipv6: bool) -> bool;
    /// Removes bytes after the link header.
    fn shrink(&mut self, bytes: u32) -> bool;
    /// Cuts or pads the frame.
    fn resize(&mut self, length: u32) -> bool;
    /// Makes this a frame of `length` bytes with undefined contents after the link header and no
    /// checksum or segmentation left to do. `transport` is the present transport header's offset.
    fn reset(&mut self, length: u32, transport: u32) -> bool;

    /// Tells our egress hook on the next device that the packet is already dealt with.
    fn mark_handled(&mut self);
    #[inline(always)]
    fn is_handled(&self) -> bool {
        false
    }
    /// Reads and clears that mark.
    fn take_handled(&mut self) -> bool;

    fn route(&mut self, query: &mut RouteQuery) -> Routed;
    fn redirect(&mut self, device: IfIndex, how: Redirect);
    /// Redirects through the kernel's neighbour table, which fills in the MACs. Without a next
    /// hop the kernel routes the packet itself.
    fn redirect_to_neighbour(&mut self, device: IfIndex, next_hop: Option<&mut Neighbour>);
    /// Queues a copy to arrive on this device again.
    fn requeue_copy(&mut self) -> bool;
}
