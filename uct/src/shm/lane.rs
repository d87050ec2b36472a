//! The lane's contract, over [`Setup`] for the sockets of links and [`Traffic`] for their rings.

use super::address::Address;
use super::pool::CHUNK;
use super::process::Descriptors;
use super::ring::{self, SHORT, SLOT, SPILL_UP_TO};
use super::setup::Setup;
use super::traffic::Traffic;
use crate::{Armed, Caps, Features, Header, Identity, Lane, Limits, Link, Sent, Sink};
use crate::{Board, Neighbour};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;
use ucs::memory::SharedFile;
use ucs::settings::Tricks;
use ucs::{Result, Settings, View, ViewMut, error};
use zerocopy::{FromBytes, IntoBytes};

pub struct Shm {
    pub traffic: Traffic,
    pub setup: Setup,
    caps: Caps,
    board: Arc<Board>,
}

impl Shm {
    pub fn open(owner: &Identity, settings: &Settings, shared: Arc<Descriptors>) -> Result<Self> {
        let (setup, tricks) = (
            Setup::open(owner, settings, shared)?,
            settings.tuning().tricks,
        );
        let caps = Caps {
            features: Features::SHARED_MEMORY,
            send: Limits::new(SHORT, CHUNK, 0),
            // Where libc's copy is the faster one, it gains less from being split.
            pipeline: match tricks.contains(Tricks::LOOP_SHARED) {
                true => 8 << 10,
                false => 16 << 10,
            },
            rendezvous_from: (64 << 10) + 1,
            latency_ns: 80,
            bytes_per_ns: 10,
            ..Caps::default()
        };
        let traffic = Traffic::new(&setup.home, tricks)?;
        let name = settings.single_copy.then_some(owner.id.0);
        Ok(Self {
            board: Board::new(&setup.home.bell, name, setup.home.events.clone())?.into(),
            traffic,
            setup,
            caps,
        })
    }

    /// Sends a body of at most 32 bytes, if there is a free slot.
    #[inline(always)]
    fn try_word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> Option<Sent> {
        let (outbound, links) = self.traffic.sending();
        let ring = outbound.free_slot(links, link, body.len())?;
        ring.write_word(kind, word, body);
        let must_announce = ring.must_announce();
        Some(links.announce_if(must_announce, link))
    }

    #[inline(never)]
    fn send_any_word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> Sent {
        let sent = (body.len() <= 32).then(|| self.try_word(link, kind, word, body));
        (sent.flatten()).unwrap_or_else(|| self.send_long_word(link, kind, word, body))
    }

    #[inline(never)]
    fn send_long_word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> Sent {
        self.send_short(link, &Header::new(kind, [word]), body)
    }

    /// A poll that has more to do than to look at the polled rings.
    #[cold]
    fn poll_everything(&mut self, sink: &mut dyn Sink) -> usize {
        self.traffic.answer_bell();
        let reported = self.setup.fetch_pools(&mut self.traffic, sink);
        reported + self.traffic.poll(sink) + self.traffic.report(sink)
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        (self.traffic.links.numbers()).for_each(|link| self.traffic.close(link));
        self.setup.close();
    }
}

// SAFETY: it has no zcopy operation, and copies every body before the call returns.
unsafe impl Lane for Shm {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        self.setup.queue.listener.address.as_bytes().into()
    }

    fn connect(&mut self, peer: &Identity, address: &[u8], channel: u32) -> Result<Link> {
        if !self.setup.home.owner.host.may_be_the_same(&peer.host) {
            return Err(error!(Unreachable, "the peer is on another host"));
        }
        let damaged = |_| error!(Malformed, "the peer's shm address is damaged");
        let at = Address::read_from_bytes(address).map_err(damaged)?;
        self.setup.link_to(&mut self.traffic, peer, at, channel)
    }

    fn disconnect(&mut self, link: Link) {
        self.traffic.close(link);
    }

    fn send_short(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        if body.len() > ring::inline_limit(header) {
            return Sent::Invalid;
        }
        let (outbound, links) = self.traffic.sending();
        let Some(ring) = outbound.free_slot(links, link, body.len()) else {
            return outbound.send(links, link, header, body);
        };
        ring.write_inline(header, body);
        let must_announce = ring.must_announce();
        links.announce_if(must_announce, link)
    }

    #[inline(never)]
    fn send_word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> Sent {
        // With the length known, the same code needs no register that would have to be saved.
        if body.len() != 8 {
            return self.send_any_word(link, kind, word, body);
        }
        self.try_word(link, kind, word, body)
            .unwrap_or_else(|| self.send_long_word(link, kind, word, body))
    }

    fn send_bcopy(&mut self, link: Link, header: &Header, body: View<'_>) -> Sent {
        let (outbound, links) = self.traffic.sending();
        if matches!(body.len(), SLOT..=SPILL_UP_TO)
            && let Some(ring) = outbound.free_slot(links, link, body.len())
            && ring.write_spilled(header, body)
        {
            (outbound.prefetch).on_body(link, ring, (body.len(), false), outbound.tricks);
            let must_announce = ring.must_announce();
            return links.announce_if(must_announce, link);
        }
        match body.len() {
            ..=CHUNK => outbound.send(links, link, header, body),
            _ => Sent::Invalid,
        }
    }

    fn send_list(&mut self, link: Link, header: &Header, body: &[View<'_>]) -> (Sent, usize) {
        let (outbound, links) = self.traffic.sending();
        match (
            body,
            body.iter().fold(0, |sum, it| it.len().saturating_add(sum)),
        ) {
            ([first, more @ ..], ..=CHUNK) => {
                outbound.send_list(links, link, header, (*first, more))
            }
            _ => (Sent::Invalid, 0),
        }
    }

    fn send_packed(
        &mut self,
        link: Link,
        header: &Header,
        len: usize,
        pack: &mut dyn FnMut(ViewMut<'_>) -> usize,
    ) -> usize {
        let (outbound, links) = self.traffic.sending();
        (outbound.send_packed(links, link, header, len, pack)).unwrap_or(0)
    }

    fn send_file(&mut self, link: Link, name: u64, file: &SharedFile) -> Sent {
        let (outbound, links) = self.traffic.sending();
        outbound.send_file(links, link, name, file)
    }

    fn await_room(&mut self, link: Link) -> bool {
        let (outbound, links) = self.traffic.sending();
        outbound.blocked.await_room(links, link)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        match self.traffic.has_chores() {
            true => self.poll_everything(sink),
            false => self.traffic.poll(sink),
        }
    }

    fn service(&mut self, sink: &mut dyn Sink, readable: bool) -> usize {
        let now = Instant::now();
        if readable {
            self.traffic.inbound.bell.disarm();
        }
        let reported = self.setup.service(&mut self.traffic, now, readable, sink);
        self.traffic.tick(now);
        reported + self.traffic.report(sink)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.setup.home.events.as_fd())
    }

    fn arm(&mut self) -> Armed {
        self.traffic
            .arm()
            .and(Armed::until(self.setup.wake_at(&self.traffic.links)))
    }

    fn disarm(&mut self) {
        self.traffic.inbound.disarm();
    }

    fn board(&self) -> Option<Arc<Board>> {
        Some(self.board.clone())
    }

    fn neighbour(&mut self, link: Link) -> Option<&mut Neighbour> {
        self.traffic.links.get_mut(link)?.neighbour.as_mut()
    }

    fn nudge(&mut self, link: Link) -> bool {
        self.traffic.links.update(link, |it| it.nudge()) == Some(true)
    }
}
