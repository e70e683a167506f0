//! End-to-end tests: real sockets in a lab, one module for each feature.

mod lab;
