//! Takes a lane's reports, and hands each frame to its protocol.
//!
//! Every frame is untrusted. One that no rucx would send ends its peer and nothing else.

use super::Core;
use crate::memory::buffer::{Arrived, Piece};
use crate::net::allowance::{ENVELOPE, NOTIFICATION, QUESTION, message_cost};
use crate::net::{Control, Reply, device::WHOLE};
use crate::proto::rma::{Table, atomic, blocks};
use crate::request::{Op, PeerId, RequestId};
use crate::transfer::rendezvous::{self, Envelope};
use crate::transfer::{device, landing};
use crate::wire::{self, Frame};
use ucs::memory::SharedFile;
use ucs::slab::Handle;
use ucs::{Error, ErrorKind, Result, View};
use uct::{Header, Incoming, Link, Sink, Token, WorkerId};

/// Bodies up to this size are copied without a call.
const SMALL: usize = 32;

impl Sink for Core {
    fn up(&mut self, link: Link, worker: WorkerId, channel: u32) {
        self.stand_in.unblocked = true;
        self.net.peers.link_up((self.lane, link), worker, channel);
    }

    fn down(&mut self, link: Link, cause: Error) {
        if let Some(peer) = self.net.peers.link_down((self.lane, link)) {
            self.net.peers.fail(peer, cause);
        }
    }

    fn frame(&mut self, link: Link, header: &Header, body: View<'_>) {
        match (Frame::read(header), self.peer(link)) {
            (
                Some(Frame::Get {
                    region,
                    address,
                    ask,
                    token,
                }),
                Some(peer),
            ) => {
                if let Err(cause) = self.admit(peer, QUESTION) {
                    self.judge(peer, Err(cause));
                    return;
                }
                let reply = Reply::new(token, ask);
                self.net.peers.post(
                    peer,
                    Control::Get {
                        region,
                        address,
                        reply,
                    },
                );
            }
            _ if header.count == 1 => _ = self.any_word(link, header.kind, header.words[0], body),
            _ => self.any_frame(link, header, body),
        }
    }

    fn word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> bool {
        match kind == (Frame::Tag { tag: word }).header().kind {
            true => self.small_tag(link, kind, word, body),
            false => self.any_word(link, kind, word, body),
        }
    }

    fn piece(&mut self, link: Link, header: &Header, body: &mut dyn Incoming) {
        self.target.leave();
        let taken = self.peer(link).is_some_and(|peer| {
            let result = self.bulk(peer, header, &mut Piece(body));
            self.target.leave();
            result
                .map_err(|cause| self.net.peers.expel(peer, cause))
                .is_ok()
        });
        if !taken {
            body.discard();
        }
    }

    fn written(&mut self, link: Link) {
        self.net.written((self.lane, link));
    }

    fn room(&mut self, link: Link) {
        self.peer(link).map(|peer| self.net.peers.make_ready(peer));
    }

    fn awaits(&mut self, link: Link) -> bool {
        self.peer(link).is_some_and(|peer| self.net.awaits(peer))
    }

    fn completed(&mut self, token: Token, fetched: View<'_>) {
        match token.1 {
            WHOLE => self
                .net
                .completed_whole(RequestId(Handle::from_bits(token.0)), fetched),
            _ => self.piece_completed(token, fetched),
        }
    }

    fn notified(&mut self, link: Link, value: u32) {
        self.target.leave();
        if let Some(peer) = self.peer(link) {
            let result = self.notify(peer, None, value);
            self.judge(peer, result.map(|()| true));
        }
    }

    fn file(&mut self, link: Link, name: u64, file: SharedFile) {
        self.target.leave();
        if let Some(peer) = self.peer(link) {
            self.initiator.file_arrived(peer, name, &file);
        }
    }
}

impl Core {
    /// The peer of a link, unless it is no longer heard.
    #[inline(always)]
    fn peer(&self, link: Link) -> Option<PeerId> {
        Some(self.net.peers.heard_on((self.lane, link))).filter(|&peer| peer != PeerId::NONE)
    }

    /// Charges a peer's allowance.
    #[inline(always)]
    fn admit(&mut self, peer: PeerId, cost: usize) -> Result<()> {
        let charged = self.net.admit_plenty(peer, cost);
        charged.map_or_else(|| self.net.admit(peer, cost, self.arrivals.backlog()), Ok)
    }

    fn notify(&mut self, peer: PeerId, region: Option<u64>, value: u32) -> Result<()> {
        self.admit(peer, NOTIFICATION)?;
        self.target.notify(&mut self.net, peer, region, value);
        Ok(())
    }

    #[inline(never)]
    fn piece_completed(&mut self, token: Token, fetched: View<'_>) {
        if let Some(id) = device::completed(&mut self.net, token, fetched) {
            atomic::fetched(&mut self.net, id, fetched);
        }
    }

    /// A few tagged bytes are the commonest of all, and are tried first, in code that calls nothing.
    #[inline(never)]
    fn small_tag(&mut self, link: Link, kind: u8, tag: u64, body: View<'_>) -> bool {
        let arrived = (body.len() <= SMALL).then(|| {
            self.tags
                .attempt_arrival(&mut self.net, (self.lane, link), tag, body)
        });
        arrived
            .flatten()
            .unwrap_or_else(|| self.any_word(link, kind, tag, body))
    }

