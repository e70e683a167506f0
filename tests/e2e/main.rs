//! End-to-end tests: real sockets in a lab, one module for each feature.

mod allow_lists;
mod balancing;
mod bench;
mod chaos;
mod cluster;
mod control_plane;
mod devices;
mod direct_return;
mod flow_table;
mod format_1;
mod history;
mod host_stack;
mod ip;
mod lab;
mod maglev;
mod migration;
mod names;
mod network;
mod node_rules;
mod old_kernel;
mod packets;
mod plugin;
mod policy;
mod reconcile;
mod surface;
mod surroundings;
