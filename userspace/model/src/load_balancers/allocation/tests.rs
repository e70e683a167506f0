use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::*;
use crate::load_balancers::Pool;
use crate::objects::Kind;

/// The API server's Services, by name.
#[derive(Default)]
struct Api {
    objects: BTreeMap<String, Value>,
    version: u64,
    /// Every change, for watches.
    log: Vec<(String, Option<Value>)>,
}

fn object(value: &Value) -> Object {
    Object::Service(Arc::new(serde_json::from_value(value.clone()).unwrap()))
}

fn event((name, value): &(String, Option<Value>)) -> Update {
    match value {
        Some(value) => Update::Apply(object(value)),
        None => Update::Delete(Kind::Service, ObjectKey::new("default", name)),
    }
}

impl Api {
    /// Creates the Service if need be, and sets these fields of it.
    fn set(&mut self, name: &str, fields: &[(&str, Value)]) {
        self.version += 1;
        let created = jiff::Timestamp::from_second(self.version as i64).unwrap();
        let value = self.objects.entry(name.into()).or_insert(json!({
            "metadata": {"name": name, "creationTimestamp": created},
            "spec": {"type": "LoadBalancer", "ipFamilies": ["IPv4"], "ports": [{"port": 80}]},
        }));
        for (field, content) in fields {
            match *field {
                "status" => value["status"] = json!({"loadBalancer": {"ingress": content}}),
                _ if field.contains('/') => {
                    value["metadata"]["annotations"][field] = content.clone()
                }
                _ => value["spec"][field] = content.clone(),
            }
        }
        value["metadata"]["resourceVersion"] = self.version.to_string().into();
        self.log.push((name.into(), Some(value.clone())));
    }

    fn delete(&mut self, name: &str) {
        self.objects.remove(name);
        self.log.push((name.into(), None));
    }

    fn list(&self) -> Update {
        Update::Replace {
            kinds: vec![Kind::Service],
            objects: self.objects.values().map(object).collect(),
            unreadable: Vec::new(),
        }
    }

    fn write(&mut self, write: &Write) {
        let name = &*write.service.key.name;
        let version = &write.service.load_balancer.as_ref().unwrap().version;
        if (self.objects.get(name)).is_some_and(|it| it["metadata"]["resourceVersion"] == **version)
        {
            let ingress = write.addresses.iter().map(|ip| json!({"ip": ip}));
            self.set(name, &[("status", ingress.collect())]);
        }
    }

    fn addresses(&self, name: &str) -> String {
        let ingress = self.objects[name]["status"]["loadBalancer"]["ingress"].as_array();
        let ips = ingress
            .into_iter()
            .flatten()
            .filter_map(|it| it["ip"].as_str());
        Vec::from_iter(ips).join(" ")
    }
}

#[derive(Default)]
struct Cluster {
    api: Api,
    allocator: Allocator,
    config: Config,
    reserved: Reserved,
    warnings: BTreeMap<String, String>,
}

fn cluster(pools: &[&str]) -> Cluster {
    let mut cluster = Cluster::default();
    cluster.config.pools = pools.iter().map(|it| Pool::parse(it).unwrap()).collect();
    cluster
}

impl Cluster {
    fn settle(&mut self) {
        self.warnings.clear();
        for _ in 0..4 {
            self.allocator.update(self.api.list());
            let plan = self.allocator.plan(&self.config, &self.reserved);
            let warnings = plan.warnings.into_iter();
            (self.warnings)
                .extend(warnings.map(|it| (it.service.key.name.to_string(), it.message)));
            if plan.writes.is_empty() {
                return;
            }
            plan.writes.iter().for_each(|write| self.api.write(write));
        }
        panic!("the allocator keeps writing");
    }

    /// The addresses that the Service has once it is set so.
    fn set(&mut self, name: &str, fields: &[(&str, Value)]) -> String {
        self.api.set(name, fields);
        self.settle();
        self.api.addresses(name)
    }

    #[track_caller]
    fn assert_pending(&mut self, fields: &[(&str, Value)], words: &str) {
        assert_eq!(self.set("pending", fields), "");
        let warning = &self.warnings["pending"];
        assert!(warning.contains(words), "{warning}");
        self.api.delete("pending");
    }
}

const IPS: &str = "metallb.io/loadBalancerIPs";
const POOL: &str = "metallb.io/address-pool";
const SHARE: &str = "metallb.io/allow-shared-ip";

