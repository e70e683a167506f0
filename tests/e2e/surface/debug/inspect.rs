use std::fs;
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use bytemuck::Zeroable;
use fairlead_abi::maps::PINNED;
use fairlead_abi::{Addr, Flow, FlowState, RuleListId, V4};
use fairlead_lab::{Family, Protocol, wait_until};
use serde_json::json;

use super::{Fixture, find};

const SERVICES: u32 = 10_000;
/// Either listing, held whole, would take several times this.
const MOST_GROWTH_KIB: u64 = 8 << 10;

pub fn listings_flag_differences(fixture: &Fixture) {
    let pods = fixture.json("pod list -n shop");
    let guarded = find(&pods, "/name", "web-1");
    assert_eq!(guarded["addresses"], json!(fixture.backends[1].ips()));
    assert_eq!(
        guarded["ingressPolicies"],
        json!(["NetworkPolicy shop/friends"])
    );
    assert_eq!(guarded["problems"], json!([]));
    assert_eq!(fixture.json("pod list -n none"), json!([]));
    assert_eq!(
        find(&fixture.json("policy list"), "/name", "friends")["pods"],
        json!(["shop/web-1"])
    );
    assert!(fixture.text("policy list").contains("ingress[0]"));

    let (locals, ip) = (
        fixture.node().maps().locals,
        fixture.backends[1].ip(Family::V4).into(),
    );
    let entry = locals.get(&ip).unwrap().unwrap();
    wait_until("a difference to show before it is repaired", || {
        locals
            .insert(
                &ip,
                &fairlead_abi::Local {
                    ingress_rules: RuleListId::OPEN,
                    ..entry
                },
            )
            .unwrap();
        fixture
            .text("pod list")
            .contains("the kernel has other rules")
    });
    locals.insert(&ip, &entry).unwrap();

    for family in fixture.lab.families() {
        let connection = fixture
            .client
            .connect(Protocol::Tcp, fixture.open.cluster_ip(family));
        connection.exchange(1).unwrap();
        let port = connection.local_address().port();
        let flows = fixture.json(&format!("conntrack list --service shop/open --port {port}"));
        let flow = find(
            &flows,
            "/source/address",
            fixture.client.ip(family).to_string(),
        );
        assert_eq!(
            [&flow["state"], &flow["backend"]["pod"]],
            ["confirmed", "shop/web-0"]
        );
    }
    assert!(
        fixture
            .text("conntrack list --service shop/open")
            .contains("svc/shop/open")
    );
    assert!(fixture.json("conntrack list --pod shop/none")[0].is_null());
    assert!(
        fixture
            .node()
            .fairlead(&["completion", "bash"])
            .contains("conntrack")
    );
}

pub fn doctor_finds_faults(fixture: &Fixture) {
    let node = fixture.node();
    let findings = fixture.json("doctor");
    assert!(
        findings
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["result"] == "ok"),
        "{findings:#}"
    );

    node.nft("table ip kube-proxy { chain services { }; }");
    let device = fixture.json("pod list")[0]["device"]
        .as_str()
        .unwrap()
        .to_owned();
    node.agent.signal(nix::sys::signal::Signal::SIGSTOP);
    node.configure(&format!("link set {device} mtu 9000"));
    node.sysctl("ipv4/conf/fairlead0/accept_local", "0");
    // Another state directory, since the agent is held still so that it repairs nothing.
    let output = node
        .fairlead_command(&[
            "doctor",
            "--state-dir",
            "/nonexistent",
            "--kubeconfig",
            "/nonexistent",
            "-o",
            "json",
        ])
        .output();
    node.sysctl("ipv4/conf/fairlead0/accept_local", "1");
    node.agent.signal(nix::sys::signal::Signal::SIGCONT);
    let output = output.unwrap();
    assert_eq!(output.status.code(), Some(1));
    let findings = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(find(&findings, "/check", "programs")["result"], "ok");
    for (check, result) in [
        ("kube-proxy", "warning"),
        ("mtu", "warning"),
        ("sysctls", "failed"),
        ("api-server", "failed"),
        ("agent", "failed"),
    ] {
        let finding = find(&findings, "/check", check);
        assert!(
            finding["result"] == result && finding["remedy"].is_string(),
            "{finding}"
        );
    }
    assert!(fixture.text("doctor").contains("kube-proxy --cleanup"));
}

pub fn bugreport_has_every_part(fixture: &Fixture) {
    const SECRET: &str = "a-token-in-the-environment";
    let file = fixture.node().directory().join("report.tar");
    let mut command = fixture
        .node()
        .fairlead_command(&["bugreport", "-o", "json", "--file"]);
    let output = command
        .arg(&file)
        .env("FAIRLEAD_TOKEN", SECRET)
        .output()
        .unwrap();
    let summary: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(summary["missing"], json!([]));
    assert_eq!(
        fs::metadata(&file).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let part = |name| {
        fixture.node().run(&format!(
            "tar -xOf {} fairlead-bugreport/{name}",
            file.display()
        ))
    };
    find(
        &serde_json::from_str(&part("pods.json")).unwrap(),
        "/name",
        "client",
    );
    assert!(part("maps/frontends.txt").contains(&fixture.web.cluster_ip(Family::V4).to_string()));
    assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains(SECRET));
    fixture.fails(&format!("bugreport --file {}", file.display()), 1, "--file");

    let mut piped = fixture
        .node()
        .fairlead_command(&["bugreport", "--file", "-"]);
    fs::write(&file, piped.output().unwrap().stdout).unwrap();
    assert_eq!(part("missing.json").trim(), "[]");
}

