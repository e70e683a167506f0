//! Asks a trusted resolver, for the commands that take a domain name. Enforcement never does.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use fairlead_abi::DNS_PORT;
use fairlead_kernel::Maps;
use fairlead_model::address::Family;
use fairlead_model::objects::DomainName;
use simple_dns::rdata::{OPT, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::net::UdpSocket;

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER: u16 = 4096;

/// The resolvers' addresses.
pub fn resolvers(maps: &Maps) -> Result<Vec<IpAddr>> {
    let all = maps.resolvers.entries().map(|entry| Ok(entry?.0.ip()));
    let mut all = all.collect::<Result<Vec<_>>>()?;
    all.sort();
    Ok(all)
}

/// The name's addresses, IPv4 first, and the resolver that gave them.
pub async fn resolve(resolvers: &[IpAddr], name: &DomainName) -> Result<(Vec<IpAddr>, IpAddr)> {
    let mut failure = anyhow!("no resolver is trusted: set --dns-resolvers");
    for &resolver in resolvers.iter().take(3) {
        let both = async {
            tokio::try_join!(
                ask(resolver, name, TYPE::A),
                ask(resolver, name, TYPE::AAAA)
            )
        };
        match tokio::time::timeout(TIMEOUT, both).await {
            Ok(Ok((v4, v6))) => return Ok(([v4, v6].concat(), resolver)),
            Ok(Err(error)) => failure = error.context(format!("at {resolver}")),
            Err(_) => failure = anyhow!("{resolver} does not answer this node"),
        }
    }
    Err(failure).with_context(|| format!("cannot resolve {name}"))
}

async fn ask(resolver: IpAddr, name: &DomainName, kind: TYPE) -> Result<Vec<IpAddr>> {
    let (name, mut query) = (name.to_string(), Packet::new_query(fastrand::u16(..)));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let question = Question::new(
        Name::new_unchecked(&name),
        kind.into(),
        CLASS::IN.into(),
        false,
    );
    query.questions.push(question);
    *query.opt_mut() = Some(OPT {
        opt_codes: Vec::new(),
        udp_packet_size: MAX_ANSWER,
        version: 0,
    });
    let socket = UdpSocket::bind(SocketAddr::new(Family::of(resolver).unspecified(), 0)).await?;
    socket.connect((resolver, DNS_PORT.number())).await?;
    socket.send(&query.build_bytes_vec()?).await?;
    let mut bytes = vec![0; MAX_ANSWER.into()];
    let length = socket.recv(&mut bytes).await?;
    let answer = Packet::parse(&bytes[..length])?;
    let result = answer.rcode();
    ensure!(
        answer.id() == query.id() && matches!(result, RCODE::NoError | RCODE::NameError),
        "the answer is {result:?}"
    );
    let addresses = answer
        .answers
        .iter()
        .filter_map(|record| match &record.rdata {
            RData::A(it) => Some(Ipv4Addr::from(it.address).into()),
            RData::AAAA(it) => Some(Ipv6Addr::from(it.address).to_canonical()),
            _ => None,
        });
    Ok(addresses.collect())
}