fn dual(policy: &str) -> [(&'static str, Value); 2] {
    [
        ("ipFamilies", json!(["IPv6", "IPv4"])),
        ("ipFamilyPolicy", json!(policy)),
    ]
}

#[test]
fn each_family_gets_an_address_and_only_prefer_makes_do_with_one() {
    let mut it = cluster(&["a=192.0.2.1-192.0.2.9", "b=2001:db8::1"]);
    assert_eq!(
        it.set("both", &dual("RequireDualStack")),
        "2001:db8::1 192.0.2.1"
    );
    it.assert_pending(
        &dual("RequireDualStack"),
        "no IPv6 address is free in pool b",
    );
    assert_eq!(it.set("one", &dual("PreferDualStack")), "192.0.2.2");
    assert_eq!(
        it.set("both", &[("ipFamilies", json!(["IPv4"]))]),
        "192.0.2.1"
    );
    assert_eq!(it.api.addresses("one"), "2001:db8::1 192.0.2.2");
}

#[test]
fn requests_are_met_or_explained() {
    let mut it = cluster(&["a=192.0.2.0/29", "kept=198.51.100.0/30,auto-assign=false"]);
    let node = "192.0.2.0/32".parse::<ipnet::IpNet>().unwrap();
    it.reserved.0.push((node.into(), "a Node".into()));
    it.api.set("any", &[]);
    assert_eq!(
        it.set("field", &[("loadBalancerIP", json!("192.0.2.1"))]),
        "192.0.2.1"
    );
    assert_eq!(it.api.addresses("any"), "192.0.2.2");
    assert_eq!(it.set("pool", &[(POOL, json!("kept"))]), "198.51.100.0");
    let old = ("metallb.universe.tf/loadBalancerIPs", json!("198.51.100.2"));
    assert_eq!(it.set("old", &[old]), "198.51.100.2");
    assert_eq!(
        it.set("old", &[(IPS, json!("198.51.100.3"))]),
        "198.51.100.3"
    );
    for (asked, words) in [
        ("192.0.2.1", "Service default/field has 192.0.2.1"),
        ("192.0.2.0", "because of a Node"),
        ("203.0.113.1", "in no pool"),
        ("2001:db8::1", "ipFamilies lacks"),
        ("192.0.2.5,192.0.2.6", "two IPv4"),
        ("soon\n\u{1b}", "\"soon\\n\\u{1b}\""),
    ] {
        it.assert_pending(&[(IPS, json!(asked))], words);
    }
    let five = (IPS, json!("192.0.2.5"));
    it.assert_pending(&[(POOL, json!("lost"))], "no pool \"lost\"");
    it.assert_pending(&[five.clone(), (POOL, json!("kept"))], "not in pool kept");
    it.assert_pending(&[five, ("loadBalancerIP", json!("192.0.2.5"))], "both");
    assert_eq!(it.set("any", &[(IPS, json!("192.0.2.1"))]), "192.0.2.2");
    assert!(it.warnings["any"].starts_with("it keeps"));
}

#[test]
fn sharing_needs_one_key_other_ports_and_under_local_one_selector() {
    let mut it = cluster(&["a=192.0.2.1"]);
    let (key, port) = ((SHARE, json!("k")), |n| ("ports", json!([{"port": n}])));
    let local = ("externalTrafficPolicy", json!("Local"));
    let selector = |app| ("selector", json!({"app": app}));
    let with = |number, app| [key.clone(), port(number), local.clone(), selector(app)];
    assert_eq!(it.set("first", &with(80, "a")), "192.0.2.1");
    assert_eq!(it.set("second", &with(81, "a")), "192.0.2.1");
    let asking = |fields: &[_]| [fields, &[(IPS, json!("192.0.2.1"))]].concat();
    it.assert_pending(&asking(&with(81, "a")), "81/TCP");
    it.assert_pending(&asking(&with(82, "b")), "same selector");
    it.assert_pending(&asking(&[key.clone(), port(82)]), "that policy");
    it.assert_pending(
        &asking(&[(SHARE, json!("other")), port(82)]),
        "allow-shared-ip",
    );
}

#[test]
fn an_edit_of_one_sharer_moves_no_other() {
    let port = |n| ("ports", json!([{"port": n}]));
    for (edit, after) in [
        ((SHARE, json!("new")), "192.0.2.1"),
        (("externalTrafficPolicy", json!("Local")), "192.0.2.1"),
        ((SHARE, Value::Null), "192.0.2.2"),
        (port(81), "192.0.2.2"),
    ] {
        let mut it = cluster(&["a=192.0.2.1-192.0.2.2"]);
        it.set("older", &[(SHARE, json!("k"))]);
        it.set("younger", &[(SHARE, json!("k")), port(81)]);
        assert_eq!(it.set("older", &[edit]), after);
        assert_eq!(it.api.addresses("younger"), "192.0.2.1");
        assert!(!it.warnings.is_empty());
    }
}

#[test]
fn a_new_annotation_moves_a_service_and_a_split_pool_does_not() {
    let mut it = cluster(&["a=192.0.2.1-192.0.2.2"]);
    assert_eq!(it.set("web", &[(POOL, json!("a"))]), "192.0.2.1");
    let mut it = Cluster {
        api: it.api,
        ..cluster(&["a=192.0.2.2", "b=192.0.2.1", "c=192.0.2.3"])
    };
    assert_eq!(it.set("web", &[]), "192.0.2.1");
    assert!(it.warnings["web"].contains("not in the pool"));
    assert_eq!(it.set("web", &[(POOL, json!("c"))]), "192.0.2.3");
}

#[test]
fn other_classes_are_booked_and_left_alone() {
    let mut it = cluster(&["a=192.0.2.0/30"]);
    it.config.class = Some("ours".into());
    assert_eq!(it.set("none", &[]), "");
    it.api.set(
        "none",
        &[("status", json!([{"ip": "192.0.2.0", "ipMode": "Proxy"}]))],
    );
    assert_eq!(
        it.set("ours", &[("loadBalancerClass", json!("ours"))]),
        "192.0.2.1"
    );
}

#[test]
fn status_is_adopted_and_the_older_keeps_a_duplicate() {
    let mut it = cluster(&["a=192.0.2.0/30"]);
    let status = |ip| [("status", json!([{"ip": ip}]))];
    it.api.set("z-older", &status("192.0.2.3"));
    assert_eq!(it.set("a-younger", &status("192.0.2.3")), "192.0.2.0");
    assert_eq!(it.api.addresses("z-older"), "192.0.2.3");
    assert_eq!(it.set("outside", &status("203.0.113.1")), "203.0.113.1");
    assert!(it.warnings["outside"].contains("in no pool"));
}

#[test]
fn a_freed_address_is_reused_last() {
    let mut it = cluster(&["a=192.0.2.1-192.0.2.3"]);
    for name in ["a", "b"] {
        it.set(name, &[]);
    }
    for name in ["b", "a"] {
        it.api.delete(name);
        it.settle();
    }
    let given = ["c", "d", "e"].map(|name| it.set(name, &[]));
    assert_eq!(given, ["192.0.2.3", "192.0.2.2", "192.0.2.1"]);
}

/// Leaders come and go, their watches lag, and writes and their answers are lost.
#[test]
fn no_address_changes_or_is_given_twice() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut it = cluster(&["a=192.0.2.0/29"]);
        let (mut watched, mut given) = (0, BTreeMap::new());
        for step in 0..120 {
            let name = format!("s{}", random.u8(..12));
            match random.u8(..10) {
                _ if step == 0 => it.allocator.update(it.api.list()),
                0..3 => it.api.set(&name, &[]),
                3 => {
                    it.api.delete(&name);
                    given.remove(&name);
                }
                4 => {
                    (it.allocator, watched) = (Allocator::default(), it.api.log.len());
                    it.allocator.update(it.api.list());
                }
                5..8 => {
                    for change in it.api.log[watched..].iter().take(random.usize(..6)) {
                        it.allocator.update(event(change));
                        watched += 1;
                    }
                }
                _ => {
                    let writes = it.allocator.plan(&it.config, &it.reserved).writes;
                    for write in writes.iter().take(random.usize(..4)) {
                        let fate = random.u8(..4);
                        if fate != 0 {
                            it.api.write(write);
                        }
                        let outcome = if fate < 2 {
                            Outcome::Unknown
                        } else {
                            Outcome::Answered
                        };
                        it.allocator.written(write, outcome);
                    }
                }
            }
            for name in it.api.objects.keys() {
                let now = it.api.addresses(name);
                if !now.is_empty() || given.contains_key(name) {
                    assert_eq!(
                        *given.entry(name.clone()).or_insert(now.clone()),
                        now,
                        "{seed}"
                    );
                }
            }
            assert_eq!(
                BTreeSet::from_iter(given.values()).len(),
                given.len(),
                "{seed}"
            );
        }
        it.settle();
        let served = it
            .api
            .objects
            .keys()
            .filter(|name| !it.api.addresses(name).is_empty());
        assert_eq!(served.count(), it.api.objects.len().min(8), "{seed}");
    }
}

