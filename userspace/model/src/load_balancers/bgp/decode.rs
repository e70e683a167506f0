//! Reads a peer's messages. Any bytes give a message, an error or a wait for more.

use super::wire::{
    CAPABILITIES, HEADER_BYTES, MARKER, MAX_MESSAGE_BYTES, Notification, UNICAST, VERSION, afi,
    capability, kind,
};
use crate::address::Family;

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Open(Open),
    /// What follows the header. Its routes are of no use here, so only its outline is checked.
    Update(&'a [u8]),
    Notification(Notification),
    Keepalive,
    RouteRefresh(Option<Family>),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Open {
    pub asn: u32,
    pub hold_seconds: u16,
    pub identifier: u32,
    pub has_four_byte_asns: bool,
    pub has_graceful_restart: bool,
    pub families: Vec<Family>,
}

/// Takes one message off the front of `input`. None if it has not all arrived.
pub fn next<'a>(input: &mut &'a [u8]) -> Result<Option<Message<'a>>, Notification> {
    let Some(&[ref marker @ .., high, low, kind]) = input.first_chunk::<HEADER_BYTES>() else {
        return Ok(None);
    };
    if *marker != MARKER {
        return Err(Notification::NOT_SYNCHRONIZED);
    }
    let length = usize::from(u16::from_be_bytes([high, low]));
    if !(HEADER_BYTES..=MAX_MESSAGE_BYTES).contains(&length) {
        return Err(Notification::BAD_LENGTH);
    }
    let Some(message) = input.split_off(..length) else {
        return Ok(None);
    };
    let body = &message[HEADER_BYTES..];
    Ok(Some(match (kind, body) {
        (kind::OPEN, _) => Message::Open(open(body)?),
        (kind::UPDATE, _) => {
            check_update(body).ok_or(Notification::MALFORMED_ATTRIBUTES)?;
            Message::Update(body)
        }
        (kind::NOTIFICATION, &[code, subcode, ..]) => {
            Message::Notification(Notification(code, subcode))
        }
        (kind::KEEPALIVE, []) => Message::Keepalive,
        (kind::ROUTE_REFRESH, &[high, low, _, safi, ..]) => {
            Message::RouteRefresh(family([high, low], safi))
        }
        (kind::NOTIFICATION..=kind::ROUTE_REFRESH, _) => return Err(Notification::BAD_LENGTH),
        _ => return Err(Notification::BAD_TYPE),
    }))
}

fn family(number: [u8; 2], safi: u8) -> Option<Family> {
    (Family::ALL.into_iter()).find(|&it| afi(it) == number && safi == UNICAST)
}

/// Takes a length of one or two bytes, and then that many bytes.
pub fn counted<'a>(input: &mut &'a [u8], is_wide: bool) -> Option<&'a [u8]> {
    let digits = input.split_off(..1 + usize::from(is_wide))?.iter();
    input.split_off(..digits.fold(0, |length, &byte| length << 8 | usize::from(byte)))
}

fn open(body: &[u8]) -> Result<Open, Notification> {
    let malformed = Notification::MALFORMED_OPEN;
    let (&[version, a, b, c, d, ref identifier @ ..], mut rest) =
        body.split_first_chunk::<9>().ok_or(malformed)?;
    if version != VERSION {
        return Err(Notification::BAD_VERSION);
    }
    let mut open = Open {
        asn: u16::from_be_bytes([a, b]).into(),
        hold_seconds: u16::from_be_bytes([c, d]),
        identifier: u32::from_be_bytes(*identifier),
        ..Open::default()
    };
    // RFC 9072 gives the parameters lengths of two bytes.
    let is_wide = matches!(rest, [1..=255, 255, ..]);
    rest = &rest[2 * usize::from(is_wide)..];
    let mut parameters =
        (counted(&mut rest, is_wide).filter(|_| rest.is_empty())).ok_or(malformed)?;
    let mut is_multiprotocol = false;
    while let Some(&parameter) = parameters.split_off_first() {
        let mut capabilities = counted(&mut parameters, is_wide).ok_or(malformed)?;
        if parameter != CAPABILITIES {
            return Err(Notification::UNSUPPORTED_PARAMETER);
        }
        while let Some(&code) = capabilities.split_off_first() {
            match (code, counted(&mut capabilities, false).ok_or(malformed)?) {
                (capability::MULTIPROTOCOL, &[high, low, _, safi]) => {
                    is_multiprotocol = true;
                    open.families.extend(family([high, low], safi));
                }
                (capability::FOUR_BYTE_ASN, &[a, b, c, d]) => {
                    (open.asn, open.has_four_byte_asns) = (u32::from_be_bytes([a, b, c, d]), true);
                }
                (capability::MULTIPROTOCOL | capability::FOUR_BYTE_ASN, _) => {
                    return Err(malformed);
                }
                (capability::GRACEFUL_RESTART, _) => open.has_graceful_restart = true,
                _ => {}
            }
        }
    }
    if !is_multiprotocol {
        open.families.push(Family::V4);
    }
    Ok(open)
}

fn check_update(mut body: &[u8]) -> Option<()> {
    counted(&mut body, true)?;
    counted(&mut body, true).map(drop)
}
