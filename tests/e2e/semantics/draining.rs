//! Endpoints on their way out.

use std::thread;

use fairlead_lab::{Endpoint, Family, Lab, Outcome, Protocol, eventually};
use serde_json::json;

use super::{Cast, all_answered_by};

pub fn a_draining_backend_finishes_and_takes_more(lab: &Lab) {
    let cast = Cast::new(lab);
    cast.set_backends([&cast.remote]);
    cast.wait_for("remote");
    let transfers = cast.connect_all(Protocol::Tcp);
    thread::scope(|scope| {
        let changes = scope.spawn(|| {
            let draining = Endpoint::from(&cast.remote).draining();
            // Going from `local` to the draining one shows that the change has arrived.
            cast.set_backends([draining.clone(), Endpoint::from(&cast.local)]);
            cast.wait_for("local");
            cast.set_backends([draining.clone()]);
            cast.wait_for("remote");
            all_answered_by(&cast.connect_all(Protocol::Tcp), "remote");
            cast.set_backends([draining, Endpoint::from(&cast.local)]);
            cast.wait_for("local");
        });
        while !changes.is_finished() {
            for transfer in &transfers {
                transfer
                    .exchange(32 << 10)
                    .expect("a transfer to a draining backend");
            }
        }
    });
    all_answered_by(&transfers, "remote");
}

pub fn an_open_connection_outlives_its_endpoint(lab: &Lab) {
    let cast = Cast::new(lab);
    cast.set_backends([&cast.remote]);
    cast.wait_for("remote");
    let connections = cast.connect_all(Protocol::Tcp);
    cast.set_backends([&cast.local]);
    cast.wait_for("local");
    all_answered_by(&connections, "remote");
    lab.apply_service(&cast.service);
    for family in Family::BOTH {
        cast.client.wait_for(
            Protocol::Tcp,
            cast.service.cluster_ip(family),
            &Outcome::Refused,
        );
    }
    all_answered_by(&connections, "remote");
}

pub fn health_check_ports_count_local_endpoints(lab: &Lab) {
    let cast = Cast::new(lab).with_spec(json!({"externalTrafficPolicy": "Local"}));
    let wait_for = |node: usize, status: u16, count: u64| {
        for family in Family::BOTH {
            let to = lab
                .node(node)
                .address(family, cast.service.health_check_port());
            eventually(&format!("{to} to answer {status}"), || {
                let response = lab.outside().http_get(to, "/any")?;
                let body: serde_json::Value = serde_json::from_str(&response.body)?;
                anyhow::ensure!(
                    response.status == status && body["localEndpoints"] == count,
                    "{response:?}"
                );
                Ok(())
            });
        }
    };
    cast.set_backends([&cast.local, &cast.client]);
    wait_for(0, 200, 2);
    wait_for(1, 503, 0);
    cast.set_backends([
        Endpoint::from(&cast.local).draining(),
        Endpoint::from(&cast.remote),
    ]);
    wait_for(0, 503, 0);
    wait_for(1, 200, 1);
}
