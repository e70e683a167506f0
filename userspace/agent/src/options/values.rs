//! Parsers for the values that flags and the configuration file share.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use fairlead_model::address::{parse_cidr, parse_ip};
use fairlead_model::objects::ObjectKey;
use fairlead_model::policy::Resolver;
use ipnet::IpNet;
use jiff::SignedDuration;

/// No period or timeout is longer, which keeps sums of times from overflowing.
const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

pub fn cidr(text: &str) -> Result<IpNet, String> {
    parse_cidr(text.trim()).ok_or_else(|| format!("{text:?} is not a CIDR like 10.0.0.0/16"))
}

/// The entries of a comma-separated list.
pub fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.split(',')
        .map(str::trim)
        .filter(|entry| !entry.is_empty())
}

pub fn cidrs(text: &str) -> Result<Vec<IpNet>, String> {
    entries(text).map(cidr).collect()
}

pub fn address(text: &str) -> Result<IpAddr, String> {
    parse_ip(text.trim()).ok_or_else(|| format!("{text:?} is not an IP address"))
}

pub fn resolvers(text: &str) -> Result<Vec<Resolver>, String> {
    let is_label = |text: &str| {
        let is_allowed = |it: u8| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-';
        !text.is_empty() && text.bytes().all(is_allowed)
    };
    let resolver = |text: &str| match (parse_ip(text), text.split_once('/')) {
        (Some(ip), _) => Ok(Resolver::Address(ip)),
        (_, Some((namespace, name))) if is_label(namespace) && is_label(name) => {
            Ok(Resolver::Service(ObjectKey::new(namespace, name)))
        }
        _ => Err(format!(
            "{text:?} is neither a Service's NAMESPACE/NAME nor an address without a port"
        )),
    };
    entries(text).map(resolver).collect()
}

/// A duration as Go writes it.
pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.trim() {
        "0" => Some(Duration::ZERO),
        text => text
            .parse::<SignedDuration>()
            .ok()
            .and_then(|span| span.try_into().ok()),
    };
    parsed
        .filter(|duration| *duration <= MAX_DURATION)
        .ok_or_else(|| format!("{text:?} is not a duration like 30s or 1m30s, of at most a year"))
}

/// An address to listen on. Either half may be left out, and `off` means not to listen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listen {
    Off,
    At(IpAddr, Option<u16>),
}

pub fn listen(text: &str) -> Result<Listen, String> {
    let text = text.trim();
    if text.is_empty() || text == "off" {
        return Ok(Listen::Off);
    }
    let spelled_out = match text.split_once(':') {
        Some(("", port)) if !port.contains(':') => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.to_owned(),
    };
    if let Ok(socket) = spelled_out.parse::<SocketAddr>() {
        return Ok(Listen::At(socket.ip(), Some(socket.port())));
    }
    address(text.trim_start_matches('[').trim_end_matches(']'))
        .map(|ip| Listen::At(ip, None))
        .map_err(|_| format!("{text:?} is not an address like 0.0.0.0:10256 or [::1]:10249"))
}

/// An API server's URL. As in kubectl, the scheme may be left out.
pub fn server_url(text: &str) -> Result<String, String> {
    let url = if text.contains("://") {
        text.to_owned()
    } else {
        format!("https://{text}")
    };
    match url.parse::<hyper::Uri>() {
        Ok(uri) if uri.host().is_some() && matches!(uri.scheme_str(), Some("http" | "https")) => {
            Ok(url)
        }
        _ => Err(format!("{text:?} is not a URL like https://192.0.2.1:6443")),
    }
}

pub fn server_urls(text: &str) -> Result<Vec<String>, String> {
    entries(text).map(server_url).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_go_strings() {
        for (text, millis) in [
            ("0", 0),
            ("0s", 0),
            ("1m30s", 90_000),
            ("24h0m0s", 86_400_000),
            ("1.5s", 1500),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["30", "-1s", "soon", "", "2562047h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn listen_addresses_may_leave_out_either_half() {
        for (text, ip, port) in [
            ("10.0.0.1:1", "10.0.0.1", Some(1)),
            ("10.0.0.1", "10.0.0.1", None),
            (":1", "0.0.0.0", Some(1)),
            ("localhost:1", "127.0.0.1", Some(1)),
            ("[::1]:1", "::1", Some(1)),
            ("::1", "::1", None),
            ("[::]", "::", None),
        ] {
            assert_eq!(
                listen(text),
                Ok(Listen::At(ip.parse().unwrap(), port)),
                "{text}"
            );
        }
        assert!(listen("10.0.0.1:65536").is_err());
    }
}
