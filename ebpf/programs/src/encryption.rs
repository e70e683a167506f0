//! The check for unencrypted packets. With encryption off, the verifier removes it.

use aya_ebpf::Global;
use fairlead_abi::DropReason;
use fairlead_datapath::{Hook, Outcome, Packet, encryption, refuse_unencrypted};

use crate::maps::Maps;
use crate::scratch;

// SAFETY: nothing else has the name, by which the loader sets it.
#[unsafe(export_name = "ENCRYPTS")]
static IS_ON: Global<u8> = Global::new(0);

/// It comes before all else, even for a packet that another hook has redirected here.
#[inline(always)]
pub fn forbids<P: Packet>(packet: &P) -> bool {
    match P::HOOK {
        Hook::FromPod | Hook::ToPod | Hook::FromHost => false,
        _ if IS_ON.load() == 0 => false,
        Hook::ToNetwork => encryption::forbids::<P, Maps, true>(packet, &mut Maps),
        Hook::FromNetwork | Hook::Xdp => encryption::forbids::<P, Maps, false>(packet, &mut Maps),
    }
}

/// What XDP sends meets no egress hook.
#[inline(always)]
pub fn forbids_sending<P: Packet>(packet: &P) -> bool {
    let is_forbidden = IS_ON.load() != 0 && encryption::forbids::<P, Maps, true>(packet, &mut Maps);
    if is_forbidden {
        crate::maps::count_drop(DropReason::Unencrypted);
    }
    is_forbidden
}

#[inline(never)]
pub fn refuse<P: Packet>(packet: &mut P) -> Option<Outcome> {
    // TC comes to the same verdict, and reports it.
    if P::HOOK == Hook::Xdp {
        return Some(Outcome::Pass);
    }
    let slot = scratch::take()?;
    let outcome = refuse_unencrypted(packet, &mut Maps, &mut slot.scratch);
    crate::finish(slot);
    Some(outcome)
}
