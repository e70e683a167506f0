//! The cluster that the chaos scenarios run in, and the state of its first node.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use fairlead_api::Status;

use crate::{Builder, Host, Lab, Node, POD_PORT, Pod, Protocol, Server, Service};

/// As in [`USUAL_FLAGS`].
pub const SYNC_PERIOD: Duration = Duration::from_secs(2);

/// Every kind of hook is in use, XDP included.
const USUAL_FLAGS: [&str; 3] = [
    "--xdp=generic",
    "--sync-period=2s",
    "--conntrack-udp-timeout=20s",
];

/// Two nodes with a tunnel between them, and a Service with a backend on each.
pub struct Testbed {
    pub client: Pod,
    pub backends: [Pod; 2],
    pub service: Service,
    _outside_server: Server,
    pub lab: Lab,
}

pub type Path<'a> = (&'a Host, Protocol, std::net::SocketAddr);

impl Testbed {
    pub fn with_manifests() -> Self {
        Self::new(Lab::builder())
    }

    pub fn new(builder: Builder) -> Self {
        let lab = builder.subnets(&[0, 1]).flags(&USUAL_FLAGS).start();
        let backends = [lab.node(0).pod("near"), lab.node(1).pod("far")];
        let service = lab.service("load").backends(&backends).exposed();
        lab.apply_service(&service);
        let testbed = Self {
            client: lab.node(0).pod("client"),
            backends,
            service,
            _outside_server: lab.outside().serve(POD_PORT),
            lab,
        };
        testbed.lab.wait_for_sync();
        for (family, protocol) in testbed.lab.variants() {
            let to = testbed.service.cluster_ip(family);
            (testbed.client).assert_backends(protocol, to, &["near", "far"]);
        }
        for (from, protocol, to) in testbed.paths() {
            from.reach(protocol, to);
        }
        testbed
    }

    /// The node that gets the faults.
    pub fn node(&self) -> &Node {
        self.lab.node(0)
    }

    /// ClusterIP from a pod and from the node, NodePort from outside, and pod egress.
    pub fn paths(&self) -> Vec<Path<'_>> {
        let (node, outside) = (self.node(), self.lab.outside());
        let paths = self
            .lab
            .variants()
            .into_iter()
            .flat_map(|(family, protocol)| {
                [
                    (&*self.client, self.service.cluster_ip(family)),
                    (&**node, self.service.cluster_ip(family)),
                    (outside, node.address(family, self.service.node_port())),
                    (&*self.client, outside.address(family, POD_PORT)),
                ]
                .map(|(from, to)| (from, protocol, to))
            });
        paths.collect()
    }

    /// Kills the agent and starts another, without waiting for it.
    pub fn respawn(&self, flags: &[&str]) {
        let node = self.node();
        node.agent.kill();
        (node.agent).start(node.agent_command(&[&USUAL_FLAGS, flags].concat()));
    }

    pub fn restart(&self, flags: &[&str]) {
        self.restart_on(self.node(), flags);
    }

    pub fn restart_on(&self, node: &Node, flags: &[&str]) {
        node.agent.kill();
        node.start_agent(&[&USUAL_FLAGS, flags].concat());
    }

    pub fn status(&self) -> Status {
        self.node()
            .agent_client()
            .status()
            .expect("the agent's status")
    }

    /// Counts the map entries, links, routes and files that pods and Services add to the node.
    pub fn footprint(&self) -> BTreeMap<String, usize> {
        let node = self.node();
        let files = |path| node.enter(|| fs::read_dir(path).expect("listing a directory").count());
        let lines = |command| node.run(command).lines().count();
        let others = [
            ("links", lines("ip -oneline link")),
            ("IPv4 routes", lines("ip -4 route")),
            ("IPv6 routes", lines("ip -6 route show proto 70")),
            ("link pins", files(node.bpffs().join("links"))),
        ];
        let records = fs::read_dir(node.state_dir().join("pods")).expect("listing the pods");
        let records =
            (records.flatten()).filter(|it| it.file_name().to_string_lossy().starts_with("flp"));
        let tables = node.maps().fill().expect("counting entries").into_iter();
        tables
            .filter(|table| !table.name.starts_with("flows") && !table.name.starts_with("pending"))
            .map(|table| (table.name, table.entries))
            .chain(others)
            .chain([("pod records", records.count())])
            .map(|(name, count)| (name.to_owned(), count))
            .collect()
    }

    /// The footprint once replaced backend sets are freed, and only the load's Service is left.
    pub fn settled_footprint(&self) -> BTreeMap<String, usize> {
        let slots = self.backends.len() * self.lab.families().count();
        crate::eventually("old backend sets to go", || {
            let found = self.footprint();
            let left = found["backends"];
            (left == slots).then_some(found).ok_or(left)
        })
    }

    /// Returns when the matching count began, since counting takes a while on a busy machine.
    pub fn wait_for_footprint(&self, expected: &BTreeMap<String, usize>) -> Instant {
        crate::eventually(&format!("the node to hold {expected:?}"), || {
            let (began, found) = (Instant::now(), self.footprint());
            (found == *expected)
                .then_some(began)
                .ok_or(format!("{found:?}"))
        })
    }
}

/// Polls quickly for a state that does not last. Gives up once `is_over` holds.
pub fn spin_until(mut is_now: impl FnMut() -> bool, mut is_over: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_now() && !is_over() {
        assert!(
            began.elapsed() < 3 * crate::deadline(),
            "the state never came"
        );
        std::thread::sleep(Duration::from_micros(300));
    }
}

/// Repeats `kill` until it reports that its SIGKILL interrupted `what`, and returns the number of
/// kills. One can come late, if the scheduler holds up the test. The load runs through all of them.
#[track_caller]
pub fn until_hit(what: &str, mut kill: impl FnMut(u32) -> bool) -> u32 {
    const MOST_KILLS: u32 = 20;
    match (0..MOST_KILLS).find(|&attempt| kill(attempt)) {
        Some(attempt) => attempt + 1,
        None => panic!("none of {MOST_KILLS} kills interrupted {what}"),
    }
}
