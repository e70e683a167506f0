//! The first packet of a connection. The programs check no checksums, so it has none.

use std::net::IpAddr;

use fairlead_abi::{DIRECT_RETURN_VNI, Mac, Port, Protocol, Tuple, V6};

use super::trace::Encapsulation;

const HOP_LIMIT: u8 = 64;

/// Both addresses must be of one family.
pub fn first_packet(to: Mac, tuple: &Tuple<V6>, protocol: Protocol) -> Vec<u8> {
    let ports = [tuple.source_port, tuple.destination_port].map(|it| it.number().to_be_bytes());
    let rest: &[u8] = match protocol {
        // A SYN.
        Protocol::TCP => &[0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x02, 0xff, 0xff, 0, 0, 0, 0],
        // An INIT chunk.
        Protocol::SCTP => &[
            0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1,
        ],
        _ => &[0, 8, 0xff, 0xff],
    };
    ip_frame(to, tuple, protocol, &[ports.as_flattened(), rest].concat())
}

/// As `ebpf/datapath/src/vxlan.rs` encapsulates a frame.
pub fn encapsulated(inner: &[u8], to: Mac, outer: Encapsulation, tunnel_port: Port) -> Vec<u8> {
    const HAS_VNI: u32 = 0x0800_0000;
    let length = 16 + inner.len() as u16;
    let parts = [
        &[0xc000, tunnel_port.number(), length, 0]
            .map(u16::to_be_bytes)
            .concat(),
        &[HAS_VNI, DIRECT_RETURN_VNI << 8]
            .map(u32::to_be_bytes)
            .concat(),
        &[0x0200, 0, outer.backend.port()]
            .map(u16::to_be_bytes)
            .concat(),
        &inner[size_of::<Mac>()..],
    ];
    let tuple = Tuple {
        source: outer.node.into(),
        destination: outer.backend.ip().into(),
        source_port: Port::NONE,
        destination_port: Port::NONE,
    };
    ip_frame(to, &tuple, Protocol::UDP, &parts.concat())
}

fn ip_frame(to: Mac, tuple: &Tuple<V6>, protocol: Protocol, payload: &[u8]) -> Vec<u8> {
    let length = payload.len() as u8;
    let mut frame = [to.0, [2, 0, 0, 0, 0, 2]].concat();
    if let (IpAddr::V4(from), IpAddr::V4(to)) = (tuple.source.ip(), tuple.destination.ip()) {
        frame.extend([0x08, 0x00, 0x45, 0, 0, 20 + length, 0, 0, 0x40, 0]);
        frame.extend([HOP_LIMIT, protocol.0, 0, 0]);
        frame.extend([from.octets(), to.octets()].as_flattened());
    } else {
        frame.extend([0x86, 0xdd, 0x60, 0, 0, 0, 0, length, protocol.0, HOP_LIMIT]);
        frame.extend(bytemuck::bytes_of(&[tuple.source, tuple.destination]));
    }
    frame.extend(payload);
    frame
}
