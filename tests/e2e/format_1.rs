//! Migrates the maps of a node that ran 5c1a8c4, as `cargo xtask chaos upgrade --record` saved them.

use std::net::SocketAddr;
use std::path::Path;

use fairlead_abi::maps::programs;
use fairlead_abi::{FlowState, IfIndex, LocalFlags, Timeouts};
use fairlead_kernel::objects::PROGRAMS;
use fairlead_kernel::test_run::{self, Place, SteppedMove};
use fairlead_kernel::{Datapath, DatapathOptions, Maps, Programs};
use fairlead_lab::recording::Recording;
use fairlead_lab::rig::{Frame, Segment, Verdict};
use fairlead_lab::{Namespace, SeenFlow};

type Ends = (SocketAddr, SocketAddr);

const BPFFS: &str = "/sys/fs/bpf/fairlead";

/// One direction of a recorded flow.
struct Recorded {
    is_tcp: bool,
    is_from_network: bool,
    arrived: Ends,
    translated: Ends,
}

fn parse(line: &str) -> Recorded {
    let words = Vec::from_iter(line.split(' '));
    let [from, to, new_from, new_to] = [2, 3, 4, 5].map(|at| words[at].parse().unwrap());
    Recorded {
        is_tcp: words[0] == "TCP",
        is_from_network: words[1] == "network",
        arrived: (from, to),
        translated: (new_from, new_to),
    }
}

fn send(
    programs: &Programs,
    (name, device): (&str, IfIndex),
    ends: Ends,
    segment: Segment,
) -> Ends {
    let place = Place::Tc {
        device,
        arrived_on: device,
    };
    // It is addressed to `lo`, as are the frames of these test runs.
    let mut frame = Frame::new(ends.0, ends.1, segment);
    frame.0[..6].fill(0);
    let run = test_run::run(programs.fd(name).unwrap(), place, &frame.0, 1).unwrap();
    assert_eq!(run.verdict, Verdict::Redirect, "{ends:?}");
    Frame(run.frame).read().ends()
}

/// The local pods that no policy selects, by family.
fn open_pods(maps: &Maps, is_ipv4: bool) -> Vec<(SocketAddr, IfIndex)> {
    let locals = maps.locals.entries().map(Result::unwrap);
    let pods = locals.filter(|(address, local)| {
        local.flags.has(LocalFlags::POD)
            && local.ingress_rules.0 == 0
            && address.ip().is_ipv4() == is_ipv4
    });
    Vec::from_iter(pods.map(|(address, local)| (SocketAddr::new(address.ip(), 0), local.device)))
}

#[test]
fn a_recorded_node_keeps_its_flows_and_tables() {
    migrate(&recording());
}

pub fn recording() -> Recording {
    serde_json::from_str(include_str!("format_1.json")).unwrap()
}

pub fn migrate(recording: &Recording) {
    let recorded = Vec::from_iter(recording.flows.iter().map(|it| parse(it)));
    let (namespace, bpffs) = (Namespace::create(), Path::new(BPFFS));
    recording.restore(&namespace, bpffs);
    namespace.enter(|| {
        let refusal = Maps::open_pinned(bpffs).err().unwrap().to_string();
        assert!(refusal.contains("format 1"), "{refusal}");
        let begun = SteppedMove::begin_migration(PROGRAMS, bpffs, 4096).unwrap();
        let maps = begun.new_maps();
        // The flows were last seen by another boot's clock.
        let mut settings = maps.settings.get(&0).unwrap().unwrap();
        settings.timeouts = bytemuck::cast::<_, Timeouts>([u32::MAX; 5]);
        maps.settings.insert(&0, &settings).unwrap();
        let pods = [true, false].map(|is_ipv4| open_pods(maps, is_ipv4));
        for (_, IfIndex(index)) in &pods[0] {
            let peer = index + 1000;
            namespace.configure(&format!(
                "link add d{index} index {index} type veth peer name d{peer} index {peer}"
            ));
        }

        let to_pods = Vec::from_iter(recorded.iter().filter(|it| {
            it.is_from_network
                && pods
                    .concat()
                    .iter()
                    .any(|pod| pod.0.ip() == it.translated.1.ip())
        }));
        assert!(to_pods.len() >= 16, "only {} flows", to_pods.len());
        let replay = |programs: &Programs| {
            for flow in &to_pods {
                let segment = if flow.is_tcp {
                    Segment::ACK
                } else {
                    Segment::Udp
                };
                let hook = (programs::FROM_NETWORK, IfIndex::LOOPBACK);
                assert_eq!(send(programs, hook, flow.arrived, segment), flow.translated);
            }
        };
        // While hooks are swapped, the new programs keep flows in format 1. Each connection here
        // gets one step further.
        let steps = [
            (0, Segment::SYN),
            (1, Segment::SYN_ACK),
            (0, Segment::ACK),
            (0, Segment::FIN),
            (1, Segment::FIN),
        ];
        let mut opened = Vec::new();
        for pods in &pods {
            for count in 1..=steps.len() {
                let at = |pod: usize| SocketAddr::new(pods[pod].0.ip(), 1000 + count as u16);
                for &(from, segment) in &steps[..count] {
                    let (hook, ends) =
                        ((programs::FROM_POD, pods[from].1), (at(from), at(1 - from)));
                    assert_eq!(send(begun.programs(), hook, ends, segment), ends);
                }
                opened.push((
                    (at(0), at(1)),
                    FlowState(FlowState::OPENING.0 + count as u8 - 1),
                ));
            }
        }
        replay(begun.programs());
        assert_eq!(SeenFlow::all(maps), []);
        // As if the agent had been killed here.
        drop(begun);

        let options = DatapathOptions {
            max_flows: Some(4096),
            deferred_programs: [programs::TC, &[programs::XDP]].concat(),
            ..DatapathOptions::default()
        };
        let datapath = Datapath::open(PROGRAMS, bpffs, &options).unwrap();
        assert!(!bpffs.join("maps/v1").exists() && !bpffs.join("migration").exists());
        let flows = SeenFlow::all(datapath.maps());
        for Recorded {
            arrived,
            translated,
            ..
        } in &recorded
        {
            let reply = ((translated.1, translated.0), (arrived.1, arrived.0));
            let is_it = |it: &&SeenFlow| {
                [(*arrived, *translated), reply].contains(&(it.original, it.translated))
            };
            assert!(
                flows.iter().filter(is_it).any(|it| it.is_assured),
                "{arrived:?} was lost"
            );
        }
        for (ends, state) in opened {
            assert!(
                flows
                    .iter()
                    .any(|it| (it.original, it.state) == (ends, state)),
                "{ends:?}"
            );
        }
        replay(datapath.programs());

        // The programs of a resize keep other code again, which a guest's verifier must see too.
        drop(datapath);
        let resize = SteppedMove::begin(PROGRAMS, bpffs, 8192).unwrap();
        replay(resize.programs());
        resize.programs().fd(programs::MOVE_FLOW).unwrap();
    });

    for name in [
        "frontends",
        "backends",
        "members",
        "rules",
        "peers",
        "locals",
        "affinity",
        "ranges",
    ] {
        let mut before = recording.maps[name].entries.clone();
        let mut after = Recording::entries(&namespace, &bpffs.join("maps/v2").join(name));
        before.sort();
        after.sort();
        assert!(!before.is_empty() && before == after, "{name} has changed");
    }
}
