//! When an address starts and stops admitting connections.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fairlead_abi::DropReason;
use fairlead_lab::dns::{self, HTTPS};
use fairlead_lab::{Family, Host, Outcome, POD_PORT, Protocol, deadline, in_parallel};
use serde_json::json;

use super::{Fixture, NAMES, RESOLVERS, apply_policy, assert_admitted, assert_denied, both};

fn syn_retransmissions(host: &Host) -> u64 {
    let table = host
        .enter(|| fs::read_to_string("/proc/thread-self/net/netstat"))
        .unwrap();
    let mut lines = table.lines().map(|line| line.split(' '));
    let mut fields = lines.next().unwrap().zip(lines.next().unwrap());
    fields
        .find(|it| it.0 == "TCPSynRetrans")
        .unwrap()
        .1
        .parse()
        .unwrap()
}

pub fn no_syn_is_sent_twice(fixture: &Fixture) {
    let Fixture { lab, client, .. } = fixture;
    let (node, maps) = (lab.node(0), lab.node(0).maps());
    let denials = || {
        (
            syn_retransmissions(client),
            maps.drops(DropReason::EgressPolicy).unwrap(),
        )
    };
    let before = denials();
    let resolve_and_connect = |number: u16| {
        let [over, family] = [number / 2, number].map(|it| Family::BOTH[usize::from(it % 2)]);
        assert_eq!(
            dns::ask(fixture.resolver(over), &dns::name_of(number), family),
            1
        );
        let to = SocketAddr::new(dns::address(family, number), HTTPS);
        TcpStream::connect_timeout(&to, deadline()).unwrap();
    };
    client.enter(|| (3000..4000).for_each(resolve_and_connect));
    node.agent.kill();
    client.enter(|| (4000..5000).for_each(resolve_and_connect));
    let is_back = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let numbers = (5000..20_000).take_while(|&it| it < 6000 || !is_back.load(Relaxed));
            // Paced, so that the load lasts through the start.
            let paced = numbers.inspect(|_| thread::sleep(Duration::from_millis(5)));
            client.enter(|| paced.for_each(resolve_and_connect));
        });
        node.start_agent(&[RESOLVERS]);
        is_back.store(true, Relaxed);
    });
    assert_eq!(denials(), before);
}

/// Has every open flow of the clients evaluated again.
fn change_another_policy(Fixture { lab, .. }: &Fixture, port: u16) {
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"namespace": "default", "name": "unrelated"},
        "spec": {"podSelector": {"matchLabels": {"role": "client"}}, "ingress": [{"ports": [{"port": port}]}]},
    });
    apply_policy(lab, &policy, |it| it.contains(&format!("TCP/{port}")));
}

pub fn a_flood_costs_only_its_own_pod(fixture: &Fixture) {
    let Fixture {
        client,
        neighbour,
        scripted,
        ..
    } = fixture;
    let first = dns::address(Family::V4, 30_000);
    for pod in [client, neighbour] {
        scripted.teach(pod, "exact.a.test", 600, first);
    }
    let open = neighbour.connect(Protocol::Tcp, SocketAddr::new(first, HTTPS));
    open.exchange(16).unwrap();
    // One name rotates through more addresses than the table of any machine's pod holds.
    let rotation = 30_001..=65_000;
    neighbour.enter(|| {
        let socket = dns::socket(scripted.address(Family::V4));
        for first in rotation.clone().step_by(50) {
            scripted.rotate(
                &socket,
                (first..first + 50).map(|it| dns::address(Family::V4, it)),
            );
        }
    });
    change_another_policy(fixture, 1);
    assert_admitted(client, [first]);
    assert_admitted(
        neighbour,
        rotation
            .rev()
            .take(100)
            .map(|it| dns::address(Family::V4, it)),
    );
    assert_denied(neighbour, [dns::address(Family::V4, 40_000)]);
    open.exchange(16).unwrap();
}

pub fn open_connections_outlive_their_addresses(fixture: &Fixture) {
    let Fixture {
        lab,
        client,
        scripted,
        ..
    } = fixture;
    let teach = |ttl, ip| scripted.teach(client, "exact.a.test", ttl, ip);
    // These get the default grace period.
    both(21_000).into_iter().for_each(|ip| teach(0, ip));
    lab.node(0).restart_agent(&[RESOLVERS, "--dns-grace=0"]);
    // A later answer shortens nothing, and each address keeps its own expiry.
    for ttl in [600, 0] {
        both(21_001).into_iter().for_each(|ip| teach(ttl, ip));
    }
    let _server = lab.outside().serve(POD_PORT);
    let open = Vec::from_iter(lab.variants().into_iter().map(|(family, protocol)| {
        teach(1, lab.outside().ip(family));
        let connection = client.connect(protocol, lab.outside().address(family, POD_PORT));
        connection.exchange(16).unwrap();
        connection
    }));
    in_parallel(lab.variants(), |(family, protocol)| {
        client.wait_for(
            protocol,
            lab.outside().address(family, POD_PORT),
            &Outcome::Silent,
        );
    });
    assert_admitted(client, [21_000, 21_001].into_iter().flat_map(both));
    change_another_policy(fixture, 2);
    open.iter().for_each(|it| drop(it.exchange(16).unwrap()));

    // Another name takes the connections over, and keeps them past its own TTL.
    for family in Family::BOTH {
        scripted.teach(client, "new.wild.a.test", 5, lab.outside().ip(family));
    }
    apply_policy(lab, &dns::policy(&NAMES[1..]), |it| !it.contains("exact"));
    open.iter().for_each(|it| drop(it.exchange(16).unwrap()));
    in_parallel(Family::BOTH, |family| {
        client.wait_for(
            Protocol::Tcp,
            lab.outside().address(family, POD_PORT),
            &Outcome::Silent,
        );
    });
    change_another_policy(fixture, 3);
    open.iter().for_each(|it| drop(it.exchange(16).unwrap()));

    apply_policy(lab, &dns::policy(&NAMES[2..]), |it| !it.contains("wild"));
    in_parallel(&open, |connection| {
        connection.set_timeout(Duration::from_millis(700));
        assert!(connection.exchange(16).is_err());
    });
}

pub fn a_pods_table_goes_with_it(Fixture { lab, neighbour, .. }: Fixture) {
    let tables = lab.node(0).maps().dns_tables;
    assert_eq!(tables.count().unwrap(), 2);
    neighbour.delete();
    assert_eq!(tables.count().unwrap(), 1);
}
