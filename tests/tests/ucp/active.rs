//! Active messages: headers, kept data, replies and rendezvous.

use crate::peer::{Subject, assert_fails};
use crate::rma::gathered;
use crate::tags::{Codec, catch_up};
use rucx_tests::{Guarded, assert_pattern, assert_same, pattern};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use ucp::{Am, Delivery, ErrorKind, MAX_AM_HEADER, Message, Source, Worker};

/// What a handler has made of its messages.
pub struct Inbox<T>(Rc<RefCell<VecDeque<T>>>);

impl<T: 'static> Inbox<T> {
    /// An inbox, and a handler that adds to it.
    pub fn of(
        mut handle: impl FnMut(&mut Message<'_>) -> T + 'static,
    ) -> (Self, impl FnMut(&mut Message<'_>) + 'static) {
        let queue = Rc::new(RefCell::new(VecDeque::new()));
        (Self(queue.clone()), move |message: &mut Message<'_>| {
            let item = handle(message);
            queue.borrow_mut().push_back(item);
        })
    }

    pub fn len(&self) -> usize {
        self.0.borrow().len()
    }

    #[track_caller]
    pub fn next(&self, worker: &Worker) -> T {
        crate::peer::drive(&[worker], "an active message", || self.len() > 0);
        self.0.borrow_mut().pop_front().unwrap()
    }
}

pub fn a_handler_gets_header_and_data_and_may_keep_and_answer(subject: &Subject) {
    subject.pair(|peer| {
        let (requests, handler) = Inbox::of(|message| {
            let (seen, kept) = (message.data().to_vec(), message.take_data());
            assert_same(&kept, &seen);
            let reply = message.reply_endpoint().unwrap();
            reply
                .send_am(Am::new(u16::MAX).header(message.header()), &[])
                .unwrap();
            kept
        });
        peer.worker.on_message(0, handler).unwrap();
        let (answers, handler) = Inbox::of(|message| {
            assert!(message.reply_endpoint().is_none() && message.data().is_empty());
            message.header().to_vec()
        });
        peer.worker.on_message(u16::MAX, handler).unwrap();
        let cases = subject
            .sizes()
            .into_iter()
            .flat_map(|len| [0, 3, 300, MAX_AM_HEADER].map(|header| (len, header)));
        for (index, (len, header)) in cases.enumerate() {
            let (data, header, mut packer) =
                (pattern(1, len), pattern(2, header), Codec::packing(len));
            let (list, delivery) = (
                gathered(&data),
                [Delivery::Auto, Delivery::Eager, Delivery::Rendezvous][index % 3],
            );
            let source = match index % 5 {
                3 => Source::from(&list[..]),
                4 => Source::packed(&mut packer),
                _ => Source::from(&data),
            };
            if peer.is_initiator() {
                let am = Am::new(0).header(&header).with_reply().delivery(delivery);
                peer.endpoint.send_am(am, source).unwrap();
                assert_same(&answers.next(&peer.worker), &header);
            }
            if peer.is_target() {
                assert_same(&requests.next(&peer.worker), &data);
            }
        }
        let too_long = vec![0; MAX_AM_HEADER + 1];
        assert_fails(
            peer.endpoint.send_am(Am::new(0).header(&too_long), &[]),
            ErrorKind::InvalidInput,
        );
    });
}

pub fn a_rendezvous_goes_where_the_receiver_chooses(subject: &Subject) {
    subject.pair(|peer| {
        let (offers, handler) = Inbox::of(|message| {
            assert!(message.data().is_empty());
            match message.header() {
                b"decline" => None,
                b"at once" => {
                    let offer = message.rendezvous().unwrap();
                    let mut into = Guarded::new(offer.size(), 3);
                    assert_eq!(offer.recv(&mut into[..]).unwrap(), into.len());
                    assert_pattern(1, &into);
                    None
                }
                _ => message.rendezvous(),
            }
        });
        peer.worker.on_message_or_rendezvous(1, handler).unwrap();
        for len in [2, subject.large()] {
            for what in ["decline", "at once", "later", "drop", "too small"] {
                let am = Am::new(1)
                    .header(what.as_bytes())
                    .delivery(Delivery::Rendezvous);
                let mut send = peer
                    .is_initiator()
                    .then(|| peer.endpoint.start_send_am(am, pattern(1, len)));
                let offer = peer
                    .is_target()
                    .then(|| offers.next(&peer.worker))
                    .flatten();
                peer.barrier();
                if let (Some(send), "later") = (&mut send, what) {
                    assert!(!send.is_done());
                }
                peer.barrier();
                if let Some(offer) = offer.filter(|_| what != "drop") {
                    let room = len - usize::from(what == "too small");
                    let (result, into) = offer.start_recv(vec![0; room]).wait();
                    assert_eq!(
                        result.map_err(|error| error.kind()),
                        if room == len {
                            Ok(len)
                        } else {
                            Err(ErrorKind::Truncated)
                        }
                    );
                    assert_pattern(1, &into);
                }
                send.into_iter().for_each(|send| send.wait().0.unwrap());
            }
        }
    });
}

pub fn messages_wait_for_their_handler(subject: &Subject) {
    subject.pair(|peer| {
        for _ in 0..2 {
            for number in (0..20).filter(|_| peer.is_initiator()) {
                peer.endpoint.send_am(9, &[number]).unwrap();
            }
            catch_up(peer);
            if peer.is_target() {
                let (numbers, handler) = Inbox::of(|message| message.data()[0]);
                peer.worker.on_message(9, handler).unwrap();
                (0..20).for_each(|number| assert_eq!(numbers.next(&peer.worker), number));
                peer.worker.remove_message_handler(9).unwrap();
                assert_eq!((numbers.len(), peer.worker.unexpected_bytes()), (0, 0));
            }
            peer.barrier();
        }
    });
}
