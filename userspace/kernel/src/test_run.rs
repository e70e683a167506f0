//! Runs a program on a test frame, by `BPF_PROG_TEST_RUN`. Nothing is sent, but the program's maps
//! do change, and its route lookups use the calling thread's network namespace.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use fairlead_abi::IfIndex;

use crate::bpf;
use crate::error::{Context, Result};
use crate::flows::{FlowSizes, Migration, Moving, Resize};
use crate::maps::Maps;
use crate::pins::Pins;
use crate::programs::Programs;

/// More than any program adds to a frame.
const GROWTH_BYTES: usize = 512;

/// The hook and device that the program's context names.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Xdp {
        device: IfIndex,
    },
    /// `arrived_on` is `NONE` for a packet that the node itself sends.
    Tc {
        device: IfIndex,
        arrived_on: IfIndex,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Drop,
    /// Sent on or answered. XDP sends back out of the same device.
    Redirect,
}

#[derive(Clone, Debug)]
pub struct TestRun {
    pub verdict: Verdict,
    pub frame: Vec<u8>,
    /// The mean of all runs.
    pub duration: Duration,
}

/// Makes `program` the one that a front program jumps to through `array`.
pub fn set_tail_call(array: BorrowedFd<'_>, program: BorrowedFd<'_>) -> Result<()> {
    bpf::set_tail_call(array, program).context(|| "fill a program array".to_owned())
}

/// A resize or a migration of the flow tables under `bpffs`, for a test to take step by step.
pub struct SteppedMove(Moving);

impl SteppedMove {
    pub fn begin(object: &[u8], bpffs: &Path, max_flows: u32) -> Result<Self> {
        let resize = Resize {
            object,
            bpffs,
            sizes: FlowSizes::both(max_flows),
            encrypts: false,
        };
        resize.create_tables().map(Self)
    }

    pub fn begin_migration(object: &[u8], bpffs: &Path, max_flows: u32) -> Result<Self> {
        let migration = Migration {
            object,
            pins: &Pins::at(bpffs),
            sizes: FlowSizes::both(max_flows),
            sysctls: None,
        };
        migration.prepare(&migration.pins.migration()).map(Self)
    }

    /// Those that know both the old tables and the new.
    pub fn programs(&self) -> &Programs {
        &self.0.programs
    }

    pub fn new_maps(&self) -> &Maps {
        &self.0.maps
    }

    pub fn take_new_flows(&self) -> Result<()> {
        self.0.take_new_flows()
    }

    pub fn move_flows(&self, old: &Maps) -> Result<()> {
        self.0.move_tables(old)
    }
}

/// With a `repeat` above 1 the program is fed its own output.
pub fn run(program: BorrowedFd<'_>, place: Place, frame: &[u8], repeat: u32) -> Result<TestRun> {
    // The leading fields of `struct xdp_md` and of `struct __sk_buff`.
    let context: &[u32] = match place {
        Place::Xdp { device } => &[0, frame.len() as u32, 0, device.0],
        Place::Tc { device, arrived_on } => &[0, 0, 0, 0, 0, 0, 0, 0, 0, arrived_on.0, device.0],
    };
    let mut output = vec![0; frame.len() + GROWTH_BYTES];
    let (code, length, nanoseconds) = bpf::test_run(program, (frame, context), &mut output, repeat)
        .context(|| "run a program on a test packet".to_owned())?;
    output.truncate(length);
    let verdict = match (place, code.cast_signed()) {
        (Place::Xdp { .. }, 2) | (Place::Tc { .. }, -1 | 0) => Verdict::Pass,
        (Place::Xdp { .. }, 3 | 4) | (Place::Tc { .. }, 7) => Verdict::Redirect,
        _ => Verdict::Drop,
    };
    Ok(TestRun {
        verdict,
        frame: output,
        duration: Duration::from_nanos(nanoseconds.into()),
    })
}