/// Nodes pause at any point, and their requests and the answers are lost.
#[test]
fn two_nodes_never_lead_at_once() {
    const DURATION: Duration = Duration::from_secs(15);
    for seed in 0..200 {
        let (mut random, mut now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let names = ["a", "b", "c"];
        let mut nodes = names.map(|name| (Election::new(name.into(), DURATION), None));
        let (mut stored, mut leaders) = (Lease::default(), BTreeSet::new());
        for step in 0..600 {
            now += Duration::from_millis(random.u64(..1500));
            // Each node in turn is paused for a long time.
            let index = (step / 100 + random.usize(1..3)) % 3;
            let (election, read) = &mut nodes[index];
            match read.take() {
                _ if random.u8(..5) == 0 => {}
                None if election.observe(stored.clone(), now) => {
                    *read = Some((stored.version.clone(), now));
                }
                Some((version, sent)) if version == stored.version => {
                    stored = Lease {
                        version: step.to_string(),
                        holder: Some(names[index].into()),
                        duration: Some(DURATION),
                    };
                    if random.u8(..5) != 0 {
                        election.renewed(stored.clone(), sent);
                    }
                }
                _ => {}
            }
            let leading = (0..3).filter(|&it| nodes[it].0.leads_until(now).is_some());
            let leading = Vec::from_iter(leading);
            assert!(leading.len() <= 1, "{seed}");
            leaders.extend(leading);
        }
        assert!(leaders.len() > 1, "{seed}: the lead never moved");
    }
}
