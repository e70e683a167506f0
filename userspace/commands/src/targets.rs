//! The arguments that select namespaces and connections.

use std::net::SocketAddr;

use clap::{Args, ValueEnum};
use fairlead_api::{Destination, ExplainRequest, Filter, ObjectName, Source, Transport, Verdict};

/// Which namespaces a listing covers.
#[derive(Debug, Args)]
pub struct Scope {
    /// Only this namespace
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// Every namespace, which is the default
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
}

impl Scope {
    /// As in kubectl, `-A` overrides `-n`.
    pub fn namespace(&self) -> Option<String> {
        self.namespace.clone().filter(|_| !self.all_namespaces)
    }
}

#[derive(Debug, Args)]
pub struct ExplainArguments {
    /// pod/NS/NAME, node, or an address
    #[arg(long, value_name = "SRC", value_parser = source)]
    from: Source,
    /// svc/NS/NAME, pod/NS/NAME, a domain name or an address, with a port; [ADDRESS]:PORT for IPv6
    #[arg(long, value_name = "DST:PORT", value_parser = destination)]
    to: (Destination, u16),
    #[arg(long, default_value = "tcp", ignore_case = true)]
    protocol: Protocol,
    /// Which addresses of dual-stack objects to use [default: the destination's first]
    #[arg(long, ignore_case = true)]
    family: Option<Family>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Family {
    Ipv4,
    Ipv6,
}

impl From<ExplainArguments> for ExplainRequest {
    fn from(given: ExplainArguments) -> Self {
        let protocol = match given.protocol {
            Protocol::Tcp => Transport::Tcp,
            Protocol::Udp => Transport::Udp,
            Protocol::Sctp => Transport::Sctp,
        };
        Self {
            ipv6: given.family.map(|family| family == Family::Ipv6),
            ..Self::new(given.from, given.to.0, given.to.1, protocol)
        }
    }
}

fn object(text: &str) -> Option<(&str, ObjectName)> {
    let [kind, namespace, name] = Vec::from_iter(text.split('/')).try_into().ok()?;
    let is_whole = !namespace.is_empty() && !name.is_empty();
    is_whole.then(|| {
        (
            kind,
            ObjectName {
                namespace: namespace.into(),
                name: name.into(),
            },
        )
    })
}

fn source(text: &str) -> Result<Source, &'static str> {
    match object(text) {
        Some(("pod", name)) => Ok(Source::Pod(name)),
        _ if text == "node" => Ok(Source::Node),
        _ => (text.parse().map(Source::Address)).or(Err("give pod/NS/NAME, node, or an address")),
    }
}

fn destination(text: &str) -> Result<(Destination, u16), &'static str> {
    let named = || {
        let (target, port) = text.rsplit_once(':')?;
        // A last label of digits is more likely a mistyped address.
        let top = target.trim_end_matches('.').rsplit('.').next()?;
        let is_name = !target.contains(['/', ':', '[']) && top.contains(char::is_alphabetic);
        let target = match object(target) {
            Some(("svc" | "service", name)) => Destination::Service(name),
            Some(("pod", name)) => Destination::Pod(name),
            _ if is_name => Destination::Name(target.into()),
            _ => return None,
        };
        Some((target, port.parse().ok()?))
    };
    let address = text
        .parse()
        .ok()
        .map(|it: SocketAddr| (Destination::Address(it.ip()), it.port()));
    (address.or_else(named).filter(|&(_, port)| port != 0)).ok_or(
        "give svc/NS/NAME:PORT, pod/NS/NAME:PORT, DOMAIN:PORT, ADDRESS:PORT or [IPV6]:PORT, with a port from 1 to 65535",
    )
}

#[derive(Debug, Args)]
pub struct Selection {
    /// Only connections to or from this pod
    #[arg(long, value_name = "[NS/]NAME")]
    pod: Option<String>,
    /// Only connections to this Service
    #[arg(long, visible_alias = "svc", value_name = "[NS/]NAME")]
    service: Option<String>,
    /// Only connections with this port at the client, the frontend or the backend
    #[arg(long)]
    port: Option<u16>,
}

impl Selection {
    pub fn filter(&self, namespace: Option<String>) -> Filter {
        let qualify = |name: &String| match name.contains('/') {
            true => name.clone(),
            false => format!("{}/{name}", namespace.as_deref().unwrap_or("default")),
        };
        Filter {
            pod: self.pod.as_ref().map(qualify),
            service: self.service.as_ref().map(qualify),
            port: self.port,
            namespace,
        }
    }
}

#[derive(Debug, Args)]
pub struct Verdicts {
    /// Only these verdicts: forward, drop or reject
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = verdict)]
    pub verdict: Vec<Verdict>,
    /// Only what audit mode lets through
    #[arg(long)]
    pub audited: bool,
}

impl Verdicts {
    pub fn admits(&self, verdict: Verdict, is_audited: bool) -> bool {
        (self.verdict.is_empty() || self.verdict.contains(&verdict))
            && (is_audited || !self.audited)
    }
}

#[derive(Debug, Args)]
pub struct MonitorArguments {
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub verdicts: Verdicts,
    /// Exit after this many events
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
}

fn verdict(text: &str) -> Result<Verdict, &'static str> {
    let mut all = [Verdict::Forward, Verdict::Drop, Verdict::Reject].into_iter();
    all.find(|it| it.label() == text)
        .ok_or("give forward, drop or reject")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_destinations_are_taken() {
        for good in [
            "svc/a/b:80",
            "pod/a/b:1",
            "192.0.2.1:80",
            "a.io.:443",
            "[fd::1]:65535",
        ] {
            assert!(destination(good).is_ok(), "{good}");
        }
        for bad in [
            "svc/a/b",
            "svc/b:80",
            "svc//b:80",
            "ns/a/b:80",
            "pod/a/b:0",
            "fd::1:80",
            "192.0.2.300:80",
            "192.0.2.1",
            "",
        ] {
            assert!(destination(bad).is_err(), "{bad}");
        }
        assert!(source("svc/a/b").is_err() && source("fd::1").is_ok());
    }
}
