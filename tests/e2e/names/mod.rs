//! Egress policy by domain name, with a real API server, CoreDNS and glibc.

mod commands;
mod lifetime;
mod real;
mod scripted;

use std::net::{IpAddr, SocketAddr};

use fairlead_lab::dns::{self, CoreDns, HTTPS};
use fairlead_lab::{
    Family, Host, Lab, Outcome, Pod, Protocol, Service, eventually, in_parallel, wait_until,
};

use self::scripted::Scripted;
use crate::policy::{DEFINITION, pod_as};

const NAMES: [&str; 4] = [
    "Exact.A.test",
    "*.wild.a.test",
    "*.many.a.test.",
    "*.ip.test",
];
const CACHE: [u8; 4] = [169, 254, 20, 10];
const RESOLVERS: &str = "--dns-resolvers=kube-system/kube-dns,kube-system/scripted,169.254.20.10";

/// `client`, `neighbour` and `near` are on the first node. `far` is beyond the tunnel.
struct Fixture {
    client: Pod,
    neighbour: Pod,
    near: Pod,
    far: Pod,
    service: Service,
    scripted: Scripted,
    lab: Lab,
}

impl Fixture {
    fn resolver(&self, family: Family) -> SocketAddr {
        dns::resolver_address(&self.service, family)
    }
}

/// Policies have a watch of their own, so this waits until the listing is as expected.
fn apply_policy(lab: &Lab, policy: &serde_json::Value, is_applied: impl Fn(&str) -> bool) {
    lab.apply_object(policy);
    wait_until("the policy to arrive", || {
        is_applied(&lab.node(0).fairlead(&["policy", "list"]))
    });
    // It answers once the rules are written.
    lab.node(0).fairlead(&["pod", "list"]);
}

#[track_caller]
fn assert_admitted(client: &Host, ips: impl IntoIterator<Item = IpAddr>) {
    for ip in ips {
        let outcome = client.probe_with_long_timeout(Protocol::Tcp, SocketAddr::new(ip, HTTPS));
        assert!(matches!(outcome, Outcome::Answered(_)), "{ip}: {outcome}");
    }
}

fn assert_denied(client: &Host, ips: impl IntoIterator<Item = IpAddr>) {
    in_parallel(Vec::from_iter(ips), |ip| {
        client.assert_outcome(Protocol::Tcp, SocketAddr::new(ip, HTTPS), &Outcome::Silent);
    });
}

fn both(number: u16) -> [IpAddr; 2] {
    Family::BOTH.map(|family| dns::address(family, number))
}

/// For an older kernel: its maps of maps, and one run of the parser. It needs default flags.
pub fn one_answer_admits_its_address(lab: &Lab, client: &Pod, resolver: &Pod) {
    let (_outside, scripted) = (
        dns::serve_outside(lab),
        Scripted::start(lab, "kube-dns", resolver),
    );
    lab.apply_object(&client.object(serde_json::json!({"role": "client"})));
    lab.apply_object(&resolver.object(serde_json::json!({"role": "dns"})));
    lab.apply_object(&dns::policy(&NAMES));
    lab.wait_for_sync();
    let ip = dns::address(Family::V6, 1);
    assert_denied(client, [ip]);
    scripted.teach(client, "exact.a.test", 600, ip);
    assert_admitted(client, [ip]);
    lab.delete_object(&dns::policy(&NAMES));
    lab.wait_for_sync();
}

#[test]
fn a_pod_reaches_only_the_addresses_that_it_got_for_allowed_names() {
    let lab = Lab::builder()
        .subnets(&[0, 1])
        .api_server()
        .flags(&[RESOLVERS])
        .start();
    lab.apply(DEFINITION);
    let list = "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies";
    eventually("the kind to be served", || lab.control_plane().get(list));
    let [client, neighbour, near, far] = [
        (0, "client", "client"),
        (0, "neighbour", "client"),
        (0, "near", "dns"),
        (1, "far", "dns"),
    ]
    .map(|(node, name, role)| pod_as(&lab, node, name, role));
    let (node, zone) = (lab.node(0), real::zone());
    node.configure("link add nodelocaldns type veth peer nodelocaldns1\naddress add 169.254.20.10/32 dev nodelocaldns");
    let _resolvers = [
        CoreDns::start(&near, lab.directory(), near.ips(), 8053, &zone),
        CoreDns::start(&far, lab.directory(), far.ips(), 8053, &zone),
        CoreDns::start(node, lab.directory(), &[CACHE.into()], 53, &zone),
    ];
    let _outside = dns::serve_outside(&lab);
    let service = lab.service("kube-dns").backends([&far]);
    dns::apply_resolver(&lab, &service, 8053);
    let fixture = Fixture {
        scripted: Scripted::start(&lab, "scripted", &far),
        client,
        neighbour,
        near,
        far,
        service,
        lab,
    };
    fixture.lab.wait_for_sync();

    commands::a_new_rule_is_tried_on_bare_addresses(&fixture);
    real::a_socket_from_before_the_policy_learns(&fixture);
    real::glibc_resolves_wherever_the_resolver_is(&fixture);
    scripted::only_sound_and_trusted_answers_teach(&fixture);
    scripted::a_stream_is_read_wherever_it_is_cut(&fixture);
    commands::show_the_name(&fixture);
    lifetime::no_syn_is_sent_twice(&fixture);
    lifetime::a_flood_costs_only_its_own_pod(&fixture);
    lifetime::open_connections_outlive_their_addresses(&fixture);
    lifetime::a_pods_table_goes_with_it(fixture);
}
