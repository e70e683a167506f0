//! Read-only questions to netlink families other than routing, for `fairlead doctor`.

use std::collections::BTreeSet;
use std::io;

use fairlead_abi::IfIndex;
use rtnetlink::packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::{NETLINK_GENERIC, NETLINK_NETFILTER};

use super::{RECEIVE_BYTES, attribute, messages, number, receive, text, verdict};
use crate::error::{Doing, Result};

/// Both families put this much between netlink's header and the attributes.
const HEADER_BYTES: usize = 4;

/// The table and name of every nftables chain, which includes those of iptables-nft.
pub fn netfilter_chains() -> Result<Vec<(String, String)>> {
    const GET_CHAIN: u16 = 10 << 8 | 4;
    const TABLE: u16 = 1;
    const NAME: u16 = 3;
    let chains = dump(NETLINK_NETFILTER, GET_CHAIN, [0; 4], |payload| {
        let field = |kind| attribute(payload, HEADER_BYTES, kind).map(text);
        field(TABLE).zip(field(NAME))
    });
    chains.doing(|| "list nftables chains".into())
}

/// The devices whose drivers take XDP programs. None before Linux 6.3, which does not tell.
pub fn xdp_devices() -> Result<Option<BTreeSet<IfIndex>>> {
    const CONTROLLER: u16 = 16;
    const GET_FAMILY: [u8; 4] = [3, 1, 0, 0];
    const FAMILY_ID: u16 = 1;
    const FAMILY_NAME: u16 = 2;
    const GET_DEVICE: [u8; 4] = [1, 1, 0, 0];
    const INDEX: u16 = 1;
    const FEATURES: u16 = 3;
    const BASIC: u64 = 1;
    let action = || "ask which devices take XDP".into();
    let families = dump(NETLINK_GENERIC, CONTROLLER, GET_FAMILY, |payload| {
        let field = |kind| attribute(payload, HEADER_BYTES, kind);
        let id = u16::from_ne_bytes(*field(FAMILY_ID)?.first_chunk()?);
        (text(field(FAMILY_NAME)?) == "netdev").then_some(id)
    });
    let Some(&family) = families.doing(action)?.first() else {
        return Ok(None);
    };
    let devices = dump(NETLINK_GENERIC, family, GET_DEVICE, |payload| {
        let field = |kind| attribute(payload, HEADER_BYTES, kind);
        let features = u64::from_ne_bytes(*field(FEATURES)?.first_chunk()?);
        (features & BASIC != 0).then_some(IfIndex(number(field(INDEX)?)?))
    });
    Ok(Some(devices.doing(action)?.into_iter().collect()))
}

fn dump<T>(
    protocol: isize,
    kind: u16,
    header: [u8; HEADER_BYTES],
    read: impl Fn(&[u8]) -> Option<T>,
) -> io::Result<Vec<T>> {
    const REQUEST_BYTES: u32 = 16 + HEADER_BYTES as u32;
    let mut socket = Socket::new(protocol)?;
    socket.bind_auto()?;
    let (length, flags) = (REQUEST_BYTES.to_ne_bytes(), NLM_F_REQUEST | NLM_F_DUMP);
    let request = [
        &length[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &header,
    ];
    socket.send(&request.concat(), 0)?;
    let (mut buffer, mut found) = (Vec::with_capacity(RECEIVE_BYTES), Vec::new());
    loop {
        receive(&socket, &mut buffer)?;
        for answer in messages(&buffer) {
            if matches!(answer.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                return verdict(&answer)
                    .map(|()| found)
                    .map_err(|refusal| refusal.0);
            }
            found.extend(read(answer.payload()));
        }
    }
}
