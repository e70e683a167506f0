//! The compiler, the kernel writer and the real programs together, against the reference.

use std::net::SocketAddr;
use std::time::Instant;

use aya::maps::{Array, Map, MapData, MapInfo, RingBuf};
use fairlead_abi::maps::{EVENTS, LISTENER, programs};
use fairlead_abi::{ChoiceFlags, Event, PolicyVerdict, Protocol, RuleAction};
use fairlead_kernel::policy::PolicyTables;
use fairlead_kernel::writer::{GRACE, MapWriter};
use fairlead_lab::Family;
use fairlead_lab::addresses::{nth, service_range};
use fairlead_lab::rig::{self, At, Frame, Rig, Segment, outside_ip, pod_ip};
use fairlead_model::objects::{Direction, ObjectKey};
use fairlead_model::policy::{Config, DryRun, Policies, PolicyQuery, Reason};
use serde_json::json;

use super::generate::{Cluster, LOCAL_PODS, PORTS, decode};
use super::network_policy;
use super::reference::{Question, Verdict, World};

#[test]
fn the_programs_agree_with_the_reference() {
    Rig::with(LOCAL_PODS, 4096, |rig| {
        let mut checker = Checker::new(rig);
        for _ in 0..20 {
            checker.follow_a_cluster(fastrand::u64(..));
        }
        let [denied, allowed] = checker.tally;
        assert!(
            denied.min(allowed) > 1000,
            "{allowed} allowed, {denied} denied"
        );
        Family::BOTH
            .into_iter()
            .for_each(|family| fragments_follow_the_first(rig, family));
    });
}

#[derive(Clone, Copy, Debug)]
struct Probe {
    question: Question,
    has_options: bool,
}

struct Checker<'a> {
    rig: &'a Rig,
    events: RingBuf<MapData>,
    tables: PolicyTables,
    last_port: u16,
    tally: [u32; 2],
}

fn own_frontend(pod: u32, to: SocketAddr) -> SocketAddr {
    SocketAddr::new(nth(service_range(Family::of(to.ip())), 10 + pod), to.port())
}

impl<'a> Checker<'a> {
    fn new(rig: &'a Rig) -> Self {
        let id = rig.datapath().programs().id(programs::FROM_POD).unwrap();
        let mut loaded = aya::programs::loaded_programs().flatten();
        let maps = loaded
            .find(|it| it.id() == id)
            .unwrap()
            .map_ids()
            .unwrap()
            .unwrap();
        let open = |name: &str| {
            let is_it = |id: &&u32| MapInfo::from_id(**id).unwrap().name() == name.as_bytes();
            MapData::from_id(*maps.iter().find(is_it).unwrap()).unwrap()
        };
        let mut listener = Array::<_, u32>::try_from(Map::Array(open(LISTENER.name()))).unwrap();
        listener.set(0, u32::MAX, 0).unwrap();
        for (pod, family) in (0..LOCAL_PODS).flat_map(|pod| Family::BOTH.map(|it| (pod, it))) {
            for to in PORTS.map(|port| SocketAddr::new(pod_ip(family, pod), port)) {
                for protocol in [Protocol::TCP, Protocol::UDP, Protocol::SCTP] {
                    rig.serve(own_frontend(pod, to), protocol, &[to], ChoiceFlags::NONE);
                }
            }
        }
        Self {
            rig,
            events: RingBuf::try_from(Map::RingBuf(open(EVENTS.name()))).unwrap(),
            tables: PolicyTables::adopt(rig.maps()).unwrap(),
            last_port: 30_000,
            tally: [0; 2],
        }
    }

    /// Each cluster takes over the tables from the last, as a restarted agent would.
    fn follow_a_cluster(&mut self, seed: u64) {
        println!("seed {seed}");
        let (maps, mut cluster) = (self.rig.maps(), Cluster::new(seed));
        self.tables = PolicyTables::adopt(maps).unwrap();
        self.tables.apply(cluster.model.take_changes()).unwrap();
        let lasting = Vec::from_iter((0..10).map(|_| (probe(&mut cluster), self.new_port())));
        for _ in 0..10 {
            let (old, entries) = (
                cluster.world.clone(),
                Vec::from_iter(maps.locals.entries().flatten()),
            );
            (0..cluster.random.u8(1..6)).for_each(|_| cluster.change());
            self.tables.apply(cluster.model.take_changes()).unwrap();
            for &(probe, port) in &lasting {
                self.check(&cluster.world, probe, port, false);
            }

            // Until its own entry is written, a pod sees nothing of a change.
            let switched = Vec::from_iter(maps.locals.entries().flatten());
            entries
                .iter()
                .for_each(|(key, local)| maps.locals.insert(key, local).unwrap());
            for _ in 0..20 {
                let port = self.new_port();
                self.check(&old, probe(&mut cluster), port, false);
            }
            switched
                .iter()
                .for_each(|(key, local)| maps.locals.insert(key, local).unwrap());

            if cluster.random.bool() {
                self.tables.release(Instant::now() + GRACE).unwrap();
            }
            let mut dry_run = cluster.model.dry_run();
            for _ in 0..50 {
                let port = self.new_port();
                let probe = probe(&mut cluster);
                self.check(&cluster.world, probe, port, true);
                check_dry_run(&cluster, &mut dry_run, probe.question);
            }
        }
    }

    fn new_port(&mut self) -> u16 {
        self.last_port += 1;
        self.last_port
    }

