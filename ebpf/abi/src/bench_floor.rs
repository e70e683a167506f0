//! What the benchmark shares with its own programs. None of it is pinned.

use bytemuck::{Pod, Zeroable};

use crate::Port;

/// The port of the backends that the floor selects.
pub const BACKEND_PORT: u16 = 8080;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct FloorTarget {
    pub address: [u16; 2],
    pub port: Port,
}

/// Room for Ethernet, IPv6 and TCP.
pub const FRAME_BYTES: usize = 80;

/// The packets that the generator makes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Template {
    /// The packet of flow 0, with all ones in the fields that [`Self::vary`] uses to compensate.
    pub frame: [u64; FRAME_BYTES / 8],
    /// One less than the number of flows, which is a power of two.
    pub mask: u32,
    pub packet_number: u32,
    pub first_flow: u32,
    /// Odd, and 1 to visit the flows in order.
    pub stride: u32,
    pub is_ipv6: u64,
}

impl Template {
    /// With this stride, flows are not visited in the order in which they lie in memory.
    pub const SCATTERED: u32 = 0x9e37_79b1;

    #[inline(always)]
    pub const fn flow(&self) -> u32 {
        self.first_flow | self.packet_number.wrapping_mul(self.stride) & self.mask
    }

    /// Puts the flow's number into the end of the source address and, beyond 16 bits, into the
    /// source port. Other fields take its complement, so the checksums stay right.
    #[inline(always)]
    pub fn vary<const IPV6: bool>(frame: &mut [u16; FRAME_BYTES / 2], flow: u32) {
        let (low, high) = ((flow as u16).to_be(), ((flow >> 16) as u16).to_be());
        let (address_end, tcp) = if IPV6 { (18, 27) } else { (14, 17) };
        let (id, window, urgent) = (9, tcp + 7, tcp + 9);
        frame[address_end] = low;
        frame[window] = !low;
        frame[tcp] |= high;
        frame[urgent] = !high;
        if !IPV6 {
            frame[id] = !low;
        }
    }
}
