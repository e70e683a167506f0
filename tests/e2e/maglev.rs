//! Which flows Maglev moves, and how much of a node's tables one Service may take.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use fairlead_lab::addresses::nth;
use fairlead_lab::{Family, Lab, Pod, Service, wait_until};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

const FLOWS: u16 = 2000;
const SOURCE_PORTS: Range<u16> = 20_000..20_000 + FLOWS;

/// The Service's objects, with endpoints that the router discards.
fn with_endpoints(service: &Service, count: u32) -> Vec<Value> {
    let mut objects = service.objects();
    for (slice, family) in objects.iter_mut().zip(Family::BOTH) {
        let range = family
            .pick("100.64.0.0/16", "2001:db8:64::/64")
            .parse()
            .unwrap();
        slice["endpoints"] = (1..=count)
            .map(|it| json!({"addresses": [nth(range, it)]}))
            .collect();
    }
    objects
}

fn maglev(lab: &Lab, name: &str) -> Service {
    let annotations = json!({"fairlead.io/algorithm": "maglev"});
    lab.service(name)
        .with(json!({"metadata": {"annotations": annotations}}))
}

fn show(lab: &Lab, service: &Service) -> Value {
    let name = format!("default/{}", service.name());
    let mut command = lab
        .node(0)
        .fairlead_command(&["service", "show", &name, "-o", "json"]);
    serde_json::from_slice(&command.output().unwrap().stdout).unwrap_or_default()
}

/// The backend that a new connection from each source port gets.
fn choices(lab: &Lab, client: &Pod, to: SocketAddr) -> BTreeMap<u16, IpAddr> {
    let family = Family::of(to.ip());
    client.enter(|| {
        for port in SOURCE_PORTS {
            let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None);
            let socket = socket.unwrap();
            socket.bind(&client.address(family, port).into()).unwrap();
            let outcome = socket.connect(&to.into());
            assert_eq!(
                outcome.unwrap_err().raw_os_error(),
                Some(nix::libc::EINPROGRESS)
            );
        }
    });
    let flows = lab
        .node(0)
        .flows()
        .into_iter()
        .filter(|it| it.original.1 == to);
    let choices = BTreeMap::from_iter(flows.map(|it| (it.original.0.port(), it.translated.1.ip())));
    assert_eq!(choices.len(), SOURCE_PORTS.len());
    choices
}

#[test]
fn about_one_flow_in_n_moves_at_any_size() {
    let lab = Lab::builder().nodes(1).start();
    let client = lab.node(0).pod("client");
    let service = maglev(&lab, "web");
    let choices_among = |count: u32| {
        with_endpoints(&service, count)
            .iter()
            .for_each(|it| lab.apply_object(it));
        wait_until("the endpoints to be in the kernel", || {
            let shown = show(&lab, &service);
            let has_all =
                |port: &Value| port["clusterBackends"].as_array().unwrap().len() == count as usize;
            let ports = shown["ports"].as_array();
            ports.is_some_and(|ports| ports.len() == 4 && ports.iter().all(has_all))
        });
        Family::BOTH.map(|family| choices(&lab, &client, service.cluster_ip(family)))
    };
    for count in [3, 16, 256, 600] {
        for (before, after) in choices_among(count).iter().zip(choices_among(count + 1)) {
            // The hashes are fixed, so these bounds either always hold or never do.
            let fair = usize::from(FLOWS) / count as usize;
            let moved = before
                .iter()
                .filter(|(port, ip)| after[port] != **ip)
                .count();
            assert!(
                moved <= fair + fair / 4 + 10,
                "{moved} flows moved at {count} backends"
            );

            let mut shares = HashMap::<_, usize>::new();
            before
                .values()
                .for_each(|ip| *shares.entry(ip).or_default() += 1);
            assert!(
                shares.len() * 10 > count as usize * 9,
                "{} of {count}",
                shares.len()
            );
            let is_even = |share: &usize| share.abs_diff(fair) <= fair / 4 + 12;
            assert!(shares.values().all(is_even), "{shares:?}");
        }
    }
}

#[test]
fn no_service_can_use_up_a_table() {
    let lab = Lab::builder().nodes(1).start();
    let node = lab.node(0);
    let [client, old, new] = ["client", "old", "new"].map(|name| node.pod(name));
    let apply_wide = |service: &Service, ports: u16, protocol: &str, endpoints| {
        let port = |it: u16| json!({"name": format!("p{it}"), "port": it, "protocol": protocol});
        let ports: Value = (1..=ports).map(port).collect();
        for mut object in with_endpoints(service, endpoints) {
            match object["kind"] == "Service" {
                true => object["spec"]["ports"] = ports.clone(),
                false => object["ports"] = ports.clone(),
            }
            lab.apply_object(&object);
        }
    };
    apply_wide(&maglev(&lab, "hashed"), 64, "TCP", 17);
    // Either of these is more than its whole table: the members, and the source ranges.
    let ranges = Vec::from_iter((0..600).flat_map(|it| {
        [
            format!("172.16.{}.{}/32", it / 256, it % 256),
            format!("fd00:{it}::/32"),
        ]
    }));
    let wide = (lab.service("wide").exposed())
        .with_spec(json!({"externalIPs": [], "loadBalancerSourceRanges": ranges}));
    apply_wide(&wide, 256, "UDP", 600);
    wait_until("the members to be written", || {
        node.maps().members.entries().next().is_some()
    });

    let guarded = json!({"loadBalancerSourceRanges": ["10.244.0.0/16", "fd00:10:244::/48"]});
    let service = lab.service("other").exposed().with_spec(guarded);
    for backend in [&old, &new] {
        lab.apply_service(&service.clone().backends([backend]));
        lab.wait_for_sync();
        for (family, protocol) in lab.variants() {
            let to = service.load_balancer_ip(family);
            client.assert_backends(protocol, to, &[backend.name()]);
        }
    }
    node.agent
        .wait_for_log("Service default/wide: only 128 endpoints of each port are used");
    assert_eq!(node.metric("fairlead_services_failed"), 0);
}
