//! The connection over which client and server agree on tests. No measured byte crosses it.
//!
//! A thread of its own reads it, so the other side's death is noticed whatever a test is doing.

pub mod dial;
mod message;

pub use message::Message;

use crate::input::spec::MAX_THREADS;
use parking_lot::{Mutex, MutexGuard};
use socket2::Socket;
use std::io::{ErrorKind, Write};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use ucs::{Error, Result, error};

/// The sides take turns, so only a broken one gets this far ahead.
const BACKLOG: usize = 8;

/// One side's end of the connection.
pub struct Control {
    writer: Mutex<Socket>,
    inboxes: Vec<Mutex<Receiver<Message>>>,
    /// `client` or `server`.
    other: &'static str,
}

impl Control {
    /// Takes over `socket`. `ended` hears once how the `other` side left: with a goodbye, or why not.
    pub fn start(
        socket: Socket,
        other: &'static str,
        ended: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<Arc<Self>> {
        let failed = |cause| Error::os("watch the control connection", cause);
        let reader = socket.try_clone().map_err(failed)?;
        let (posts, inboxes): (Vec<_>, Vec<_>) =
            (0..MAX_THREADS).map(|_| sync_channel(BACKLOG)).unzip();
        std::thread::Builder::new()
            .spawn(move || ended(deliver(reader, other, &posts)))
            .map_err(failed)?;
        Ok(Arc::new(Self {
            writer: Mutex::new(socket),
            inboxes: inboxes.into_iter().map(Mutex::new).collect(),
            other,
        }))
    }

    /// Sends `message` to the other side's `thread`.
    pub fn send(&self, thread: usize, message: &Message) -> Result<()> {
        let sent = self.writer.lock().write_all(&message.encode(thread)?);
        sent.map_err(|_| self.gone())
    }

    /// Tells the other side, if it is still there, that this one stops, and for what `cause` if any.
    pub fn leave(&self, cause: Option<&Error>) {
        let _ = self.send(0, &cause.map_or(Message::Bye, Message::failed));
    }

    /// The conversation of one pair of threads. Tests are announced on the first.
    pub fn channel(&self, thread: usize) -> Channel<'_> {
        Channel {
            control: self,
            thread,
            inbox: self.inboxes[thread].lock(),
        }
    }

    fn gone(&self) -> Error {
        error!(PeerFailed, "the {} went away", self.other)
    }
}

fn deliver(mut socket: Socket, other: &str, posts: &[SyncSender<Message>]) -> Result<()> {
    loop {
        let (thread, message) = Message::read(&mut socket).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                error!(
                    PeerFailed,
                    "the {other} went away before the tests had ended"
                )
            }
            _ => error!(PeerFailed, "lost the connection to the {other}: {cause}"),
        })?;
        match message {
            Message::Bye if other == "client" => return Ok(()),
            Message::Failed(why) => return Err(error!(Io, "the {other} failed: {why}")),
            message => {
                let post = posts.get(thread).and_then(|p| p.try_send(message).ok());
                post.ok_or_else(|| error!(Malformed, "the {other} spoke out of turn"))?;
            }
        }
    }
}

/// The conversation between one thread and its counterpart.
pub struct Channel<'a> {
    control: &'a Control,
    thread: usize,
    inbox: MutexGuard<'a, Receiver<Message>>,
}

impl Channel<'_> {
    pub fn send(&self, message: &Message) -> Result<()> {
        self.control.send(self.thread, message)
    }

    /// Sleeps until the next message.
    pub fn receive(&self) -> Result<Message> {
        self.inbox.recv().map_err(|_| self.control.gone())
    }

    /// Calls `work` until the next message has come.
    pub fn receive_while(&self, mut work: impl FnMut() -> Result<()>) -> Result<Message> {
        loop {
            match self.inbox.try_recv() {
                Ok(message) => return Ok(message),
                Err(TryRecvError::Empty) => work()?,
                Err(TryRecvError::Disconnected) => return Err(self.control.gone()),
            }
        }
    }

    /// The error for a message that does not belong at this point.
    pub fn out_of_turn(&self) -> Error {
        error!(Malformed, "the {} spoke out of turn", self.control.other)
    }
}
