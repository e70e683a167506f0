//! Clients that go through source ports faster than flows expire, with real sockets.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use super::Run;
use super::testbed::Testbed;
use crate::{Family, Host, in_parallel, scaled};

const SERVER_PORT: u16 = 9000;
/// Long enough for one SYN to be sent again.
const TIMEOUT: Duration = Duration::from_secs(2);

pub fn run(testbed: &Testbed, run: &Run) {
    let (lab, node) = (&testbed.lab, testbed.node());
    let pods = ["first", "second", "third"].map(|name| node.pod(name));
    let (outside, far) = (lab.outside(), &testbed.backends[1]);
    let service = lab
        .numbered_service("closing")
        .exposed()
        .backends([far])
        .target_port(SERVER_PORT);
    lab.apply_service(&service);
    lab.wait_for_sync();
    // The usual flags shorten UDP's timeout, which would hide a shortage of ports.
    node.agent.kill();
    node.start_agent(&[]);

    // More than there are ports from 32768 on.
    let connections = run.pick(36_000, 60_000);
    for family in lab.families() {
        let from_pods = pods.each_ref().map(|pod| &**pod);
        // The short form has each way, each family and each setting once.
        let is_ipv4 = family == Family::V4;
        for (is_node_port, has_timestamps) in
            [(false, false), (true, true), (false, true), (true, false)]
        {
            if run.short && (is_node_port == is_ipv4 || has_timestamps == is_ipv4) {
                continue;
            }
            let (clients, server, to) = match is_node_port {
                true => (
                    [outside; 3],
                    &**far,
                    node.address(family, service.node_port()),
                ),
                false => (from_pods, outside, outside.address(family, SERVER_PORT)),
            };
            server.sysctl(
                "ipv4/tcp_timestamps",
                if has_timestamps { "1" } else { "0" },
            );
            let failed = connect(clients, server, family, to, connections);
            println!(
                "  {family} to {to}, timestamps {has_timestamps}: {failed} of {connections} timed out"
            );
            assert!(failed * 1000 <= connections);
            server.sysctl("ipv4/tcp_timestamps", "1");
        }
        let (queries, pause) = run.pick((6000, Duration::ZERO), (48_000, Duration::from_millis(2)));
        let lost = query(from_pods, outside, family, queries, pause);
        println!("  {family} DNS: {lost} of {queries} queries lost");
        assert!(lost * 1000 <= queries);
    }
    lab.delete_service(&service);
    pods.into_iter().for_each(|pod| drop(pod.delete()));
    testbed.restart(&[]);
}

/// Runs `serve` in a loop during `work`. `wake` must make it return once more.
fn serving<T>(mut serve: impl FnMut() + Send, wake: impl FnOnce(), work: impl FnOnce() -> T) -> T {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                serve();
            }
        });
        let outcome = work();
        is_over.store(true, Ordering::Relaxed);
        wake();
        outcome
    })
}

/// Counts how many of `total` attempts fail. It stops early once that is beyond any limit.
fn failures(
    clients: [&Host; 3],
    total: u32,
    attempt: impl Fn(u32) -> io::Result<()> + Sync,
) -> u32 {
    let count = |client: &Host| {
        let failed = (0..total / 3).filter(|&n| attempt(n).is_err());
        client.enter(|| failed.take(1 + total as usize / 1000).count() as u32)
    };
    in_parallel(clients, count).into_iter().sum()
}

/// The server closes first, and so keeps each connection in TIME-WAIT.
fn connect(clients: [&Host; 3], server: &Host, family: Family, to: SocketAddr, total: u32) -> u32 {
    let own = server.address(family, SERVER_PORT);
    let listener = server.enter(|| TcpListener::bind(own)).expect("listening");
    let wake = || drop(server.enter(|| TcpStream::connect(own)));
    let attempt = |_| {
        let mut stream = TcpStream::connect_timeout(&to, scaled(TIMEOUT))?;
        stream.set_read_timeout(Some(scaled(TIMEOUT)))?;
        stream.read(&mut [0]).map(drop)
    };
    serving(
        || drop(listener.accept()),
        wake,
        || failures(clients, total, attempt),
    )
}

/// Each query has a socket of its own.
fn query(clients: [&Host; 3], resolver: &Host, family: Family, total: u32, pause: Duration) -> u32 {
    let (to, any) = (
        resolver.address(family, 53),
        SocketAddr::new(family.everything().addr(), 0),
    );
    let socket = resolver.enter(|| UdpSocket::bind(to)).expect("binding");
    let answer = || {
        drop(
            socket
                .recv_from(&mut [0; 8])
                .and_then(|(_, from)| socket.send_to(b"a", from)),
        )
    };
    let began = Instant::now();
    let attempt = |n| {
        sleep((pause * n).saturating_sub(began.elapsed()));
        let socket = UdpSocket::bind(any)?;
        socket.set_read_timeout(Some(scaled(TIMEOUT)))?;
        socket.send_to(b"q", to)?;
        socket.recv(&mut [0; 8]).map(drop)
    };
    serving(
        answer,
        || drop(socket.send_to(b"", to)),
        || failures(clients, total, attempt),
    )
}
