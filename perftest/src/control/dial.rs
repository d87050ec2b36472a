//! How client and server find each other: over TCP, or as parent and child under `--local`.

use super::message::{GREETING, check_greeting};
use crate::input::{Command, LOCAL_SERVER};
use crate::report::note;
use socket2::{Socket, TcpKeepalive};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::{Duration, Instant};
use ucs::{Error, Result, error};

/// How long the other side has to accept, and to greet.
const TIMEOUT: Duration = Duration::from_secs(10);
/// People start the server and the client in one line, and the server needs a moment.
const STARTUP: Duration = Duration::from_secs(2);

/// Waits for a client. Other callers are turned away.
pub fn accept(command: &Command) -> Result<Socket> {
    let any = match command.ipv6 {
        true => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        false => IpAddr::from(Ipv4Addr::UNSPECIFIED),
    };
    let (ip, port) = (command.bind.unwrap_or(any), command.port);
    let failed = |cause| Error::os(format_args!("listen on {ip}, port {port} (see -p)"), cause);
    let listener = TcpListener::bind((ip, port)).map_err(failed)?;
    let port = listener.local_addr().map_err(failed)?.port();
    note(format_args!("waiting for a client on port {port}"));
    loop {
        let (stream, from) = listener.accept().map_err(failed)?;
        match greet(watched(stream)?) {
            Ok(socket) => return Ok(socket),
            Err(why) => note(format_args!("ignoring the caller at {from}: {why}")),
        }
    }
}

/// Reaches the server on `host`.
pub fn connect(host: &str, command: &Command) -> Result<Socket> {
    let port = command.port;
    let found = (host.trim_matches(['[', ']']), port).to_socket_addrs();
    let found = found.map_err(|why| error!(Unreachable, "cannot find the host {host:?}: {why}"))?;
    let addresses: Vec<_> = found.filter(|a| a.is_ipv6() || !command.ipv6).collect();
    let started = Instant::now();
    loop {
        let mut cause = io::Error::other("it has no IPv6 address");
        for address in &addresses {
            let unfit = |why| error!(Unreachable, "cannot use the server at {address}: {why}");
            match TcpStream::connect_timeout(address, TIMEOUT) {
                Ok(stream) => return greet(watched(stream)?).map_err(unfit),
                Err(failure) => cause = failure,
            }
        }
        if cause.kind() != io::ErrorKind::ConnectionRefused || started.elapsed() > STARTUP {
            return Err(error!(
                Unreachable,
                "cannot reach {host}, port {port}: {cause}; start rucx_perftest there first, or use --local"
            ));
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Starts a server on `cpus`. The two talk over a socket pair, which nobody else can reach.
pub fn spawn(cpus: &[usize]) -> Result<(Socket, Child)> {
    let failed = |cause| Error::os("start the server", cause);
    let (ours, theirs) = UnixStream::pair().map_err(failed)?;
    let cpus: Vec<_> = cpus.iter().map(usize::to_string).collect();
    let child = std::process::Command::new(std::env::current_exe().map_err(failed)?)
        .arg(format!("--{LOCAL_SERVER}"))
        .args((!cpus.is_empty()).then(|| format!("-c{}", cpus.join(","))))
        .stdin(OwnedFd::from(theirs))
        .spawn()
        .map_err(failed)?;
    let socket = greet(ours.into()).map_err(|why| error!(Io, "the server did not start: {why}"))?;
    Ok((socket, child))
}

/// The server's end of [`spawn`].
pub fn inherit() -> Result<Socket> {
    let input = io::stdin().as_fd().try_clone_to_owned();
    greet(input.map_err(|e| Error::os("reach the client", e))?.into())
}

/// Makes the kernel notice within half a minute that the other host has gone silent.
fn watched(stream: TcpStream) -> Result<Socket> {
    let socket = Socket::from(stream);
    let probes = TcpKeepalive::new()
        .with_time(TIMEOUT)
        .with_interval(TIMEOUT / 5);
    socket
        .set_tcp_nodelay(true)
        .and_then(|()| socket.set_tcp_keepalive(&probes))
        .and_then(|()| socket.set_tcp_user_timeout(Some(TIMEOUT * 3)))
        .map_err(|cause| Error::os("set up the control connection", cause))?;
    Ok(socket)
}

fn greet(mut socket: Socket) -> Result<Socket> {
    let mut theirs = [0; GREETING.len()];
    socket
        .set_read_timeout(Some(TIMEOUT))
        .and_then(|()| socket.write_all(&GREETING))
        .and_then(|()| socket.read_exact(&mut theirs))
        .and_then(|()| socket.set_read_timeout(None))
        .map_err(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock => error!(TimedOut, "it did not greet as rucx_perftest does"),
            io::ErrorKind::UnexpectedEof => error!(PeerFailed, "it hung up before its greeting"),
            _ => error!(PeerFailed, "it did not greet: {cause}"),
        })?;
    check_greeting(theirs).map(|()| socket)
}
