//! Fairlead's packet logic, for the kernel and for the host.
