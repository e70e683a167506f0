//! The short form of `cargo xtask chaos`. An API server's faults are in `reconcile`.

use fairlead_lab::chaos::{self, Arguments, Scenario};

fn short(scenario: Scenario) {
    chaos::run(&Arguments {
        scenarios: vec![scenario],
        seed: Some(1),
        short: true,
        duration: 0,
        from: None,
        record: None,
    });
}

#[test]
fn a_flood_loses_nothing() {
    short(Scenario::Flood);
}

#[test]
fn busy_clients_do_not_run_out_of_ports() {
    short(Scenario::Ports);
}

#[test]
fn killing_the_agent_loses_nothing() {
    short(Scenario::Kills);
}

#[test]
fn swapping_the_programs_loses_nothing() {
    short(Scenario::Upgrade);
}

#[test]
fn resizing_the_flow_tables_loses_nothing() {
    short(Scenario::Resize);
}

#[test]
fn what_others_delete_is_repaired() {
    short(Scenario::Repair);
}

#[test]
fn damaged_state_loses_nothing() {
    short(Scenario::State);
}

#[test]
fn a_full_table_leaves_out_only_what_does_not_fit() {
    short(Scenario::FullTable);
}
