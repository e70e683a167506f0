//! How soon a LoadBalancer has its address, and how soon the address works again when its holder is
//! cut off. Each is set against a fixed limit.

use std::time::{Duration, Instant};

use super::{Form, Row, Series, Unit};
use crate::{Lab, ON_LINK_POOL, Protocol, deadline, wait_until};

/// A lost SYN would be sent again only after a second.
const ATTEMPT: Duration = Duration::from_millis(25);

pub fn measure(form: Form) -> Vec<Row> {
    let pool = format!("--load-balancer-pool=main={}", ON_LINK_POOL.join(","));
    let builder = Lab::builder().nodes(3).api_server();
    let lab = builder.flags(&[&pool, "--announce=l2"]).start();
    let _server = lab.outside().serve(crate::POD_PORT);
    lab.allocate(&lab.load_balancer("warm-up"));
    let (mut allocation, mut failover) = (Vec::new(), Vec::new());
    let mut addresses = Vec::new();
    for round in 0..form.pick(1, 6, 16) {
        let service = lab.load_balancer(&format!("web-{round}"));
        let service = service.backends([lab.outside()]);
        let start = Instant::now();
        let given = lab.allocate(&service);
        allocation.push(start.elapsed().as_secs_f64());
        addresses.push(given[round % given.len()]);
    }
    lab.wait_for_sync();
    // Failover must not need it.
    lab.control_plane().api_server.kill();
    for &address in &addresses {
        let holder = lab.holder(address.ip());
        lab.outside().request(Protocol::Tcp, address);
        lab.set_attached(holder, false);
        let start = Instant::now();
        lab.outside().enter(|| {
            while lab
                .outside()
                .new_flow(Protocol::Tcp, address, ATTEMPT)
                .reply()
                .is_err()
            {
                assert!(start.elapsed() < deadline(), "{address} never failed over");
            }
        });
        failover.push(start.elapsed().as_secs_f64());
        lab.set_attached(holder, true);
        wait_until("the partition to heal", || {
            (addresses.iter()).all(|it| lab.answering(it.ip()).len() == 1)
        });
    }
    let row = |id, title, samples, limit| {
        let row = Row::new(id, title, Unit::Seconds, Series::new("Fairlead", samples));
        row.against([Series::new("the limit", vec![limit])])
            .at_most(1.0)
    };
    vec![
        row(
            "load-balancer-allocation",
            "From a new LoadBalancer to its addresses",
            allocation,
            1.0,
        ),
        row(
            "load-balancer-failover",
            "From a holder's loss to a new connection",
            failover,
            1.5,
        ),
    ]
}
