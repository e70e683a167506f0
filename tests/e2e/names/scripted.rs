//! With a resolver whose every byte the test chooses.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use fairlead_abi::Counter;
use fairlead_lab::{Family, Host, Lab, Pod, Service, deadline, dns};
use simple_dns::rdata::{NULL, RData};
use simple_dns::{CLASS, Name, ResourceRecord};
use socket2::{Domain, Socket, Type};

use super::{Fixture, assert_admitted, assert_denied};

const PORT: u16 = 5353;
const NAME: &str = "exact.a.test";

pub struct Scripted {
    service: Service,
    udp: [UdpSocket; 2],
    tcp: [TcpListener; 2],
}

impl Scripted {
    pub fn start(lab: &Lab, name: &str, pod: &Pod) -> Self {
        let service = lab.service(name).backends([pod]);
        dns::apply_resolver(lab, &service, PORT);
        let addresses = Family::BOTH.map(|family| pod.address(family, PORT));
        pod.enter(|| Self {
            service,
            udp: addresses.map(|it| UdpSocket::bind(it).unwrap()),
            tcp: addresses.map(|it| TcpListener::bind(it).unwrap()),
        })
    }

    pub fn address(&self, family: Family) -> SocketAddr {
        dns::resolver_address(&self.service, family)
    }

    fn udp(&self, family: Family) -> &UdpSocket {
        &self.udp[family.pick(0, 1)]
    }

    /// The client's socket, and its address as the server sees it.
    fn question(server: &UdpSocket, client: &Host, to: SocketAddr) -> (UdpSocket, SocketAddr) {
        let socket = client.enter(|| dns::socket(to));
        socket
            .send(&dns::bytes(&dns::question(NAME, Family::V4)))
            .unwrap();
        server.set_read_timeout(Some(deadline())).unwrap();
        (socket, server.recv_from(&mut [0; 512]).unwrap().1)
    }

    /// The answer must arrive unchanged.
    fn exchange(server: &UdpSocket, client: &Host, to: SocketAddr, answer: &[u8]) {
        let (socket, from) = Self::question(server, client, to);
        server.send_to(answer, from).unwrap();
        assert_eq!(dns::receive(&socket), answer);
    }

    /// Answers a question on the client's socket with these IPv4 addresses.
    pub fn rotate(&self, socket: &UdpSocket, ips: impl Iterator<Item = IpAddr>) {
        let (server, mut answer) = (self.udp(Family::V4), dns::question(NAME, Family::V4));
        socket.send(&dns::bytes(&answer)).unwrap();
        let from = server.recv_from(&mut [0; 512]).unwrap().1;
        answer
            .answers
            .extend(ips.map(|ip| dns::record(NAME, 600, ip)));
        server
            .send_to(&dns::bytes(&answer.into_reply()), from)
            .unwrap();
        dns::receive(socket);
    }

    pub fn teach(&self, client: &Host, name: &str, ttl: u32, ip: IpAddr) {
        let (family, answer) = (Family::of(ip), dns::bytes(&dns::answer(name, ttl, ip)));
        Self::exchange(self.udp(family), client, self.address(family), &answer);
    }
}

