use std::io::{BufRead, BufReader, Lines};
use std::net::UdpSocket;
use std::process::{Child, ChildStdout, Stdio};

use fairlead_abi::{Counter, DropReason};
use fairlead_api::{Client, Filter, Request, Response, socket_path};
use fairlead_lab::{Family, Outcome, POD_PORT, Protocol, deadline, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use super::Fixture;

/// More than the ring buffer and any queue behind it hold.
const FLOOD: u64 = 20_000;

struct Monitor(Child, Lines<BufReader<ChildStdout>>);

impl Monitor {
    /// It ends by itself at the deadline, so that a missing event fails the test.
    fn start(fixture: &Fixture, flags: &str) -> Self {
        let mut command = fixture.node().command("timeout");
        command
            .arg(deadline().as_secs().to_string())
            .arg(fairlead_lab::programs::product("fairlead"));
        command
            .arg("monitor")
            .args(flags.split(' '))
            .envs(fixture.node().environment());
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let greeting = BufReader::new(child.stderr.take().unwrap()).lines().next();
        assert!(greeting.unwrap().unwrap().starts_with("listening"));
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    #[track_caller]
    fn only_line(mut self) -> String {
        let line = self.1.next().expect("an event").unwrap();
        println!("{line}");
        assert!(self.1.next().is_none() && self.0.wait().unwrap().success());
        line
    }

    #[track_caller]
    fn only_event(self) -> Value {
        serde_json::from_str(&self.only_line()).unwrap()
    }
}

pub fn names_flows_and_drops(fixture: &Fixture) {
    for family in fixture.lab.families() {
        let [flow, refusal, denial, text] = [
            "-c 1 -o json --service shop/open",
            "-c 1 -o json --verdict reject -n shop",
            "-c 1 -o json --verdict drop --pod shop/web-1",
            "-c 1 --verdict drop --port 8080",
        ]
        .map(|flags| Monitor::start(fixture, flags));
        let closed = fixture.backends[1].address(family, POD_PORT);
        fixture
            .client
            .request(Protocol::Tcp, fixture.backends[0].address(family, POD_PORT));
        fixture.client.assert_outcome(
            Protocol::Tcp,
            fixture.empty.cluster_ip(family),
            &Outcome::Refused,
        );
        assert_eq!(fixture.client.probe(Protocol::Udp, closed), Outcome::Silent);
        fixture
            .client
            .request(Protocol::Tcp, fixture.open.cluster_ip(family));

        let flow = flow.only_event();
        assert_eq!(
            [
                &flow["verdict"],
                &flow["source"]["pod"],
                &flow["backend"]["pod"]
            ],
            ["forward", "shop/client", "shop/web-0"]
        );
        let refusal = refusal.only_event();
        assert_eq!(
            [&refusal["reason"], &refusal["service"]],
            ["no_endpoints", "shop/empty"]
        );
        let denial = denial.only_event();
        assert_eq!(denial["reason"], "ingress_policy");
        assert_eq!(
            denial["policy"][0]["policies"],
            json!(["NetworkPolicy shop/friends"])
        );
        assert!(
            text.only_line()
                .contains("-> pod/shop/web-1:8080  ingress_policy")
        );
    }

    let mut events = listen(fixture);
    fixture.client.enter(send_frame_that_is_not_ip);
    let is_it = |response| matches!(response, Response::Event(it) if it.connection.protocol == "ANY" && it.reason.as_deref() == Some("not_unicast"));
    assert!(events.any(is_it));
}

pub fn warns_of_unknown_names(fixture: &Fixture) {
    let words = ["monitor", "--pod", "shop/clint", "--service", "web"];
    let mut command = fixture.node().fairlead_command(&words);
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let (sender, received) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        sender.send(Vec::from_iter(lines.map_while(Result::ok).skip(1).take(2)))
    });
    let warnings = received.recv_timeout(deadline());
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(
        warnings.unwrap(),
        [
            "warning: this node knows no pod shop/clint: did you mean shop/client?",
            "warning: this node knows no Service default/web: did you mean shop/web?"
        ]
    );
}

