//! Upgrades a node from an earlier release's real binaries, under load, and goes back.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use ipnet::IpNet;
use serde_json::json;

use super::Run;
use super::load::Load;
use super::testbed::{Testbed, spin_until};
use crate::cluster::cgroups::Cgroups;
use crate::recording::Recording;
use crate::{Lab, Node, Outcome, POD_PORT, Pod, Service};

const HOST_PORT: u16 = 7000;

/// What the earlier release set up, besides the load's paths.
struct Extras {
    sticky: Service,
    with_host_port: Pod,
    guarded: Pod,
}

pub fn run(run: &mut Run, commit: &str, record: Option<&Path>) {
    let earlier = xtask::cargo::build_commit(commit).unwrap_or_else(|error| panic!("{error:#}"));
    let testbed = Testbed::new(Lab::builder().binaries(&earlier));
    let (lab, node) = (&testbed.lab, testbed.node());
    let extras = Extras::add(&testbed);
    let before = extras.observe(&testbed);
    let go_back = || {
        node.use_binaries(Some(&earlier));
        testbed.restart(&[]);
    };

    Load::STEADY.during(&testbed, || {
        if let Some(file) = record {
            Recording::of(node).save(file);
        }
        without_enough_memory(&testbed);
        go_back();
        let is_at = |pin: &str| node.bpffs().join(pin).exists();
        let mut kill_at = |pin: &str, most_milliseconds: u64| {
            node.use_binaries(None);
            testbed.respawn(&[]);
            node.enter(|| {
                spin_until(
                    || is_at(pin),
                    || !is_at("maps/v1") || !node.agent.is_running(),
                )
            });
            sleep(Duration::from_millis(run.rng.u64(..=most_milliseconds)));
            node.agent.assert_running();
            node.agent.kill();
        };
        // While maps are made, and while programs are verified. The earlier release can take over.
        for most_milliseconds in [0, 50, 500] {
            kill_at("migration", most_milliseconds);
            assert!(node.enter(|| !is_at("maps/v2")));
            go_back();
        }
        // As soon as a hook has been swapped.
        node.use_binaries(None);
        let first = hooks_programs(node);
        testbed.respawn(&[]);
        spin_until(
            || hooks_programs(node) != first,
            || !node.agent.is_running(),
        );
        node.agent.kill();
        sleep(Duration::from_secs(1));
        // Past the point of no return: before, while and after flows move.
        for most_milliseconds in [0, 150] {
            kill_at("maps/v2", most_milliseconds);
            sleep(Duration::from_secs(1));
        }
        testbed.restart(&[]);
        assert!(node.enter(|| !is_at("maps/v1") && !is_at("migration")));
        assert_eq!(extras.observe(&testbed), before);
        let new_pod = node.pod("new");
        for (family, protocol) in lab.variants() {
            (testbed.backends[1]).reach(protocol, new_pod.address(family, POD_PORT));
        }
        new_pod.delete();

        // The other node has run the earlier release so far.
        let other = lab.node(1);
        other.use_binaries(None);
        testbed.restart_on(other, &[]);
        other.agent.wait_for_log("migrated the pinned maps");
    });
    assert_eq!(extras.observe(&testbed), before);
    println!("  upgraded both nodes from {commit}, through a refusal and 6 SIGKILLs");
    drain_and_go_back(testbed, extras, &earlier);
    println!("  went back by draining the node and running `cleanup`");
}

/// The ids of the programs behind the pinned links.
fn hooks_programs(node: &Node) -> Vec<u32> {
    let attached = node.enter(|| fairlead_kernel::inventory::attached_programs(node.bpffs()));
    let mut ids = Vec::from_iter(attached.expect("listing the hooks").iter().map(|it| it.id));
    ids.sort_unstable();
    ids
}

