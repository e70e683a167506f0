//! A Kubernetes cluster in network namespaces, for Fairlead's tests, demo and benchmarks.