pub fn only_sound_and_trusted_answers_teach(fixture: &Fixture) {
    let Fixture {
        lab,
        client,
        near,
        far,
        scripted,
        ..
    } = fixture;
    let malformed = lab.node(0).counter(Counter::DnsMalformed);
    for family in Family::BOTH {
        let ip = |number: u16| dns::address(family, 2000 + number);
        let answer = |number| dns::bytes(&dns::answer(NAME, 600, ip(number)));
        let (server, to) = (scripted.udp(family), scripted.address(family));

        let unlisted = near
            .enter(|| UdpSocket::bind(near.address(family, 53)))
            .unwrap();
        Scripted::exchange(&unlisted, client, near.address(family, 53), &answer(1));

        let unasked = client
            .enter(|| UdpSocket::bind(client.address(family, 0)))
            .unwrap();
        server
            .send_to(&answer(2), unasked.local_addr().unwrap())
            .unwrap();
        assert_eq!(dns::receive(&unasked), answer(2));

        // Another pod answers first, in the name of the resolver's pod and of its Service.
        let (socket, from) = Scripted::question(server, client, to);
        for forged in [far.address(family, PORT), to] {
            let forger = near
                .enter(|| Socket::new(Domain::for_address(to), Type::DGRAM, None))
                .unwrap();
            match family {
                Family::V4 => forger.set_ip_transparent_v4(true).unwrap(),
                Family::V6 => forger.set_freebind_v6(true).unwrap(),
            }
            forger.bind(&forged.into()).unwrap();
            forger.send_to(&answer(3), &from.into()).unwrap();
        }
        let mut genuine = dns::answer(NAME, 600, ip(0));
        genuine
            .additional_records
            .push(dns::record(NAME, 600, ip(4)));
        server.send_to(&dns::bytes(&genuine), from).unwrap();
        assert_eq!(dns::receive(&socket), dns::bytes(&genuine));

        // It counts one more answer than it has.
        let mut short = answer(5);
        short[7] += 1;
        Scripted::exchange(server, client, to, &short);

        // Two datagrams in one GSO packet.
        let (socket, from) = Scripted::question(server, client, to);
        let size = nix::sys::socket::sockopt::UdpGsoSegment;
        nix::sys::socket::setsockopt(server, size, &(answer(6).len() as i32)).unwrap();
        server
            .send_to(&[answer(6), answer(7)].concat(), from)
            .unwrap();
        nix::sys::socket::setsockopt(server, size, &0).unwrap();
        assert_eq!(
            [dns::receive(&socket), dns::receive(&socket)],
            [answer(6), answer(7)]
        );

        assert_admitted(client, [0, 6, 7].map(ip));
        assert_denied(client, (1..=5).map(ip));
    }
    assert_eq!(lab.node(0).counter(Counter::DnsMalformed), malformed + 2);
}

pub fn a_stream_is_read_wherever_it_is_cut(
    Fixture {
        client, scripted, ..
    }: &Fixture,
) {
    let framed = |bytes: Vec<u8>| [&(bytes.len() as u16).to_be_bytes()[..], &bytes].concat();
    for family in Family::BOTH {
        let ip = |number: u16| dns::address(family, 2100 + number);
        let answer = |number| framed(dns::bytes(&dns::answer(NAME, 600, ip(number))));
        let mut asking = client
            .enter(|| TcpStream::connect(scripted.address(family)))
            .unwrap();
        asking.set_read_timeout(Some(deadline())).unwrap();
        let mut answering = scripted.tcp[family.pick(0, 1)].accept().unwrap().0;
        answering.set_nodelay(true).unwrap();
        let mut segment = |bytes: &[u8]| {
            let mut received = vec![0; bytes.len()];
            answering.write_all(bytes).unwrap();
            asking.read_exact(&mut received).unwrap();
            assert_eq!(received, bytes);
        };
        answer(0).chunks(1).for_each(&mut segment);
        segment(&[answer(1), answer(2)].concat());

        // A record's data holds an answer, and a segment starts just there.
        let (forged, mut outer) = (answer(9), dns::answer(NAME, 600, ip(3)));
        let text = RData::NULL(16, NULL::new(&forged).unwrap());
        outer.answers.push(ResourceRecord::new(
            Name::new_unchecked(NAME),
            CLASS::IN,
            600,
            text,
        ));
        let outer = framed(dns::bytes(&outer));
        let (before, rest) = outer.split_at(
            outer
                .windows(forged.len())
                .position(|it| it == forged)
                .unwrap(),
        );
        [before, rest].into_iter().for_each(&mut segment);

        assert_admitted(client, (0..=3).map(ip));
        assert_denied(client, [ip(9)]);
    }
}
