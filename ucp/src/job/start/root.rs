//! Rank 0's side of start-up: takes one connection from each other rank, and hands all addresses
//! to all. A stranger or a wrong rank is turned away without harm to the job.

use super::frame::{Connection, Frame, Secret, Token};
use super::{Meeting, time_left};
use crate::{Address, Error, ErrorKind, Result};
use socket2::{Domain, Socket, Type};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use ucs::error;
use ucs::event::{EventSet, Interest, failed, wait_readable};

const LISTENER: u64 = 0;
/// How many connections may wait unproven before the oldest is dropped. A rank dials again.
const MAX_UNPROVEN: usize = 128;
/// How often started processes are looked after.
const LOOK: Duration = Duration::from_millis(100);
/// How long a rank may refuse to read the addresses.
const WRITE_TIMEOUT: Duration = Duration::from_secs(20);

/// Is called now and then during the wait, and can end it.
type Look<'a> = Option<&'a mut dyn FnMut() -> Result<()>>;

enum Stage {
    Challenged(Token),
    Proven,
    Joined(usize),
}

pub(super) struct Root {
    listener: TcpListener,
    pub port: u16,
    secret: Secret,
    events: EventSet,
    connections: BTreeMap<u64, (Connection, Stage)>,
    /// The connections that have not proved the secret, the oldest first.
    accept_queue: BTreeSet<u64>,
    /// By rank, from rank 0.
    joined: BTreeMap<usize, Address>,
    size: usize,
    /// Why the last caller was turned away, which may explain why a rank is missing.
    refusal: Option<Error>,
    given_up: bool,
}

