//! A client of PMI-1, whose requests and replies are lines of `name=value` words. Each rank puts
//! its address in the launcher's store, and after a barrier gets those of the others.

use super::{GETTING, check_place, dial::resolve, launcher::expected, readable_by, time_left};
use crate::{Address, Error, Result};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{FromRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;
use ucs::{error, event::failed};

const MAX_LINE: usize = 8 << 10;
/// The longest value that is stored. With its key it fits the 1024-byte lines of every launcher.
const MAX_VALUE: usize = 512;
const MAX_ADDRESS: usize = 64 << 10;
/// Ends the last piece of an address.
const END: char = '.';

/// Where the launcher is.
#[derive(Clone, Debug)]
pub(super) enum Server {
    Inherited { fd: RawFd, rank: usize, size: usize },
    Listening { address: String, id: usize },
}

struct Reply(String);

impl Reply {
    /// Checks that `line` is the reply `command`, and reports success.
    fn parse(line: &[u8], command: &str) -> Result<Self> {
        let reply = Self(String::from_utf8_lossy(line).trim().into());
        if reply.field("cmd").ok() != Some(command) {
            return Err(reply.fault(format!(" instead of {command}")));
        }
        if reply.field("rc").is_ok_and(|code| code != "0") {
            return Err(error!(Io, "PMI reports a failure: {:?}", reply.0));
        }
        Ok(reply)
    }

    fn field(&self, name: &str) -> Result<&str> {
        let mut words = self.0.split_ascii_whitespace();
        let value = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        value.ok_or_else(|| self.fault(format!(", which lacks {name}")))
    }

    fn number(&self, name: &str) -> Result<usize> {
        let number = self.field(name)?.parse();
        number.map_err(|_| self.fault(format!(", whose {name} is no number")))
    }

    fn fault(&self, what: String) -> Error {
        error!(Malformed, "PMI sent {:?}{what}", self.0)
    }
}

fn from_hex(text: &str) -> Result<Address> {
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    let bytes: Option<Vec<_>> = text.as_bytes().chunks(2).map(byte).collect();
    Address::from_bytes(&bytes.ok_or_else(|| error!(Malformed, "PMI holds a damaged address"))?)
}

struct Client {
    /// An inherited one may be a Unix socket, which is read and written alike, with no `SIGPIPE`.
    socket: TcpStream,
    unread: Vec<u8>,
    deadline: Instant,
}

impl Client {
    fn read(&mut self, command: &str) -> Result<Reply> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Reply::parse(self.unread.drain(..=end).as_slice(), command);
            }
            if self.unread.len() > MAX_LINE {
                return Err(error!(
                    Malformed,
                    "PMI sent a line of over {MAX_LINE} bytes"
                ));
            }
            if !readable_by(&self.socket, self.deadline) {
                let why = match command {
                    "barrier_out" => "some ranks have not joined, and PMI does not say which",
                    _ => &format!("PMI has not sent {command}"),
                };
                return Err(error!(TimedOut, "start-up timed out: {why}"));
            }
            let mut piece = [0; 1024];
            match self.socket.read(&mut piece) {
                Ok(0) => return Err(error!(PeerFailed, "the launcher has closed PMI")),
                Ok(len) => self.unread.extend(&piece[..len]),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(Error::os("read from PMI", cause)),
            }
        }
    }

    fn ask(&mut self, request: &str, reply: &str) -> Result<Reply> {
        let sent = self.socket.write_all(format!("cmd={request}\n").as_bytes());
        sent.map_err(|cause| Error::os("write to PMI", cause))?;
        self.read(reply)
    }

    fn get(&mut self, store: &str, rank: usize) -> Result<Address> {
        let (mut text, mut piece) = (String::new(), 0);
        while text.len() < 2 * MAX_ADDRESS && piece < MAX_ADDRESS && !text.ends_with(END) {
            let request = format!("get kvsname={store} key=rucx-{rank}-{piece}");
            text += self.ask(&request, "get_result")?.field("value")?;
            piece += 1;
        }
        from_hex(text.trim_end_matches(END))
    }
}

