//! The files in `tests/scenarios`, and random scenarios, against Fairlead and against kube-proxy.

use std::env;

use fairlead_lab::scenario::{self, Cluster, File, Scenario};
use fairlead_lab::{DataPlane, Lab, ReferencePlugin, in_parallel};

/// Runs every file, or those whose name holds `$FAIRLEAD_SCENARIO`.
fn run_files(cluster: &Cluster) {
    let wanted = env::var("FAIRLEAD_SCENARIO").unwrap_or_default();
    let mut files = File::all();
    files.retain(|name, _| name.contains(&wanted));
    assert!(
        !files.is_empty(),
        "no scenario file is named like {wanted:?}"
    );
    let failures = scenario::run(cluster, files);
    assert!(
        failures.is_empty(),
        "{} probes failed:\n{}",
        failures.len(),
        failures.join("\n")
    );
}

#[test]
fn files_hold_for_kube_proxy() {
    run_files(&Cluster::start(
        Lab::builder().data_plane(DataPlane::KubeProxy),
    ));
}

#[test]
fn files_hold_for_fairlead() {
    run_files(&Cluster::start(Lab::builder().api_server().native_xdp()));
}

#[test]
fn files_hold_in_proxy_mode_over_ptp() {
    run_files_behind_a_firewall(ReferencePlugin::Ptp);
}

#[test]
fn files_hold_in_proxy_mode_over_bridge() {
    run_files_behind_a_firewall(ReferencePlugin::Bridge);
}

/// Such a firewall breaks any flow that netfilter sees in one direction only.
fn run_files_behind_a_firewall(plugin: ReferencePlugin) {
    let cluster = Cluster::start(
        Lab::builder()
            .data_plane(DataPlane::Proxy(plugin))
            .offload_off(),
    );
    for node in cluster.lab().nodes() {
        for hook in ["input", "forward", "output"] {
            node.nft(&format!(
                "table inet firewall {{
                    chain {hook} {{ type filter hook {hook} priority filter; ct state invalid drop; }}
                }}"
            ));
        }
    }
    run_files(&cluster);
}

#[test]
fn every_intended_difference_is_documented() {
    let manual = include_str!("../../docs/kube-proxy.md");
    for file in File::all().values() {
        for name in file
            .scenarios
            .iter()
            .flat_map(Scenario::intended_differences)
        {
            assert!(
                manual.contains(&format!("`{name}`")),
                "docs/kube-proxy.md does not explain {name}"
            );
        }
    }
}

/// Plays `$FAIRLEAD_CASES` scenarios, whose seeds count up from `$FAIRLEAD_SEED`.
#[test]
fn random_scenarios_find_no_difference() {
    const BATCH: usize = 36;
    let number =
        |name, default| env::var(name).map_or(default, |text| text.parse::<u64>().expect(name));
    let first = number("FAIRLEAD_SEED", 1);
    let seeds: Vec<_> = (first..first + number("FAIRLEAD_CASES", BATCH as u64)).collect();

    let builders = [
        Lab::builder().data_plane(DataPlane::KubeProxy),
        Lab::builder().api_server(),
    ];
    let clusters = in_parallel(builders, Cluster::start);
    for batch in seeds.chunks(BATCH) {
        let parse =
            |&seed| serde_json::from_value(scenario::generate(seed)).expect("a valid scenario");
        let scenarios: Vec<Scenario> = batch.iter().map(parse).collect();
        let differences = scenario::differences(&clusters[0], &clusters[1], &scenarios);
        for &seed in batch {
            let named = |difference: &String| {
                difference.split([':', ',']).next() == Some(&format!("seed {seed}"))
            };
            if differences.iter().any(named) {
                eprintln!("{}", scenario::generate(seed));
            }
        }
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    }
}
