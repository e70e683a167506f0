//! UDP flows have no end of their own, so the data plane must move them.

use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::time::Duration;

use fairlead_lab::{
    Connection, Endpoint, Family, Lab, Outcome, Protocol, eventually, in_parallel, patiently,
};
use serde_json::json;

use super::{Cast, all_answered_by};

#[track_caller]
fn wait_for_answers(sockets: &[Connection], backend: &str) {
    for socket in sockets {
        socket.set_limit(patiently(Duration::from_millis(300)));
        eventually(
            &format!("{backend} to answer {}", socket.local_address()),
            || {
                let answer = socket.ask().to_string();
                if answer == backend {
                    Ok(())
                } else {
                    Err(answer)
                }
            },
        );
    }
}

pub fn a_udp_socket_follows_a_replaced_backend(lab: &Lab) {
    let cast = Cast::new(lab);
    cast.set_backends([&cast.remote]);
    cast.wait_for("remote");
    let sockets = cast.connect_all(Protocol::Udp);
    // The second exchange makes them confirmed flows.
    all_answered_by(&sockets, "remote");
    all_answered_by(&sockets, "remote");
    // The old backend lives on, so nothing but the data plane can move the flow.
    for backend in [&cast.local, &cast.remote] {
        cast.set_backends([backend]);
        wait_for_answers(&sockets, backend.name());
    }
}

pub fn a_udp_flow_stays_with_a_draining_backend(lab: &Lab) {
    let cast = Cast::new(lab);
    cast.set_backends([&cast.remote]);
    cast.wait_for("remote");
    let sockets = cast.connect_all(Protocol::Udp);
    // The second exchange gives the flows the longer timeout.
    all_answered_by(&sockets, "remote");
    all_answered_by(&sockets, "remote");
    cast.set_backends([
        Endpoint::from(&cast.remote).draining(),
        Endpoint::from(&cast.local),
    ]);
    cast.wait_for("local");
    all_answered_by(&sockets, "remote");

    // It stays when the backend is ready again. Removing another one has the flow checked.
    let visitor = lab.node(1).pod(&format!("{}/visitor", cast.service.name()));
    let all = [&cast.remote, &cast.local, &visitor];
    for backends in [&all[..], &all[..2]] {
        cast.set_backends(backends.iter().copied());
        let names = Vec::from_iter(backends.iter().map(|pod| pod.name()));
        for to in Family::BOTH.map(|family| cast.service.cluster_ip(family)) {
            cast.client.wait_for_backends(Protocol::Udp, to, &names);
        }
    }
    all_answered_by(&sockets, "remote");
}

/// Senders that never pause, and never read, begin before there is anyone to deliver to.
pub fn an_early_udp_sender_gets_through(lab: &Lab) {
    enum Missing {
        Service,
        Endpoints,
        LocalEndpoints,
    }
    in_parallel(
        [
            Missing::Service,
            Missing::Endpoints,
            Missing::LocalEndpoints,
        ],
        |missing| {
            let cast = Cast::new(lab).with_spec(
                json!({"internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local"}),
            );
            let wait_for = |outcome| {
                for family in Family::BOTH {
                    cast.client
                        .wait_for(Protocol::Udp, cast.service.cluster_ip(family), &outcome);
                }
            };
            if !matches!(missing, Missing::Service) {
                lab.apply_service(&cast.service);
                wait_for(Outcome::Refused);
            }
            if matches!(missing, Missing::LocalEndpoints) {
                cast.set_backends([&cast.remote]);
                wait_for(Outcome::Silent);
            }
            let senders = cast.connect_all(Protocol::Udp);
            let send_all = || {
                for (sender, number) in senders.iter().zip(0..) {
                    // It may report the refusal of an earlier datagram.
                    let _ = sender.socket().send(&[number]);
                }
            };
            const PORT: u16 = 5353;
            let sinks = Family::BOTH.map(|family| {
                let sink = cast
                    .local
                    .enter(|| UdpSocket::bind((cast.local.ip(family), PORT)))
                    .unwrap();
                sink.set_nonblocking(true).unwrap();
                sink
            });
            send_all();
            send_all();
            lab.apply_service(
                &cast
                    .service
                    .clone()
                    .target_port(PORT)
                    .backends([&cast.local]),
            );
            let mut heard = BTreeSet::new();
            eventually("every early sender to be heard", || {
                send_all();
                let mut number = [0];
                for sink in &sinks {
                    while sink.recv(&mut number).is_ok() {
                        heard.insert(number[0]);
                    }
                }
                if heard.len() == senders.len() {
                    Ok(())
                } else {
                    Err(format!("heard only {heard:?}"))
                }
            });
        },
    );
}
