//! SCTP's CRC-32C after a change of ports, without reading the payload.
//!
//! A CRC is linear: it changes by the CRC of the difference. That is the difference in the first
//! four bytes, times x to the power of the packet's length in bits.

use bytemuck::Zeroable;

use crate::packet::Sum;
use crate::wire::{Ports, Sctp};
use crate::work::Traits;
use crate::{Packet, Tables, Work};

/// Castagnoli's polynomial. Here, as in the CRC itself, the top bit stands for x⁰.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const X_TO_THE_8: u32 = 1 << 23;

/// A multiplication under way, one bit a step.
#[derive(Clone, Copy, Zeroable)]
pub struct Product {
    left: u32,
    right: u32,
    sum: u32,
    /// The change of the CRC so far.
    change: u32,
}

impl Product {
    #[inline(always)]
    const fn step(&mut self) -> bool {
        self.sum ^= self.right * (self.left >> 31);
        self.right = (self.right >> 1) ^ (POLYNOMIAL * (self.right & 1));
        self.left <<= 1;
        self.left != 0
    }
}

/// x to the power of 8, 16, 32 and so on: one for each bit of a length in bytes.
const POWERS: [u32; 16] = {
    let mut powers = [X_TO_THE_8; 16];
    let mut bit = 1;
    while bit < powers.len() {
        let root = powers[bit - 1];
        let mut square = Product {
            left: root,
            right: root,
            sum: 0,
            change: 0,
        };
        while square.step() {}
        powers[bit] = square.sum;
        bit += 1;
    }
    powers
};

#[inline(never)]
pub fn patch_crc<const N: usize, P: Packet, T: Tables>(
    packet: &mut P,
    tables: &mut T,
    work: &mut Work<N>,
) -> bool {
    let (header, to) = (work.packet.sctp, &work.own.flow.translated);
    let ports = Ports {
        source: to.source_port,
        destination: to.destination_port,
    };
    let difference =
        u32::from_le(bytemuck::cast::<_, u32>(header.ports) ^ bytemuck::cast::<_, u32>(ports));
    // A CRC of zero has been left for the device to fill in.
    if work.packet.traits.has(Traits::LATER_FRAGMENT) || difference == 0 || header.crc == 0 {
        return true;
    }
    if work.packet.traits.has(Traits::FIRST_FRAGMENT) {
        // The whole length is not known yet.
        return false;
    }
    work.crc.change = difference;
    tables.repeat(POWERS.len() as u32, |tables, bit| {
        let length = (work.packet.length.wrapping_add(P::LINK_BYTES))
            .wrapping_sub(work.packet.transport_offset);
        let bit = bit as usize % POWERS.len();
        if length >> bit & 1 != 0 {
            work.crc = Product {
                left: POWERS[bit],
                right: work.crc.change,
                sum: 0,
                change: 0,
            };
            let product = &mut work.crc;
            tables.repeat(u32::BITS, |_, _| product.step());
            product.change = product.sum;
        }
        true
    });
    let crc = work.packet.sctp.crc ^ work.crc.change.to_le();
    packet.store(
        work.packet.transport_offset.wrapping_add(Sctp::CRC_AT),
        &crc,
        Sum::Changed,
    )
}
