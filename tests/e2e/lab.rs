//! The lab itself, tried with programs that are known to work.

use fairlead_lab::{DataPlane, Lab, Outcome};

#[test]
fn kube_proxy_serves_a_service() {
    let lab = Lab::builder()
        .data_plane(DataPlane::KubeProxy)
        .native_xdp()
        .start();
    let (client, web) = (lab.node(0).pod("client"), lab.node(1).pod("web"));
    let service = lab.service("web").exposed().backends([&web]);
    let empty = lab.service("empty");
    lab.apply_service(&service);
    lab.apply_service(&empty);
    for (family, protocol) in lab.variants() {
        assert_eq!(
            client
                .reach(protocol, service.cluster_ip(family))
                .source
                .ip(),
            client.ip(family)
        );
        lab.outside()
            .wait_for_backends(protocol, service.load_balancer_ip(family), &["web"]);
        client.wait_for(protocol, empty.cluster_ip(family), &Outcome::Refused);
        client
            .connect(protocol, service.cluster_ip(family))
            .exchange(4000)
            .unwrap();
    }
    lab.delete_service(&service);
}
