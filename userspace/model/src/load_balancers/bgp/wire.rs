//! The numbers of the protocol.

use std::fmt;

use crate::address::Family;

pub const MARKER: [u8; 16] = [0xff; 16];
pub const HEADER_BYTES: usize = 19;
pub const MAX_MESSAGE_BYTES: usize = 4096;
pub const VERSION: u8 = 4;
/// Stands for a number that does not fit in two bytes (RFC 6793).
pub const AS_TRANS: u16 = 23456;
pub const UNICAST: u8 = 1;
/// The optional parameter of an OPEN that holds capabilities.
pub const CAPABILITIES: u8 = 2;

pub mod kind {
    pub const OPEN: u8 = 1;
    pub const UPDATE: u8 = 2;
    pub const NOTIFICATION: u8 = 3;
    pub const KEEPALIVE: u8 = 4;
    pub const ROUTE_REFRESH: u8 = 5;
}

pub mod capability {
    pub const MULTIPROTOCOL: u8 = 1;
    pub const ROUTE_REFRESH: u8 = 2;
    pub const GRACEFUL_RESTART: u8 = 64;
    pub const FOUR_BYTE_ASN: u8 = 65;
}

pub const fn afi(family: Family) -> [u8; 2] {
    match family {
        Family::V4 => [0, 1],
        Family::V6 => [0, 2],
    }
}

/// A NOTIFICATION's code and subcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notification(pub u8, pub u8);

impl Notification {
    pub const NOT_SYNCHRONIZED: Self = Self(1, 1);
    pub const BAD_LENGTH: Self = Self(1, 2);
    pub const BAD_TYPE: Self = Self(1, 3);
    pub const MALFORMED_OPEN: Self = Self(2, 0);
    pub const BAD_VERSION: Self = Self(2, 1);
    pub const BAD_PEER_AS: Self = Self(2, 2);
    pub const BAD_IDENTIFIER: Self = Self(2, 3);
    pub const UNSUPPORTED_PARAMETER: Self = Self(2, 4);
    pub const BAD_HOLD_TIME: Self = Self(2, 6);
    pub const MALFORMED_ATTRIBUTES: Self = Self(3, 1);
    pub const HOLD_TIMER_EXPIRED: Self = Self(4, 0);
    pub const UNEXPECTED_MESSAGE: Self = Self(5, 0);
    pub const PEER_DECONFIGURED: Self = Self(6, 3);
}

impl fmt::Display for Notification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match *self {
            Self(1, _) => "malformed message header",
            Self::BAD_VERSION => "unsupported version",
            Self::BAD_PEER_AS => {
                "wrong AS number: compare --bgp-asn and --bgp-peer with the router"
            }
            Self::BAD_IDENTIFIER => "bad BGP identifier",
            Self::BAD_HOLD_TIME => "unacceptable hold time",
            Self(2, _) => "malformed or unacceptable OPEN",
            Self(3, _) => "malformed UPDATE",
            Self(4, _) => "hold timer expired",
            Self(5, _) => "unexpected message",
            Self(6, 1) => "too many prefixes",
            Self(6, _) => "cease",
            _ => "unknown error",
        };
        write!(f, "{meaning} (NOTIFICATION {}/{})", self.0, self.1)
    }
}
