//! The claim protocol on a simulated link, with a model of each node's kernel.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_abi::{IfIndex, Mac};

use super::*;
use crate::load_balancers::Eligible;
use crate::objects::Name;

const DEVICE: IfIndex = IfIndex(2);
const STEP: Duration = Duration::from_millis(10);
const NODES: usize = 5;

#[derive(Default)]
struct Node {
    agent: Option<Claims>,
    /// What its kernel answers for.
    answers: BTreeMap<IpAddr, Tag>,
    /// Nodes hear those on the same side.
    side: u8,
    /// It is no Fairlead node, so its answers have no tag.
    is_stranger: bool,
}

struct Link {
    nodes: Vec<Node>,
    addresses: Vec<IpAddr>,
    now: Instant,
    random: fastrand::Rng,
    loss_percent: u8,
    /// The neighbour table of a router on side 0.
    router: BTreeMap<IpAddr, usize>,
    frames: usize,
    conflicts: usize,
    are_all_on_link: bool,
}

fn name(node: usize) -> Name {
    format!("node{node}").into()
}

fn mac(node: usize) -> Mac {
    Mac([2, 0, 0, 0, 0, node as u8])
}

impl Link {
    fn new(seed: u64, addresses: u16) -> Self {
        let address = |n: u16| IpAddr::from([10, seed as u8, (n >> 8) as u8, n as u8]);
        Self {
            nodes: (0..NODES).map(|_| Node::default()).collect(),
            addresses: (0..addresses).map(address).collect(),
            now: Instant::now(),
            random: fastrand::Rng::with_seed(seed),
            loss_percent: 0,
            router: BTreeMap::new(),
            frames: 0,
            conflicts: 0,
            are_all_on_link: true,
        }
    }

    /// Every node runs, and the first claims are over.
    fn settled(seed: u64, addresses: u16) -> Self {
        let mut link = Self::new(seed, addresses);
        (0..NODES).for_each(|node| link.start(node));
        link.run(6000 + seed * 10 % 250);
        link
    }

    fn start(&mut self, node: usize) {
        let adopted = self.nodes[node].answers.keys().map(|&ip| (ip, DEVICE));
        let mut agent = Claims::new(name(node), adopted.collect(), self.now);
        agent.set_nodes((0..NODES).map(name));
        self.nodes[node].agent = Some(agent);
        self.tell(node, &Vec::from_iter(0..NODES));
    }

    /// Tells one node which are eligible.
    fn tell(&mut self, node: usize, eligible: &[usize]) {
        let target = Target {
            attachment: Attachment {
                device: DEVICE,
                mac: mac(node),
                source: IpAddr::from([10, 255, 0, node as u8]),
            },
            eligible: Eligible::new(eligible.iter().map(|&it| name(it)).collect()),
            are_all_on_link: self.are_all_on_link,
        };
        let targets = self.addresses.iter().map(|&ip| (ip, target.clone()));
        if let Some(agent) = &mut self.nodes[node].agent {
            agent.set_targets(targets.collect(), self.now);
        }
    }

    fn run(&mut self, millis: u64) {
        for _ in 0..millis / STEP.as_millis() as u64 {
            self.now += STEP;
            // All act before any hears, so claims can cross.
            let mut actions = VecDeque::new();
            for (index, node) in self.nodes.iter_mut().enumerate() {
                for action in node.agent.iter_mut().flat_map(|it| it.poll(self.now)) {
                    match action {
                        Action::Announce(ip, _, tag) => drop(node.answers.insert(ip, tag)),
                        Action::Release(ip, _) => drop(node.answers.remove(&ip)),
                        Action::Conflict(..) => self.conflicts += 1,
                        Action::Ask(..) | Action::Challenge(..) => {}
                    }
                    actions.push_back((index, action));
                }
            }
            actions
                .into_iter()
                .for_each(|(from, it)| self.send(from, it));
        }
    }

    fn arrives(&mut self, from: usize, to: usize) -> bool {
        from != to
            && self.nodes[from].side == self.nodes[to].side
            && self.random.u8(..100) >= self.loss_percent
    }

    fn send(&mut self, from: usize, action: Action) {
        self.frames += 1;
        for to in 0..NODES {
            match action {
                Action::Announce(ip, _, tag) if self.arrives(from, to) => {
                    self.nodes[to].answers.remove(&ip);
                    self.hear(to, from, ip, tag, true);
                }
                Action::Challenge(ip, _, only, tag)
                    if only == mac(to) && self.arrives(from, to) =>
                {
                    self.nodes[to].answers.remove(&ip);
                    self.hear(to, from, ip, tag, true);
                }
                Action::Ask(ip, _, only) if only.is_none_or(|it| it == mac(to)) => {
                    if let Some(&tag) = self.nodes[to].answers.get(&ip)
                        && self.arrives(from, to)
                        && self.arrives(to, from)
                    {
                        self.hear(from, to, ip, tag, false);
                    }
                }
                _ => {}
            }
        }
        if let (Action::Announce(ip, ..), 0) = (action, self.nodes[from].side) {
            self.router.insert(ip, from);
        }
    }