fn listen(ip: IpAddr, port: u16) -> io::Result<TcpListener> {
    let address = SocketAddr::new(ip, port);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if ip == Ipv6Addr::UNSPECIFIED {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// Ranks as people write them: `rank 3`, or `ranks 1, 4-7`.
fn name_ranks(ranks: &[usize]) -> String {
    const MAX_RUNS: usize = 100;
    let name = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let mut runs: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).map(name).collect();
    if runs.len() > MAX_RUNS {
        runs.truncate(MAX_RUNS);
        runs.push(format!("... ({} in all)", ranks.len()));
    }
    let plural = if ranks.len() == 1 { "" } else { "s" };
    format!("rank{plural} {}", runs.join(", "))
}

impl Root {
    /// Listens on the first of the meeting's ports that is free.
    pub fn open(meeting: &Meeting, secret: Secret, own: &Address) -> Result<Self> {
        let on = |port| match meeting.loopback() {
            Some(ip) => listen(ip, port),
            None => listen(Ipv6Addr::UNSPECIFIED.into(), port)
                .or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into(), port)),
        };
        let mut opened = Err(io::ErrorKind::InvalidInput.into());
        for &port in &meeting.ports {
            opened = opened.or_else(|_| on(port));
        }
        let ports: Vec<_> = meeting.ports.iter().map(u16::to_string).collect();
        let action = format!("await the other ranks on port {}", ports.join(" or "));
        let (listener, events) = (opened.map_err(failed(&action))?, EventSet::new()?);
        events.add(listener.as_fd(), Interest::Read, LISTENER)?;
        Ok(Self {
            port: match meeting.port {
                0 => listener.local_addr().map_err(failed(&action))?.port(),
                given => given,
            },
            listener,
            secret,
            events,
            connections: BTreeMap::new(),
            accept_queue: BTreeSet::new(),
            joined: [(0, own.clone())].into(),
            size: meeting.size,
            refusal: None,
            given_up: false,
        })
    }

    /// Every rank's address.
    pub fn admit(mut self, deadline: Instant, look: Look<'_>) -> Result<Vec<Address>> {
        if let Err(cause) = self.wait(deadline, look) {
            for (connection, _) in self.connections.values() {
                // One that misses this finds the connection closed.
                drop(connection.send(Frame::Refuse(cause.clone())));
            }
            return Err(cause);
        }
        // Closed first, so that no rank's next job finds this one listening.
        drop(self.listener);
        let mut table = Vec::new();
        for address in self.joined.values() {
            table.extend(Frame::Member(address.clone()).encode()?);
        }
        for (Connection { mut stream, .. }, stage) in self.connections.into_values() {
            if let Stage::Joined(rank) = stage {
                stream
                    .set_nonblocking(false)
                    .and_then(|()| stream.set_write_timeout(Some(WRITE_TIMEOUT)))
                    .and_then(|()| stream.write_all(&table))
                    .map_err(failed(&format!("send the addresses to rank {rank}")))?;
            }
        }
        Ok(self.joined.into_values().collect())
    }

    fn wait(&mut self, deadline: Instant, mut look: Look<'_>) -> Result<()> {
        while self.joined.len() < self.size {
            let left = time_left(deadline).filter(|_| !self.given_up);
            let mut left = left.ok_or_else(|| self.time_out())?;
            if let Some(look) = &mut look {
                look()?;
                left = left.min(LOOK);
            }
            wait_readable(self.events.as_fd(), Some(left));
            for id in self.events.ready() {
                match id {
                    LISTENER => self.accept()?,
                    _ => self.serve(id),
                }
            }
        }
        Ok(())
    }

    fn time_out(&self) -> Error {
        let missing = (1..self.size).filter(|rank| !self.joined.contains_key(rank));
        let missing = name_ranks(&missing.collect::<Vec<_>>());
        let hint = match (&self.refusal, self.listener.local_addr()) {
            (Some(why), _) => format!("; a caller was turned away: {why}"),
            (_, Ok(own)) if own.ip().is_loopback() => format!("; rank 0 listens on {own} only"),
            _ => String::new(),
        };
        error!(
            TimedOut,
            "start-up timed out without {missing} of {}{hint}", self.size
        )
    }

    fn accept(&mut self) -> Result<()> {
        let connection = match self.listener.accept().map_err(failed("accept a rank")) {
            Ok((stream, _)) => Connection::new(stream),
            Err(cause) if cause.kind() == ErrorKind::Exhausted => return Err(cause),
            // Any other failure is that of one connection.
            Err(_) => return Ok(()),
        };
        let nonce = ucs::random::bytes()?;
        let banner = Frame::Banner(self.port, nonce);
        if connection.stream.set_nonblocking(true).is_err() || connection.send(banner).is_err() {
            return Ok(());
        }
        let id = self.connections.keys().next_back().unwrap_or(&LISTENER) + 1;
        let (fd, stage) = (connection.stream.as_fd(), Stage::Challenged(nonce));
        self.events.add(fd, Interest::Read, id)?;
        self.connections.insert(id, (connection, stage));
        self.accept_queue.insert(id);
        if self.accept_queue.len() > MAX_UNPROVEN
            && let Some(oldest) = self.accept_queue.pop_first()
            && let Some((oldest, _)) = self.connections.remove(&oldest)
        {
            self.events.remove(oldest.stream.as_fd());
        }
        Ok(())
    }

    fn serve(&mut self, id: u64) {
        let Some((mut connection, mut stage)) = self.connections.remove(&id) else {
            return;
        };
        let result = self.read(&mut connection, &mut stage);
        if result.is_err() || !matches!(stage, Stage::Challenged(_)) {
            self.accept_queue.remove(&id);
        }
        let Err(cause) = result else {
            self.connections.insert(id, (connection, stage));
            return;
        };
        self.events.remove(connection.stream.as_fd());
        if let Stage::Joined(rank) = stage {
            // It is missing again, and may be started anew.
            self.joined.remove(&rank);
        }
        if let ErrorKind::PermissionDenied | ErrorKind::InvalidInput = cause.kind() {
            ucs::log!(WARN, "a caller was turned away from the job: {cause}");
            drop(connection.send(Frame::Refuse(cause.clone())));
            self.refusal = Some(cause);
        }
    }

    fn read(&mut self, connection: &mut Connection, stage: &mut Stage) -> Result<()> {
        connection.inbox.fill(&connection.stream)?;
        while let Some(frame) = connection.inbox.take()? {
            match (&*stage, frame) {
                (&Stage::Challenged(ours), Frame::Hello(nonce, proof)) => {
                    if proof != self.secret.proof(false, ours, nonce) {
                        return Err(error!(
                            PermissionDenied,
                            "its secret is not that of rank 0; give all ranks the same RUCX_JOB_SECRET"
                        ));
                    }
                    let proof = self.secret.proof(true, ours, nonce);
                    connection.send(Frame::Accept(proof))?;
                    *stage = Stage::Proven;
                }
                (Stage::Proven, Frame::Join(rank, size, address)) => {
                    self.join(rank as usize, size as usize, address)?;
                    *stage = Stage::Joined(rank as usize);
                }
                (Stage::Joined(_), Frame::GiveUp) => self.given_up = true,
                _ => return Err(error!(Malformed, "a start-up frame came out of turn")),
            }
        }
        Ok(())
    }

    fn join(&mut self, rank: usize, size: usize, address: Address) -> Result<()> {
        if size != self.size || rank >= size {
            return Err(error!(
                InvalidInput,
                "rank {rank} expects a job of {size} ranks, but rank 0 one of {}", self.size
            ));
        }
        if self.joined.contains_key(&rank) {
            return Err(error!(InvalidInput, "two processes claim rank {rank}"));
        }
        self.joined.insert(rank, address);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::name_ranks;

    #[test]
    fn missing_ranks_are_named_in_runs_of_bounded_length() {
        assert_eq!(name_ranks(&[3]), "rank 3");
        assert_eq!(name_ranks(&[1, 4, 5, 6, 9]), "ranks 1, 4-6, 9");
        let many = name_ranks(&(0..100_000).step_by(2).collect::<Vec<_>>());
        assert!(many.ends_with("198, ... (50000 in all)"), "{many}");
    }
}
