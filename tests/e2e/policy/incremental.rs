//! Changes taken one batch at a time add up to what a new model makes of the same objects.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use fairlead_model::objects::ObjectKey;
use fairlead_model::policy::{
    Changes, Definition, Enforcement, Membership, Peers, Policies, RuleList, SetId,
};
use ipnet::IpNet;

use super::generate::{Cluster, decode};

type Members = BTreeMap<IpNet, Membership>;

/// What a kernel would hold.
#[derive(Default)]
struct KernelState {
    sets: BTreeMap<SetId, Members>,
    pods: BTreeMap<IpAddr, Enforcement>,
}

impl KernelState {
    fn apply(&mut self, changes: Changes) {
        for (set, entries) in changes.new_sets {
            assert!(
                self.sets
                    .insert(set, entries.into_iter().collect())
                    .is_none()
            );
        }
        for change in changes.member_changes {
            let members = self.sets.get_mut(&change.set).unwrap();
            let before = match change.membership {
                Some(_) => members.insert(change.address.into(), change.membership),
                None => members.remove(&change.address.into()),
            };
            assert_ne!(
                before.flatten(),
                change.membership,
                "a move that changes nothing"
            );
        }
        for (ip, enforcement) in changes.pods {
            self.pods.remove(&ip);
            self.pods
                .extend(enforcement.map(|enforcement| (ip, enforcement)));
        }
        for set in changes.unused_sets {
            self.sets.remove(&set).unwrap();
        }
        let lists = self.pods.values().flat_map(Enforcement::lists);
        let used: HashSet<_> = lists.flat_map(|list| list.sets()).collect();
        assert_eq!(used, self.sets.keys().copied().collect());
    }

    /// A list with what its sets are in place of their ids.
    fn resolve_sets(
        &self,
        list: &RuleList,
        model: &Policies,
    ) -> (RuleList, Vec<(Definition, Members)>) {
        let sets = list.sets().map(|id| {
            (
                model.definition(id).unwrap().clone(),
                self.sets[&id].clone(),
            )
        });
        let mut blank = list.clone();
        for step in &mut blank.steps {
            if let Peers::In(set) | Peers::Unknown(set) | Peers::Names(set) = &mut step.peers {
                *set = SetId(0);
            }
        }
        (blank, sets.collect())
    }
}

#[test]
fn incremental_updates_equal_a_compile_from_scratch() {
    let mut moves = 0;
    for _ in 0..12 {
        let seed = fastrand::u64(..);
        let (mut cluster, mut kernel) = (Cluster::new(seed), KernelState::default());
        for _ in 0..20 {
            (0..cluster.random.u8(1..5)).for_each(|_| cluster.change());
            let changes = cluster.model.take_changes();
            moves += changes.member_changes.len();
            kernel.apply(changes);

            let (mut model, mut fresh) =
                (Policies::new(Default::default()), KernelState::default());
            for (&ip, [namespace, name]) in &cluster.world.attached {
                model.attach(ip, ObjectKey::new(namespace, name), None);
            }
            let mut objects = Vec::from_iter(cluster.world.objects.values().map(decode));
            cluster.random.shuffle(&mut objects);
            objects.into_iter().for_each(|object| model.apply(object));
            fresh.apply(model.take_changes());

            assert!(kernel.pods.keys().eq(fresh.pods.keys()), "seed {seed}");
            for (kept, new) in kernel.pods.values().zip(fresh.pods.values()) {
                for (kept, new) in [(&kept.ingress, &new.ingress), (&kept.egress, &new.egress)] {
                    assert_eq!(
                        kept.as_ref()
                            .map(|list| kernel.resolve_sets(list, &cluster.model)),
                        new.as_ref().map(|list| fresh.resolve_sets(list, &model)),
                        "seed {seed}"
                    );
                }
            }
        }
    }
    assert!(moves > 200, "only {moves} changes of membership were tried");
}
