//! Small UDP packets through a NodePort, for each CPU second of the node that forwards them.
//!
//! The node's device gets a NAPI thread, which does all that a NIC's interrupt would set
//! off. The router's end gets another, which takes over where the node's work ends. So the first
//! thread's CPU time is the node's, with none of the sender's or the receiver's in it.

use std::collections::BTreeSet;
use std::io::{self, IoSliceMut};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{fs, iter};

use fairlead_abi::Counter;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::socket::{MsgFlags, MultiHeaders, recvmmsg, setsockopt, sockopt};
use nix::unistd::Pid;

use super::load::Budget;
use super::testbed::{PORT, Setup, Testbed, any};
use super::{Form, Row, Target, Unit};
use crate::{Host, Lab, Node, deadline};

/// Makes a 64-byte Ethernet frame.
const PAYLOAD: usize = 18;
/// As many as one NAPI poll takes.
const BURST: usize = 64;
const FLOWS: usize = 64;

pub fn measure(form: Form) -> Vec<Row> {
    let testbed = Testbed::start(form, Lab::builder().native_xdp());
    let budget = Budget {
        time: Duration::from_millis(100),
        steps: form.pick(FLOWS as u32, 5000, 5000),
    };
    // On one CPU each stage finishes its burst before the next begins, and none wakes another CPU.
    let mut cpu = CpuSet::new();
    (sched_getcpu().and_then(|current| cpu.set(current))).expect("choosing a CPU");
    let comparison = testbed.compare(
        |setup| setup.expect(Stream::open(&testbed, setup, cpu)),
        |stream| {
            let setup = stream.setup;
            setup.expect(setup.outside.enter(|| stream.turn(budget)))
        },
    );
    let title = "Small UDP packets per CPU second, NodePort to a remote backend, XDP";
    Vec::from(comparison.rows(
        "udp-forwarding",
        title,
        Unit::PerSecond,
        Target::AtLeast(3.5),
    ))
}

struct Stream<'a> {
    setup: &'a Setup,
    node: &'a Node,
    poller: Pid,
    cpu: CpuSet,
    senders: Vec<UdpSocket>,
    sink: UdpSocket,
}

impl<'a> Stream<'a> {
    fn open(testbed: &'a Testbed, setup: &'a Setup, cpu: CpuSet) -> io::Result<Self> {
        let node = testbed.near(setup);
        node.gro_on("eth0");
        let poller = poll_in_thread(node, "eth0", &cpu)?;
        poll_in_thread(testbed.lab(setup).router(), node.name(), &cpu)?;
        // One call then sends a burst, which is cut into packets later.
        setup.outside.run("ethtool -K eth0 tx on");

        let sink = setup.backend.enter(|| UdpSocket::bind(any(PORT)))?;
        sink.set_read_timeout(Some(deadline()))?;
        setsockopt(&sink, sockopt::RcvBufForce, &(4 << 20))?;
        let establish = || {
            let sender = UdpSocket::bind(any(0))?;
            sender.set_read_timeout(Some(deadline()))?;
            sender.connect(setup.node_port)?;
            sender.send(&[0])?;
            sink.send_to(&[0], sink.recv_from(&mut [0])?.1)?;
            sender.recv(&mut [0])?;
            setsockopt(&sender, sockopt::UdpGsoSegment, &(PAYLOAD as i32))?;
            Ok(sender)
        };
        let senders = || iter::repeat_with(establish).take(FLOWS).collect();
        let senders: io::Result<_> = setup.outside.enter(senders);
        Ok(Self {
            setup,
            node,
            poller,
            cpu,
            senders: senders?,
            sink,
        })
    }

    /// Each burst must arrive in full before the next is sent, so no lost packet can count.
    fn turn(&self, budget: Budget) -> io::Result<f64> {
        sched_setaffinity(Pid::from_raw(0), &self.cpu)?;
        let is_ours = self.node.agent.is_running();
        let by_xdp = || is_ours.then(|| self.node.counter(Counter::XdpForwarded));
        let (xdp_before, time_before) = (by_xdp(), cpu_time(self.poller)?);
        let mut headers = MultiHeaders::<()>::preallocate(BURST, None);
        let mut room = [[0; PAYLOAD + 1]; BURST];
        let mut packets = 0;
        budget.rate(|| {
            self.senders[packets / BURST % FLOWS].send(&[0; PAYLOAD * BURST])?;
            let mut slices = room.each_mut().map(|bytes| [IoSliceMut::new(bytes)]);
            let (sink, flags) = (self.sink.as_raw_fd(), MsgFlags::empty());
            let arrived = recvmmsg(sink, &mut headers, &mut slices, flags, None)?;
            if arrived.filter(|packet| packet.bytes == PAYLOAD).count() != BURST {
                return Err(io::Error::other("packets of a burst were lost"));
            }
            packets += BURST;
            Ok(())
        })?;
        let time = cpu_time(self.poller)? - time_before;
        if let Some((before, after)) = xdp_before.zip(by_xdp()) {
            // XDP leaves a few to TC, which keeps the neighbours resolved.
            let share = (after - before) as f64 / packets as f64;
            assert!(share > 0.9, "XDP forwarded only {share} of the packets");
        }
        Ok(packets as f64 / time.as_secs_f64())
    }
}

/// Gives one of the lab's devices a NAPI thread, which ends with the device.
fn poll_in_thread(host: &Host, device: &str, cpu: &CpuSet) -> io::Result<Pid> {
    let pollers = || -> io::Result<BTreeSet<Pid>> {
        let pollers = fs::read_dir("/proc")?.flatten().filter_map(|entry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let name = fs::read_to_string(entry.path().join("comm")).ok()?;
            (name.starts_with(&format!("napi/{device}-"))).then_some(Pid::from_raw(pid))
        });
        Ok(pollers.collect())
    };
    let before = pollers()?;
    host.enter(|| fs::write(format!("/sys/class/net/{device}/threaded"), "1"))?;
    let new = Vec::from_iter(&pollers()? - &before);
    let [poller] = new[..] else {
        return Err(io::Error::other(format!(
            "found {} new NAPI threads, not one: this row needs the machine's own PID namespace",
            new.len()
        )));
    };
    sched_setaffinity(poller, cpu)?;
    Ok(poller)
}

fn cpu_time(thread: Pid) -> io::Result<Duration> {
    let text = fs::read_to_string(format!("/proc/{thread}/schedstat"))?;
    let nanoseconds = text.split(' ').next().and_then(|field| field.parse().ok());
    (nanoseconds.map(Duration::from_nanos)).ok_or_else(|| io::Error::other("a strange schedstat"))
}
