//! The other ranks' side of start-up: dials rank 0 until it is there, and waits for the addresses.

use super::frame::{Connection, Frame, Secret};
use super::{Meeting, time_left};
use crate::{Address, ErrorKind, Result, job::peers::within};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};
use ucs::error;

/// How long a port has to accept, and then to show rank 0's banner, before the next is tried.
const PORT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long rank 0 has to say who is missing, once this rank's deadline has passed.
const LAST_WORD: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The addresses to dial for `host`: loopback, if it is this one.
pub(super) fn resolve(host: &str) -> Result<Vec<IpAddr>> {
    let found = (host, 0).to_socket_addrs();
    let found = found.map_err(|cause| error!(Unreachable, "cannot resolve {host}: {cause}"))?;
    let found: Vec<_> = found.map(|address| address.ip()).collect();
    let own = if_addrs::get_if_addrs().unwrap_or_default();
    let is_own = |ip: &IpAddr| {
        ip.is_loopback() || ip.is_unspecified() || own.iter().any(|it| it.ip() == *ip)
    };
    Ok(match found.iter().any(is_own) {
        true => vec![Ipv4Addr::LOCALHOST.into()],
        false => found,
    })
}

/// A connection to rank 0, on which both sides have proved the secret.
fn connect(to: SocketAddr, port: u16, secret: Secret, deadline: Instant) -> Result<Connection> {
    let stream = TcpStream::connect_timeout(&to, PORT_TIMEOUT);
    let mut root = Connection::new(stream.map_err(|cause| error!(Unreachable, "{cause}"))?);
    // With no listener, a dial of loopback can connect to itself, and would then hold the port.
    if root.stream.local_addr().ok() == Some(to) {
        return Err(error!(Unreachable, "nobody listens there"));
    }
    let theirs = match root.next(Instant::now() + PORT_TIMEOUT)? {
        Some(Frame::Banner(job, nonce)) if job == port => nonce,
        _ => return Err(error!(Unreachable, "something else listens there")),
    };
    let nonce = ucs::random::bytes()?;
    let proof = secret.proof(false, theirs, nonce);
    root.send(Frame::Hello(nonce, proof))?;
    match root.next(deadline + LAST_WORD)? {
        Some(Frame::Accept(proof)) if proof == secret.proof(true, theirs, nonce) => Ok(root),
        Some(Frame::Refuse(cause)) => Err(cause),
        Some(_) => Err(error!(
            PermissionDenied,
            "it does not have this job's secret"
        )),
        None => Err(error!(Unreachable, "it does not answer")),
    }
}

fn dial(meeting: &Meeting, secret: Secret, deadline: Instant) -> Result<Connection> {
    let (host, rank, size) = (&meeting.host, meeting.rank, meeting.size);
    let mut pause = FIRST_PAUSE;
    loop {
        let mut causes = Vec::new();
        // A name may appear only when its host does.
        let own = meeting.loopback().map(|ip| Ok(vec![ip]));
        let ips = own.unwrap_or_else(|| resolve(host));
        let ips = ips.inspect_err(|cause| causes.push(cause.to_string()));
        for ip in ips.unwrap_or_default() {
            for to in meeting.ports.iter().map(|&port| SocketAddr::new(ip, port)) {
                match connect(to, meeting.port, secret, deadline) {
                    Ok(root) => return Ok(root),
                    Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                        return Err(within(format!("rank {rank} cannot join at {to}"), &cause));
                    }
                    Err(cause) => causes.push(format!("{to}: {cause}")),
                }
            }
        }
        let Some(left) = time_left(deadline) else {
            return Err(error!(
                TimedOut,
                "start-up timed out without rank 0 of {size} on {host} ({})",
                causes.join("; ")
            ));
        };
        std::thread::sleep(pause.min(left));
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

/// Every rank's address.
pub(super) fn join(
    meeting: &Meeting,
    secret: Secret,
    own: &Address,
    mut deadline: Instant,
) -> Result<Vec<Address>> {
    let lost = |cause| within("lost rank 0 during start-up", &cause);
    let mut root = dial(meeting, secret, deadline)?;
    let claim = Frame::Join(meeting.rank as u32, meeting.size as u32, own.clone());
    root.send(claim).map_err(lost)?;
    let (mut addresses, mut given_up) = (Vec::new(), false);
    while addresses.len() < meeting.size {
        match root.next(deadline).map_err(lost)? {
            Some(Frame::Member(address)) => {
                addresses.push(address);
                deadline = deadline.max(Instant::now() + LAST_WORD);
            }
            Some(Frame::Refuse(cause)) => return Err(cause),
            Some(_) => return Err(lost(error!(Malformed, "a frame came out of turn"))),
            None if given_up => return Err(lost(error!(TimedOut, "it does not answer"))),
            None => {
                // Only rank 0 knows who is missing. It may have said so and hung up already.
                drop(root.send(Frame::GiveUp));
                (given_up, deadline) = (true, Instant::now() + LAST_WORD);
            }
        }
    }
    Ok(addresses)
}
