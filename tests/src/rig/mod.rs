//! One node's real programs, fed made-up packets. There is no agent: tests fill the maps.

mod frame;

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::RwLock;
use std::sync::atomic::{AtomicU32, Ordering};

use bytemuck::Zeroable;
use fairlead_abi::maps::programs;
use fairlead_abi::{
    Action, Backend, BackendKey, BackendSetId, Choice, ChoiceFlags, Device, DeviceFlags,
    DropReason, FamilyAddresses, Frontend, FrontendKey, IfIndex, Local, LocalFlags, Mac, Member,
    MemberFlags, MemberKey, Port, Protocol, RangeFlags, RangeKey, Scope, ServicePortId, Settings,
    SettingsFlags, Timeouts, Uplink,
};
use fairlead_kernel::flows::{self, Swept};
use fairlead_kernel::test_run::{self, Place, SteppedMove};
pub use fairlead_kernel::test_run::{TestRun, Verdict};
use fairlead_kernel::{Datapath, DatapathOptions, FlowTable, Maps, Programs, objects};
use ipnet::IpNet;

pub use self::frame::{ETHERNET, Frame, Reading, Segment};
use crate::addresses::{self, gateway, node_subnet, nth, pod_range};
use crate::{Family, Namespace, SeenFlow};

pub const ROUTER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// Every device has it, and every made-up frame is addressed to it.
const NODE_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0xd];
pub const TUNNEL_PORT: u16 = 8472;
pub const MTU: u16 = 1500;
const UPLINK: IfIndex = IfIndex(10);
const HOST_DEVICE: IfIndex = IfIndex(20);
const FIRST_POD_DEVICE: u32 = 100;

/// Where a packet meets the programs. Pods are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum At {
    Xdp,
    FromNetwork,
    /// Sent by the node itself.
    ToNetwork,
    /// Forwarded by the node's stack.
    ForwardedToNetwork,
    FromHost,
    Loopback,
    FromPod(u32),
    /// Sent by the node itself.
    ToPod(u32),
    ForwardedToPod(u32),
}

/// The first node of the lab's address plan, with an uplink to a router.
pub struct Rig {
    datapath: Datapath,
    programs: RwLock<Programs>,
    sets: AtomicU32,
}

pub fn node_ip(family: Family) -> IpAddr {
    other_node_ip(family, 0)
}

pub fn other_node_ip(family: Family, node: u32) -> IpAddr {
    nth(node_subnet(family, 0), 11 + node)
}

pub fn pod_ip(family: Family, pod: u32) -> IpAddr {
    nth(pod_range(family, 0), 2 + pod)
}

pub fn remote_pod_ip(family: Family, pod: u32) -> IpAddr {
    nth(pod_range(family, 1), 2 + pod)
}

pub fn outside_ip(family: Family) -> IpAddr {
    nth(addresses::outside_subnet(family), 2)
}

pub fn pod_device(pod: u32) -> IfIndex {
    IfIndex(FIRST_POD_DEVICE + pod)
}

impl Rig {
    /// Runs `work` in a namespace of its own, on a node with so many pods.
    pub fn with<T: Send>(pods: u32, max_flows: u32, work: impl FnOnce(&Self) -> T + Send) -> T {
        let options = DatapathOptions {
            max_flows: Some(max_flows),
            deferred_programs: [programs::TC, &[programs::XDP]].concat(),
            ..DatapathOptions::default()
        };
        let load = || Datapath::unpinned(objects::PROGRAMS, &options);
        Self::loaded_by(load, pods, work)
    }

    /// The same at the start of a resize, whose programs are for [`Self::switch_to`].
    pub fn mid_resize(pods: u32, max_flows: u32, work: impl FnOnce(&Self, SteppedMove) + Send) {
        let options = DatapathOptions {
            max_flows: Some(max_flows),
            deferred_programs: [programs::TC, &[programs::XDP]].concat(),
            ..DatapathOptions::default()
        };
        // The namespace has a mount of its own there.
        let bpffs = Path::new("/sys/fs/bpf/fairlead");
        let load = || Datapath::open(objects::PROGRAMS, bpffs, &options);
        Self::loaded_by(load, pods, |rig| {
            let resize = SteppedMove::begin(objects::PROGRAMS, bpffs, 2 * max_flows);
            work(rig, resize.unwrap_or_else(|error| panic!("{error}")));
        });
    }

