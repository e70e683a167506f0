//! [`Packet`] over a vector that holds an Ethernet frame.

use bytemuck::{Pod, bytes_of, bytes_of_mut, pod_read_unaligned};
use fairlead_abi::{IfIndex, Mac};
use fairlead_datapath::{
    ChecksumChange, Hook, Neighbour, Packet, Redirect, RouteQuery, Routed, Sum, Window,
};

use crate::node::{MTU, UPLINK, UPLINK_MAC};

pub const ETHERNET: usize = 14;

/// A hook is a constant to the logic, and an enum cannot be a parameter.
pub const HOOKS: [Hook; 6] = [
    Hook::FromPod,
    Hook::ToPod,
    Hook::FromNetwork,
    Hook::ToNetwork,
    Hook::FromHost,
    Hook::Xdp,
];

pub struct Frame {
    pub bytes: Vec<u8>,
    pub device: IfIndex,
    pub is_from_node: bool,
    pub redirected_to: Option<IfIndex>,
    pub requeued: Vec<Vec<u8>>,
}

/// A frame on the hook with this index in [`HOOKS`].
pub struct On<'a, const HOOK: usize>(pub &'a mut Frame);

impl<const HOOK: usize> On<'_, HOOK> {
    fn read(&self, offset: u32, into: &mut [u8]) -> bool {
        let from = self
            .0
            .bytes
            .get(offset as usize..offset as usize + into.len());
        from.map(|from| into.copy_from_slice(from)).is_some()
    }

    fn write(&mut self, offset: u32, from: &[u8]) -> bool {
        let to = self
            .0
            .bytes
            .get_mut(offset as usize..offset as usize + from.len());
        to.map(|to| to.copy_from_slice(from)).is_some()
    }
}

struct Start<'a>(&'a mut [u8]);

impl Window for Start<'_> {
    fn has(&self, bytes: u32) -> bool {
        self.0.len() >= bytes as usize
    }

    fn read<T: Pod>(&self, offset: u32) -> T {
        pod_read_unaligned(&self.0[offset as usize..][..size_of::<T>()])
    }

    fn write<T: Pod>(&mut self, offset: u32, value: T) {
        self.0[offset as usize..][..size_of::<T>()].copy_from_slice(bytes_of(&value));
    }
}

/// As the programs bound it for the verifier.
fn part<T>(length: u32) -> usize {
    (length as usize).clamp(1, size_of::<T>())
}

impl<const HOOK: usize> Packet for On<'_, HOOK> {
    const HOOK: Hook = HOOKS[HOOK];
    const LINK_BYTES: u32 = ETHERNET as u32;

    fn ether_type(&self) -> u16 {
        u16::from_be_bytes([self.0.bytes[12], self.0.bytes[13]])
    }

    fn length(&self) -> u32 {
        self.0.bytes.len() as u32
    }

    fn segment_size(&self) -> u32 {
        0
    }

    fn device(&self) -> IfIndex {
        self.0.device
    }

    fn is_from_node(&self) -> bool {
        self.0.is_from_node
    }

    fn has_socket(&self) -> bool {
        self.0.is_from_node
    }

    fn window(&mut self, bytes: u32) -> Option<impl Window> {
        Some(Start(&mut self.0.bytes)).filter(|window| window.has(bytes))
    }

    fn load<T: Pod>(&self, offset: u32, into: &mut T) -> bool {
        self.read(offset, bytes_of_mut(into))
    }

    fn store<T: Pod>(&mut self, offset: u32, value: &T, _: Sum) -> bool {
        self.write(offset, bytes_of(value))
    }

    fn load_part<T: Pod>(&self, offset: u32, into: &mut T, length: u32) -> bool {
        self.read(offset, &mut bytes_of_mut(into)[..part::<T>(length)])
    }

    fn store_part<T: Pod>(&mut self, offset: u32, value: &T, length: u32) -> bool {
        self.write(offset, &bytes_of(value)[..part::<T>(length)])
    }

    fn patch_checksum(&mut self, offset: u32, change: ChecksumChange) -> bool {
        let mut sum = 0_u16;
        if !self.load(offset, &mut sum) {
            return false;
        }
        if change.optional && sum == 0 {
            return true;
        }
        let add = |sum: u16, more| {
            let (sum, carry) = sum.overflowing_add(more);
            sum + u16::from(carry)
        };
        match !add(add(!sum, change.pseudo_header), change.header) {
            0 if change.optional => self.write(offset, &[0xff; 2]),
            sum => self.write(offset, bytes_of(&sum)),
        }
    }

    fn set_macs(&mut self, macs: &[Mac; 2]) -> bool {
        self.write(0, bytes_of(macs))
    }

    fn grow_for_vxlan(&mut self, bytes: u32, _: bool) -> bool {
        let gap = vec![0; bytes as usize];
        self.0.bytes.splice(ETHERNET..ETHERNET, gap);
        true
    }

    fn shrink(&mut self, bytes: u32) -> bool {
        let end = ETHERNET + bytes as usize;
        let fits = end <= self.0.bytes.len();
        if fits {
            self.0.bytes.drain(ETHERNET..end);
        }
        fits
    }

    fn resize(&mut self, length: u32) -> bool {
        let fits = (ETHERNET..1 << 16).contains(&(length as usize));
        if fits {
            self.0.bytes.resize(length as usize, 0);
        }
        fits
    }

    fn reset(&mut self, length: u32, _: u32) -> bool {
        self.0.bytes.truncate(ETHERNET);
        self.resize(length)
    }

    fn mark_handled(&mut self) {}

    fn take_handled(&mut self) -> bool {
        false
    }

    fn route(&mut self, query: &mut RouteQuery) -> Routed {
        (query.device, query.mtu, query.source_mac) = (UPLINK, MTU, UPLINK_MAC);
        Routed::Resolved
    }

    fn redirect(&mut self, device: IfIndex, _: Redirect) {
        self.0.redirected_to = Some(device);
    }

    fn redirect_to_neighbour(&mut self, device: IfIndex, _: Option<&mut Neighbour>) {
        self.0.redirected_to = Some(device);
    }

    fn requeue_copy(&mut self) -> bool {
        self.0.requeued.push(self.0.bytes.clone());
        true
    }
}
