//! A node with an uplink, an open pod, a pod that policy shuts off, and a Service for each.

use std::net::{IpAddr, Ipv6Addr};

use bytemuck::Zeroable;
use fairlead_abi::*;
use fairlead_datapath::{Hook, Outcome, Packet, Scratch, TableId, fast_path, slow_path};

use crate::packet::{Frame, On};
use crate::tables::Memory;

pub const UPLINK: IfIndex = IfIndex(10);
pub const UPLINK_MAC: Mac = Mac([2; 6]);
pub const HOST_DEVICE: IfIndex = IfIndex(20);
pub const OPEN_POD: IfIndex = IfIndex(100);
pub const SHUT_POD: IfIndex = IfIndex(101);
pub const MTU: u16 = 1500;
pub const TUNNEL_PORT: u16 = 8472;
pub const SERVICE_PORT: u16 = 80;

/// Everyone who has an address: `10.0.SUBNET.HOST` and `fd00::SUBNETHOST`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Party {
    Node = 0x0001,
    OtherNode = 0x0002,
    Gateway = 0x0101,
    OpenPod = 0x0102,
    ShutPod = 0x0103,
    RemotePod = 0x0202,
    /// It leads to the open pod and the remote one.
    Service = 0x0801,
    ShutService = 0x0802,
    EmptyService = 0x0803,
    Stranger = 0x4001,
}

impl Party {
    pub fn ip(self, ipv6: bool) -> IpAddr {
        let [subnet, host] = (self as u16).to_be_bytes();
        match ipv6 {
            false => [10, 0, subnet, host].into(),
            true => Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, self as u16).into(),
        }
    }

    fn addresses(self) -> FamilyAddresses {
        [self.ip(false), self.ip(true)].into_iter().collect()
    }
}

/// Where a frame meets the logic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place(pub Hook, pub IfIndex);

pub struct Node {
    pub memory: Memory,
    scratch: Box<Scratch>,
}

impl Node {
    pub fn new() -> Self {
        let mut node = Self {
            memory: Memory::new(),
            scratch: Box::new(Scratch::zeroed()),
        };
        let mut settings = Settings {
            flags: SettingsFlags::MASQUERADE,
            timeouts: Timeouts::DEFAULT,
            host_device: HOST_DEVICE,
            tunnel_port: Port::new(TUNNEL_PORT),
            node: Party::Node.addresses(),
            gateway: Party::Gateway.addresses(),
            ..Settings::zeroed()
        };
        settings.uplinks[0] = Uplink {
            device: UPLINK,
            mac: UPLINK_MAC,
            reserved: 0,
        };
        let uplink = Device {
            source: settings.node,
            mtu: MTU,
            ..Device::zeroed()
        };
        node.memory.put(TableId::Settings, 0_u32, settings);
        (node.memory).put(TableId::HistoryEpoch, 0_u32, HistoryEpoch::OFF.next());
        node.memory.put(TableId::Devices, UPLINK, uplink);
        for ipv6 in [false, true] {
            node.add_addresses(ipv6);
            let both = [Party::OpenPod, Party::RemotePod];
            node.serve(Party::Service, &both, ipv6);
            node.serve(Party::ShutService, &[Party::ShutPod], ipv6);
            node.serve(Party::EmptyService, &[], ipv6);
        }
        node
    }

    fn add_addresses(&mut self, ipv6: bool) {
        let pod = |device, rules| Local {
            device,
            mtu: MTU,
            flags: LocalFlags::POD,
            ingress_rules: rules,
            egress_rules: rules,
            ..Local::default()
        };
        for (party, local) in [
            (Party::Node, Local::default()),
            (Party::Gateway, Local::default()),
            (Party::OpenPod, pod(OPEN_POD, RuleListId::OPEN)),
            // A list without rules allows nothing.
            (Party::ShutPod, pod(SHUT_POD, RuleListId(1))),
        ] {
            (self.memory).put(TableId::Locals, Address::from(party.ip(ipv6)), local);
        }
        let pods = RangeFlags::PODS | RangeFlags::NO_MASQUERADE;
        for (party, prefix_bits, flags) in [
            (Party::Node, 128, RangeFlags::NODE),
            (Party::OtherNode, 128, RangeFlags::NODE),
            (Party::OpenPod, 120, pods | RangeFlags::LOCAL_PODS),
            (Party::RemotePod, 120, pods),
            (Party::Service, 120, RangeFlags::SERVICES),
        ] {
            let key = RangeKey {
                prefix_bits,
                address: party.ip(ipv6).into(),
            };
            self.memory.put(TableId::Ranges, key, flags);
        }
    }

    fn serve(&mut self, service: Party, backends: &[Party], ipv6: bool) {
        let set = BackendSetId(2 * service as u32 + u32::from(ipv6));
        let service_port = ServicePortId(set.0.into());
        for (slot, party) in (0..).zip(backends) {
            let backend = Backend {
                address: party.ip(ipv6).into(),
                port: Port::new(8080),
                reserved: 0,
            };
            let key = MemberKey {
                service_port,
                backend,
                reserved: 0,
            };
            let member = Member {
                flags: MemberFlags::CLUSTER_LIST,
                backend_epoch: 1,
            };
            (self.memory).put(TableId::Backends, BackendKey { set, slot }, backend);
            self.memory.put(TableId::Members, key, member);
        }
        let choice = Choice {
            set,
            count: backends.len() as u32,
            action: match backends {
                [] => Action::REJECT,
                _ => Action::FORWARD,
            },
            ..Choice::default()
        };
        let frontend = Frontend {
            service_port,
            pod: choice,
            node: choice,
            outside: choice,
            ..Frontend::default()
        };
        for protocol in [Protocol::TCP, Protocol::UDP, Protocol::SCTP] {
            let key = FrontendKey {
                address: service.ip(ipv6).into(),
                port: Port::new(SERVICE_PORT),
                protocol,
                scope: Scope::ADDRESS,
            };
            self.memory.put(TableId::Frontends, key, frontend);
        }
    }

    /// At a pod's veth, the frame is one that the stack forwards and not the node's own.
    pub fn run(&mut self, Place(hook, device): Place, bytes: &[u8]) -> (Outcome, Frame) {
        let mut frame = Frame {
            bytes: bytes.to_vec(),
            device,
            is_from_node: matches!(hook, Hook::FromHost | Hook::ToNetwork),
            redirected_to: None,
            requeued: Vec::new(),
        };
        let (memory, scratch) = (&mut self.memory, &mut *self.scratch);
        let outcome = match hook {
            Hook::FromPod => process(&mut On::<0>(&mut frame), memory, scratch),
            Hook::ToPod => process(&mut On::<1>(&mut frame), memory, scratch),
            Hook::FromNetwork => process(&mut On::<2>(&mut frame), memory, scratch),
            Hook::ToNetwork => process(&mut On::<3>(&mut frame), memory, scratch),
            Hook::FromHost => process(&mut On::<4>(&mut frame), memory, scratch),
            Hook::Xdp => process(&mut On::<5>(&mut frame), memory, scratch),
        };
        (outcome, frame)
    }
}

fn process(packet: &mut impl Packet, memory: &mut Memory, scratch: &mut Scratch) -> Outcome {
    let outcome = fast_path(packet, memory).unwrap_or_else(|| slow_path(packet, memory, scratch));
    if let Some(report) = scratch.take_report() {
        fairlead_datapath::report(memory, report);
    }
    outcome
}
