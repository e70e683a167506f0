//! Policy from a real API server.

use fairlead_lab::{Family, Host, Lab, Outcome, POD_PORT, Pod, Protocol, eventually, wait_until};
use serde_json::{Value, json};

use super::{
    addresses, assert_closed, cluster_policy, friends_only, namespace, network_policy, pod_as,
    role, wait_until_open,
};

/// Just enough for the API server to store the objects.
pub const DEFINITION: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusternetworkpolicies.policy.networking.k8s.io
  annotations: {api-approved.kubernetes.io: 'unapproved, a stand-in for tests'}
spec:
  group: policy.networking.k8s.io
  scope: Cluster
  names: {kind: ClusterNetworkPolicy, plural: clusternetworkpolicies}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";

struct Fixture<'a> {
    lab: &'a Lab,
    server: Pod,
    friend: Pod,
    /// No policy selects it, and it is on the other node.
    bystander: Pod,
}

/// Policies and pods have watches of their own, which `wait_for_sync` does not cover. So this
/// waits for the first drop, and traffic must stay dropped after it.
#[track_caller]
fn wait_until_closed(lab: &Lab, client: &Host, server: &Host) {
    fairlead_lab::in_parallel(lab.variants(), |(family, protocol)| {
        client.wait_for(protocol, server.address(family, POD_PORT), &Outcome::Silent);
    });
    assert_closed(lab, client, server);
}

#[test]
fn policy_follows_the_api_server() {
    let lab = Lab::builder().api_server().start();
    let fixture = Fixture {
        lab: &lab,
        server: pod_as(&lab, 0, "server", "server"),
        friend: pod_as(&lab, 1, "friend", "friend"),
        bystander: pod_as(&lab, 1, "bystander", "none"),
    };
    lab.apply_object(&friends_only());
    wait_until_closed(&lab, &fixture.bystander, &fixture.server);
    wait_until_open(&lab, &fixture.friend, &fixture.server);
    fixture.pods_send_the_instant_add_returns();
    fixture.a_pod_without_an_object_is_closed_until_it_comes();
    fixture.the_definition_comes_and_goes();
    fixture.an_outage_opens_nothing();
}

/// As the scheduler leaves it: the kubelet reports addresses only after ADD.
fn scheduled(namespace: &str, name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name, "labels": {"role": "guest"}},
        "spec": {"nodeName": "node1", "containers": [{"name": "main", "image": "none"}]},
    })
}

impl Fixture<'_> {
    /// The server takes a guest only by its labels, so ADD has to put it in that set too.
    fn pods_send_the_instant_add_returns(&self) {
        let Self {
            lab,
            server,
            bystander,
            ..
        } = self;
        let guests = json!({"namespaceSelector": {}, "podSelector": role("guest")});
        let spec = json!({"podSelector": role("server"), "ingress": [{"from": [guests]}]});
        lab.apply_object(&network_policy("guests-in", spec));
        let egress = json!([{"to": [{"podSelector": role("server")}]}]);
        let spec = json!({"podSelector": role("guest"), "egress": egress});
        lab.apply_object(&network_policy("guests-out", spec));
        let first = pod_as(lab, 0, "guest", "guest");
        wait_until_open(lab, &first, server);
        wait_until_closed(lab, &first, bystander);

        let before = bystander.server().datagrams();
        for round in 0..100 {
            let name = format!("guest{round}");
            let sandbox = lab.node(0).sandbox(&name);
            lab.apply_object(&scheduled("default", &name));
            let guest = sandbox.add();
            for to in addresses(bystander) {
                guest
                    .connect(Protocol::Udp, to)
                    .socket()
                    .send(b"denied")
                    .unwrap();
            }
            // One datagram each, so nothing is saved by a retransmission.
            addresses(server).for_each(|to| drop(guest.request(Protocol::Udp, to)));
            guest.delete();
        }
        addresses(bystander).for_each(|to| drop(server.request(Protocol::Udp, to)));
        assert_eq!(bystander.server().datagrams(), before + 2);
    }

    fn a_pod_without_an_object_is_closed_until_it_comes(&self) {
        let Self { lab, bystander, .. } = self;
        let early = lab.node(0).pod("early");
        assert_closed(lab, &early, bystander);
        assert_closed(lab, bystander, &early);
        lab.apply_object(&early.object(json!({})));
        wait_until_open(lab, &early, bystander);

        // No policy can select a pod here, whatever its labels.
        lab.apply_object(&namespace("free", json!({})));
        let free = lab.node(0).pod("free/early");
        addresses(bystander).for_each(|to| drop(free.request(Protocol::Udp, to)));
    }

    fn the_definition_comes_and_goes(&self) {
        let Self {
            lab,
            server,
            friend,
            bystander,
        } = self;
        let api = lab.control_plane();
        lab.apply(DEFINITION);
        let list = "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies";
        eventually("the kind to be served", || api.get(list));
        let egress = json!([
            {"action": "Accept", "to": [{"domainNames": ["example.com"]}]},
            {"action": "Accept", "to": [{"pods": {"podSelector": role("server")}}]},
            {"action": "Deny", "to": [{"networks": ["0.0.0.0/0", "::/0"]}]},
            {"action": "Deny", "to": [{"domainNames": ["example.org"]}]},
        ]);
        let subject = json!({"pods": {"podSelector": role("friend")}});
        let spec = json!({"tier": "Admin", "priority": 1, "subject": subject, "egress": egress});
        lab.apply_object(&cluster_policy("names", spec));
        wait_until_closed(lab, friend, bystander);
        wait_until_open(lab, friend, server);
        wait_until("an Event about domainNames", || {
            let query =
                "involvedObject.kind%3DClusterNetworkPolicy,reason%3DDomainNamesUnsupported";
            let events = api.get(&format!(
                "/api/v1/namespaces/default/events?fieldSelector={query}"
            ));
            events.is_ok_and(|events| events.contains("domainNames need an Accept rule"))
        });
        wait_until("the missing resolver to be named", || {
            let mut statuses = lab.nodes().iter().map(|node| node.fairlead(&["status"]));
            statuses.any(|it| it.contains("no Service of --dns-resolvers (kube-system/kube-dns)"))
        });
        lab.delete(DEFINITION);
        wait_until_open(lab, friend, bystander);
    }

    fn an_outage_opens_nothing(&self) {
        let Self {
            lab,
            server,
            friend,
            bystander,
        } = self;
        let node = lab.node(0);
        let tables = || {
            let maps = node.maps();
            let entry = maps
                .locals
                .get(&server.ip(Family::V4).into())
                .unwrap()
                .unwrap();
            let rules = maps
                .rules
                .entries()
                .flatten()
                .filter(|it| it.0.list == entry.ingress_rules);
            (entry, rules.count())
        };
        lab.control_plane().api_server.kill();
        node.agent.kill();
        let before = tables();
        node.agent.start(node.agent_command(&[]));
        node.agent.wait_for_log("cannot reach the API server");
        assert_closed(lab, bystander, server);
        wait_until_open(lab, friend, server);
        assert_eq!(tables(), before);
    }
}
