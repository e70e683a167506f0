//! The benchmark still measures. At these sizes its figures mean nothing, so none is judged.

use fairlead_lab::bench::{self, Form, Report};

#[test]
fn the_groups_without_an_api_server_give_rows() {
    let report = bench::measure(Form::Smoke, &["pods", "growth"]);
    assert_eq!(report.failed, [""; 0]);
    let ids = Vec::from_iter(report.rows.iter().map(|row| &*row.id));
    assert_eq!(ids, ["cni-add", "growth-start", "growth-memory"]);
    assert!(report.rows.iter().all(|row| row.ratio > Some(0.0)));

    let json = serde_json::to_string(&report).unwrap();
    let again: Report = serde_json::from_str(&json).unwrap();
    assert_eq!(again.markdown(), report.markdown());
}
