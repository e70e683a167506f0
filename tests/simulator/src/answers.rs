//! Checks the DNS parser against an independent one, however the answer is cut into packets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytemuck::{Zeroable, cast};
use fairlead_abi::*;
use fairlead_datapath::{Outcome, TableId};
use simple_dns::rdata::{CNAME, RData};
use simple_dns::{
    CLASS, Name, OPCODE, Packet, PacketFlag, QCLASS, QTYPE, Question, RCODE, ResourceRecord, TYPE,
};

use crate::frames::{ACK, Choices, Ends, SYN, TCP, UDP};
use crate::node::{Node, OPEN_POD, Party};
use crate::{FROM_NETWORK, FROM_OPEN_POD};

/// Each with its exact id and its wildcard's.
const NAMES: [(&[u8], [u16; 2]); 2] = [(b"\x01a\x02io", [1, 2]), (b"\x01b\x01a\x02io", [0, 3])];
const FIRST_SEQUENCE: u32 = u32::MAX - 40;

/// The seconds that each address holds for each name.
type Taught = BTreeMap<(IpAddr, u16), u32>;

/// A pod that has asked a trusted resolver.
struct Client {
    node: Node,
    back: Ends,
}

impl Client {
    fn new(ipv6: bool, protocol: u8) -> Self {
        let mut node = Node::new();
        let ends = Ends {
            ipv6,
            from: (Party::OpenPod, 40_000),
            to: (Party::RemotePod, 53),
        };
        let local = Local {
            device: OPEN_POD,
            mtu: u16::MAX,
            flags: LocalFlags::POD | LocalFlags::DOMAIN_NAMES,
            ..Local::default()
        };
        let memory = &mut node.memory;
        memory.put(
            TableId::Locals,
            Address::from(Party::OpenPod.ip(ipv6)),
            local,
        );
        memory.put(
            TableId::Resolvers,
            Address::from(Party::RemotePod.ip(ipv6)),
            ResolverFlags::NONE,
        );
        memory.dns.insert(OPEN_POD, Default::default());
        for (name, ids) in NAMES {
            let mut wire = WireName::zeroed();
            wire.0[..name.len()].copy_from_slice(name);
            memory.put(TableId::DomainNames, wire, ids);
        }
        let first = if protocol == TCP {
            ends.tcp(SYN, 0, 0)
        } else {
            ends.udp(b"?")
        };
        node.run(FROM_OPEN_POD, &ends.frame(protocol, &first));
        let mut client = Self {
            node,
            back: ends.reversed(),
        };
        if protocol == TCP {
            assert!(client.segment(SYN | ACK, u32::MAX, &[]));
        }
        client
    }

    /// Returns whether it was delivered, which must be with the same payload.
    fn receive(&mut self, frame: &[u8], payload: &[u8]) -> bool {
        let (outcome, out) = self.node.run(FROM_NETWORK, frame);
        let is_delivered = outcome != Outcome::Drop(DropReason::DnsOutOfOrder);
        assert!(
            !is_delivered || (outcome != Outcome::Consumed && !matches!(outcome, Outcome::Drop(_))),
            "{outcome:?}"
        );
        assert!(out.bytes.ends_with(payload));
        is_delivered
    }

    fn segment(&mut self, flags: u8, offset: u32, payload: &[u8]) -> bool {
        let mut header = self.back.tcp(flags, 0, 1);
        header[4..8].copy_from_slice(&FIRST_SEQUENCE.wrapping_add(offset).to_be_bytes());
        self.receive(&self.back.frame(TCP, &[&header, payload].concat()), payload)
    }

    fn fragment(&mut self, offset: usize, payload: &[u8], has_more: bool) {
        let frame = self.back.fragment_at(UDP, payload, offset as u16, has_more);
        // The first one has the UDP header, which is not the message's.
        assert!(self.receive(&frame, &payload[if offset == 0 { 8 } else { 0 }..]));
    }

    fn taught(&self) -> Taught {
        let addresses = self.node.memory.dns[&OPEN_POD]
            .iter()
            .filter(|it| it.0.kind == DnsKind::ADDRESS);
        let names = addresses.flat_map(|(key, value)| {
            let used = cast::<_, Learned>(*value)
                .0
                .into_iter()
                .filter(|it| it.0 != 0);
            used.map(|it| {
                (
                    (key.address.ip(), it.name().0),
                    it.until().since(self.node.memory.now) - 1,
                )
            })
        });
        names.collect()
    }
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes(), message].concat()
}

fn by_datagram(message: &[u8], ipv6: bool) -> Taught {
    let mut client = Client::new(ipv6, UDP);
    assert!(client.receive(&client.back.frame(UDP, &client.back.udp(message)), message));
    client.taught()
}

fn by_fragments(message: &[u8], ipv6: bool, size: usize) -> Taught {
    let mut client = Client::new(ipv6, UDP);
    let datagram = client.back.udp(message);
    for (index, part) in datagram.chunks(size).enumerate() {
        client.fragment(index * size, part, (index + 1) * size < datagram.len());
    }
    client.taught()
}

