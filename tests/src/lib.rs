//! A Kubernetes cluster in network namespaces, for Fairlead's tests, demo and benchmarks.
//!
//! ```text
//! let lab = Lab::builder().nodes(2).api_server().start();
//! let (client, web) = (lab.node(0).pod("client"), lab.node(1).pod("web"));
//! let service = lab.service("web").backends([&web]);
//! lab.apply_service(&service);
//! for (family, protocol) in lab.variants() {
//!     let reply = client.reach(protocol, service.cluster_ip(family));
//!     assert_eq!(reply.source.ip(), client.ip(family));
//! }
//! ```
//!
//! Whatever goes wrong panics with its cause, and a lab that a panic drops prints its logs.
//! The product is driven from outside only, through its binaries.

pub mod addresses;
pub mod bench;
mod bgp_router;
pub mod browser;
mod builder;
pub mod chaos;
mod client;
pub mod cluster;
mod cni;
mod control_plane;
mod daemon;
pub mod dns;
mod explain;
mod flows;
mod host;
mod lab;
mod load_balancers;
mod namespace;
mod node;
mod objects;
mod pod;
pub mod programs;
pub mod recording;
pub mod rig;
pub mod scenario;
mod scratch;
mod server;
mod service;
pub mod simulated_agents;
mod sync;
pub mod verifier;
pub mod vm;
mod wait;
pub mod wireguard;
mod wiring;

pub use addresses::Family;
pub use bgp_router::BgpRouter;
pub use builder::{Builder, DataPlane, ReferencePlugin};
pub use client::{Connection, Outcome, Protocol, Reply};
pub use control_plane::ControlPlane;
pub use daemon::Daemon;
pub use flows::SeenFlow;
pub use host::{Host, HttpResponse};
pub use lab::Lab;
pub use load_balancers::ON_LINK_POOL;
pub use namespace::Namespace;
pub use node::Node;
pub use pod::{POD_PORT, Pod, Sandbox};
pub use server::Server;
pub use service::{Endpoint, SERVICE_PORT, Service};
pub use wait::{deadline, eventually, in_parallel, scaled, wait_until};
