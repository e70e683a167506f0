//! Runs a real program on a made-up frame. Nothing is sent, but the program's maps do change,
//! and its route lookups use the calling thread's network namespace.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use fairlead_abi::IfIndex;

use crate::error::{Doing, Result};
use crate::resize::Resize;
use crate::{Programs, bpf};

/// More than any program adds to a frame.
const GROWTH_BYTES: usize = 512;

/// Where the program believes itself to be.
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
pub struct Trial {
    pub verdict: Verdict,
    pub frame: Vec<u8>,
    /// The mean of all runs.
    pub duration: Duration,
}

/// Makes `program` the one that a front program jumps to through `array`.
pub fn set_tail_call(array: BorrowedFd<'_>, program: BorrowedFd<'_>) -> Result<()> {
    bpf::set_tail_call(array, program).doing(|| "fill a program array".to_owned())
}

/// The two sets of programs that hooks have side by side while the flows under `bpffs` move. One
/// writes the old tables, the other the new.
pub fn programs_mid_resize(object: &[u8], bpffs: &Path, max_flows: u32) -> Result<[Programs; 2]> {
    let resize = Resize {
        object,
        bpffs,
        max_flows,
    };
    resize.create_tables()
}

/// With a `repeat` above 1 the program is fed its own output.
pub fn run(program: BorrowedFd<'_>, place: Place, frame: &[u8], repeat: u32) -> Result<Trial> {
    // The leading fields of `struct xdp_md` and of `struct __sk_buff`.
    let context: &[u32] = match place {
        Place::Xdp { device } => &[0, frame.len() as u32, 0, device.0],
        Place::Tc { device, arrived_on } => &[0, 0, 0, 0, 0, 0, 0, 0, 0, arrived_on.0, device.0],
    };
    let mut output = vec![0; frame.len() + GROWTH_BYTES];
    let (code, length, nanoseconds) = bpf::test_run(program, (frame, context), &mut output, repeat)
        .doing(|| "run a program on a made-up packet".to_owned())?;
    output.truncate(length);
    let verdict = match (place, code.cast_signed()) {
        (Place::Xdp { .. }, 2) | (Place::Tc { .. }, -1 | 0) => Verdict::Pass,
        (Place::Xdp { .. }, 3 | 4) | (Place::Tc { .. }, 7) => Verdict::Redirect,
        _ => Verdict::Drop,
    };
    Ok(Trial {
        verdict,
        frame: output,
        duration: Duration::from_nanos(nanoseconds.into()),
    })
}
