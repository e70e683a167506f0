//! Damage to what the agent made, and a map that is full.

use std::fs;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use fairlead_kernel::Table;
use serde_json::json;

use super::Run;
use super::load::Load;
use super::testbed::{SYNC_PERIOD, Testbed};
use crate::{Daemon, Family, Lab, Outcome, Protocol, eventually, scaled, wait_until};

/// Traffic suffers until each repair, so there is no load here.
pub fn repair(testbed: &Testbed, run: &Run) {
    // The next resync must make each repair. A short run shares its CPUs and the kernel's RTNL
    // lock with other tests, so its margin is wider.
    let limit = SYNC_PERIOD + scaled(run.pick(2 * SYNC_PERIOD, Duration::from_millis(500)));
    let node = testbed.node();
    let maps = node.maps();
    let unpin = || {
        let links = fs::read_dir(node.bpffs().join("links")).expect("listing the pins");
        for pin in links.flatten().collect::<Vec<_>>() {
            fs::remove_file(pin.path()).expect("removing a pin");
        }
    };
    let anyone = json!({"from": [{"namespaceSelector": {}}, {"ipBlock": {"cidr": "::/0"}}, {"ipBlock": {"cidr": "0.0.0.0/0"}}]});
    let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"namespace": "default", "name": "anyone"}, "spec": {"ingress": [anyone]}});
    testbed.lab.apply_object(&policy);
    wait_until("the policy", || maps.rules.count().is_ok_and(|it| it > 0));
    let run = |command| drop(node.run(command));
    let faults: [(&str, &dyn Fn()); 11] = [
        ("programs detached", &|| node.enter(unpin)),
        ("IPv4 routes deleted", &|| run("ip -4 route flush proto 70")),
        ("IPv6 routes deleted", &|| run("ip -6 route flush proto 70")),
        ("frontends deleted", &|| empty(&maps.frontends)),
        ("backends deleted", &|| empty(&maps.backends)),
        ("local addresses deleted", &|| empty(&maps.locals)),
        ("ranges deleted", &|| empty(&maps.ranges)),
        ("rules deleted", &|| empty(&maps.rules)),
        ("peers deleted", &|| empty(&maps.peers)),
        ("host device deleted", &|| run("ip link del fairlead0")),
        ("tunnel deleted", &|| run("ip link del fairlead-vxlan")),
    ];
    let whole = testbed.settled_footprint();
    let mut slowest = Duration::ZERO;
    for (name, inject) in faults {
        let repairs = || node.metric("fairlead_repairs_total");
        let before = repairs();
        inject();
        let began = Instant::now();
        wait_until(&format!("a repair to be counted: {name}"), || {
            repairs() > before
        });
        let took = testbed.wait_for_footprint(&whole) - began;
        assert!(took < limit, "{name}: repaired after {took:?}");
        slowest = slowest.max(took);
        for (from, protocol, to) in testbed.paths() {
            from.reach(protocol, to);
        }
    }
    testbed.lab.delete_object(&policy);
    wait_until("the policy to go", || {
        maps.rules.count().is_ok_and(|it| it == 0) && maps.peers.count().is_ok_and(|it| it == 0)
    });
    let kinds = faults.len();
    println!(
        "  {kinds} kinds of damage repaired and counted, in {slowest:.1?} at most (period: 2s)"
    );
}

fn empty<K: Pod, V: Pod>(table: &Table<K, V>) {
    for (key, _) in table.entries().flatten().collect::<Vec<_>>() {
        table.remove(&key).expect("removing an entry");
    }
}

/// An agent that refuses to start must leave the data path alone.
pub fn stored_state(testbed: &Testbed) {
    let node = testbed.node();
    let refuses = |words: &str| {
        let log = tempfile::NamedTempFile::new_in(node.directory()).expect("making a log");
        let agent = Daemon::new("another agent", log.path().to_owned());
        agent.start(node.agent_command(&["--max-flows=40000"]));
        let (status, said) = (agent.wait_for_exit(), agent.log());
        assert!(status.code() == Some(1) && said.contains(words), "{said}");
    };
    let rename = |from: &str, to: &str| {
        let maps = node.bpffs().join("maps");
        (node.enter(|| fs::rename(maps.join(from), maps.join(to)))).expect("renaming a pin");
    };
    let swap = |one, other| {
        rename(one, "v2/spare");
        rename(other, one);
        rename("v2/spare", other);
    };
    let whole = testbed.footprint();
    Load::STEADY.during(testbed, || {
        refuses("another Fairlead agent");
        node.agent.kill();
        rename("v2", "v99");
        refuses("format 99");
        rename("v99", "v2");
        swap("v2/flows_v4", "v2/flows_v6");
        refuses("flows_v4 is damaged");
        swap("v2/flows_v4", "v2/flows_v6");

        let records = fs::read_dir(node.state_dir().join("pods")).expect("listing the pods");
        for record in records.flatten() {
            fs::write(record.path(), r#"{"format": 1, "addr"#).expect("damaging a record");
        }
        testbed.restart(&[]);
        node.agent.wait_for_log("which is damaged");
        assert_eq!(testbed.footprint()["locals"], whole["locals"]);
        let new_pod = node.pod("new");
        for taken in [&testbed.client, &testbed.backends[0]] {
            assert!(!taken.ips().iter().any(|ip| new_pod.ips().contains(ip)));
        }
        new_pod.delete();
    });
    println!("  refused a second agent, an unknown format and a wrong map; survived cut records");
}

pub fn full_table() {
    let lab = Lab::builder().nodes(1).idle().start();
    let node = lab.node(0);
    // A Service takes six entries: in each family TCP, UDP and one that rejects the rest.
    node.pin_frontends_map(20);
    node.start_agent(&[]);
    let (client, web) = (node.pod("client"), node.pod("web"));
    let services = ["a", "b", "c", "late"].map(|name| lab.service(name).backends([&web]));
    let works = |service: &crate::Service| {
        for (family, protocol) in lab.variants() {
            client.reach(protocol, service.cluster_ip(family));
        }
    };
    let [fitting @ .., late] = &services;
    for service in fitting {
        lab.apply_service(service);
        works(service);
    }
    lab.apply_service(late);
    let wait_for_failures = |expected| {
        eventually("the count of Services left out", || {
            let failed = node.metric("fairlead_services_failed");
            (failed == expected).then_some(()).ok_or(failed)
        });
    };
    wait_for_failures(1);
    wait_until("the status to name the Service", || {
        let status = node.fairlead_command(&["status"]).output();
        let status = status.expect("running fairlead").stdout;
        let status = String::from_utf8_lossy(&status);
        status.contains("default/late") && status.contains("frontends table is full")
    });
    let answered = |family| {
        let outcome = client.probe(Protocol::Tcp, late.cluster_ip(family));
        matches!(outcome, Outcome::Answered(_))
    };
    assert!(!Family::BOTH.into_iter().all(answered));
    fitting.iter().for_each(works);

    lab.delete_service(&fitting[0]);
    works(late);
    wait_for_failures(0);
    println!("  the Service left out was named, the rest worked, and it got the next free room");
}
