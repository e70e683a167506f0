//! The writer of the generation, which has open flows evaluated again.

use std::sync::Arc;

use fairlead_abi::{Generation, Subject};
use parking_lot::Mutex;

use crate::error::Result;
use crate::table::Table;

/// Clones share a lock, so that no increment is lost.
#[derive(Clone, Debug)]
pub struct GenerationHandle(Arc<Mutex<Table<u32, Generation>>>);

impl GenerationHandle {
    pub(crate) fn new(table: Table<u32, Generation>) -> Self {
        Self(Arc::new(Mutex::new(table)))
    }

    pub fn current(&self) -> Result<Generation> {
        self.last_for(Subject::CURRENT)
    }

    pub fn last_for(&self, subject: Subject) -> Result<Generation> {
        Ok(self.0.lock().get(&subject.0)?.unwrap_or_default())
    }

    /// Has the flows of these subjects evaluated again. Without any, it does nothing.
    pub fn raise(&self, subjects: impl IntoIterator<Item = Subject>) -> Result<()> {
        let mut slots = Vec::from_iter(subjects.into_iter().map(|subject| subject.0));
        if slots.is_empty() {
            return Ok(());
        }
        // Last, since a flow that sees it looks at its subjects only once.
        slots.push(Subject::CURRENT.0);
        let table = self.0.lock();
        let current = table.get(&Subject::CURRENT.0)?.unwrap_or_default();
        let next = Generation(current.0.wrapping_add(1));
        table.insert_all(&slots, &vec![next; slots.len()])
    }

    pub fn raise_for_all(&self) -> Result<()> {
        self.raise([Subject::ALL_FLOWS])
    }

    /// Goes on from another map's count.
    pub(crate) fn start_at(&self, current: Generation) -> Result<()> {
        let slots = Vec::from_iter(0..Subject::COUNT);
        self.0
            .lock()
            .insert_all(&slots, &vec![current; slots.len()])
    }
}
