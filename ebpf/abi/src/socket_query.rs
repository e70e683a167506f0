//! The input of the program that tells whether a socket would take a connection.

use bytemuck::{Pod, Zeroable};

use crate::{Protocol, Tuple, V6};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SocketQuery {
    /// Zeros, which the kernel takes for an Ethernet header.
    pub header: [u32; 4],
    pub tuple: Tuple<V6>,
    /// The id that the node knows a network namespace by, or -1 for its own.
    pub namespace: i32,
    pub protocol: Protocol,
    pub is_ipv4: u8,
    pub reserved: u16,
}
