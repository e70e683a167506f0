//! What one packet costs in the programs, beside the floor: the least a stateful balancer can do.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fairlead_abi::bench_floor::BACKEND_PORT;
use fairlead_abi::{ChoiceFlags, HistoryEpoch, Protocol};

use super::generator::{self, Generator, Load, Subject, frontend, packet};
use super::{Form, Row, Series, Target, Unit, interleave};
use crate::Family;
use crate::addresses::{load_balancer_range, nth};
use crate::rig::{At, Rig, Segment, pod_ip, remote_pod_ip};

/// Enough for the source ports of a million flows.
const BACKENDS: u32 = 64;
/// So many that no first packet meets an earlier flow.
const ENDLESS: u32 = 1 << 30;
const SPARSE_GAP: Duration = Duration::from_millis(1200);
const CHANGE_PERIOD: Duration = Duration::from_millis(10);

const XDP_V4: Subject = Subject::Fairlead(At::Xdp, Family::V4);

pub fn measure(form: Form) -> Vec<Row> {
    let (few, many) = (1024, form.pick(2048, 65_536, 65_536));
    let most = form.pick(4096, 1 << 20, 1 << 20);
    let mut rows = with_room_for(2 * many, form, |bench| {
        bench.establish(0..few);
        let mut rows = bench.established(few, 1.1);
        let changing_few = bench.while_changing(few);
        bench.establish(few..many);
        rows.extend(bench.established(many, 1.25));
        rows.extend(bench.sparse(many));
        rows.extend([changing_few, bench.while_changing(many)]);
        bench.establish(many..2 * many);
        rows.extend(bench.on_two_cpus(many));
        rows
    });
    rows.extend(with_room_for(most, form, |bench| {
        bench.establish(0..most);
        bench.established(most, 1.15)
    }));
    rows.extend(with_room_for(most, form, |bench| bench.first_packets()));
    rows
}

fn with_room_for(
    flows: u32,
    form: Form,
    work: impl FnOnce(&mut Bench<'_>) -> Vec<Row> + Send,
) -> Vec<Row> {
    Rig::with(1, flows, |rig| {
        for family in Family::BOTH {
            let backend = |pod| SocketAddr::new(remote_pod_ip(family, pod), BACKEND_PORT);
            let backends = Vec::from_iter((0..BACKENDS).map(backend));
            rig.serve(
                frontend(family),
                Protocol::TCP,
                &backends,
                ChoiceFlags::SNAT,
            );
        }
        (rig.maps()
            .history_epoch
            .insert(&0, &HistoryEpoch::OFF.next()))
        .unwrap();
        // An LRU evicts before it is full.
        let generator = Generator::new(rig, 2 * flows);
        work(&mut Bench {
            rig,
            form,
            generator,
        })
    })
}

struct Bench<'a> {
    rig: &'a Rig,
    form: Form,
    generator: Generator<'a>,
}

