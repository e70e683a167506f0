//! A mock API server with many agents' pods, which answers `exec` for them.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::{fs, thread};

use serde_json::{Value, json};
use socket2::SockRef;
use tempfile::NamedTempFile;
use tungstenite::handshake::derive_accept_key;
use tungstenite::protocol::{Role, WebSocket};

use crate::{Family, Namespace, programs};

/// What the node of that number prints for a subcommand. With none, it never answers.
type Answers = dyn Fn(usize, &str) -> Option<String> + Send + Sync;

pub struct SimulatedAgents {
    namespace: Namespace,
    listener: TcpListener,
    kubeconfig: NamedTempFile,
}

impl SimulatedAgents {
    /// The nodes are `node0`, `node1` and so on.
    pub fn start(nodes: usize, answers: Arc<Answers>) -> io::Result<Self> {
        let namespace = Namespace::create();
        namespace.configure("link set lo up");
        let listener =
            namespace.enter(|| TcpListener::bind(SocketAddr::new(Family::V4.loopback(), 0)))?;
        SockRef::from(&listener).listen(1024)?;
        let config = json!({
            "clusters": [{"name": "api", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
            "contexts": [{"name": "api", "context": {"cluster": "api"}}],
            "current-context": "api",
        });
        let kubeconfig = NamedTempFile::new()?;
        fs::write(&kubeconfig, config.to_string())?;
        let accepting = listener.try_clone()?;
        thread::spawn(move || {
            for stream in accepting.incoming().map_while(Result::ok) {
                let answers = answers.clone();
                thread::spawn(move || serve(&stream, nodes, &*answers));
            }
        });
        Ok(Self {
            namespace,
            listener,
            kubeconfig,
        })
    }

    /// `kubectl fairlead` with these words.
    pub fn plugin(&self, words: &str) -> Command {
        let mut command = self
            .namespace
            .command(programs::product("kubectl-fairlead"));
        command
            .env_clear()
            .env("KUBECONFIG", self.kubeconfig.path())
            .args(words.split(' '));
        command
    }
}

impl Drop for SimulatedAgents {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn pod(node: usize) -> Value {
    json!({
        "metadata": {"name": format!("fairlead-{node}"), "namespace": "kube-system"},
        "spec": {"nodeName": format!("node{node}"), "containers": []},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

fn serve(mut stream: &TcpStream, nodes: usize, answers: &Answers) -> anyhow::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let target = head
        .first()
        .and_then(|line| line.split(' ').nth(1))
        .unwrap_or_default();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let parameters = |name| {
        query
            .split('&')
            .filter_map(move |pair| pair.strip_prefix(name))
    };
    let Some(key) = head
        .iter()
        .find_map(|line| line.strip_prefix("sec-websocket-key: "))
    else {
        let number = |name| {
            parameters(name)
                .find_map(|text| text.parse().ok())
                .unwrap_or(0)
        };
        let page = number("continue=")..nodes.min(number("continue=") + number("limit="));
        let next = (page.end < nodes).then(|| page.end.to_string());
        let body = json!({"metadata": {"continue": next}, "items": Vec::from_iter(page.map(pod))});
        let body = body.to_string();
        return Ok(write!(
            stream,
            "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}"
        )?);
    };
    let head = format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Protocol: v5.channel.k8s.io\r\nSec-WebSocket-Accept: {}\r\n\r\n",
        derive_accept_key(key.as_bytes())
    );
    stream.write_all(head.as_bytes())?;
    let mut socket = WebSocket::from_raw_socket(stream, Role::Server, None);
    let node = path
        .trim_end_matches("/exec")
        .rsplit('-')
        .next()
        .unwrap_or_default()
        .parse()?;
    if let Some(output) = answers(node, parameters("command=").nth(1).unwrap_or_default()) {
        const STDOUT: u8 = 1;
        const STATUS: u8 = 3;
        for (channel, text) in [(STDOUT, &*output), (STATUS, r#"{"status":"Success"}"#)] {
            socket.send([&[channel], text.as_bytes()].concat().into())?;
        }
    }
    // Until the client goes.
    loop {
        socket.read()?;
    }
}
