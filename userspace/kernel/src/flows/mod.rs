//! The agent's part in the flow tables: it makes them, sweeps them and replaces them. It never
//! writes a flow itself, but asks a program to.

mod format_1;
mod hogs;
mod moving;
mod requests;
mod resize;
mod sweep;
mod table;

use std::time::Duration;

use fairlead_abi::Tick;
use nix::time::{ClockId, clock_gettime};

pub(crate) use self::format_1::Migration;
pub use self::hogs::{Excess, Hog};
pub(crate) use self::moving::Moving;
pub use self::requests::remove;
pub(crate) use self::resize::Resize;
pub use self::sweep::{Swept, sweep};
pub(crate) use self::table::discard_if_incomplete;
pub use self::table::{FlowSizes, FlowTable};
use crate::error::{Context, Result};

/// The time, on the programs' clock.
pub fn now() -> Result<Tick> {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).context(|| "read the clock".into())?;
    Ok(Tick(Duration::from(now).as_secs() as u32))
}
