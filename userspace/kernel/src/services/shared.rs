//! The tables' two writers, Services and pods' hostPorts, take turns.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fairlead_abi::{Backend, FrontendKey};

use super::ServiceTables;
use crate::{Maps, Result};

#[derive(Clone)]
pub struct SharedTables(Arc<Mutex<ServiceTables>>);

impl SharedTables {
    pub fn adopt(maps: &Maps) -> Result<Self> {
        let tables = ServiceTables::adopt(maps.into())?;
        Ok(Self(Arc::new(Mutex::new(tables))))
    }

    /// Hold it from the first change of a batch to its commit.
    pub fn lock(&self) -> MutexGuard<'_, ServiceTables> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn host_ports(&self) -> HostPorts {
        HostPorts(self.clone())
    }
}

/// The handle for whoever owns the pods.
#[derive(Clone)]
pub struct HostPorts(SharedTables);

impl HostPorts {
    /// Replaces all hostPorts. It blocks, and when it returns they are in force.
    pub fn set(&self, all: &[(FrontendKey, Backend)]) -> Result<()> {
        let mut tables = self.0.lock();
        let written = tables.set_host_ports(all);
        written.and(tables.commit())
    }
}
