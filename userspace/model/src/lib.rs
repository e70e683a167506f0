//! Kubernetes objects in, one node's desired tables out.
