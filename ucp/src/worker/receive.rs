//! Takes a lane's reports, and hands each frame to its protocol.
//!
//! Every frame is untrusted. One that no rucx would send ends its peer and nothing else.

use super::Core;
use crate::memory::buffer::{Arrived, Piece};
use crate::net::{Control, Reply};
use crate::proto::rma::atomic;
use crate::request::{Op, PeerId};
use crate::transfer::rendezvous::{self, Envelope};
use crate::transfer::{device, landing};
use crate::wire::{self, Frame};
use ucs::memory::SharedFile;
use ucs::{Error, ErrorKind, Result, View};
use uct::{Header, Incoming, Link, Sink, Token, WorkerId};

/// Bodies up to this size are copied without a call.
const SMALL: usize = 32;

pub(super) struct Receiver<'a> {
    core: &'a mut Core,
    pub lane: usize,
}

impl<'a> Receiver<'a> {
    #[inline(always)]
    pub fn new(core: &'a mut Core, lane: usize) -> Self {
        Self { core, lane }
    }

    /// The peer of a link, unless it is no longer heard.
    #[inline(always)]
    fn peer(&self, link: Link) -> Option<PeerId> {
        Some(self.core.net.peers.heard_on((self.lane, link))).filter(|&peer| peer != PeerId::NONE)
    }
}

impl Sink for Receiver<'_> {
    fn up(&mut self, link: Link, worker: WorkerId, channel: u32) {
        self.core
            .net
            .peers
            .link_up((self.lane, link), worker, channel);
    }

    fn down(&mut self, link: Link, cause: Error) {
        if let Some(peer) = self.core.net.peers.link_down((self.lane, link)) {
            self.core.net.peers.fail(peer, cause);
        }
    }

    fn frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        match header.count {
            1 => _ = self.word(link, header.kind, header.words[0], body),
            _ => self.any_frame(link, header, body),
        }
    }

    /// Each common kind has a function of its own, and so saves only the registers that it needs.
    fn word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> bool {
        let is = |frame: Frame| kind == frame.header().kind;
        match () {
            _ if is(Frame::Tag { tag: 0 }) => self.small_tag(link, word, body),
            _ if is(Frame::Am { label: 0 }) => self.with_peer(link, word, body, Core::active),
            _ if is(Frame::PutAgain { address: 0 }) => self.with_peer(link, word, body, Core::put),
            _ if is(Frame::Data { token: 0 }) => self.with_peer(link, word, body, Core::whole_data),
            _ => self.other_word(link, kind, word, body),
        }
    }

    fn piece(&mut self, link: Link, header: &Header, body: &mut dyn Incoming) {
        self.core.target.leave();
        let taken = self.peer(link).is_some_and(|peer| {
            let result = self.core.bulk(peer, header, &mut Piece(body));
            self.core.target.leave();
            result
                .map_err(|cause| self.core.net.peers.expel(peer, cause))
                .is_ok()
        });
        if !taken {
            body.discard();
        }
    }

    fn written(&mut self, link: Link) {
        self.core.net.written((self.lane, link));
    }

    fn room(&mut self, link: Link) {
        self.peer(link)
            .map(|peer| self.core.net.peers.make_ready(peer));
    }

    fn completed(&mut self, token: Token, fetched: View<'_>) {
        if let Some(id) = device::completed(&mut self.core.net, token, fetched) {
            atomic::fetched(&mut self.core.net, id, fetched);
        }
    }

    fn notified(&mut self, link: Link, value: u32) {
        self.core.target.leave();
        if let Some(peer) = self.peer(link) {
            let result = self.core.target.notify(&self.core.net, peer, None, value);
            self.core.judge(peer, result.map(|()| true));
        }
    }

    fn file(&mut self, link: Link, name: u64, file: SharedFile) {
        self.core.target.leave();
        if let Some(peer) = self.peer(link) {
            self.core.initiator.file_arrived(peer, name, &file);
        }
    }
}

impl Receiver<'_> {
    /// It calls nothing unless that fails.
    #[inline(never)]
    fn small_tag(&mut self, link: Link, tag: u64, body: View<'_>) -> bool {
        let Core { net, tags, .. } = self.core;
        let arrived =
            (body.len() <= SMALL).then(|| tags.attempt_arrival(net, (self.lane, link), tag, body));
        arrived
            .flatten()
            .unwrap_or_else(|| self.with_peer(link, tag, body, Core::tag))
    }

    #[inline(never)]
    fn with_peer(
        &mut self,
        link: Link,
        word: u64,
        body: View<'_>,
        take: impl FnOnce(&mut Core, PeerId, u64, View<'_>) -> bool,
    ) -> bool {
        self.peer(link).is_none_or(
            #[inline(always)]
            |peer| take(self.core, peer, word, body),
        )
    }

    #[inline(never)]
    fn other_word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> bool {
        self.any_frame(link, &Header::new(kind, [word]), body);
        true
    }

    #[inline(never)]
    fn any_frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        if let Some(peer) = self.peer(link) {
            let result = self.core.frame(peer, header, body);
            self.core.judge(peer, result.map(|()| true));
        }
    }
}

impl Core {
    /// Drops a peer whose frame was an error. Says whether the poll should go on.
    #[inline(always)]
    fn judge(&mut self, peer: PeerId, result: Result<bool>) -> bool {
        result.unwrap_or_else(|cause| {
            self.target.leave();
            self.net.peers.expel(peer, cause);
            true
        })
    }

    /// After the last posted receive the caller gets a turn to post more, which spares the next
    /// messages a stay among the unexpected.
    #[inline(always)]
    fn tag(&mut self, peer: PeerId, tag: u64, body: View<'_>) -> bool {
        // It may reach an unpack callback.
        self.target.leave();
        let result = self.tags.arrive(&mut self.net, peer, tag, body, None);
        self.judge(peer, result)
    }

