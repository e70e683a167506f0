use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use super::file;
use super::series::{HOUR, MINUTE, RETENTION, Series, Time};
use super::table::{End, Key, MAX_BYTES, MAX_OUTSIDE_ROWS, Path, Row, Table};

const START: Time = 1_800_000_000;

fn workload(name: &str) -> End {
    End::Workload {
        namespace: "shop".into(),
        name: format!("deployment/{name}"),
        labels: [("app".into(), name.into())].into(),
        ports: vec![("http".into(), 6, 80)],
    }
}

fn add(table: &mut Table, ends: [End; 2], port: u16, time: Time) {
    let path = Path {
        port,
        protocol: 6,
        service: Some(("shop/web".into(), 80)),
        drop_reason: 0,
        flags: 1,
        is_ipv6: false,
        is_hairpin: false,
        name: None,
    };
    let mut connections = Series::default();
    connections.add(time, 1);
    let row = Row {
        addresses: [IpAddr::from([255; 16]); 2],
        pods: [(); 2].map(|()| vec![format!("a-pod-with-a-long-name-{time}").into()]),
        connections,
    };
    let ends = ends.map(Arc::new);
    table.add(Key { ends, path }, &row);
}

fn total(table: &Table, is_wanted: impl Fn(&Key) -> bool, since: Time) -> u64 {
    let rows = table.rows.iter().filter(|(key, _)| is_wanted(key));
    rows.map(|(_, row)| row.connections.since(since)).sum()
}

#[test]
fn a_week_of_counts_takes_few_steps_and_misses_nothing_of_a_period() {
    let (mut series, end) = (Series::default(), START + RETENTION + HOUR);
    for time in (START..=end).step_by(10) {
        series.add(time, 1);
        series.age(time);
    }
    assert!(series.steps() < 50, "{}", series.steps());
    for (period, slack) in [(30, 0), (5 * MINUTE, MINUTE), (HOUR, 10 * MINUTE)] {
        let (counted, exact) = (series.since(end - period), u64::from(period / 10 + 1));
        assert!(
            (exact..=exact + u64::from(slack / 10)).contains(&counted),
            "{period}: {counted}"
        );
    }
}

#[test]
fn a_full_table_still_ages_its_counts() {
    let (mut series, end) = (Series::default(), START + 48 * HOUR);
    for time in (START..=end).step_by(60) {
        series.add(time, 1);
        series.coarsen(time);
    }
    assert!(
        series.steps() <= 6 && series.since(end - 90) <= 62,
        "{series:?}"
    );
}

#[test]
fn a_scanner_loses_its_own_rows_and_the_loss_is_counted() {
    let mut table = Table::new(START);
    for number in 0..200 {
        add(
            &mut table,
            [workload(&format!("app{number}")), workload("db")],
            5432,
            START,
        );
    }
    for port in 1..=20_000 {
        add(
            &mut table,
            [workload("scanner"), workload("db")],
            port,
            START + 10,
        );
    }
    table.trim(START + 20);
    assert_eq!(
        total(&table, |key| *key.ends[0] != workload("scanner"), 0),
        200
    );
    assert_eq!(
        total(&table, |_| true, 0) + table.left_out.since(START),
        20_200
    );
    assert!((MAX_BYTES / 2..=MAX_BYTES).contains(&table.bytes()));

    let directory = tempfile::tempdir().unwrap();
    file::save(directory.path(), &table, 7).unwrap();
    let size = std::fs::metadata(directory.path().join(file::FILE))
        .unwrap()
        .len();
    assert!(size as usize <= MAX_BYTES, "{size}");
    assert!(file::load(directory.path()).unwrap() == Some((table, 7)));
}

#[test]
fn old_rows_make_room_before_those_of_the_last_hour() {
    let (mut table, now) = (Table::new(START), START + 3 * HOUR);
    for port in 1..=3000 {
        add(
            &mut table,
            [workload("old"), workload("db")],
            port,
            START + u32::from(port),
        );
        add(
            &mut table,
            [workload("new"), workload("db")],
            port,
            now - HOUR,
        );
    }
    table.trim(now);
    assert_eq!(total(&table, |_| true, now - HOUR), 3000);
    assert_eq!(table.left_out.since(0), 0);
    let kept = total(&table, |key| *key.ends[0] == workload("old"), 0);
    assert_eq!(u64::from(table.since - START) + kept, 3000);
}

#[test]
fn outside_addresses_beyond_the_limit_are_summed() {
    let mut table = Table::new(START);
    for number in 1..=5000 {
        let client = End::Outside(Ipv4Addr::from_bits(number).into());
        add(
            &mut table,
            [client, workload("web")],
            80,
            START + number / 100,
        );
    }
    table.trim(START + 60);
    assert_eq!(table.rows.len(), MAX_OUTSIDE_ROWS + 1);
    assert_eq!(
        (total(&table, |_| true, 0), table.left_out.since(0)),
        (5000, 0)
    );
}

#[test]
fn a_row_without_its_addresses_breaks_if_any_address_would() {
    use fairlead_model::policy::{Config, Policies};
    use serde_json::json;

    let model = Policies::new(Config {
        objects_are_optional: true,
        audit: false,
    });
    let (mut table, anywhere) = (Table::new(START), IpAddr::from([0; 4]));
    add(
        &mut table,
        [workload("job"), End::Outside(anywhere)],
        5432,
        START,
    );
    let (key, mut row) = table.rows.pop_first().unwrap();
    row.addresses = [[10, 244, 0, 2].into(), anywhere];
    let entries = [super::naming::Entry {
        key,
        row,
        connections: 1,
        open: 0,
    }];
    let changes = |except: &[&str]| {
        let policy = json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"name": "out", "namespace": "shop"},
            "spec": {"podSelector": {}, "egress": [{"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": except}}]}]},
        });
        let objects = Vec::from_iter(crate::source::files::decode_object(&policy).unwrap());
        let node = super::dry_run::OwnNode(Arc::default());
        let mut after = model.dry_run();
        objects.into_iter().for_each(|it| after.apply(it));
        node.changes([model.dry_run(), after], &Default::default(), &entries)
    };
    assert_eq!(changes(&[]), []);
    assert!(
        changes(&["203.0.113.0/24"])[0]
            .1
            .why
            .contains("for 203.0.113.0;")
    );
}
