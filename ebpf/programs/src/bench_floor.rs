//! The benchmark's programs: the floor, which is the least that a stateful balancer can do, and
//! a generator that hands the program under test a fresh packet on every run.

#![no_std]
#![no_main]

mod runtime;

use aya_ebpf::bindings::{TC_ACT_OK, xdp_action};
use aya_ebpf::btf_maps::{LruHashMap, PerCpuArray, ProgramArray};
use aya_ebpf::macros::{btf_map, classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use fairlead_abi::bench_floor::{BACKEND_PORT, FloorTarget, Template};
use fairlead_abi::{Addr, FlowKey, Port, Protocol, Side, Tuple, V4};

#[btf_map(name = "template")]
static TEMPLATE: PerCpuArray<Template, 1> = PerCpuArray::new();
#[btf_map(name = "xdp_subject")]
static XDP_SUBJECT: ProgramArray<1> = ProgramArray::new();
#[btf_map(name = "tc_subject")]
static TC_SUBJECT: ProgramArray<1> = ProgramArray::new();
/// The benchmark sets its size.
#[btf_map(name = "floor_flows")]
static FLOOR_FLOWS: LruHashMap<FlowKey<V4>, FloorTarget, 1> = LruHashMap::new();

#[inline(always)]
fn frame<T>(start: usize, end: usize) -> Option<&'static mut T> {
    // SAFETY: the packet is this run's alone, and the bounds are checked.
    (start + size_of::<T>() <= end).then(|| unsafe { &mut *(start as *mut T) })
}

#[inline(always)]
fn restore(start: usize, end: usize) -> Option<()> {
    // SAFETY: one thread runs the benchmark on each CPU.
    let template = unsafe { &mut *TEMPLATE.get_ptr_mut(0)? };
    template.packet_number = template.packet_number.wrapping_add(1);
    let flow = template.flow();
    *frame(start, end)? = template.frame;
    if template.is_ipv6 != 0 {
        Template::vary::<true>(frame(start, end)?, flow);
    } else {
        Template::vary::<false>(frame(start, end)?, flow);
    }
    Some(())
}

#[xdp(frags)]
pub fn xdp_generator(context: XdpContext) -> u32 {
    restore(context.data(), context.data_end());
    // SAFETY: the subject is an XDP program.
    unsafe { XDP_SUBJECT.tail_call(&context, 0) };
    xdp_action::XDP_ABORTED
}

#[classifier]
pub fn tc_generator(context: TcContext) -> i32 {
    restore(context.data(), context.data_end());
    // SAFETY: the subject is a TC program.
    unsafe { TC_SUBJECT.tail_call(&context, 0) };
    TC_ACT_OK
}

/// Behind the generators, these measure what the generators cost.
#[xdp(frags)]
pub fn xdp_nothing(_: XdpContext) -> u32 {
    xdp_action::XDP_PASS
}

#[classifier]
pub fn tc_nothing(_: TcContext) -> i32 {
    TC_ACT_OK
}

/// Ethernet, IPv4 and TCP, in words of 16 bits.
#[repr(C)]
struct Headers {
    macs: [[u16; 3]; 2],
    ether_type: u16,
    version: [u8; 2],
    ip_middle: [u16; 3],
    protocol: [u8; 2],
    ip_checksum: u16,
    source: [u16; 2],
    destination: [u16; 2],
    source_port: Port,
    destination_port: Port,
    tcp_middle: [u16; 6],
    tcp_checksum: u16,
}

#[inline(always)]
fn patched(checksum: u16, change: u32) -> u16 {
    let sum = u32::from(!checksum) + change;
    let sum = (sum & 0xffff) + (sum >> 16);
    !((sum + (sum >> 16)) as u16)
}

#[inline(always)]
fn balance(headers: &mut Headers) -> Option<()> {
    let is_tcp = headers.ether_type == 0x0800_u16.to_be()
        && headers.version[0] == 0x45
        && headers.protocol[1] == Protocol::TCP.0;
    is_tcp.then_some(())?;
    let key = FlowKey {
        tuple: Tuple {
            source: Addr([bytemuck::cast(headers.source)]),
            destination: Addr([bytemuck::cast(headers.destination)]),
            source_port: headers.source_port,
            destination_port: headers.destination_port,
        },
        protocol: Protocol::TCP,
        side: Side::NETWORK,
        reserved: 0,
    };
    // SAFETY: no entry is evicted during a measurement.
    let target = match unsafe { FLOOR_FLOWS.get(key) } {
        Some(&target) => target,
        None => {
            let target = FloorTarget {
                address: [10_u16.to_be(), headers.source[1]],
                port: Port::new(BACKEND_PORT),
            };
            FLOOR_FLOWS.insert(key, target, 0).ok()?;
            target
        }
    };
    let (old, new) = (headers.destination, target.address);
    let address = [!old[0], !old[1], new[0], new[1]]
        .into_iter()
        .map(u32::from)
        .sum();
    let port = u32::from(!headers.destination_port.word()) + u32::from(target.port.word());
    headers.ip_checksum = patched(headers.ip_checksum, address);
    headers.tcp_checksum = patched(headers.tcp_checksum, address + port);
    headers.destination = new;
    headers.destination_port = target.port;
    headers.macs = [headers.macs[1], headers.macs[0]];
    Some(())
}

#[xdp(frags)]
pub fn floor(context: XdpContext) -> u32 {
    match frame(context.data(), context.data_end()).and_then(balance) {
        Some(()) => xdp_action::XDP_TX,
        None => xdp_action::XDP_PASS,
    }
}