    fn hear(&mut self, node: usize, from: usize, address: IpAddr, tag: Tag, is_announcement: bool) {
        let heard = Heard {
            device: DEVICE,
            address,
            mac: mac(from),
            tag: (!self.nodes[from].is_stranger).then_some(tag),
            is_announcement,
        };
        if let Some(agent) = &mut self.nodes[node].agent {
            agent.hear(&heard, self.now);
        }
    }

    /// The nodes on the router's side that answer.
    fn answering(&self, ip: IpAddr) -> Vec<usize> {
        let answers = |node: &Node| node.side == 0 && node.answers.contains_key(&ip);
        (0..NODES).filter(|&it| answers(&self.nodes[it])).collect()
    }

    /// The only node that answers for each address. The router must know it.
    #[track_caller]
    fn holders(&self) -> Vec<usize> {
        for &ip in &self.addresses {
            assert_eq!(self.answering(ip), [self.router[&ip]], "{ip}");
        }
        self.router.values().copied().collect()
    }

    /// In order of rank for the first address.
    fn ranked(&self) -> Vec<usize> {
        let mut nodes = Vec::from_iter(0..NODES);
        nodes.sort_by_key(|&node| rank(&name(node), self.addresses[0]));
        nodes
    }
}

#[test]
fn the_best_rank_with_an_agent_claims() {
    for seed in 0..20 {
        let mut link = Link::new(seed, 1);
        let ranked = link.ranked();
        let absent = seed as usize % 3;
        ranked[absent..].iter().for_each(|&node| link.start(node));
        link.run(300 + 250 * absent as u64);
        assert_eq!(link.holders(), [ranked[absent]]);
        ranked[..absent].iter().for_each(|&node| link.start(node));
        link.run(15_000);
        assert_eq!(link.holders(), [ranked[absent]], "a returning node took it");
    }
}

#[test]
fn restarts_of_agents_move_nothing() {
    let mut link = Link::settled(1, 20);
    let holders = link.holders();
    assert!(BTreeSet::from_iter(&holders).len() > 1);
    for node in 0..NODES {
        link.nodes[node].agent = None;
        link.run(15_000);
        assert_eq!(link.holders(), holders);
    }
    for node in 0..NODES {
        link.start(node);
        link.run(4000);
        assert_eq!(link.holders(), holders);
    }
}

#[test]
fn a_holder_that_is_cut_off_is_replaced_within_1300_ms_and_one_answers_after_healing() {
    for seed in 0..25 {
        let mut link = Link::settled(seed, 8);
        let (before, cut) = (link.holders(), link.holders()[0]);
        link.nodes[cut].side = 1;
        if seed % 2 == 0 {
            link.nodes[cut].agent = None;
        }
        link.run(1300);
        for (before, after) in before.into_iter().zip(link.holders()) {
            assert_eq!(before == after, before != cut);
        }
        link.run(8000);
        link.nodes[cut].side = 0;
        link.run(11_000);
        assert_eq!(link.holders()[0] == cut, seed % 2 != 0);
    }
}

#[test]
fn the_healing_of_a_partition_is_noticed_within_a_second() {
    let mut link = Link::settled(3, 1);
    let holder = link.holders()[0];
    link.nodes[holder].side = 1;
    link.run(8000);
    link.nodes[holder].side = 0;
    link.run(1000);
    assert_eq!(link.holders(), [holder]);
}

#[test]
fn a_standby_that_was_cut_off_never_misleads_the_router() {
    for loses_carrier in [false, true] {
        let mut link = Link::settled(3, 1);
        let (holder, standby) = (link.ranked()[0], link.ranked()[1]);
        link.nodes[standby].side = 1;
        if loses_carrier {
            let agent = link.nodes[standby].agent.as_mut().unwrap();
            agent.set_targets(BTreeMap::new(), link.now);
            link.tell(standby, &Vec::from_iter(0..NODES));
        }
        link.run(8000);
        assert_eq!(link.nodes[standby].answers.len(), 1);
        link.nodes[standby].side = 0;
        for _ in 0..100 {
            link.run(10);
            assert_eq!(link.router[&link.addresses[0]], holder);
        }
        assert_eq!(link.holders(), [holder]);
    }
}

