//! What `kubectl fairlead connectivity` runs in its pods: an echo server, and a client for it.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;

const TIMEOUT: Duration = Duration::from_secs(3);
/// Enough for TCP to send segments of full size.
const BULK_BYTES: usize = 32 << 10;

#[derive(Debug, Subcommand)]
pub enum Probe {
    /// Echo TCP and UDP until stopped
    Serve { port: u16 },
    /// Only open a TCP connection
    Connect { to: SocketAddr },
    /// Exchange a few bytes by TCP
    Tcp { to: SocketAddr },
    /// Exchange a few bytes by UDP
    Udp { to: SocketAddr },
    /// Exchange packets as large as eth0's MTU, by both
    FullSize { to: SocketAddr },
    /// Print a name's addresses
    Resolve { name: String },
}

impl Probe {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Serve { port } => serve(port),
            Self::Connect { to } => connect(to).map(drop),
            Self::Tcp { to } => by_tcp(to, 16),
            Self::Udp { to } => by_udp(to, 16),
            Self::FullSize { to } => {
                let mtu: usize = fs::read_to_string("/sys/class/net/eth0/mtu")?
                    .trim()
                    .parse()?;
                let headers = if to.is_ipv4() { 28 } else { 48 };
                (by_udp(to, mtu.saturating_sub(headers)).and_then(|()| by_tcp(to, BULK_BYTES)))
                    .with_context(|| format!("with packets of {mtu} bytes"))
            }
            Self::Resolve { name } => {
                let mut found = (&*name, 0).to_socket_addrs()?;
                Ok(found.try_for_each(|it| writeln!(io::stdout(), "{}", it.ip()))?)
            }
        }
    }
}

fn serve(port: u16) -> Result<()> {
    // The first takes both families. A kernel without IPv6 has only the second.
    let any = [
        (Ipv6Addr::UNSPECIFIED, port).into(),
        SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)),
    ];
    let (datagrams, streams) = (UdpSocket::bind(&any[..])?, TcpListener::bind(&any[..])?);
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok((length, from)) = datagrams.recv_from(&mut buffer) {
            let _ = datagrams.send_to(&buffer[..length], from);
        }
    });
    for stream in streams.incoming().flatten() {
        stream.set_read_timeout(Some(TIMEOUT))?;
        thread::spawn(move || io::copy(&mut &stream, &mut &stream));
    }
    Ok(())
}

fn connect(to: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&to, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

fn pattern(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|at| (at % 251) as u8).collect()
}

fn by_tcp(to: SocketAddr, bytes: usize) -> Result<()> {
    let (mut stream, sent, mut received) = (connect(to)?, pattern(bytes), vec![0; bytes]);
    stream.write_all(&sent)?;
    stream
        .read_exact(&mut received)
        .context("connected, but no answer came")?;
    ensure!(received == sent, "the bytes changed on their way");
    Ok(())
}

fn by_udp(to: SocketAddr, bytes: usize) -> Result<()> {
    let socket = UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.connect(to)?;
    let (sent, mut received) = (pattern(bytes), vec![0; bytes + 1]);
    socket.send(&sent)?;
    let length = socket.recv(&mut received).context("no UDP answer came")?;
    ensure!(received[..length] == sent, "the bytes changed on their way");
    Ok(())
}