impl Bench<'_> {
    fn load(&self, flows: u32) -> Load {
        Load {
            flows,
            segment: Segment::ACK,
            packets: flows.max(self.form.pick(10_000, 1 << 19, 1 << 19)),
            cpus: 1,
            is_scattered: true,
        }
    }

    fn establish(&mut self, flows: Range<u32>) {
        for family in Family::BOTH {
            for flow in flows.clone() {
                let ends = packet(family, Segment::SYN, flow).read().ends();
                self.rig.connect(At::FromNetwork, ends, At::FromNetwork);
            }
        }
        // In the same order, or the floor's entries would lie as they are visited.
        let in_order = Load {
            is_scattered: false,
            ..self.load(flows.end)
        };
        self.generator.cost(Subject::Floor, in_order);
    }

    fn established(&mut self, flows: u32, target: f64) -> Vec<Row> {
        let (what, load) = (format!("established flow, {flows} flows"), self.load(flows));
        let cost = |subject| self.generator.cost(subject, load);
        rows(&flows.to_string(), &what, target, self.form.rounds(), cost)
    }

    fn sparse(&mut self, flows: u32) -> Vec<Row> {
        let load = Load {
            packets: flows,
            ..self.load(flows)
        };
        let (gap, mut last_runs) = (
            self.form.pick(Duration::ZERO, SPARSE_GAP, SPARSE_GAP),
            HashMap::new(),
        );
        let (began, rounds) = (Instant::now(), self.form.pick(1, 5, 11));
        let what = format!("sparse flows: {flows}, with packets 1.2 s apart");
        rows("sparse", &what, 1.2, rounds, |subject| {
            // XDP and TC have the same flows.
            let flows = match subject {
                Subject::Floor => None,
                Subject::Fairlead(_, family) => Some(family),
            };
            let last_run = last_runs.entry(flows).or_insert(began);
            sleep(gap.saturating_sub(last_run.elapsed()));
            let cost = self.generator.cost(subject, load);
            *last_run = Instant::now();
            cost
        })
    }

    fn first_packets(&mut self) -> Vec<Row> {
        let load = Load {
            flows: ENDLESS,
            segment: Segment::SYN,
            packets: self.form.pick(1000, 20_000, 20_000),
            cpus: 1,
            is_scattered: true,
        };
        let cost = |subject| self.generator.cost(subject, load);
        rows(
            "first",
            "a flow's first packet",
            1.25,
            self.form.rounds(),
            cost,
        )
    }

    fn while_changing(&mut self, flows: u32) -> Row {
        let (rig, load) = (self.rig, self.load(flows));
        let candidates = [("100 changes a second", true), ("no changes", false)];
        let [changing, quiet] = interleave(self.form.rounds(), candidates, |&mut is_changing| {
            let is_running = AtomicBool::new(is_changing);
            thread::scope(|scope| {
                scope.spawn(|| keep_changing(rig, &is_running));
                let cost = std::panic::AssertUnwindSafe(|| self.generator.cost(XDP_V4, load));
                let cost = std::panic::catch_unwind(cost);
                is_running.store(false, Ordering::Relaxed);
                cost.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        });
        let title = format!("XDP, IPv4, {flows} flows, during 100 unrelated changes a second");
        Row::new(
            format!("packet-changing-{flows}"),
            title,
            Unit::Nanoseconds,
            changing,
        )
        .against([quiet])
        .at_most(1.05)
    }

    fn on_two_cpus(&mut self, flows: u32) -> Option<Row> {
        if generator::cpus().len() < 2 {
            eprintln!("packets: SKIPPED the row for two CPUs, since there is only one");
            return None;
        }
        let load = self.load(flows);
        let candidates = [
            ("Fairlead", (XDP_V4, 2)),
            ("Fairlead on one CPU", (XDP_V4, 1)),
            ("the floor", (Subject::Floor, 2)),
            ("the floor on one CPU", (Subject::Floor, 1)),
        ];
        let [ours, one, floor, floor_one] =
            interleave(self.form.rounds(), candidates, |&mut (subject, cpus)| {
                cpus as f64 * 1e9 / self.generator.cost(subject, Load { cpus, ..load })
            });
        let expected = one.median * floor.median / floor_one.median;
        let title = format!("XDP, IPv4, two CPUs with {flows} flows each");
        let row = Row::new("packet-two-cpus", title, Unit::PerSecond, ours).against([Series::new(
            "one CPU, times the floor's gain",
            vec![expected],
        )]);
        Some(
            row.beside(one)
                .beside(floor)
                .beside(floor_one)
                .aim(Target::Within(0.05)),
        )
    }
}

/// Writes to the maps what the agent does for a Service, a pod and a policy, in turn.
fn keep_changing(rig: &Rig, is_running: &AtomicBool) {
    let (maps, began) = (rig.maps(), Instant::now());
    let service = SocketAddr::new(nth(load_balancer_range(Family::V4), 2), 53);
    let pod = pod_ip(Family::V4, 0);
    for change in (0..).take_while(|_| is_running.load(Ordering::Relaxed)) {
        if change % 3 == 0 {
            rig.add_frontend(
                service,
                Protocol::UDP,
                &[(pod, 53).into()],
                ChoiceFlags::NONE,
            );
            maps.generation
                .raise([service.ip().into(), pod.into()])
                .unwrap();
        } else {
            rig.add_pod(0, 0);
            maps.generation.raise([pod.into()]).unwrap();
        }
        sleep((CHANGE_PERIOD * (change + 1)).saturating_sub(began.elapsed()));
    }
}

/// A row for each hook and family. `target` is for XDP and IPv4.
fn rows(
    id: &str,
    what: &str,
    target: f64,
    rounds: usize,
    mut cost: impl FnMut(Subject) -> f64,
) -> Vec<Row> {
    let ours = |hook, family| ("Fairlead", Subject::Fairlead(hook, family));
    let candidates = [
        ("the floor", Subject::Floor),
        ours(At::Xdp, Family::V4),
        ours(At::Xdp, Family::V6),
        ours(At::FromNetwork, Family::V4),
        ours(At::FromNetwork, Family::V6),
    ];
    let [floor, xdp_v4, xdp_v6, tc_v4, tc_v6] = interleave(rounds, candidates, |it| cost(*it));
    let row = |hook, family: Family, series| {
        let id = format!("packet-{hook}-{family}-{id}").to_lowercase();
        Row::new(
            id,
            format!("{hook}, {family}, {what}"),
            Unit::Nanoseconds,
            series,
        )
    };
    let for_ipv6 = |hook, series, ipv4: &Series| {
        let ipv4 = ipv4.renamed("IPv4");
        row(hook, Family::V6, series)
            .against([ipv4])
            .beside(floor.clone())
            .at_most(1.4)
    };
    let (xdp_v6, tc_v6) = (
        for_ipv6("XDP", xdp_v6, &xdp_v4),
        for_ipv6("TC", tc_v6, &tc_v4),
    );
    vec![
        row("XDP", Family::V4, xdp_v4)
            .against([floor.clone()])
            .at_most(target),
        xdp_v6,
        row("TC", Family::V4, tc_v4)
            .against([floor.clone()])
            .at_most(2.0),
        tc_v6,
    ]
}