    fn check(&mut self, world: &World, probe: Probe, port: u16, checks_reasons: bool) {
        let Question {
            source,
            destination,
            protocol,
        } = probe.question;
        let local = |ip| (0..LOCAL_PODS).find(|&pod| pod_ip(Family::of(ip), pod) == ip);
        let to = match local(source) {
            Some(pod) if source == destination.ip() => own_frontend(pod, destination),
            _ => destination,
        };
        let segment = match protocol {
            "TCP" => Segment::SYN,
            "UDP" => Segment::Udp,
            "SCTP" => Segment::INIT,
            _ => Segment::Echo { reply: false },
        };
        let frame = Frame::new(SocketAddr::new(source, port), to, segment);
        let frame = if probe.has_options {
            frame.with_options()
        } else {
            frame
        };
        while self.events.next().is_some() {}
        let (outcome, _) = self
            .rig
            .run(local(source).map_or(At::FromNetwork, At::FromPod), &frame);

        let evaluate = |direction, ip| local(ip).map(|_| world.evaluate(direction, probe.question));
        let egress = evaluate("egress", source);
        let leaves = egress.as_ref().is_none_or(|verdict| verdict.allowed);
        let ingress = evaluate("ingress", destination.ip()).filter(|_| leaves);
        let allowed = leaves && ingress.as_ref().is_none_or(|verdict| verdict.allowed);
        assert_eq!(
            outcome != rig::Verdict::Drop,
            allowed,
            "{probe:?}: {egress:?}, {ingress:?} among {}",
            json!(Vec::from_iter(world.objects.values())),
        );
        self.tally[usize::from(allowed)] += 1;
        if checks_reasons {
            let event: Event = bytemuck::pod_read_unaligned(&self.events.next().expect("an event"));
            for (found, verdict) in [(event.egress, egress), (event.ingress, ingress)] {
                verdict.inspect(|verdict| self.check_reason(&found, verdict, probe.question));
            }
        }
    }

    fn check_reason(&self, found: &PolicyVerdict, expected: &Verdict, question: Question) {
        let reason = self.tables.reason(found).expect("a reason");
        let is_right = match &reason {
            Reason::Rule(id) | Reason::UnknownPeer(id) | Reason::DomainName(id, _) => {
                expected
                    .rules
                    .contains(&format!("{}[{}]", id.policy.key.name, id.index))
                    && expected.allowed == (found.action == RuleAction::ALLOW)
            }
            Reason::Isolated(policies) => {
                !expected.allowed
                    && policies
                        .iter()
                        .map(|id| &*id.key.name)
                        .eq(&expected.isolating)
            }
            Reason::Itself => {
                question.source == question.destination.ip() && expected.rules.is_empty()
            }
            Reason::NotIsolated => expected.rules.is_empty() && expected.isolating.is_empty(),
            Reason::AwaitingObject | Reason::NotProgrammed => false,
        };
        assert!(is_right, "{question:?}: {reason}, against {expected:?}");
    }
}

/// For the local pods, since the reference and the programs agree about those.
fn check_dry_run(cluster: &Cluster, dry_run: &mut DryRun, question: Question) {
    let query = PolicyQuery {
        client: cluster.model.party(question.source),
        server: cluster.model.party(question.destination.ip()),
        protocol: (Protocol::NAMES.iter().find(|it| it.1 == question.protocol))
            .unwrap()
            .0,
        port: question.destination.port(),
    };
    for (direction, own) in [
        (Direction::Egress, query.client.ip),
        (Direction::Ingress, query.server.ip),
    ] {
        if cluster.model.local_pods().contains_key(&own) {
            let expected = cluster.world.evaluate(&direction.to_string(), question);
            let predicted = dry_run.predict(direction, &query).unwrap();
            assert_eq!(
                predicted.allowed, expected.allowed,
                "{question:?}: {predicted:?}, {expected:?}"
            );
        }
    }
}

fn probe(cluster: &mut Cluster) -> Probe {
    let family = cluster.pick(Family::BOTH);
    let mut ends = [
        pod_ip(family, cluster.random.u32(..LOCAL_PODS)),
        cluster.address(family),
    ];
    cluster.random.shuffle(&mut ends);
    let protocol = match cluster.pick(["TCP", "TCP", "TCP", "UDP", "SCTP", "ICMP"]) {
        "ICMP" if ends[0] == ends[1] => "UDP",
        protocol => protocol,
    };
    Probe {
        question: Question {
            source: ends[0],
            destination: SocketAddr::new(ends[1], cluster.port()),
            protocol,
        },
        has_options: cluster.random.u8(..4) == 0,
    }
}

fn fragments_follow_the_first(rig: &Rig, family: Family) {
    let mut model = Policies::new(Config {
        objects_are_optional: true,
        audit: false,
    });
    let spec = json!({"ingress": [{"ports": [{"protocol": "UDP", "port": 53}]}]});
    model.apply(decode(&network_policy("dns", spec)));
    model.attach(pod_ip(family, 0), ObjectKey::new("default", "server"), None);
    PolicyTables::adopt(rig.maps())
        .unwrap()
        .apply(model.take_changes())
        .unwrap();

    let fragments = |port, id| {
        let (from, to) = (
            (outside_ip(family), 2000).into(),
            (pod_ip(family, 0), port).into(),
        );
        // A later fragment that is taken for a first would seem to be for port 53.
        Frame::with_payload(from, to, Segment::Udp, &[0, 53].repeat(2000)).fragments(id, 1400)
    };
    let delivered = |frames: &mut dyn Iterator<Item = &Frame>| {
        frames
            .filter(|frame| rig.run(At::FromNetwork, frame).0 == rig::Verdict::Redirect)
            .count()
    };
    assert_eq!(delivered(&mut fragments(53, 1).iter()), 3);
    assert_eq!(delivered(&mut fragments(54, 2).iter()), 0);
    assert_eq!(delivered(&mut fragments(54, 3).iter().rev()), 0);
    // Nor does a denied datagram ride on the id of one that was allowed.
    assert_eq!(delivered(&mut fragments(54, 1).iter()), 0);
}
