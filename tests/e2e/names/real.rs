//! With CoreDNS.

use std::fs;
use std::net::IpAddr;

use fairlead_abi::Counter;
use fairlead_lab::{Family, Host, dns, in_parallel, wait_until};

use super::{CACHE, Fixture, NAMES, apply_policy, assert_admitted, assert_denied, both};

const NAMED: [(&str, u16); 7] = [
    ("exact", 1),
    ("target", 2),
    ("deep.down.wild", 3),
    ("wild", 4),
    ("xwild", 5),
    ("below.exact", 6),
    ("other", 7),
];

/// `N.many` has the 100 addresses from 100 × N on.
pub fn zone() -> String {
    let many = (100..1300).map(|number| (format!("{}.many", number / 100), number));
    let records = NAMED
        .map(|(name, number)| (name.into(), number))
        .into_iter()
        .chain(many);
    let lines = records.map(|(name, number): (String, _)| {
        let [v4, v6] = both(number);
        format!("{name} 600 A {v4}\n{name} 600 AAAA {v6}\n")
    });
    String::from_iter(lines) + "alias.wild 600 CNAME step\nstep 600 CNAME target\n"
}

fn getaddrinfo(fixture: &Fixture, client: &Host, resolver: IpAddr, name: &str) -> String {
    let file = fixture.lab.directory().join("resolv.conf");
    fs::write(
        &file,
        format!("nameserver {resolver}\noptions attempts:1 timeout:20\n"),
    )
    .unwrap();
    // The pod has mounts of its own.
    client.run(&format!("mount --bind {} /etc/resolv.conf", file.display()));
    let found = client.run(&format!("getent -s dns ahosts {name}.a.test."));
    client.run("umount /etc/resolv.conf");
    found
}

pub fn a_socket_from_before_the_policy_learns(fixture: &Fixture) {
    let Fixture { lab, client, .. } = fixture;
    let socket = client.enter(|| dns::socket(fixture.resolver(Family::V4)));
    let ask = || {
        let name = dns::name_of(20);
        socket
            .send(&dns::bytes(&dns::question(&name, Family::V4)))
            .unwrap();
        dns::receive(&socket);
    };
    ask();
    assert_eq!(lab.node(0).maps().dns_tables.count().unwrap(), 0);
    apply_policy(lab, &dns::policy(&NAMES), |it| it.contains("a.test"));
    assert_denied(client, both(20));
    ask();
    assert_admitted(client, [dns::address(Family::V4, 20)]);
}

pub fn glibc_resolves_wherever_the_resolver_is(fixture: &Fixture) {
    let Fixture {
        lab,
        client,
        neighbour,
        near,
        far,
        ..
    } = fixture;
    let cluster_ip = |family| fixture.resolver(family).ip();
    for name in [
        "wild",
        "xwild",
        "below.exact",
        "other",
        "eXACT",
        "alias.wild",
        "deep.down.wild",
    ] {
        getaddrinfo(fixture, client, cluster_ip(Family::V4), name);
    }
    assert_admitted(client, (1..=3).flat_map(both));
    in_parallel([(client, 4..=7), (neighbour, 1..=3)], |(pod, numbers)| {
        assert_denied(pod, numbers.flat_map(both));
    });

    let mut hundreds = (1..).map(|it: u16| (format!("{it}.many"), 100 * it..100 * it + 100));
    let mut large_answers = |resolver: IpAddr| {
        // Without EDNS the answer is truncated, and glibc asks again over TCP.
        let (name, numbers) = hundreds.next().unwrap();
        let found = getaddrinfo(fixture, client, resolver, &name);
        assert_eq!(found.matches("STREAM").count(), 200);
        assert_admitted(client, numbers.flat_map(both));
        // With it, the answer comes in fragments.
        let ((name, numbers), name_server) = (hundreds.next().unwrap(), (resolver, 53).into());
        for family in Family::BOTH {
            assert_eq!(
                client.enter(|| dns::ask(name_server, &format!("{name}.a.test"), family)),
                100
            );
        }
        assert_admitted(client, numbers.flat_map(both));
    };
    large_answers(CACHE.into());
    for backend in [near, far] {
        dns::apply_resolver(lab, &fixture.service.clone().backends([backend]), 8053);
        lab.wait_for_sync();
        Family::BOTH
            .map(cluster_ip)
            .into_iter()
            .for_each(&mut large_answers);
    }

    // Behind a firewall, the answer reaches the pod through the stack.
    let node = lab.node(0);
    node.nft("table inet own { chain forward { type filter hook forward priority 0; tcp dport 25 drop; }; }");
    wait_until("the host stack to be used", || {
        node.fairlead(&["status", "-o", "json"])
            .contains(r#""path": "stack""#)
    });
    large_answers(cluster_ip(Family::V6));
    node.nft("delete table inet own");
    assert_eq!(
        [Counter::DnsMalformed, Counter::DnsUnread].map(|it| node.counter(it)),
        [0, 0]
    );
}
