//! Reads the sockets of a link, and ends it only when nothing more can come.

use super::STALL_TIMEOUT;
use super::inbound::Inbound;
use super::link::{Connection, State};
use super::message::{Hello, Message};
use super::pool::PoolArea;
use super::ring::{self, Receiver, RingArea};
use super::setup::Setup;
use super::socket::{Attachment, Next, refused};
use super::traffic::Traffic;
use super::wire::{gone, turn_away};
use crate::{Link, Sink};
use std::time::Instant;
use ucs::{Error, ErrorKind, Result, error};

/// The most packets that are read from a link in one go.
const MAX_PACKETS: usize = 1024;

/// What came of a look at a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Look {
    Nothing,
    Taken,
    /// The socket is no longer the link's.
    Dropped,
    /// Its next message follows one on another socket.
    Early,
    /// The accept queue has to be emptied first.
    PutOff,
}

/// Where what comes over a link's sockets goes.
struct Reader<'a> {
    inbound: &'a mut Inbound,
    sink: &'a mut dyn Sink,
    reported: usize,
}

fn out_of_turn() -> Error {
    error!(Malformed, "the peer sent a message out of turn")
}

impl Setup {
    /// Looks for the pools that frames refer to. Each was sent before its frame.
    pub fn fetch_pools(&mut self, traffic: &mut Traffic, sink: &mut dyn Sink) -> usize {
        let mut reported = 0;
        while let Some(link) = traffic.links.lacking_pool.pop() {
            reported += self.attend(traffic, link, sink);
        }
        reported
    }

    /// Acts on all that has come over a link's sockets.
    pub fn attend(&mut self, traffic: &mut Traffic, link: Link, sink: &mut dyn Sink) -> usize {
        let stalled_since = match traffic.links.state(link) {
            Some(State::Open) => Instant::now(),
            Some(&State::Stalled(since)) => since,
            _ => return 0,
        };
        let (inbound, reported) = (&mut traffic.inbound, 0);
        let mut reader = Reader {
            inbound,
            sink,
            reported,
        };
        let read = |it: &mut _| self.read(it, &mut reader);
        let outcome = traffic.links.update(link, read).unwrap_or(Ok(()));
        let reported = reader.reported;
        let stalls = traffic.links.update(link, |connection| {
            match outcome.and_then(|()| connection.settle()) {
                Ok(()) => connection.state = State::Open,
                Err(cause)
                    if cause.kind() == ErrorKind::Exhausted
                        && connection.is_open()
                        && stalled_since.elapsed() < STALL_TIMEOUT =>
                {
                    (connection.wire.sockets.iter_mut()).for_each(|socket| socket.unwatch());
                    connection.state = State::Stalled(stalled_since);
                }
                Err(cause) => connection.end(cause),
            }
            matches!(connection.state, State::Stalled(..))
        });
        (traffic.links.retrying).extend((stalls == Some(true)).then_some(link));
        self.home.restore_reserve();
        // A peer without our bell announces its frames and its room by socket.
        traffic.inbound.ring(link);
        traffic.outbound.blocked.look_at(&mut traffic.links, link);
        reported
    }

    /// Whatever is missing, or was sent before the end, may be in a connection that has not been accepted.
    fn read(&mut self, connection: &mut Connection, to: &mut Reader<'_>) -> Result<()> {
        let (mut budget, mut has_admitted) = (MAX_PACKETS, false);
        while budget > 0 {
            let (before, mut early, mut index) = (budget, false, 0);
            while index < connection.wire.sockets.len() && budget > 0 {
                match self.look(connection, index, to)? {
                    Look::Taken | Look::Dropped => budget -= 1,
                    Look::PutOff => return Ok(()),
                    look => (early, index) = (early || look == Look::Early, index + 1),
                }
            }
            let wire = &mut connection.wire;
            let cause = match &wire.doubt {
                _ if budget < before => {
                    has_admitted = false;
                    continue;
                }
                Some(cause) => cause.clone(),
                None if early => out_of_turn(),
                None if connection.lacks_pool => {
                    ring::damaged("a frame lies in a pool that was not sent")
                }
                None => return Ok(()),
            };
            if has_admitted {
                let may_wait = early || wire.has_moved || wire.peer_serial.is_none();
                let Some((_, lack)) = self.queue.starved.as_ref().filter(|_| may_wait) else {
                    connection.end(cause.clone());
                    return Err(cause);
                };
                return Err(lack.clone());
            }
            let more = self.admit();
            if !self.adopt(connection, u64::MAX) && more {
                return Ok(());
            }
            has_admitted = !more;
        }
        Ok(())
    }