fn anonymous_kib(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"))?;
    line.split_whitespace().next()?.parse().ok()
}

pub fn long_listings_take_bounded_memory(fixture: &Fixture) {
    let node = fixture.node();
    let service = |number: u32| {
        let ip = Ipv4Addr::from_bits(Ipv4Addr::new(10, 96, 128, 0).to_bits() + number);
        json!({"apiVersion": "v1", "kind": "Service",
            "metadata": {"namespace": "many", "name": format!("s{number}")},
            "spec": {"clusterIP": ip, "ports": [{"port": 80}]}})
    };
    let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..SERVICES).map(service))});
    let (draft, file) = (
        fixture.lab.directory().join("draft"),
        fixture.lab.manifests().join("many.json"),
    );
    fs::write(&draft, list.to_string()).unwrap();
    fs::rename(draft, file).unwrap();
    let maps = node.maps();
    wait_until("the Services to be written", || {
        node.maps().frontends.count().unwrap() > 2 * SERVICES as usize
    });
    // A new agent, since the last one could reuse the memory that it has freed.
    node.restart_agent(&[]);

    // They are in no index, so no packet meets them.
    let (table, mut flow) = (maps.flows_v4.slots, Flow::<V4>::zeroed());
    (flow.status.state, flow.protocol) = (FlowState::CONFIRMED, fairlead_abi::Protocol::TCP);
    flow.last_seen = fairlead_kernel::flows::now().unwrap();
    // The programs take slots from the start.
    let slots = table.capacity() / 10..table.capacity();
    for slot in slots.clone() {
        flow.halves[0].tuple.source = Addr([slot]);
        flow.halves[1].tuple = flow.halves[0].tuple.reversed();
        table.insert(&slot, &flow).unwrap();
    }

    let agent = node.agent.pid().unwrap();
    for (noun, rows) in [("service", SERVICES), ("conntrack", slots.len() as u32)] {
        let mut command = node.fairlead_command(&[noun, "list"]);
        let before = anonymous_kib(agent).unwrap();
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let (mut count, mut most) = (0, [0; 2]);
        for _ in BufReader::new(child.stdout.take().unwrap()).lines() {
            if count % 500 == 0 {
                most[0] = most[0].max(anonymous_kib(agent).unwrap().saturating_sub(before));
                most[1] = most[1].max(anonymous_kib(child.id()).unwrap_or(0));
            }
            count += 1;
        }
        assert!(
            child.wait().unwrap().success() && count > rows,
            "{noun}: {count} rows"
        );
        println!("{noun} list: {count} rows, agent and client took {most:?} KiB");
        assert!(
            most.iter().all(|&kib| kib < MOST_GROWTH_KIB),
            "{noun}: {most:?} KiB"
        );
    }
    table
        .entries()
        .for_each(|entry| drop(table.remove(&entry.unwrap().0)));
}

pub fn pins_are_read_without_an_agent(fixture: &Fixture) {
    fixture.node().agent.stop();
    fixture.fails(
        "explain --from node --to 192.0.2.1:80",
        1,
        "no agent is running",
    );
    fixture.fails("doctor", 1, "not running");
    let programs = fixture.json("prog list");
    assert_eq!(find(&programs, "/device", "fairlead0")["name"], "from_host");
    assert!(fixture.text("prog list").contains("from_pod"));
    let maps = fixture.json("map list");
    assert!(fixture.text("map list").contains("lpm_trie"));
    for &name in PINNED.iter().filter(|&&name| name != "frontends") {
        let listed = find(&maps, "/name", name);
        let entries = fixture.json(&format!("map dump {name}"));
        if listed["type"] == "hash" || listed["type"] == "lpm_trie" {
            assert_eq!(
                listed["entries"],
                entries.as_array().unwrap().len(),
                "{name}"
            );
        }
    }
    for family in fixture.lab.families() {
        find(
            &fixture.json("map dump ranges"),
            "/key",
            fixture.node().pod_range(family).to_string(),
        );
        let backend = fixture.backends[0].address(family, fairlead_lab::POD_PORT);
        find(
            &fixture.json("map dump backends"),
            "/value",
            backend.to_string(),
        );
    }
    assert!(fixture.text("map dump rules").contains("action=allow"));
    fixture.fails("map dump frontend", 2, "'frontends'");
    fixture.fails("map list --bpffs /nonexistent", 1, "--bpffs");
}
