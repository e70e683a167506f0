//! How updates add up to a view.

use clap::{Args, Command, FromArgMatches};
use fairlead_model::address::Family;
use fairlead_model::objects::Object;
use serde_json::json;

use super::*;
use crate::options::Flags;

fn view(flags: &str) -> View {
    let line = format!("agent --node-name here {flags}");
    let matches =
        Flags::augment_args(Command::new("agent")).get_matches_from(line.split_whitespace());
    View::new(
        &Flags::from_arg_matches(&matches)
            .unwrap()
            .resolve()
            .unwrap(),
    )
}

fn object(kind: Kind, name: &str) -> Object {
    let spec = json!({"clusterIP": "10.96.0.1", "podCIDRs": ["10.0.0.0/24"]});
    Object::decode(kind, json!({"metadata": {"name": name}, "spec": spec})).unwrap()
}

fn list(kind: Kind, names: &[&str], unreadable: &[&str]) -> Update {
    let key = |name: &&str| (kind, object(kind, name).key());
    Update::Replace {
        kinds: vec![kind],
        objects: names.iter().map(|name| object(kind, name)).collect(),
        unreadable: unreadable.iter().map(key).collect(),
    }
}

#[test]
fn a_view_is_complete_with_every_kind_and_this_node() {
    for &last in Kind::ALL {
        let mut view = view("");
        view.update(Update::Apply(object(Kind::Node, "here")));
        for &kind in Kind::ALL.iter().filter(|&&kind| kind != last) {
            view.update(if kind == Kind::Node {
                list(kind, &["here"], &[])
            } else {
                Update::none_of(kind)
            });
        }
        assert!(!view.is_complete(), "{last}");
        view.update(Update::none_of(last));
        assert_eq!(view.is_complete(), last != Kind::Node, "{last}");
    }
}

#[test]
fn a_relist_deletes_the_missing_and_keeps_the_unreadable() {
    let mut view = view("");
    view.update(list(Kind::Service, &["same", "garbled", "gone"], &[]));
    view.tally = Tally::default();
    view.update(list(Kind::Service, &["same", "new"], &["garbled"]));
    let services = view.services.services(Bound::Unbounded);
    let names: Vec<_> = services.map(|service| &*service.key.name).collect();
    assert_eq!(names, ["garbled", "new", "same"]);
    assert_eq!(view.tally.services, 2);
}

#[test]
fn pods_are_detected_in_the_families_whose_ranges_are_known() {
    for (flags, expected) in [
        ("", &Family::ALL[..]),
        ("--mode proxy", &[Family::V4]),
        ("--mode proxy --cluster-cidr fd00::/48", &[Family::V6]),
    ] {
        let mut view = view(flags);
        view.update(Update::Apply(object(Kind::Node, "here")));
        assert_eq!(view.services.here().detects_pods, expected, "{flags}");
    }
}
