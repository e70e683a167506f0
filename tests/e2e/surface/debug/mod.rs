//! `explain`, `monitor` and the listings, against a real agent. The scenarios and the policy
//! matrix check `explain`'s verdicts at large.

mod explain;
mod inspect;
mod monitor;

use fairlead_lab::{Lab, Node, Outcome, Pod, Protocol, Service};
use serde_json::{Value, json};

/// `web-1` takes nobody but pods with the role `friend`, which `client` is not.
struct Fixture {
    client: Pod,
    backends: [Pod; 2],
    web: Service,
    open: Service,
    empty: Service,
    lab: Lab,
}

impl Fixture {
    fn start() -> Self {
        let lab = Lab::builder().nodes(1).start();
        let [client, backends @ ..] = ["shop/client", "shop/web-0", "shop/web-1"].map(|name| {
            let pod = lab.node(0).pod(name);
            lab.apply_object(&pod.object(json!({"app": pod.name()})));
            pod
        });
        let service = |name| lab.service(name);
        let web = service("web").backends(&backends);
        let open = service("open").backends([&backends[0]]).exposed();
        let empty = service("empty");
        for mut object in [&empty, &web, &open].into_iter().flat_map(Service::objects) {
            object["metadata"]["namespace"] = "shop".into();
            lab.apply_object(&object);
        }
        lab.apply(
            "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy,
              metadata: {namespace: shop, name: friends},
              spec: {podSelector: {matchLabels: {app: web-1}},
                     ingress: [{from: [{podSelector: {matchLabels: {role: friend}}}]}]}}",
        );
        lab.wait_for_sync();
        for family in lab.families() {
            let closed = backends[1].address(family, fairlead_lab::POD_PORT);
            client.assert_outcome(Protocol::Udp, closed, &Outcome::Silent);
            client.reach(Protocol::Tcp, open.cluster_ip(family));
        }
        Self {
            client,
            backends,
            web,
            open,
            empty,
            lab,
        }
    }

    fn node(&self) -> &Node {
        self.lab.node(0)
    }

    /// What a command prints. Its words are separated by spaces.
    #[track_caller]
    fn text(&self, command: &str) -> String {
        let text = self.node().fairlead(&Vec::from_iter(command.split(' ')));
        println!("$ fairlead {command}\n{text:.3000}");
        text
    }

    #[track_caller]
    fn json(&self, command: &str) -> Value {
        let words = Vec::from_iter(command.split(' ').chain(["-o", "json"]));
        serde_json::from_str(&self.node().fairlead(&words)).expect(command)
    }

    #[track_caller]
    fn fails(&self, command: &str, code: i32, message: &str) {
        let words = Vec::from_iter(command.split(' '));
        let output = self.node().fairlead_command(&words).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(code), "{command}: {text}");
        assert!(text.contains(message), "{command}: {text}");
    }
}

#[track_caller]
fn find<'a>(list: &'a Value, field: &str, wanted: impl Into<Value>) -> &'a Value {
    let wanted = wanted.into();
    let mut items = list.as_array().expect("a list").iter();
    let found = items.find(|item| item.pointer(field) == Some(&wanted));
    found.unwrap_or_else(|| panic!("no {field} is {wanted} in {list:#}"))
}

#[test]
fn debug_commands_say_what_happens_and_why() {
    let fixture = Fixture::start();
    explain::names_causes(&fixture);
    explain::follows_affinity(&fixture);
    monitor::names_flows_and_drops(&fixture);
    monitor::warns_of_unknown_names(&fixture);
    monitor::shows_open_connections(&fixture);
    monitor::counts_what_it_loses(&fixture);
    inspect::listings_flag_differences(&fixture);
    inspect::doctor_finds_faults(&fixture);
    inspect::bugreport_has_every_part(&fixture);
    inspect::long_listings_take_bounded_memory(&fixture);
    inspect::pins_are_read_without_an_agent(&fixture);
}