fn without_enough_memory(testbed: &Testbed) {
    let node = testbed.node();
    let cgroups = Cgroups::create().expect("making a cgroup");
    let limited = cgroups
        .limit_memory(256 << 20)
        .expect("limiting its memory");
    let hooks = hooks_programs(node);
    node.use_binaries(None);
    node.agent.kill();
    let agent = node.agent_command(&["--max-flows=4000000"]);
    // The node's own mounts hide the cgroups, so the shell joins one before it enters the node.
    let mut shell = Command::new("sh");
    shell
        .args(["-c", r#"echo $$ >"$0" && exec "$@""#])
        .arg(limited.join("cgroup.procs"));
    shell.arg("nsenter").args(
        ["--net=", "--mount="]
            .iter()
            .zip(node.paths())
            .map(|(flag, path)| format!("{flag}{}", path.display())),
    );
    shell.arg(agent.get_program()).args(agent.get_args());
    shell.envs(
        agent
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    node.agent.start(shell);
    // The kernel either refuses the memory, or kills the agent before it can say so and tidy up.
    let status = node.agent.wait_for_exit();
    if status.signal() != Some(libc::SIGKILL) {
        assert!(!status.success());
        node.agent.wait_for_log("was not migrated");
        assert!(!node.enter(|| node.bpffs().join("migration").exists()));
    }
    assert_eq!(hooks_programs(node), hooks);
    let formats = node.enter(|| fs::read_dir(node.bpffs().join("maps")).map(Iterator::count));
    assert_eq!(formats.expect("listing the formats"), 1);
}

fn drain_and_go_back(testbed: Testbed, extras: Extras, earlier: &Path) {
    let Testbed {
        client,
        backends: [near, far],
        service,
        lab,
        ..
    } = testbed;
    let node = lab.node(0);
    for pod in [client, near, extras.with_host_port, extras.guarded] {
        pod.delete();
    }
    lab.apply_service(&service.clone().without_backends().backends([&far]));
    node.agent.stop();
    node.fairlead(&["cleanup"]);
    node.use_binaries(Some(earlier));
    node.start_agent(&[]);
    let client = node.pod("client");
    for (family, protocol) in lab.variants() {
        assert_eq!(
            client.reach(protocol, service.cluster_ip(family)).backend,
            "far"
        );
    }
}

impl Extras {
    fn add(testbed: &Testbed) -> Self {
        let (lab, node) = (&testbed.lab, testbed.node());
        let ports = ["tcp", "udp"]
            .map(|it| json!({"hostPort": HOST_PORT, "containerPort": POD_PORT, "protocol": it}));
        let config = json!({"runtimeConfig": {"portMappings": ports}});
        let with_host_port = node.sandbox("with-host-port").with_config(config).add();
        let sticky = (lab.service("sticky").backends(&testbed.backends))
            .backends([&with_host_port])
            .with_spec(json!({"sessionAffinity": "ClientIP"}));
        lab.apply_service(&sticky);
        let guarded = node.pod("locked/guarded");
        lab.apply_object(&guarded.object(json!({})));
        lab.apply_object(&json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": "only-near", "namespace": "locked"},
            "spec": {"podSelector": {}, "ingress": [{"from": Vec::from_iter(
                testbed.backends[0].ips().iter().map(|&ip| json!({"ipBlock": {"cidr": IpNet::from(ip)}})),
            )}]},
        }));
        lab.wait_for_sync();
        Self {
            sticky,
            with_host_port,
            guarded,
        }
    }

    /// Checks the hostPort and the policy, and returns the backends that clients are tied to.
    fn observe(&self, testbed: &Testbed) -> Vec<String> {
        let (lab, mut tied) = (&testbed.lab, Vec::new());
        for (family, protocol) in lab.variants() {
            let host_port = testbed.node().address(family, HOST_PORT);
            assert_eq!(
                lab.outside().request(protocol, host_port).backend,
                self.with_host_port.name()
            );
            let guarded = self.guarded.address(family, POD_PORT);
            testbed.backends[0].request(protocol, guarded);
            assert_eq!(testbed.client.probe(protocol, guarded), Outcome::Silent);
            for client in [&*testbed.client, &*testbed.backends[0], &**testbed.node()] {
                tied.push(
                    client
                        .request(protocol, self.sticky.cluster_ip(family))
                        .backend,
                );
            }
        }
        tied
    }
}