pub fn shows_open_connections(fixture: &Fixture) {
    let (lab, client) = (&fixture.lab, &fixture.client);
    let apply = |mode: &str, subject: &str| {
        lab.apply_object(&json!({"apiVersion": "v1", "kind": "Namespace",
            "metadata": {"name": "shop", "labels": {"fairlead.io/policy-mode": mode}}}));
        lab.apply_object(
            &json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"namespace": "shop", "name": "closed"},
            "spec": {"podSelector": {"matchLabels": {"app": subject}}}}),
        );
        lab.wait_for_sync();
    };
    for family in lab.families() {
        let to = fixture.open.cluster_ip(family);
        let open = client.connect(Protocol::Udp, to);
        let only_it = format!("-o json --port {}", open.local_address().port());
        apply("audit", "web-0");
        open.exchange(1).unwrap();

        let mut audits = Monitor::start(fixture, &format!("--audited {only_it}"));
        open.exchange(1).unwrap();
        // The first request may still be in the ring, but only a new evaluation reports a reply.
        let has_reply = audits.1.any(|line| {
            let event: Value = serde_json::from_str(&line.unwrap()).unwrap();
            let ends = ["source", "backend"].map(|end| &event[end]["pod"]);
            assert_eq!(ends, ["shop/client", "shop/web-0"], "{event}");
            assert_eq!(event["service"], "shop/open");
            event["reply"] == true
        });
        assert!(has_reply);
        kill(Pid::from_raw(audits.0.id() as i32), Signal::SIGTERM).unwrap();
        audits.0.wait().unwrap();

        apply("Audit", "web-0");
        let flags = format!("-c 1 --verdict drop --service shop/open {only_it}");
        let drops = Monitor::start(fixture, &flags);
        open.set_timeout(std::time::Duration::from_millis(100));
        assert!(open.exchange(1).is_err());
        assert_eq!(drops.only_event()["reason"], "ingress_policy");
        apply("enforce", "nobody");
    }
    let warning = "Namespace shop: ignoring the fairlead.io/policy-mode";
    fixture.node().agent.wait_for_log(warning);
}

fn send_frame_that_is_not_ip() {
    use nix::sys::socket::{LinkAddr, MsgFlags, sendto};
    use std::os::fd::AsRawFd;
    let devices = nix::ifaddrs::getifaddrs()
        .unwrap()
        .filter(|it| it.interface_name == "eth0");
    let device: LinkAddr = devices
        .filter_map(|it| it.address?.as_link_addr().copied())
        .last()
        .unwrap();
    let socket = Socket::new(Domain::PACKET, Type::RAW, None).unwrap();
    let frame = [&[0xff; 6][..], &[2; 6], &[0x88, 0xb5], &[0; 46]].concat();
    sendto(socket.as_raw_fd(), &frame, &device, MsgFlags::empty()).unwrap();
}

/// It ends at the deadline.
fn listen(fixture: &Fixture) -> impl Iterator<Item = Response> + use<> {
    let request = Request::Monitor {
        filter: Filter::default(),
        verdicts: Vec::new(),
        audited: false,
    };
    let responses = Client::new(socket_path(&fixture.node().state_dir()))
        .stream(&request)
        .unwrap();
    let end = std::time::Instant::now() + deadline();
    let mut responses = responses
        .map(Result::unwrap)
        .take_while(move |_| std::time::Instant::now() < end);
    assert!(matches!(responses.next(), Some(Response::Listening)));
    responses
}

pub fn counts_what_it_loses(fixture: &Fixture) {
    let (node, closed) = (
        fixture.node(),
        fixture.backends[1].address(Family::V4, POD_PORT),
    );
    let flood = || {
        let before = node.drops(DropReason::IngressPolicy);
        let socket = fixture
            .client
            .enter(|| UdpSocket::bind("0.0.0.0:0"))
            .unwrap();
        (0..FLOOD).for_each(|_| drop(socket.send_to(b"?", closed)));
        node.drops(DropReason::IngressPolicy) - before
    };
    let stalled = listen(fixture);
    let dropped = flood();
    let late = fixture.lab.service("late").backends([&fixture.backends[0]]);
    fixture.lab.apply_service(&late);
    fixture
        .client
        .reach(Protocol::Tcp, late.cluster_ip(Family::V4));

    let (mut shown, mut lost) = (0, 0);
    let is_accounted_for = stalled.into_iter().any(|response| {
        match response {
            Response::Event(event) => {
                shown += u64::from(event.reason.as_deref() == Some("ingress_policy"))
            }
            Response::Lost { events } => lost += events,
            _ => {}
        }
        shown + lost >= dropped
    });
    assert!(
        is_accounted_for && shown > 0 && lost > 0,
        "{shown} + {lost} of {dropped}"
    );

    // With the lease held and nobody reading, the ring would overflow.
    wait_until("the programs to stop reporting", || {
        let lost = node.counter(Counter::EventsLost);
        flood() > 0 && node.counter(Counter::EventsLost) == lost
    });
}