    /// Each common kind has a function of its own, and so saves only the registers that it needs.
    #[inline(never)]
    fn any_word(&mut self, link: Link, kind: u8, word: u64, body: View<'_>) -> bool {
        match Frame::read(&Header::new(kind, [word])) {
            Some(Frame::Tag { tag }) => self.with_peer(link, tag, body, Core::tag),
            Some(Frame::Am { label }) => self.with_peer(link, label, body, Core::active),
            Some(Frame::PutAgain { address }) => self.with_peer(link, address, body, Core::put),
            Some(Frame::Data { token }) => self.with_peer(link, token, body, Core::whole_data),
            _ => self.other_word(link, kind, word, body),
        }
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
            |peer| take(self, peer, word, body),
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
            let result = self.take_frame(peer, header, body);
            self.judge(peer, result.map(|()| true));
        }
    }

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
        let result = (self.admit(peer, message_cost(body.len())))
            .and_then(|()| self.arrivals.arrive(&mut self.net, peer, label, body));
        self.judge(peer, result.map(|()| true))
    }

    #[inline(always)]
    fn put(&mut self, peer: PeerId, address: u64, body: View<'_>) -> bool {
        self.target.put(
            &mut self.net,
            peer,
            (address, true),
            &mut Arrived::new(body),
        );
        true
    }

    #[inline(always)]
    fn whole_data(&mut self, peer: PeerId, token: u64, body: View<'_>) -> bool {
        if self.net.attempt_answer(peer, token, body).is_none() {
            self.any_data(peer, token, body);
        }
        true
    }

    #[inline(never)]
    fn any_data(&mut self, peer: PeerId, token: u64, body: View<'_>) {
        self.target.leave();
        let result = self.data(peer, token, &mut Arrived::new(body));
        self.judge(peer, result.map(|()| true));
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
            (Op::Deposit(_), _) => self.tags.fill_deposit(net, id, body)?,
            (Op::Blocks(_), _) if request.awaited => blocks::answered(net, id, body)?,
            (Op::Atomic { .. }, _) if request.awaited => atomic::answered(net, id, body),
            _ => return Err(landing::unasked()),
        }
        Ok(())
    }

    #[inline(always)]
    fn take_frame(&mut self, peer: PeerId, header: &Header, body: View<'_>) -> Result<()> {
        self.target.leave();
        let frame = Frame::read(header).ok_or_else(|| unknown(header))?;
        let net = &mut self.net;
        match frame {
            Frame::Atomic { .. } => {
                if self.target.atomic(net, peer, header.words, body)? {
                    self.admit(peer, QUESTION)?;
                }
            }
            Frame::Notify { region, value } => self.notify(peer, Some(region), value)?,
            Frame::Scatter {
                region,
                address,
                ask,
                endpoint,
            } => {
                let table = Table::read(region, address, ask, body)?;
                self.target.expect_blocks(net, peer, table, endpoint);
            }
            Frame::Gather {
                region,
                address,
                ask,
                token,
            } => {
                let table = Table::read(region, address, ask, body)?;
                self.admit(peer, table.cost())?;
                self.target
                    .asked_for_blocks(&mut self.net, peer, table, token)?;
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
                self.admit(peer, ENVELOPE)?;
                (self.tags).arrive_envelope(&mut self.net, tag, Envelope::read(peer, body)?)?
            }
            Frame::StreamEnvelope { endpoint } => {
                self.admit(peer, ENVELOPE)?;
                (self.streams).arrive_envelope(&mut self.net, endpoint, Envelope::read(peer, body)?)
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
            Frame::Refuse { offer, status } => rendezvous::refused(net, peer, offer, status as i8),
            Frame::Parting { offer } => _ = self.tags.deposit(net, peer, offer),
            Frame::WantCredit { cost } => net.grant(peer, Some(cost)),
            Frame::Grant { amount, verdict } => net.granted(peer, amount, verdict),
            Frame::Allow { amount } => net.allowed(peer, amount),
            Frame::Release {} => net.offered(peer),
            Frame::Keep {} => net.kept(peer),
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
        self.stand_in.unblocked = true;
        let net = &mut self.net;
        match Frame::read(header) {
            Some(
                frame @ (Frame::Put {
                    region,
                    address,
                    endpoint,
                }
                | Frame::PutMore {
                    region,
                    address,
                    endpoint,
                }),
            ) => {
                let first = matches!(frame, Frame::Put { .. });
                self.target.aim(peer, region, endpoint);
                self.target.put(net, peer, (address, first), body);
                Ok(())
            }
            Some(Frame::Scattered {}) => self.target.scatter(net, peer, body),
            Some(Frame::Data { token }) => self.data(peer, token, body),
            Some(Frame::TagFirst { tag, total }) => {
                self.tags.arrive_first(net, peer, tag, total)?;
                self.tags.arrive_more(net, peer, body)
            }
            Some(Frame::AmFirst { label, total }) => {
                // Otherwise this is a further piece of that frame.
                if self.arrivals.is_between(peer) {
                    self.admit(peer, message_cost(total))?;
                    (self.arrivals).arrive_first(&mut self.net, peer, label, total)?;
                }
                self.arrivals.arrive_more(&mut self.net, peer, body)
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