#[test]
fn failover_does_not_wait_for_nodes_that_may_not_be_on_the_link() {
    for seed in 0..25 {
        let mut link = Link::new(seed, 1);
        link.are_all_on_link = false;
        let ranked = link.ranked();
        link.start(ranked[0]);
        link.start(ranked[4]);
        link.run(6000 + seed * 10);
        link.nodes[ranked[0]].side = 1;
        link.run(1500);
        assert_eq!(link.holders(), [ranked[4]], "{seed}");
    }
}

#[test]
fn an_ineligible_holder_answers_until_its_successor_claims() {
    for (seed, holder_is) in (0..30).zip(["told", "not told", "down"].iter().cycle()) {
        let mut link = Link::settled(seed, 1);
        let (holder, successor) = (link.holders()[0], link.ranked()[1 + seed as usize % 4]);
        match *holder_is {
            "told" => link.tell(holder, &[successor]),
            "down" => link.nodes[holder].agent = None,
            _ => {}
        }
        link.run(20);
        // The others learn of it later, or never.
        link.tell(successor, &[successor]);
        let mut unanswered = 0;
        for step in 0..2000 {
            link.run(10);
            unanswered += 10 * usize::from(link.answering(link.addresses[0]).is_empty());
            if step == 50 && *holder_is == "told" {
                (0..NODES).for_each(|node| link.tell(node, &[successor]));
            }
        }
        // Two announcements that cross stop both kernels, until the better one is repeated.
        assert!(unanswered <= 100, "{seed}: {unanswered} ms");
        assert_eq!(
            link.holders(),
            [successor],
            "{seed}: the holder is {holder_is}"
        );
    }
}

#[test]
fn nobody_answers_if_nobody_is_eligible() {
    let mut link = Link::settled(1, 1);
    (0..NODES).for_each(|node| link.tell(node, &[]));
    link.run(20);
    assert_eq!(link.answering(link.addresses[0]), [0; 0]);
}

#[test]
fn an_address_that_another_host_has_is_claimed_only_when_it_falls_silent() {
    let mut link = Link::new(1, 1);
    let (ip, flags) = (link.addresses[0], Default::default());
    let node = NodeId::of("stranger");
    link.nodes[0].is_stranger = true;
    link.nodes[0].answers.insert(ip, Tag { node, flags });
    (1..NODES).for_each(|node| link.start(node));
    link.run(30_000);
    assert_eq!(link.answering(ip), [0]);
    assert!((2..=3).contains(&link.conflicts), "{}", link.conflicts);
    link.nodes[0].answers.clear();
    link.run(1600);
    assert_ne!(link.holders(), [0]);
}

#[test]
fn a_little_loss_moves_nothing() {
    for seed in 0..10 {
        let mut link = Link::settled(seed, 4);
        let holders = link.holders();
        link.loss_percent = 2;
        link.run(60_000);
        assert_eq!(link.holders(), holders, "{seed}");
    }
}

#[test]
fn after_loss_partitions_kills_and_stale_views_one_eligible_node_answers() {
    for seed in 0..80 {
        let mut link = Link::settled(seed, 3);
        link.loss_percent = 30;
        let some_nodes = |link: &mut Link| {
            let first = link.random.usize(..NODES);
            Vec::from_iter((0..NODES).filter(|&it| it == first || link.random.bool()))
        };
        for _ in 0..25 {
            let node = link.random.usize(..NODES);
            match link.random.u8(..4) {
                0 => link.nodes[node].side = link.random.u8(..3),
                1 => link.nodes[node].agent = None,
                2 => link.start(node),
                _ => {
                    let eligible = some_nodes(&mut link);
                    link.tell(node, &eligible);
                }
            }
            let millis = link.random.u64(..1500);
            link.run(millis);
        }
        let eligible = some_nodes(&mut link);
        link.loss_percent = 0;
        for node in 0..NODES {
            link.nodes[node].side = 0;
            if link.nodes[node].agent.is_none() {
                link.start(node);
            }
            link.tell(node, &eligible);
        }
        link.run(16_000);
        let holders = link.holders();
        assert!(holders.iter().all(|it| eligible.contains(it)), "{seed}");
        link.run(13_000);
        assert_eq!(link.holders(), holders, "{seed}");
    }
}

#[test]
fn heartbeats_do_not_grow_with_the_addresses() {
    let mut link = Link::settled(1, 200);
    link.frames = 0;
    link.run(10_000);
    // One announcement for each address, and four heartbeats a second for each pair of nodes.
    assert!(
        link.frames <= 200 + 41 * NODES * (NODES - 1),
        "{}",
        link.frames
    );
}
