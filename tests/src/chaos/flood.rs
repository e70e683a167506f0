//! Far more flows than there is room for, none of which is ever answered.

use std::net::SocketAddr;
use std::thread;

use fairlead_abi::Counter;
use socket2::{Domain, Socket, Type};

use super::Run;
use super::load::Load;
use super::testbed::Testbed;
use crate::addresses::{nth, outside_subnet};
use crate::client::attempt;
use crate::{Family, Host, Outcome, Protocol, SeenFlow, Service, deadline};

/// The most packets in flight. More could overflow the kernel's backlog of 1,000, which would drop
/// the load's packets too.
const BURST: u32 = 256;

pub fn run(testbed: &Testbed, run: &Run) {
    let (lab, node) = (&testbed.lab, testbed.node());
    let max_flows = run.pick(2048, 16_384);
    let flag = format!("--max-flows={max_flows}");
    testbed.restart(&[&flag]);
    assert_eq!(node.max_flows(), max_flows);

    let unused = lab.families().map(|family| nth(outside_subnet(family), 99));
    let nowhere = Host::new("nowhere", (**lab.outside()).clone(), unused.collect());
    for ip in nowhere.ips() {
        lab.router()
            .configure(&format!("route replace blackhole {ip}"));
    }
    let sink = lab.numbered_service("sink").exposed().backends([&nowhere]);
    lab.apply_service(&sink);
    lab.wait_for_sync();

    let opened = || node.metric(r#"fairlead_datapath_events_total{event="flows_created"}"#);
    let memory = || node.metric("process_resident_memory_bytes") >> 10;
    let memory_before = memory();
    let established_only = Load {
        new_connections: false,
        ..Load::STEADY
    };
    established_only.during(testbed, || {
        for (family, protocol) in lab.variants() {
            let version = family.pick("v4", "v6");
            // The metrics of large tables lag.
            let table = |name| {
                let mut maps = testbed.status().datapath.maps.into_iter();
                let name = format!("{name}_{version}");
                maps.find(|it| it.name == name).expect("a flow table")
            };
            let opened_before = opened();
            let (tried, answered) = thread::scope(|scope| {
                let flood =
                    scope.spawn(|| send(testbed, &sink, (family, protocol), 10 * max_flows));
                connect_until(testbed, family, || flood.is_finished())
            });
            assert!(answered * 100 >= tried * 99, "{answered} of {tried} opened");
            let flows = opened() - opened_before;
            assert!(flows >= u64::from(10 * max_flows), "only {flows} flows");
            let is_flood = |flow: &&SeenFlow| flow.translated.1.ip() == nowhere.ip(family);
            let held = node.flows();
            assert!(!held.iter().filter(is_flood).any(|flow| flow.is_assured));
            let fill = table("pending");
            let (pending, room) = (fill.entries, fill.capacity);
            assert!(pending > room / 2, "the status shows {pending} of {room}");
            println!(
                "  {family} {protocol}: {flows} flows at a table of {max_flows}; meanwhile \
                 {answered} of {tried} new connections opened"
            );
        }
    });
    let memory_after = memory();
    println!("  the agent's memory went from {memory_before} to {memory_after} KiB");
    assert!(memory_after < memory_before + (16 << 10));
    lab.delete_service(&sink);
    testbed.restart(&[]);
}

/// Opens connections on each path in turn, and returns how many it tried and how many opened.
fn connect_until(testbed: &Testbed, family: Family, is_over: impl Fn() -> bool) -> (usize, usize) {
    let mut paths = testbed.paths();
    paths.retain(|(_, _, to)| to.is_ipv4() == (family == Family::V4));
    let (mut tried, mut answered) = (0, 0);
    // With fewer, one failure would be more than 1%.
    while tried < 100 || !is_over() {
        let (from, protocol, to) = paths[tried % paths.len()];
        let outcome = from.enter(|| attempt(protocol, None, to, deadline()));
        answered += usize::from(matches!(outcome, Outcome::Answered(_)));
        tried += 1;
    }
    (tried, answered)
}

/// Sends the first packet of `flows` different flows. Nobody checks their checksums.
fn send(testbed: &Testbed, sink: &Service, (family, protocol): (Family, Protocol), flows: u32) {
    let frontends = [
        sink.cluster_ip(family),
        sink.external_ip(family),
        sink.load_balancer_ip(family),
    ];
    let (number, mut header) = match protocol {
        Protocol::Tcp => (
            socket2::Protocol::TCP,
            vec![
                0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x02, 0xff, 0xff, 0, 1, 0, 0,
            ],
        ),
        Protocol::Udp => (socket2::Protocol::UDP, vec![0, 0, 0, 0, 0, 8, 0, 1]),
    };
    let domain = Domain::for_address(frontends[0]);
    let socket = (testbed.lab.outside()).enter(|| Socket::new(domain, Type::RAW, Some(number)));
    let socket = socket.expect("opening a raw socket");
    let maps = testbed.node().maps();
    // The new connections count too, but are far fewer than a burst.
    let opened = || maps.counter(Counter::FlowsCreated).expect("a counter");
    let (mut before, mut in_burst) = (opened(), 0);
    for flow in 0..flows {
        let to = frontends[flow as usize % frontends.len()];
        let port = u16::try_from(1 + flow / 3).expect("a port for each flow");
        header[..2].copy_from_slice(&port.to_be_bytes());
        header[2..4].copy_from_slice(&to.port().to_be_bytes());
        let to = SocketAddr::new(to.ip(), 0);
        // A raw socket does not wait for room. It fails while its earlier packets are queued.
        crate::eventually("room to send", || socket.send_to(&header, &to.into()));
        in_burst += 1;
        if in_burst == BURST || flow + 1 == flows {
            crate::eventually(&format!("{in_burst} flows to open"), || {
                let opened = opened() - before;
                (opened >= u64::from(in_burst)).then_some(()).ok_or(opened)
            });
            (before, in_burst) = (opened(), 0);
        }
    }
}
