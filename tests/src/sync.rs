//! Waits until the nodes have applied what a test wrote, so that the test need probe only once.

use std::thread;
use std::time::Duration;

use anyhow::ensure;
use fairlead_api::{ClientError, Request};
use serde_json::{Value, json};

use crate::lab::MARKER_PORT;
use crate::objects::write_atomically;
use crate::{Lab, Node, Protocol, Service, eventually, in_parallel, scaled, wait_until};

impl Lab {
    /// Waits until every running agent or kube-proxy has applied the Services and EndpointSlices
    /// written so far. With manifests, that holds for objects of every kind.
    ///
    /// Objects arrive in order, so a node that serves a new marker Service has received the
    /// earlier ones. It may still be applying that batch, so this waits for one more: an agent's
    /// removal of the marker, or kube-proxy's sync of a second marker.
    #[track_caller]
    pub fn wait_for_sync(&self) {
        let nodes = self.nodes().iter();
        let agents = Vec::from_iter(nodes.clone().filter(|it| it.agent.is_running()));
        let proxies = Vec::from_iter(nodes.filter(|it| it.kube_proxy.is_running()));

        let marker = self.add_marker();
        in_parallel(agents.iter().chain(&proxies), |node| {
            self.wait_until_served(node, &marker);
        });
        // A policy write that was in flight holds up the one with the test's changes.
        agents.iter().for_each(|node| wait_for_policy_write(node));
        self.remove_marker(&marker);
        for node in agents {
            self.wait_until_removed(node, &marker);
            wait_for_policy_write(node);
        }
        if !proxies.is_empty() {
            let second = self.add_marker();
            in_parallel(proxies, |node| self.wait_until_served(node, &second));
            self.remove_marker(&second);
        }
    }

    fn add_marker(&self) -> Service {
        let marker = (self.numbered_service("marker"))
            .backends([self.marker_backend()])
            .target_port(MARKER_PORT);
        // TCP only. A change to UDP endpoints makes kube-proxy delete conntrack entries, which
        // could include those of the probes that follow.
        let mut objects = marker.objects();
        for object in &mut objects {
            for path in ["/spec/ports", "/ports"] {
                if let Some(Value::Array(ports)) = object.pointer_mut(path) {
                    ports.retain(|port| port["protocol"] == "TCP");
                }
            }
        }
        if self.has_api_server() {
            objects.iter().for_each(|object| self.apply_object(object));
        } else {
            self.write_marker_file(&objects);
        }
        marker
    }

    fn remove_marker(&self, marker: &Service) {
        if self.has_api_server() {
            self.delete_service(marker);
        } else {
            // An agent takes a second to believe that a file was deleted.
            self.write_marker_file(&[]);
        }
    }

    /// Each thread has its own file, because several may wait at once.
    fn write_marker_file(&self, objects: &[Value]) {
        let name = format!("marker-{:?}.json", thread::current().id());
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        write_atomically(&self.manifests().join(name), &list).expect("writing a marker");
    }

    fn wait_until_served(&self, node: &Node, marker: &Service) {
        let timeout = scaled(Duration::from_millis(100));
        for family in self.families() {
            let to = marker.cluster_ip(family);
            eventually(&format!("{} to serve the marker {to}", node.name()), || {
                let outcome = node.enter(|| node.new_flow(Protocol::Tcp, to, timeout));
                let source = outcome.reply().map_err(anyhow::Error::msg)?.source.ip();
                // The router sends what a node does not translate to the first node.
                let mut others = self.nodes().iter().filter(|it| it.name() != node.name());
                ensure!(
                    !others.any(|other| other.ips().contains(&source)),
                    "{source} served it"
                );
                Ok(())
            });
        }
    }

    /// This also keeps the marker out of the lists and counts that a test reads.
    fn wait_until_removed(&self, node: &Node, marker: &Service) {
        let ips = Vec::from_iter(self.families().map(|it| marker.cluster_ip(it).ip().into()));
        // Another release may have another format.
        let frontends = node.runs_this_build().then(|| node.maps().frontends);
        let agent = node.agent_client();
        let request = Request::GetService(marker.object_name());
        wait_until(&format!("{} to remove a marker", node.name()), || {
            let mut entries = frontends.iter().flat_map(|it| it.entries().flatten());
            matches!(agent.call(&request), Err(ClientError::Failed(_)))
                && !entries.any(|(key, _)| ips.contains(&key.address))
        });
    }
}

/// An agent lists pods only after the policy write that is in flight.
fn wait_for_policy_write(node: &Node) {
    let request = Request::ListPods { namespace: None };
    let responses = node.agent_client().stream(&request);
    for response in responses.expect("listing the pods") {
        response.expect("listing the pods");
    }
}
