//! End-to-end tests: real sockets in a lab, one module for each feature.

mod cluster;
mod lab;
mod old_kernel;
mod packets;