/// Segments come early, twice and overlapping.
fn by_stream(message: &[u8], ipv6: bool, choices: &mut Choices<'_>) -> Taught {
    let (mut client, stream, mut next) = (Client::new(ipv6, TCP), framed(message), 0);
    while next < stream.len() {
        let end = stream
            .len()
            .min(next + 1 + usize::from(choices.byte() % 40));
        match choices.byte() % 8 {
            1 if end < stream.len() => assert!(!client.segment(ACK, end as u32, &stream[end..])),
            2 => assert!(client.segment(SYN | ACK, u32::MAX, &[])),
            _ => {}
        }
        let start = next.saturating_sub(choices.pick(&[0, 0, 0, 1, 30]));
        assert!(client.segment(ACK, start as u32, &stream[start..end]));
        next = end;
    }
    client.taught()
}

/// None if the other parser refuses the message.
fn expected(message: &[u8]) -> Option<Taught> {
    let (packet, mut taught) = (Packet::parse(message).ok()?, Taught::new());
    // It reads an error code out of the OPT record too, and takes a class's top bit for a flag.
    let is_success = packet.has_flags(PacketFlag::RESPONSE)
        && packet.opcode() == OPCODE::StandardQuery
        && (packet.rcode() == RCODE::NoError || message[3] & 0xf == 0);
    let ([question], true) = (&packet.questions[..], is_success) else {
        return Some(taught);
    };
    let labels = Vec::from_iter(question.qname.as_bytes().map(<[u8]>::to_ascii_lowercase));
    let mut ids = BTreeSet::new();
    for start in 0..labels.len() {
        let suffix = labels[start..]
            .iter()
            .flat_map(|it| [&[it.len() as u8], &it[..]].concat());
        let suffix = Vec::from_iter(suffix);
        ids.extend(
            NAMES
                .iter()
                .filter(|it| it.0 == suffix)
                .map(|it| it.1[usize::from(start != 0)]),
        );
    }
    let is_wanted = |it: &&ResourceRecord<'_>| {
        (question.qclass, question.unicast_response) == (QCLASS::CLASS(CLASS::IN), false)
            && (it.class, it.cache_flush) == (CLASS::IN, false)
            && question.qtype == QTYPE::TYPE(it.rdata.type_code())
    };
    for record in packet.answers.iter().filter(is_wanted) {
        let ip = match &record.rdata {
            RData::A(it) => IpAddr::V4(it.address.into()),
            RData::AAAA(it) => Ipv6Addr::from(it.address).to_canonical(),
            _ => continue,
        };
        let ttl = if record.ttl > i32::MAX as u32 {
            0
        } else {
            record.ttl.min(MAX_TTL)
        };
        for &id in ids.iter().filter(|&&id| id != 0) {
            let known = taught.entry((ip, id)).or_default();
            *known = ttl.max(*known);
        }
    }
    Some(taught)
}

