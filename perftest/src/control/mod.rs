//! The connection over which client and server agree on tests. No measured byte crosses it.
//!
//! A thread of its own reads it, so the other side's death is noticed whatever a test is doing.

pub mod dial;
mod message;

pub use message::Message;

use crate::input::MAX_THREADS;
use crate::supervise::{Event, Events};
use parking_lot::Mutex;
use socket2::Socket;
use std::io::{ErrorKind, Write};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use ucs::{Error, Result, error, event::failed};

/// The sides take turns, so only a broken one gets this far ahead.
const BACKLOG: usize = 8;

/// One side's end of the connection: a channel for each thread. Tests are announced on the first.
pub type Control = Arc<[Channel]>;

/// Takes over `socket`. `events` hears once how the `other` side left: with a goodbye, or why not.
pub fn start(socket: Socket, other: &'static str, events: Events) -> Result<Control> {
    let failed = failed("watch the control connection");
    let (reader, mut posts) = (socket.try_clone().map_err(&failed)?, Vec::new());
    let writer = Arc::new(Mutex::new(socket));
    let channel = |thread| {
        let (post, inbox) = sync_channel(BACKLOG);
        posts.push(post);
        Channel {
            writer: writer.clone(),
            thread,
            inbox: Mutex::new(inbox),
            other,
        }
    };
    let control = (0..MAX_THREADS).map(channel).collect();
    let watch = move || events.post(Event::Left(deliver(reader, other, &posts)));
    std::thread::Builder::new().spawn(watch).map_err(failed)?;
    Ok(control)
}

fn deliver(mut socket: Socket, other: &str, posts: &[SyncSender<Message>]) -> Result<()> {
    loop {
        let (thread, message) = Message::read(&mut socket).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                error!(PeerFailed, "{} before the tests had ended", gone(other))
            }
            _ => error!(PeerFailed, "lost the connection to the {other}: {cause}"),
        })?;
        match message {
            Message::Bye if other == "client" => return Ok(()),
            Message::Failed(why) => return Err(error!(Io, "the {other} failed: {why}")),
            message => {
                let post = posts.get(thread).and_then(|p| p.try_send(message).ok());
                post.ok_or_else(|| out_of_turn(other))?;
            }
        }
    }
}

fn gone(other: &str) -> Error {
    error!(PeerFailed, "the {other} went away")
}

fn out_of_turn(other: &str) -> Error {
    error!(Malformed, "the {other} spoke out of turn")
}

/// The conversation between one thread and its counterpart.
pub struct Channel {
    writer: Arc<Mutex<Socket>>,
    thread: usize,
    inbox: Mutex<Receiver<Message>>,
    /// `client` or `server`.
    other: &'static str,
}

impl Channel {
    pub fn send(&self, message: &Message) -> Result<()> {
        let sent = self.writer.lock().write_all(&message.encode(self.thread)?);
        sent.map_err(|_| gone(self.other))
    }

    /// Tells the other side, if it is still there, that this one stops, and for what `cause` if any.
    pub fn leave(&self, cause: Option<&Error>) {
        let _ = self.send(&cause.map_or(Message::Bye, Message::failed));
    }

    /// Sleeps until the next message.
    pub fn receive(&self) -> Result<Message> {
        self.inbox.lock().recv().map_err(|_| gone(self.other))
    }

    /// Calls `work` until the next message has come.
    pub fn receive_while(&self, mut work: impl FnMut() -> Result<()>) -> Result<Message> {
        let inbox = self.inbox.lock();
        loop {
            match inbox.try_recv() {
                Ok(message) => return Ok(message),
                Err(TryRecvError::Empty) => work()?,
                Err(TryRecvError::Disconnected) => return Err(gone(self.other)),
            }
        }
    }

    /// The error for a message that does not belong at this point.
    pub fn out_of_turn(&self) -> Error {
        out_of_turn(self.other)
    }
}