/// A socket to the launcher.
fn connect(server: &Server, deadline: Instant) -> Result<TcpStream> {
    match server {
        &Server::Inherited { fd, .. } => {
            // SAFETY: the call takes no pointer. The launcher's own descriptor stays as it is.
            let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
            if copy < 0 {
                return Err(Error::last_os(format_args!("use PMI_FD={fd}")));
            }
            // SAFETY: the copy is new, and so ours.
            Ok(unsafe { TcpStream::from_raw_fd(copy) })
        }
        Server::Listening { address, .. } => {
            let parts = address.rsplit_once(':');
            let parts = parts.and_then(|(host, port)| Some((host, port.parse().ok()?)));
            let (host, port) = parts.ok_or_else(|| expected("PMI_PORT", address, "HOST:PORT"))?;
            let mut stream = Err(io::ErrorKind::TimedOut.into());
            for ip in resolve(host)? {
                if let (Err(_), Some(left)) = (&stream, time_left(deadline)) {
                    stream = TcpStream::connect_timeout(&SocketAddr::new(ip, port), left);
                }
            }
            stream.map_err(failed(&format!("reach PMI at {address}")))
        }
    }
}

/// This process's rank, and every rank's address.
pub(super) fn exchange(
    server: &Server,
    own: &Address,
    deadline: Instant,
) -> Result<(usize, Vec<Address>)> {
    static USED: AtomicBool = AtomicBool::new(false);
    if USED.swap(true, Relaxed) {
        return Err(error!(
            Unsupported,
            "a process can join through PMI only once"
        ));
    }
    let mut pmi = Client {
        socket: connect(server, deadline)?,
        unread: Vec::new(),
        deadline,
    };
    let (size, rank) = match *server {
        Server::Inherited { rank, size, .. } => (size, rank),
        Server::Listening { id, .. } => {
            pmi.ask(&format!("initack pmiid={id}"), "initack")?;
            let size = pmi.read("set")?.number("size")?;
            let rank = pmi.read("set")?.number("rank")?;
            pmi.read("set")?.field("debug")?;
            (size, rank)
        }
    };
    check_place(rank, size)?;
    pmi.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
    // The launcher's limit counts a terminating zero.
    let limit = pmi.ask("get_maxes", "maxes")?.number("vallen_max")?;
    let limit = limit.saturating_sub(1).clamp(1, MAX_VALUE);
    let store = pmi.ask("get_my_kvsname", "my_kvsname")?;
    let store = store.field("kvsname")?;

    let digits = own.as_bytes().iter().map(|byte| format!("{byte:02x}"));
    let text: String = digits.chain([END.into()]).collect();
    for (piece, value) in text.as_bytes().chunks(limit).enumerate() {
        let value = String::from_utf8_lossy(value);
        let request = format!("put kvsname={store} key=rucx-{rank}-{piece} value={value}");
        pmi.ask(&request, "put_result")?;
    }
    pmi.ask("barrier_in", "barrier_out")?;
    pmi.deadline = deadline.max(Instant::now() + GETTING);
    let addresses = (0..size).map(|rank| pmi.get(store, rank));
    let addresses = addresses.collect::<Result<_>>()?;
    pmi.ask("finalize", "finalize_ack")?;
    Ok((rank, addresses))
}

/// Reads each line of `bytes` as a reply of PMI, with every field that is ever looked at.
#[cfg(fuzzing)]
pub fn fuzz_pmi(bytes: &[u8]) {
    for line in bytes.split(|&byte| byte == b'\n') {
        for command in ["get_result", "maxes", "set"] {
            if let Ok(reply) = Reply::parse(line, command) {
                drop(["vallen_max", "size", "rank"].map(|name| reply.number(name)));
                drop(reply.field("value").and_then(from_hex));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_must_be_the_expected_one_and_a_success() {
        let parse = |line: &str| Reply::parse(line.as_bytes(), "get_result");
        let reply = parse("cmd=get_result  rc=0 values=no value=a=b\r\n").unwrap();
        assert_eq!(reply.field("value").unwrap(), "a=b");
        assert!(reply.field("size").is_err() && reply.number("value").is_err());
        for line in ["", "cmd=abort", "cmd=get_result rc=-1 msg=key_not_found"] {
            let cause = parse(line).err().unwrap().to_string();
            assert!(cause.contains(&format!("{line:?}")), "{cause}");
        }
    }
}
