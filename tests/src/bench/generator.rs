//! Times one program on generated packets.
//!
//! A repeated test run feeds a program its own output, so a generator restores the packet each time,
//! varies its source and jumps to the subject. The generator's own cost is taken off.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Barrier;
use std::thread;

use aya::maps::{Map, PerCpuArray, PerCpuValues};
use aya::programs::Program;
use aya::{Ebpf, EbpfLoader};
use fairlead_abi::Counter;
use fairlead_abi::bench_floor::{BACKEND_PORT, FRAME_BYTES, Template};
use fairlead_kernel::objects;
use fairlead_kernel::test_run::{self, TestRun};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::Family;
use crate::addresses::{load_balancer_range, nth};
use crate::rig::{At, Frame, Rig, Segment, Verdict, node_ip};

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    /// It is XDP and IPv4.
    Floor,
    Fairlead(At, Family),
}

/// Packets from outside to a load balancer's address, with backends on another node.
#[derive(Clone, Copy)]
pub struct Load {
    /// A power of two. Each CPU has so many of its own.
    pub flows: u32,
    pub segment: Segment,
    /// On each CPU.
    pub packets: u32,
    pub cpus: usize,
    pub is_scattered: bool,
}

pub fn frontend(family: Family) -> SocketAddr {
    SocketAddr::new(nth(load_balancer_range(family), 1), 80)
}

/// The packet of one flow, as the generator makes it. For IPv4 it is 64 bytes long, then padding.
pub fn packet(family: Family, segment: Segment, flow: u32) -> Frame {
    let first_client = family
        .pick("100.64.0.0:32768", "[2001:db8:64::]:32768")
        .parse();
    let payload = &[0; 10][..family.pick(10, 6)];
    let frame = Frame::with_payload(first_client.unwrap(), frontend(family), segment, payload);
    let mut words = [0; FRAME_BYTES / 2];
    bytemuck::cast_slice_mut(&mut words)[..frame.0.len()].copy_from_slice(&frame.0);
    family.pick(
        Template::vary::<false> as fn(&mut _, _),
        Template::vary::<true>,
    )(&mut words, flow);
    Frame(bytemuck::cast_slice(&words).to_vec())
}

/// The CPUs that this process may use.
pub fn cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    Vec::from_iter((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)))
}

pub struct Generator<'a> {
    rig: &'a Rig,
    object: Ebpf,
    packet_number: u32,
}

impl<'a> Generator<'a> {
    pub fn new(rig: &'a Rig, floor_entries: u32) -> Self {
        let object = objects::inflate(objects::BENCH_FLOOR).unwrap();
        let mut loader = EbpfLoader::new();
        let mut object = loader
            .map_max_entries("floor_flows", floor_entries)
            .load(&object)
            .unwrap();
        for (name, program) in object.programs_mut() {
            let loaded = match program {
                Program::Xdp(program) => program.load(),
                Program::SchedClassifier(program) => program.load(),
                _ => continue,
            };
            loaded.unwrap_or_else(|error| panic!("loading {name}: {error}"));
        }
        Self {
            rig,
            object,
            packet_number: 0,
        }
    }

    /// Nanoseconds for each packet on each CPU, once the counters and the last packet show real work.
    pub fn cost(&mut self, subject: Subject, load: Load) -> f64 {
        let (hook, family, program) = match subject {
            Subject::Floor => (At::Xdp, Family::V4, "floor"),
            Subject::Fairlead(hook, family) => (hook, family, Rig::hook(hook).0),
        };
        let nothing = if hook == At::Xdp {
            "xdp_nothing"
        } else {
            "tc_nothing"
        };
        let (generator, _) = self.run(nothing, (hook, family), load);

        let counter = match hook {
            _ if load.segment == Segment::SYN => Counter::FlowsCreated,
            At::Xdp => Counter::XdpForwarded,
            _ => Counter::TcForwarded,
        };
        let count = |rig: &Rig| rig.maps().counter(counter).unwrap();
        let before = count(self.rig);
        let (both, mut last) = self.run(program, (hook, family), load);
        let (counted, sent) = (
            count(self.rig) - before,
            u64::from(load.packets) * load.cpus as u64,
        );
        // XDP leaves a packet to TC every few seconds.
        assert!(
            subject == Subject::Floor || counted + 2 + sent / 1000 >= sent,
            "{counted} of {sent}"
        );
        if last.verdict == Verdict::Pass {
            last = self
                .run(program, (hook, family), Load { packets: 1, ..load })
                .1;
        }
        let out = Frame(last.frame).read();
        assert_eq!(
            (last.verdict, out.destination.port()),
            (Verdict::Redirect, BACKEND_PORT)
        );
        assert!(subject == Subject::Floor || out.source.ip() == node_ip(family));
        both - generator
    }

    fn run(&mut self, subject: &str, (hook, family): (At, Family), load: Load) -> (f64, TestRun) {
        type Bytes = [u8; size_of::<Template>()];
        let (frame, cpus) = (packet(family, load.segment, 0).0, &cpus()[..load.cpus]);
        let template = |cpu| Template {
            frame: bytemuck::pod_read_unaligned(&frame),
            mask: load.flows - 1,
            packet_number: self.packet_number,
            first_flow: load.flows * cpus.iter().position(|&it| it == cpu).unwrap_or(0) as u32,
            stride: if load.is_scattered {
                Template::SCATTERED
            } else {
                1
            },
            is_ipv6: (family == Family::V6).into(),
        };
        let all = (0..aya::util::nr_cpus().unwrap()).map(|cpu| bytemuck::cast(template(cpu)));
        let all = PerCpuValues::<Bytes>::try_from(Vec::from_iter(all)).unwrap();
        let map = self.object.map_mut("template").unwrap();
        PerCpuArray::try_from(map).unwrap().set(0, all, 0).unwrap();
        self.packet_number = self.packet_number.wrapping_add(load.packets);

        let kind = if hook == At::Xdp { "xdp" } else { "tc" };
        let Some(Map::ProgramArray(jumps)) = self.object.map(&format!("{kind}_subject")) else {
            panic!("the floor has no {kind}_subject");
        };
        test_run::set_tail_call(jumps.fd().as_fd(), self.fd(subject)).unwrap();
        let (generator, frame) = (self.fd(&format!("{kind}_generator")), &frame);
        let start = Barrier::new(cpus.len());
        let on = |cpu: usize| {
            let mut only = CpuSet::new();
            only.set(cpu)
                .and_then(|()| sched_setaffinity(Pid::from_raw(0), &only))
                .unwrap();
            start.wait();
            test_run::run(generator, Rig::hook(hook).1, frame, load.packets).unwrap()
        };
        let mut trials = thread::scope(|scope| {
            let threads = Vec::from_iter(cpus.iter().map(|&cpu| scope.spawn(move || on(cpu))));
            Vec::from_iter(threads.into_iter().map(|it| it.join().unwrap()))
        });
        let total: u128 = trials.iter().map(|it| it.duration.as_nanos()).sum();
        (total as f64 / cpus.len() as f64, trials.remove(0))
    }

    fn fd(&self, name: &str) -> BorrowedFd<'_> {
        match self.object.program(name) {
            Some(program) => program.fd().unwrap().as_fd(),
            None => self.rig.datapath().programs().fd(name).unwrap(),
        }
    }
}
