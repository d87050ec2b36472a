//! The socket between a rank and the referee. No call on it blocks but [`wait`].

use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Bytes to a rank, or from one.
    Bytes,
    /// Arrival at a barrier.
    Barrier,
    /// A request to send a rank the signal in the only byte.
    Signal,
    /// The answer to a barrier or a signal.
    Proceed,
    /// The rank's closure has returned.
    Finished,
}

const KINDS: [Kind; 5] = [
    Kind::Bytes,
    Kind::Barrier,
    Kind::Signal,
    Kind::Proceed,
    Kind::Finished,
];

/// The kind, the other rank and the length, as three words.
const HEAD: usize = 24;

#[derive(Debug)]
pub(super) struct Message {
    pub kind: Kind,
    pub rank: usize,
    pub bytes: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct Channel {
    stream: UnixStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    open: bool,
}

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        stream.set_nonblocking(true).expect("a socket");
        Self {
            stream,
            incoming: Vec::new(),
            outgoing: Vec::new(),
            open: true,
        }
    }

    pub fn is_open(&self) -> bool {
        self.open
    }

    pub fn queue(&mut self, kind: Kind, rank: usize, bytes: &[u8]) {
        for word in [kind as usize, rank, bytes.len()] {
            self.outgoing.extend(word.to_ne_bytes());
        }
        self.outgoing.extend_from_slice(bytes);
    }

    /// Writes what there is room for, and says whether nothing is left.
    pub fn flush(&mut self) -> bool {
        while !self.outgoing.is_empty() {
            match self.stream.write(&self.outgoing) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(cause) if is_transient(&cause) => return false,
                Err(_) => self.outgoing.clear(),
            }
        }
        true
    }

    pub fn receive(&mut self) -> Option<Message> {
        loop {
            if let Some(message) = self.parse() {
                return Some(message);
            }
            let mut chunk = [0; 4096];
            match self.stream.read(&mut chunk) {
                Ok(len @ 1..) => self.incoming.extend_from_slice(&chunk[..len]),
                Err(cause) if is_transient(&cause) => return None,
                _ => {
                    self.open = false;
                    return None;
                }
            }
        }
    }

    fn parse(&mut self) -> Option<Message> {
        let (words, _) = self.incoming.get(..HEAD)?.as_chunks();
        let [kind, rank, len] = [0, 1, 2].map(|index| usize::from_ne_bytes(words[index]));
        let bytes = self.incoming.get(HEAD..HEAD + len)?.to_vec();
        self.incoming.drain(..HEAD + len);
        let kind = KINDS[kind];
        Some(Message { kind, rank, bytes })
    }
}

fn is_transient(cause: &std::io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// Sleeps until one of the channels can go on, for at most `limit`.
pub(super) fn wait<'a>(channels: impl IntoIterator<Item = &'a Channel>, limit: Duration) {
    let entry = |channel: &Channel| libc::pollfd {
        fd: channel.stream.as_raw_fd(),
        events: libc::POLLIN | (libc::POLLOUT * i16::from(!channel.outgoing.is_empty())),
        revents: 0,
    };
    let open = channels.into_iter().filter(|channel| channel.open);
    let mut entries: Vec<_> = open.map(entry).collect();
    let (count, limit) = (entries.len() as _, limit.as_millis() as _);
    // SAFETY: the pointer and the count describe `entries`.
    unsafe { libc::poll(entries.as_mut_ptr(), count, limit) };
}
