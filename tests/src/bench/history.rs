//! What the history of connections costs, and how long the plugin takes to ask many nodes.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fairlead_abi::HistoryEpoch;
use serde_json::{Value, json};

use super::load::{Budget, Pair, listen};
use super::testbed::PORT;
use super::{Form, Row, Series, Target, Unit, interleave};
use crate::simulated_agents::SimulatedAgents;
use crate::{Family, Lab, Protocol};

/// About what an `exec` takes through a busy API server, kubelet and runtime.
const EXEC_TIME: Duration = Duration::from_secs(1);

pub fn measure(form: Form) -> Vec<Row> {
    let lab = Lab::builder().families(&[Family::V4]).start();
    let (client, backend) = (lab.node(0).pod("client"), lab.node(1).pod("backend"));
    let service = lab.service("bench").backends([&backend]).target_port(PORT);
    lab.apply_service(&service);
    let to = service.cluster_ip(Family::V4);
    {
        let _server = backend.serve(PORT);
        client.reach(Protocol::Tcp, to);
    }
    let listener = listen(&backend, PORT);
    let epochs = Vec::from_iter(lab.nodes().iter().map(|node| node.maps().history_epoch));
    let budget = Budget {
        time: Duration::from_millis(100),
        steps: form.pick(20, 50_000, 50_000),
    };
    // The same nodes for both, with the switch that `--flow-history=false` sets.
    let compare = |turn: &mut dyn FnMut() -> f64| {
        let candidates = [
            ("Fairlead", HistoryEpoch::OFF.next()),
            ("no history", HistoryEpoch::OFF),
        ];
        interleave(3 * form.rounds(), candidates, |epoch| {
            epochs.iter().for_each(|map| map.insert(&0, epoch).unwrap());
            turn()
        })
    };
    let open = || {
        budget
            .rate(|| Pair::open(to, &listener)?.round_trip())
            .unwrap()
    };
    let [counted, uncounted] = compare(&mut || client.enter(open));
    let mut pair = client
        .enter(|| Pair::open(to, &listener)?.without_delay())
        .unwrap();
    let [with, without] = compare(&mut || budget.rate(|| pair.round_trip()).unwrap().recip());
    let flows: Value =
        serde_json::from_str(&lab.node(0).fairlead(&["flows", "-o", "json"])).unwrap();
    assert!(flows[0]["connections"].as_u64() > Some(20), "{flows}");
    vec![
        Row::new(
            "history-connections",
            "New connections, pod to ClusterIP, with the history",
            Unit::PerSecond,
            counted,
        )
        .against([uncounted])
        .at_least(0.97),
        Row::new(
            "history-latency",
            "Request and response, with the history",
            Unit::Seconds,
            with,
        )
        .against([without])
        .aim(Target::Within(0.0)),
        many_nodes(form),
    ]
}

fn many_nodes(form: Form) -> Row {
    let (nodes, delay) = (
        form.pick(10, 1000, 1000),
        form.pick(Duration::ZERO, EXEC_TIME, EXEC_TIME),
    );
    let answer = move |node: usize, _: &str| {
        sleep(delay);
        (node % 100 != 99)
            .then(|| json!({"version": "0.1.0", "ready": true, "healthy": true}).to_string())
    };
    let (agents, began) = (
        SimulatedAgents::start(nodes, Arc::new(answer)).unwrap(),
        Instant::now(),
    );
    let output = agents.plugin("status").output().unwrap();
    let took = Series::new("Fairlead", vec![began.elapsed().as_secs_f64()]);
    let expected = format!("{} of {nodes} nodes are ready", nodes - nodes / 100);
    assert!(
        String::from_utf8_lossy(&output.stdout).contains(&expected),
        "{output:?}"
    );
    let title = "`kubectl fairlead status`, with 1,000 simulated agents of which 10 are silent";
    Row::new("plugin-status", title, Unit::Seconds, took)
        .against([Series::new("30 s", vec![30.0])])
        .at_most(1.0)
}
