//! Servers that say who they are and whom they see, and then echo.
//!
//! The greeting is one line, `NAME SOURCE DESTINATION`. TCP sends it once; UDP puts it in front
//! of every echoed datagram.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use socket2::{Domain, Socket, Type};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::{self, Runtime};
use tokio::task::JoinSet;

use crate::{Namespace, eventually};

/// A socket stays in the namespace where it was opened, so one runtime serves every lab.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = runtime::Builder::new_multi_thread();
    builder
        .worker_threads(2)
        .enable_io()
        .build()
        .expect("starting the servers' runtime")
});

/// Listens on TCP and UDP. Dropping it closes its sockets and connections.
#[must_use = "a server stops when it is dropped"]
pub struct Server {
    shared: Arc<Shared>,
    tasks: JoinSet<io::Result<()>>,
}

struct Shared {
    name: String,
    datagrams: AtomicU64,
}

impl Shared {
    fn greeting(&self, source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
        format!("{} {source} {destination}\n", self.name).into_bytes()
    }
}

impl Server {
    #[track_caller]
    pub fn start(namespace: &Namespace, name: &str, addresses: &[SocketAddr]) -> Self {
        let shared = Arc::new(Shared {
            name: name.to_owned(),
            datagrams: AtomicU64::new(0),
        });
        let mut tasks = JoinSet::new();
        for &address in addresses {
            let open =
                || io::Result::Ok((bind(address, Type::STREAM)?, bind(address, Type::DGRAM)?));
            // A child that another test has just forked holds a closed socket until it execs.
            let (tcp, udp) = eventually(&format!("{name} to listen on {address}"), || {
                namespace.enter(open)
            });
            tasks.spawn_on(serve_tcp(tcp, Arc::clone(&shared)), RUNTIME.handle());
            tasks.spawn_on(serve_udp(udp, Arc::clone(&shared)), RUNTIME.handle());
        }
        Self { shared, tasks }
    }

    /// How many UDP datagrams have arrived.
    pub fn datagrams(&self) -> u64 {
        self.shared.datagrams.load(Ordering::Relaxed)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        RUNTIME.block_on(self.tasks.shutdown());
    }
}

fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(4096)?;
    }
    Ok(socket)
}

async fn serve_tcp(socket: Socket, shared: Arc<Shared>) -> io::Result<()> {
    let listener = TcpListener::from_std(socket.into())?;
    let mut connections = JoinSet::new();
    loop {
        let (stream, source) = listener.accept().await?;
        while connections.try_join_next().is_some() {}
        let greeting = shared.greeting(source, stream.local_addr()?);
        connections.spawn(greet_and_echo(stream, greeting));
    }
}

async fn greet_and_echo(mut stream: TcpStream, greeting: Vec<u8>) -> io::Result<u64> {
    stream.set_nodelay(true)?;
    stream.write_all(&greeting).await?;
    let (mut reader, mut writer) = stream.split();
    tokio::io::copy(&mut reader, &mut writer).await
}

async fn serve_udp(socket: Socket, shared: Arc<Shared>) -> io::Result<()> {
    let socket = UdpSocket::from_std(socket.into())?;
    let mut datagram = vec![0; 1 << 16];
    loop {
        let (length, source) = socket.recv_from(&mut datagram).await?;
        shared.datagrams.fetch_add(1, Ordering::Relaxed);
        let mut answer = shared.greeting(source, socket.local_addr()?);
        answer.extend_from_slice(&datagram[..length]);
        // A reply that cannot be sent is the client's to miss.
        let _ = socket.send_to(&answer, source).await;
    }
}
