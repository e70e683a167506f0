//! Restarts that change the programs or their tables.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use aya::programs::{SchedClassifier, TcAttachType, loaded_programs};

use super::Run;
use super::load::Load;
use super::testbed::{Testbed, spin_until, until_hit};
use crate::Node;

/// With `--datapath-log` the verifier keeps code that it otherwise removes, so the kernel runs
/// different programs, as it would for another build.
pub fn swap_programs(testbed: &Testbed, run: &Run) {
    let usual = sizes_on_hooks(testbed);
    let times = run.pick(1, 3);
    with_each_mechanism(testbed, |mechanism| {
        for _ in 0..times {
            testbed.restart(&[mechanism, "--datapath-log=true"]);
            let other = sizes_on_hooks(testbed);
            assert!(other.keys().eq(usual.keys()), "{other:?}, not {usual:?}");
            assert!(other.iter().all(|(hook, size)| *size != usual[hook]));
            testbed.restart(&[mechanism]);
            assert_eq!(sizes_on_hooks(testbed), usual);
        }
    });
    let hooks = usual.len();
    println!("  there and back {times} times with each, with one program on each of {hooks} hooks");
}

/// The load pauses between the two: Linux stops a device for a moment to add or remove its clsact.
fn with_each_mechanism(testbed: &Testbed, mut inject: impl FnMut(&str)) {
    for mechanism in ["--tc-attach=clsact", "--tc-attach=auto"] {
        testbed.restart(&[mechanism]);
        Load::STEADY.during(testbed, || inject(mechanism));
    }
}

/// The size of the program on each TC hook, as the kernel tells it. No hook may have two.
fn sizes_on_hooks(testbed: &Testbed) -> BTreeMap<String, u32> {
    let node = testbed.node();
    let attachments = testbed.status().datapath.attachments;
    let stale = attachments.iter().find(|it| it.program == "earlier");
    assert!(stale.is_none(), "{stale:?}");
    let sizes: BTreeMap<_, _> = (loaded_programs().flatten())
        .filter_map(|program| Some((program.id(), program.size_translated()?)))
        .collect();
    let on_tc = attachments.iter().filter(|it| it.hook != "xdp");
    let sized = on_tc.map(|it| {
        let hook = format!("{} {}", it.device, it.hook);
        match programs_on(node, &it.device, &it.hook)[..] {
            [id] => (hook, sizes[&id]),
            ref ids => panic!("{hook} has the programs {ids:?}"),
        }
    });
    sized.collect()
}

pub fn programs_on(node: &Node, device: &str, hook: &str) -> Vec<u32> {
    let direction = match hook {
        "ingress" => TcAttachType::Ingress,
        _ => TcAttachType::Egress,
    };
    // Before Linux 6.6 there is no TCX to ask.
    let linked = node.enter(|| SchedClassifier::query_tcx(device, direction));
    let linked = linked.into_iter().flat_map(|(_, programs)| programs);
    let filters = node.run(&format!("tc filter show dev {device} {hook}"));
    let filtered = (filters.split(" id ").skip(1))
        .filter_map(|rest| rest.split_whitespace().next()?.parse().ok());
    linked.map(|it| it.id()).chain(filtered).collect()
}

pub fn resize(testbed: &Testbed, run: &mut Run) {
    let node = testbed.node();
    let usual = sizes_on_hooks(testbed);
    let is_at = |step: &str| node.bpffs().join("maps/v2").join(step).exists();
    let restart = |flows: u32, mechanism: &str| {
        testbed.restart(&[&format!("--max-flows={flows}"), mechanism]);
        assert_eq!(node.max_flows(), flows);
        assert_eq!(sizes_on_hooks(testbed), usual);
    };
    let mut kills = BTreeMap::<_, u32>::new();
    let resized = || node.agent.log().matches("resized the flow").count();
    let (short, before) = (run.short, resized());
    let mut inject = |mechanism: &str| {
        for _ in 0..run.pick(1, 3) {
            if !short {
                restart(1 << 18, mechanism);
            }
            // The second takes over from the first, and the last from the second.
            for (step, flows) in [("resize-preparing", 20_000), ("resize-moving", 100_000)] {
                *kills.entry(step).or_default() += until_hit(step, |attempt| {
                    // After a miss the tables may have the size already.
                    let flows = flows + 1000 * attempt;
                    testbed.respawn(&[&format!("--max-flows={flows}"), mechanism]);
                    let maps = || fairlead_kernel::Maps::open_pinned(node.bpffs());
                    let is_over = || {
                        maps()
                            .and_then(|it| it.flow_sizes())
                            .is_ok_and(|it| it.v4 == flows)
                    };
                    node.enter(|| {
                        spin_until(|| is_at(step), || is_over() || !node.agent.is_running())
                    });
                    thread::sleep(Duration::from_millis(run.rng.u64(..run.pick(50, 200))));
                    node.agent.assert_running();
                    node.agent.kill();
                    node.enter(|| is_at(step))
                });
            }
            restart(30_000, mechanism);
        }
        // Too small for the open flows: the agent must start all the same.
        testbed.restart(&["--max-flows=8", mechanism]);
        assert_eq!(node.max_flows(), 30_000);
        node.agent.wait_for_log("flows are open, and would not fit");
    };
    if short {
        Load::STEADY.during(testbed, || inject("--tc-attach=auto"));
    } else {
        with_each_mechanism(testbed, inject);
    }
    let resizes = resized() - before;
    println!("  {resizes} whole resizes, and SIGKILLs aimed at {kills:?}");
}