    #[inline(always)]
    fn active(&mut self, peer: PeerId, label: u64, body: View<'_>) -> bool {
        self.target.leave();
        let result = self.arrivals.arrive(&mut self.net, peer, label, body);
        self.judge(peer, result.map(|()| true))
    }

    #[inline(always)]
    fn put(&mut self, peer: PeerId, address: u64, body: View<'_>) -> bool {
        self.target
            .put(&mut self.net, peer, address, &mut Arrived::new(body));
        true
    }

    #[inline(always)]
    fn whole_data(&mut self, peer: PeerId, token: u64, body: View<'_>) -> bool {
        self.target.leave();
        let result = self.data(peer, token, &mut Arrived::new(body));
        self.judge(peer, result.map(|()| true))
    }

    /// The next bytes for a get, an atomic or a pull.
    #[inline(always)]
    fn data(&mut self, peer: PeerId, token: u64, body: &mut impl Incoming) -> Result<()> {
        let net = &mut self.net;
        let Some((id, request)) = net.requests.named(peer, token) else {
            body.discard();
            return Ok(());
        };
        match (&request.op, request.endpoint) {
            (Op::Receiving, _) => drop(landing::answer(net, id, body)?.then(|| net.release(id))),
            (Op::StreamReceive { pulling: true, .. }, reader) => {
                if landing::answer(net, id, body)? {
                    self.streams.pulled(net, reader, id);
                }
            }
            (Op::Atomic { .. }, _) if request.awaited => atomic::answered(net, id, body),
            _ => return Err(landing::unasked()),
        }
        Ok(())
    }

    #[inline(always)]
    fn frame(&mut self, peer: PeerId, header: &Header, body: View<'_>) -> Result<()> {
        let frame = Frame::read(header).ok_or_else(|| unknown(header))?;
        if !matches!(frame, Frame::Put { .. } | Frame::Get { .. }) {
            self.target.leave();
        }
        let net = &mut self.net;
        match frame {
            Frame::Get {
                region,
                address,
                ask,
                token,
            } => {
                let reply = Reply::new(token, ask);
                net.peers.post(
                    peer,
                    Control::Get {
                        region,
                        address,
                        reply,
                    },
                );
            }
            Frame::Atomic { .. } => self.target.atomic(net, peer, header.words, body)?,
            Frame::Notify { region, value } => {
                self.target.notify(net, peer, Some(region), value)?
            }
            Frame::WantFile { region } => net.peers.post(peer, Control::File(region)),
            Frame::Flush { token } => net.peers.tell(peer, Frame::Ack { token }),
            Frame::Ack { token } => net.acknowledged(peer, token),
            Frame::Fail { token, cause } => {
                if let Some((id, _)) = net.requests.named(peer, token) {
                    net.give_up(id, wire::failure(cause), false);
                }
            }
            Frame::Fault { endpoint, cause } => net.faulted(peer, endpoint, &wire::failure(cause)),
            Frame::TagSync { tag, token } => {
                _ = self.tags.arrive(net, peer, tag, body, Some(token))?
            }
            Frame::TagEnvelope { tag } => {
                self.tags
                    .arrive_envelope(net, tag, Envelope::read(peer, body)?)
            }
            Frame::StreamEnvelope { endpoint } => {
                self.streams
                    .arrive_envelope(net, endpoint, Envelope::read(peer, body)?)
            }
            Frame::Pull { offer, token, ask } => rendezvous::pulled(net, peer, offer, token, ask),
            Frame::Abort {} => {
                self.tags
                    .abort(net, peer, &wire::failure(ErrorKind::Canceled));
                self.arrivals.abort(peer);
            }
            Frame::Revoke { offer, asks } => {
                if rendezvous::revoke(net, peer, offer, asks) {
                    self.tags.revoke(net, peer, offer);
                }
            }
            Frame::WantCredit { cost } => net.grant(peer, Some(cost)),
            Frame::Grant { amount, verdict } => net.granted(peer, amount, verdict),
            Frame::Hello { endpoint } => net.greeted(peer, endpoint),
            Frame::Close { endpoint } => {
                if let Some(id) = net.closed_by_peer(peer, endpoint) {
                    self.streams.writer_closed(net, id);
                }
            }
            _ => self.bulk(peer, header, &mut Arrived::new(body))?,
        }
        Ok(())
    }

    /// The frames whose bodies may come by zcopy.
    #[inline(never)]
    fn bulk(&mut self, peer: PeerId, header: &Header, body: &mut impl Incoming) -> Result<()> {
        let net = &mut self.net;
        match Frame::read(header) {
            Some(Frame::Put {
                region,
                address,
                endpoint,
            }) => {
                self.target.aim(peer, region, endpoint);
                self.target.put(net, peer, address, body);
                Ok(())
            }
            Some(Frame::Data { token }) => self.data(peer, token, body),
            Some(Frame::TagFirst { tag, total }) => {
                self.tags.arrive_first(net, peer, tag, total)?;
                self.tags.arrive_more(net, peer, body)
            }
            Some(Frame::AmFirst { label, total }) => {
                self.arrivals.arrive_first(net, peer, label, total)?;
                self.arrivals.arrive_more(net, peer, body)
            }
            Some(Frame::TagMore {}) => self.tags.arrive_more(net, peer, body),
            Some(Frame::AmMore {}) => self.arrivals.arrive_more(net, peer, body),
            Some(Frame::Stream { endpoint }) => self.streams.arrive(net, peer, endpoint, body),
            _ => Err(unknown(header)),
        }
    }
}

#[cold]
fn unknown(header: &Header) -> Error {
    wire::violation(&format!("a frame of kind {}", header.kind))
}