    fn look(
        &mut self,
        connection: &mut Connection,
        index: usize,
        to: &mut Reader<'_>,
    ) -> Result<Look> {
        let (link, wire) = (connection.link(), &mut connection.wire);
        let (message, file) = match wire.sockets[index].peek()? {
            Next::Nothing => return Ok(Look::Nothing),
            Next::End => {
                if !wire.sockets.remove(index).leaving {
                    wire.doubt.get_or_insert_with(gone);
                }
                return Ok(Look::Dropped);
            }
            Next::Message(_, Attachment::Withheld) if self.home.release_reserve() => {
                return Ok(Look::Taken);
            }
            Next::Message(message, file) => (message, file),
        };
        let has_ring = to.inbound.has_ring(link);
        match message {
            Message::Hello(hello) => match self.take_answer(connection, index, &hello) {
                Look::Taken => {}
                other => return Ok(other),
            },
            Message::WantBell => connection.bells.to_pass = true,
            Message::Bell if connection.button.is_none() => connection.attach_bell(file.open()),
            Message::Frame(..) | Message::Ring(_) if has_ring => return Err(out_of_turn()),
            Message::Frame(label, body) if { label.turn } == connection.heard => {
                connection.heard = connection.heard.wrapping_add(1);
                to.sink.frame(link, &label.header(), body[..].into());
                to.reported += 1;
            }
            Message::Ring(turn) if turn == connection.heard => {
                let area = RingArea::map(&file.open()?)?;
                to.inbound.attach(link, Receiver::new(area)?);
            }
            Message::Frame(..) | Message::Ring(_) => return Ok(Look::Early),
            Message::Pool(new) if (connection.peer_pool.iter()).all(|old| old.0 < new) => {
                connection.peer_pool = Some((new, PoolArea::map(&file.open()?)?));
                connection.lacks_pool = false;
            }
            Message::File(name) => {
                to.sink.file(link, name, file.open()?);
                to.reported += 1;
            }
            Message::Wake | Message::Bell | Message::Pool(_) => {}
            Message::Leave => {
                wire.sockets.remove(index);
                wire.has_moved = true;
                return Ok(Look::Dropped);
            }
            Message::Goodbye => _ = wire.doubt.get_or_insert_with(gone),
            Message::Refusal(kind, why) => wire.doubt = Some(refused(kind, &why)),
        }
        connection.wire.sockets[index].consume();
        Ok(Look::Taken)
    }

    /// Takes the answer to our dial on a socket.
    fn take_answer(&mut self, connection: &mut Connection, index: usize, hello: &Hello) -> Look {
        // If the peer dialled too, it did so before it answered.
        if connection.wire.peer_serial.is_none() {
            let more = self.admit();
            if !self.adopt(connection, hello.end.serial) && more {
                return Look::PutOff;
            }
        }
        if connection.wire.matches(hello) {
            connection.meet(hello);
            return Look::Taken;
        }
        // The end whose dial we adopted is gone, and a later one took ours.
        let socket = connection.wire.sockets.remove(index);
        let cause = connection.wire.doubt.get_or_insert_with(gone);
        turn_away(socket, hello, cause);
        Look::Dropped
    }
}