fn sound_answer(choices: &mut Choices<'_>) -> Vec<u8> {
    let longest = format!("{}c.a.io", "b.".repeat(123));
    let name = choices.pick(&["a.io", "X.b.A.iO", "b.a.io", "xa.io", "io", &longest]);
    let (mut packet, name) = (Packet::new_reply(1), Name::new_unchecked(name));
    let kind = choices.pick(&[TYPE::A, TYPE::AAAA, TYPE::A, TYPE::AAAA, TYPE::CNAME]);
    packet.questions.push(Question::new(
        name.clone(),
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    for _ in 0..choices.pick(&[1, 2, 3, 4, 7, 20]) {
        let (host, other) = (choices.byte(), Name::new_unchecked("cdn.a.io"));
        let data = match choices.byte() % 5 {
            0 | 1 => RData::A(Ipv4Addr::new(192, 0, 2, host).into()),
            2 | 3 => RData::AAAA(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()).into()),
            _ => RData::CNAME(CNAME(other.clone())),
        };
        let owner = choices.pick(&[&name, &other]).clone();
        let record = ResourceRecord::new(
            owner,
            CLASS::IN,
            choices.pick(&[30, 0, 1 << 30, 1 << 31]),
            data,
        );
        match choices.byte() % 8 {
            1 => packet.name_servers.push(record),
            2 => packet.additional_records.push(record),
            _ => packet.answers.push(record),
        }
    }
    packet.build_bytes_vec_compressed().expect("a message")
}

/// Panics if a check fails. Returns whether the answer taught anything.
pub fn check(input: &[u8]) -> bool {
    let choices = &mut Choices(input);
    let (ipv6, damage) = (choices.pick(&[false, true]), choices.byte() % 8);
    let mut message = match damage {
        7 => choices.0[..choices.0.len().min(1200)].to_vec(),
        _ => sound_answer(choices),
    };
    for _ in 3..damage % 7 {
        let at = usize::from(choices.byte()) % message.len();
        match choices.byte() % 8 {
            0 => message.truncate(at + 1),
            1 => message[at] = 0xc0,
            _ => message[at] = choices.byte(),
        }
    }
    let taught = by_datagram(&message, ipv6);
    // Ours is the stricter about pointers and lengths. The other is about what records hold.
    match expected(&message) {
        Some(expected) if damage <= 3 || !taught.is_empty() => {
            assert_eq!(taught, expected, "{message:02x?}")
        }
        expected => assert!(damage > 3 || expected.is_some()),
    }
    let size = 8 * usize::from(2 + choices.byte() % 12);
    if message.len() > size {
        assert_eq!(by_fragments(&message, ipv6, size), taught, "{message:02x?}");
    }
    assert_eq!(by_stream(&message, ipv6, choices), taught, "{message:02x?}");
    !taught.is_empty()
}

#[test]
fn any_answer_teaches_what_another_parser_reads_however_it_is_cut() {
    let mut random = fastrand::Rng::with_seed(1);
    let taught = (0..1000).filter(|_| {
        let mut input = [0; 300];
        random.fill(&mut input);
        check(&input)
    });
    assert!(taught.count() > 200);
}

#[cfg(test)]
const SOUND: &[u8] = b"\0\x01\x81\x80\0\x01\0\x02\0\0\0\0\x01a\x02io\0\0\x01\0\x01\
    \xc0\x0c\0\x01\0\x01\0\0\0\x1e\0\x04\xc0\0\x02\x01\xc0\x0c\0\x01\0\x01\0\0\0\x1e\0\x04\xc0\0\x02\x02";

#[test]
fn a_malformed_answer_teaches_nothing() {
    assert_eq!(by_datagram(SOUND, false).len(), 2);
    let second = SOUND.len() - 16;
    let mut damaged = Vec::from_iter((0..SOUND.len()).map(|length| SOUND[..length].to_vec()));
    for (at, bytes) in [
        (7, &[3][..]),
        (11, &[1]),
        (12, &[0xc0, 12]),
        (12, &[64]),
        (second, &[0xc0, second as u8]),
        (second, &[0xc0, 200]),
        (second, &[0xc0, 2]),
        (second, &[0x80]),
        (second + 11, &[3]),
    ] {
        damaged.push(SOUND.to_vec());
        damaged.last_mut().unwrap()[at..][..bytes.len()].copy_from_slice(bytes);
    }
    // A dot inside a label, and a name of 256 bytes.
    damaged.push([&SOUND[..12], b"\x04a.io", &SOUND[17..]].concat());
    damaged.push([&SOUND[..12], &b"\x01b".repeat(125), &SOUND[12..]].concat());
    for message in damaged {
        assert_eq!(
            by_datagram(&message, false),
            Taught::new(),
            "{message:02x?}"
        );
    }
}

#[test]
fn a_gap_that_stays_ends_the_learning_and_not_the_connection() {
    let (mut client, stream) = (Client::new(false, TCP), framed(SOUND));
    assert!(!client.segment(ACK, 100, &stream));
    client.node.memory.now.0 += 6;
    assert!(client.segment(ACK, 100, &stream) && client.segment(ACK, 0, &stream));
    assert_eq!(client.taught(), Taught::new());

    let mut client = Client::new(true, UDP);
    let datagram = client.back.udp(SOUND);
    for (start, end) in [(0, 24), (48, datagram.len()), (24, 48)] {
        client.fragment(start, &datagram[start..end], end < datagram.len());
    }
    assert_eq!(client.taught(), Taught::new());
}

#[test]
fn a_stream_is_never_joined_midway() {
    let stream = framed(SOUND);
    let text = [&[0; 10][..], &stream].concat();
    // The server has answered two SYNs, and the client completes the first.
    let mut client = Client::new(false, TCP);
    assert!(client.segment(SYN | ACK, 9, &[]) && client.segment(ACK, 0, &text));
    assert_eq!(client.taught(), Taught::new());

    // A new flow has the same ports, and sees no SYN-ACK.
    for (is_new_flow, addresses) in [(false, 2), (true, 0)] {
        let mut client = Client::new(false, TCP);
        let ends = client.back.reversed();
        if is_new_flow {
            client
                .node
                .run(FROM_OPEN_POD, &ends.frame(TCP, &ends.tcp(SYN, 77, 0)));
        }
        assert!(client.segment(ACK, 0, &stream));
        assert_eq!(client.taught().len(), addresses);
    }
}

#[test]
fn an_answer_leaves_only_its_addresses_and_evicts_none_of_its_own_names() {
    let mut client = Client::new(false, UDP);
    let full = Learned([9; 8].map(|id| LearnedName::new(NameId(id), Tick(9000))));
    let key = DnsKey::of(IpAddr::from([192, 0, 2, 1]).into());
    client
        .node
        .memory
        .dns
        .get_mut(&OPEN_POD)
        .unwrap()
        .insert(key, cast(full));
    let datagram = client
        .back
        .udp(&[&SOUND[..12], b"\x01x\x01b", &SOUND[12..]].concat());
    for (index, part) in datagram.chunks(16).enumerate() {
        client.fragment(16 * index, part, 16 * (index + 1) < datagram.len());
    }
    assert_eq!(client.taught().keys().filter(|it| it.1 != 9).count(), 4);
    assert_eq!(client.node.memory.dns[&OPEN_POD].len(), 2);
}
