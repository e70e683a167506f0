//! The short form of `cargo xtask chaos`. An API server's faults are in `reconcile`.

use fairlead_lab::chaos::{self, Arguments, Scenario};

fn short(scenarios: &[Scenario]) {
    chaos::run(&Arguments {
        scenarios: scenarios.to_vec(),
        seed: Some(1),
        short: true,
        duration: 0,
    });
}

#[test]
fn floods_kills_upgrades_and_resizes_lose_nothing() {
    use Scenario::*;
    short(&[Flood, Kills, Upgrade, Resize, Repair, State]);
}

#[test]
fn a_full_table_leaves_out_only_what_does_not_fit() {
    short(&[Scenario::FullTable]);
}