    fn loaded_by<T: Send>(
        load: impl FnOnce() -> fairlead_kernel::Result<Datapath> + Send,
        pods: u32,
        work: impl FnOnce(&Self) -> T + Send,
    ) -> T {
        let namespace = Namespace::create();
        let mut commands = String::from("link set lo up\n");
        let pods_devices = (0..pods).map(pod_device);
        let [own_mac, mac] =
            [NODE_MAC, ROUTER_MAC].map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":"));
        for IfIndex(index) in [UPLINK, HOST_DEVICE].into_iter().chain(pods_devices) {
            let peer = index + 10_000;
            commands += &format!(
                "link add d{index} index {index} address {own_mac} up \
                 type veth peer name d{peer} index {peer}\n\
                 link set d{peer} up\n"
            );
        }
        let uplink = UPLINK.0;
        for family in Family::BOTH {
            let subnet = node_subnet(family, 0);
            let (router, prefix) = (gateway(subnet), subnet.prefix_len());
            commands += &format!(
                "address add {}/{prefix} dev d{uplink} {}\n\
                 neighbour add {router} lladdr {mac} dev d{uplink}\n\
                 route add default via {router} dev d{uplink}\n",
                node_ip(family),
                family.pick("", "nodad"),
            );
        }
        namespace.configure(&commands);
        namespace.enter(|| {
            for name in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
                fs::write(format!("/proc/sys/net/{name}"), "1").expect("turning forwarding on");
            }
            let datapath = load().unwrap_or_else(|error| panic!("{error}"));
            let rig = Self {
                programs: RwLock::new(datapath.programs().clone()),
                datapath,
                sets: AtomicU32::new(1),
            };
            rig.describe_node();
            (0..pods).for_each(|pod| rig.add_pod(pod, pod));
            work(&rig)
        })
    }

    fn describe_node(&self) {
        let both = |ip: &dyn Fn(Family) -> IpAddr| Family::BOTH.into_iter().map(ip).collect();
        let node: FamilyAddresses = both(&node_ip);
        self.change_settings(|settings| {
            *settings = Settings {
                flags: SettingsFlags::MASQUERADE,
                timeouts: Timeouts::DEFAULT,
                host_device: HOST_DEVICE,
                tunnel_port: Port::new(TUNNEL_PORT),
                node,
                gateway: both(&|family| gateway(pod_range(family, 0))),
                ..Settings::zeroed()
            };
            settings.uplinks[0] = Uplink {
                device: UPLINK,
                mac: Mac(NODE_MAC),
                reserved: 0,
            };
        });
        let uplink = Device {
            source: node,
            outward: FamilyAddresses::NONE,
            mtu: MTU,
            flags: DeviceFlags::NONE,
        };
        self.maps().devices.insert(&UPLINK, &uplink).unwrap();
        for family in Family::BOTH {
            let own = [
                (node_ip(family), LocalFlags::NODE_PORTS),
                (gateway(pod_range(family, 0)), LocalFlags::NONE),
            ];
            for (ip, flags) in own {
                self.maps()
                    .locals
                    .insert(
                        &ip.into(),
                        &Local {
                            flags,
                            ..Local::default()
                        },
                    )
                    .unwrap();
            }
            let pods = RangeFlags::PODS | RangeFlags::NO_MASQUERADE;
            self.add_range(addresses::cluster_range(family), pods);
            self.add_range(pod_range(family, 0), pods | RangeFlags::LOCAL_PODS);
            self.add_range(addresses::service_range(family), RangeFlags::SERVICES);
            for node in 0..2 {
                self.add_range(
                    other_node_ip(family, node).into(),
                    RangeFlags::NODE | RangeFlags::NO_MASQUERADE,
                );
            }
        }
    }

    pub fn datapath(&self) -> &Datapath {
        &self.datapath
    }

    /// Packets meet these programs from now on.
    pub fn switch_to(&self, programs: &Programs) {
        *self.programs.write().unwrap() = programs.clone();
    }

    pub fn maps(&self) -> &Maps {
        self.datapath.maps()
    }

    /// Every flow, as its client's direction has it.
    pub fn flows(&self) -> Vec<SeenFlow> {
        SeenFlow::all(self.maps())
    }

    /// Makes every flow seem idle for so many seconds more.
    pub fn age_flows(&self, seconds: u32) {
        fn age<const N: usize>(table: &FlowTable<N>, seconds: u32) {
            for (slot, mut flow) in table.slots.entries().map(Result::unwrap) {
                if flow.status.state.is_live() {
                    flow.last_seen.0 = flow.last_seen.0.checked_sub(seconds).expect("more uptime");
                    table.slots.insert(&slot, &flow).unwrap();
                }
            }
        }
        age(&self.maps().flows_v4, seconds);
        age(&self.maps().flows_v6, seconds);
    }

    pub fn sweep(&self) -> Swept {
        flows::sweep(self.maps(), self.datapath.programs()).unwrap()
    }

    pub fn change_settings(&self, change: impl FnOnce(&mut Settings)) {
        let mut settings = self
            .maps()
            .settings
            .get(&0)
            .unwrap()
            .expect("arrays have no gaps");
        change(&mut settings);
        self.maps().settings.insert(&0, &settings).unwrap();
    }

    pub fn add_range(&self, range: IpNet, flags: RangeFlags) {
        let prefix_bits = u32::from(128 - range.max_prefix_len() + range.prefix_len());
        let key = RangeKey {
            prefix_bits,
            address: range.network().into(),
        };
        self.maps().ranges.insert(&key, &flags).unwrap();
    }

    /// Gives the addresses of pod number `address` to the veth of pod number `pod`.
    pub fn add_pod(&self, pod: u32, address: u32) {
        let local = Local {
            device: pod_device(pod),
            pod_mac: Mac([2, 0, 0, 0, 1, pod as u8]),
            mtu: MTU,
            flags: LocalFlags::POD,
            ..Local::default()
        };
        for family in Family::BOTH {
            self.maps()
                .locals
                .insert(&pod_ip(family, address).into(), &local)
                .unwrap();
        }
    }

    /// Adds or replaces a frontend that treats all clients alike. Without backends it rejects.
    pub fn serve(
        &self,
        address: SocketAddr,
        protocol: Protocol,
        backends: &[SocketAddr],
        flags: ChoiceFlags,
    ) {
        self.add_frontend(address, protocol, backends, flags);
        self.maps().generation.raise_for_all().unwrap();
    }

    /// The same, without telling open flows.
    pub fn add_frontend(
        &self,
        address: SocketAddr,
        protocol: Protocol,
        backends: &[SocketAddr],
        flags: ChoiceFlags,
    ) {
        let maps = self.maps();
        let key = FrontendKey {
            address: address.ip().into(),
            port: Port::new(address.port()),
            protocol,
            scope: Scope::ADDRESS,
        };
        let number = self.sets.fetch_add(1, Ordering::Relaxed);
        let (set, service_port) = (BackendSetId(number), ServicePortId(number.into()));
        for (slot, backend) in (0..).zip(backends) {
            let backend = Backend {
                address: backend.ip().into(),
                port: Port::new(backend.port()),
                reserved: 0,
            };
            maps.backends
                .insert(&BackendKey { set, slot }, &backend)
                .unwrap();
            let member = Member {
                flags: MemberFlags::CLUSTER_LIST,
                backend_epoch: 1,
            };
            maps.members
                .insert(
                    &MemberKey {
                        service_port,
                        backend,
                        reserved: 0,
                    },
                    &member,
                )
                .unwrap();
        }
        let action = if backends.is_empty() {
            Action::REJECT
        } else {
            Action::FORWARD
        };
        let choice = Choice {
            set,
            count: backends.len() as u32,
            action,
            flags,
            reserved: 0,
        };
        let frontend = Frontend {
            service_port,
            pod: choice,
            node: choice,
            outside: choice,
            ..Frontend::default()
        };
        maps.frontends.insert(&key, &frontend).unwrap();
    }

    /// The program for a hook, and where it believes itself to be.
    pub fn hook(at: At) -> (&'static str, Place) {
        let (program, device, arrived_on) = match at {
            At::Xdp => return (programs::XDP, Place::Xdp { device: UPLINK }),
            At::FromNetwork => (programs::FROM_NETWORK, UPLINK, UPLINK),
            At::ToNetwork => (programs::TO_NETWORK, UPLINK, IfIndex::NONE),
            At::ForwardedToNetwork => (programs::TO_NETWORK, UPLINK, UPLINK),
            At::FromHost => (programs::FROM_HOST, HOST_DEVICE, IfIndex::NONE),
            At::Loopback => (programs::FROM_HOST, IfIndex::LOOPBACK, IfIndex::NONE),
            At::FromPod(pod) => (programs::FROM_POD, pod_device(pod), pod_device(pod)),
            At::ToPod(pod) => (programs::TO_POD, pod_device(pod), IfIndex::NONE),
            At::ForwardedToPod(pod) => (programs::TO_POD, pod_device(pod), UPLINK),
        };
        (program, Place::Tc { device, arrived_on })
    }

    pub fn run(&self, at: At, frame: &Frame) -> (Verdict, Frame) {
        let (program, place) = Self::hook(at);
        let programs = self.programs.read().unwrap();
        let program = programs.fd(program).unwrap();
        let trial =
            test_run::run(program, place, &frame.0, 1).unwrap_or_else(|error| panic!("{error}"));
        (trial.verdict, Frame(trial.frame))
    }

    /// Like the kernel, hands TC what XDP passes.
    pub fn receive(&self, at: At, frame: &Frame) -> (Verdict, Frame) {
        match self.run(at, frame) {
            (Verdict::Pass, passed) if at == At::Xdp => {
                assert_eq!(passed, *frame, "XDP changed a packet that it left to TC");
                self.run(At::FromNetwork, frame)
            }
            ended => ended,
        }
    }

    /// Sends a packet that must not be dropped, and reads what comes out.
    #[track_caller]
    pub fn send(&self, at: At, (from, to): (SocketAddr, SocketAddr), segment: Segment) -> Reading {
        self.forward(at, &Frame::new(from, to, segment))
    }

    #[track_caller]
    pub fn forward(&self, at: At, frame: &Frame) -> Reading {
        let (verdict, out) = self.receive(at, frame);
        assert_ne!(
            verdict,
            Verdict::Drop,
            "at {at:?}, with drops so far {:?}",
            self.drops()
        );
        out.read()
    }

    /// Sends a packet that must go no further, and says why it did not.
    #[track_caller]
    pub fn refusal(&self, at: At, frame: &Frame) -> DropReason {
        let before = self.drops();
        let (verdict, _) = self.receive(at, frame);
        let raised = self
            .drops()
            .into_iter()
            .find(|count| !before.contains(count));
        raised
            .unwrap_or_else(|| panic!("not dropped at {at:?}: {verdict:?}"))
            .0
    }

    pub fn drops(&self) -> Vec<(DropReason, u64)> {
        let counts = DropReason::ALL
            .iter()
            .map(|&reason| (reason, self.maps().drops(reason).unwrap()));
        counts.filter(|&(_, count)| count != 0).collect()
    }

    /// Completes a TCP handshake, and returns the ends as the server sees them.
    #[track_caller]
    pub fn connect(
        &self,
        client: At,
        ends: (SocketAddr, SocketAddr),
        server: At,
    ) -> (SocketAddr, SocketAddr) {
        let seen = self.send(client, ends, Segment::SYN).ends();
        assert_eq!(
            self.send(server, (seen.1, seen.0), Segment::SYN_ACK).ends(),
            (ends.1, ends.0)
        );
        assert_eq!(self.send(client, ends, Segment::ACK).ends(), seen);
        seen
    }
}
