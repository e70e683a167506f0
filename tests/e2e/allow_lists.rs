//! A tenant's Service must not capture whatever address it names.

use fairlead_lab::addresses::{comma_separated, external_range, load_balancer_range};
use fairlead_lab::{Family, Lab, SERVICE_PORT};
use serde_json::{Value, json};

#[test]
fn only_allowed_addresses_are_captured() {
    let lab = Lab::builder().nodes(1).start();
    let (node, victim) = (lab.node(0), lab.outside());
    let (client, tenant) = (node.pod("client"), node.pod("tenant"));
    let _servers = [victim.serve(SERVICE_PORT), victim.serve(81)];

    // Each names the victim's address, on a port of its own, beside an address that is its due.
    let external = lab.service("external").exposed().backends([&tenant]);
    let ips = Family::BOTH.map(|family| [external.external_ip(family).ip(), victim.ip(family)]);
    lab.apply_service(
        &external
            .clone()
            .with_spec(json!({"externalIPs": ips.concat()})),
    );
    let balanced = lab.service("balanced").exposed().backends([&tenant]);
    let ips =
        Family::BOTH.map(|family| [balanced.load_balancer_ip(family).ip(), victim.ip(family)]);
    let ingress: Value = ips.concat().iter().map(|ip| json!({"ip": ip})).collect();
    lab.apply_service(&balanced.clone().with(json!({
        "spec": {"ports": [{"name": "tcp", "port": 81}, {"name": "udp", "port": 81, "protocol": "UDP"}]},
        "status": {"loadBalancer": {"ingress": ingress}},
    })));

    let expect = |by_external_ip: &str, by_balancer: &str| {
        for (family, protocol) in lab.variants() {
            for client in [&*client, node] {
                client.wait_for_backends(
                    protocol,
                    victim.address(family, SERVICE_PORT),
                    &[by_external_ip],
                );
                client.wait_for_backends(protocol, victim.address(family, 81), &[by_balancer]);
                let due = (balanced.load_balancer_ip(family).ip(), 81).into();
                assert_eq!(client.request(protocol, due).backend, "tenant");
            }
        }
    };
    expect("tenant", "tenant");

    node.restart_agent(&[
        "--external-ip-cidrs",
        &comma_separated(&Family::BOTH, external_range),
    ]);
    expect("outside", "tenant");
    for (family, protocol) in lab.variants() {
        assert_eq!(
            client
                .request(protocol, external.external_ip(family))
                .backend,
            "tenant"
        );
    }

    node.restart_agent(&[
        "--load-balancer-ip-cidrs",
        &comma_separated(&Family::BOTH, load_balancer_range),
    ]);
    expect("tenant", "outside");

    node.restart_agent(&["--external-ips=false"]);
    expect("outside", "tenant");
    for (family, protocol) in lab.variants() {
        assert!(
            client
                .probe(protocol, external.external_ip(family))
                .reply()
                .is_err()
        );
        assert_eq!(
            client
                .request(protocol, external.cluster_ip(family))
                .backend,
            "tenant"
        );
    }
}
