//! The demo's second part: a LoadBalancer gets an address, which then fails over.

use std::time::Instant;

use fairlead_lab::{Lab, ON_LINK_POOL, Protocol, wait_until};
use serde_json::json;

use crate::demo::heading;

pub fn run() {
    let pool = format!("--load-balancer-pool=main={}", ON_LINK_POOL[0]);
    heading(&format!(
        "Starting an API server, and two nodes with {pool} --announce=l2"
    ));
    let builder = Lab::builder()
        .api_server()
        .families(&[fairlead_lab::Family::V4]);
    let lab = builder.flags(&[&pool, "--announce=l2"]).start();
    let pods = [0, 1].map(|index| lab.node(index).pod(&format!("shop-{}", index + 1)));

    heading("Creating the Service shop, of type LoadBalancer");
    let service = lab.load_balancer("shop").backends(&pods);
    let start = Instant::now();
    let address = lab.allocate(&service.with_spec(json!({"externalTrafficPolicy": "Local"})))[0];
    println!(
        "  It was given {} in {} ms.",
        address.ip(),
        start.elapsed().as_millis()
    );
    let holder = lab.holder(address.ip());
    let backend = lab.outside().request(Protocol::Tcp, address).backend;
    println!(
        "  {} answers ARP for it, and a client outside reaches {backend}.",
        holder.name()
    );

    heading(&format!("Cutting {} off the network", holder.name()));
    lab.set_attached(holder, false);
    let start = Instant::now();
    let successor = || {
        lab.router_neighbour(address.ip())
            .filter(|it| it.name() != holder.name())
    };
    wait_until("the address to fail over", || successor().is_some());
    let millis = start.elapsed().as_millis();
    let backend = lab.outside().request(Protocol::Tcp, address).backend;
    let successor = lab.holder(address.ip()).name();
    println!(
        "  {successor} took the address over within {millis} ms, and the client reaches {backend}."
    );
}
