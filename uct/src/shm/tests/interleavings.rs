//! The ring and the bell under loom, with two slots and a spill area of their size.
//!
//! It runs the code of CPUs other than x86, which has fences and no grace period.

use super::super::bell::{Bell, BellArea, Button};
use super::super::ring::{Receiver, RingArea, SHORT, SLOTS, Sender, Step};
use super::body;
use crate::Header;
use loom::thread;

fn ring() -> (Sender, Receiver) {
    let area = RingArea::model();
    (Sender::new(area.clone()), Receiver::new(area).unwrap())
}

fn try_send(ring: &mut Sender, number: u64, len: usize) -> bool {
    let (header, bytes) = (Header::new(1, [number]), body(number, len));
    ring.refresh().unwrap();
    if !ring.has_slot() {
        return false;
    }
    if len > SHORT {
        return ring.write_spilled(&header, bytes[..].into());
    }
    ring.write_inline(&header, bytes[..].into());
    true
}

fn receive(ring: &mut Receiver, number: u64, len: usize) -> Step {
    ring.check().unwrap();
    let check = |header: &Header, got: ucs::View<'_>| {
        assert_eq!(header.used(), [number]);
        assert_eq!(got.to_vec(), body(number, len));
        true
    };
    ring.step(|_| None, check)
}

#[test]
fn loom_frames_arrive_whole_while_slots_and_spill_are_reused() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    for lens in [[8, SHORT, 8], [128, 128, 128], [256, 8, 200]] {
        // Each side goes on until it would have to wait, since loops that spin take loom minutes.
        model.check(move || {
            let (mut tx, mut rx) = ring();
            let frames = move || (0..).zip(lens);
            assert!(try_send(&mut tx, 0, lens[0]));
            let send = move |&(number, len): &(u64, usize)| try_send(&mut tx, number, len);
            let sender = thread::spawn(move || 1 + frames().skip(1).take_while(send).count());
            let mut take =
                |&(number, len): &(u64, usize)| receive(&mut rx, number, len) == Step::Delivered;
            let early = frames().take_while(&mut take).count();
            let sent = sender.join().unwrap();
            assert_eq!(early + frames().skip(early).take_while(take).count(), sent);
        });
    }
}

#[test]
fn loom_a_sender_that_sleeps_for_room_sees_it_or_is_woken() {
    loom::model(|| {
        let (mut tx, mut rx) = ring();
        assert!((0..SLOTS).all(|number| try_send(&mut tx, number.into(), 8)));
        let sender = thread::spawn(move || tx.await_room(0));
        let woken = receive(&mut rx, 0, 8) == Step::Wake;
        assert!(sender.join().unwrap() || woken);
    });
}

#[test]
fn loom_a_credit_that_the_sender_has_seen_does_not_use_up_its_wakeup() {
    loom::model(|| {
        let (mut tx, mut rx) = ring();
        assert!(try_send(&mut tx, 0, 8) && try_send(&mut tx, 1, 8));
        let sender = thread::spawn(move || try_send(&mut tx, 2, 8) && !tx.await_room(1));
        receive(&mut rx, 0, 8);
        let waits = sender.join().unwrap();
        assert_eq!(receive(&mut rx, 1, 8) == Step::Wake, waits);
    });
}

#[test]
fn loom_a_frame_is_seen_or_announced_when_its_ring_stops_being_polled() {
    loom::model(|| {
        let (mut tx, rx) = ring();
        let sender = thread::spawn(move || try_send(&mut tx, 0, 8) && tx.must_announce());
        rx.ask_for_announcements(true);
        let seen = rx.peek().is_some();
        assert!(sender.join().unwrap() || seen);
    });
}

#[test]
fn loom_a_receiver_that_sleeps_hears_the_bell_or_is_woken() {
    loom::model(|| {
        let ((mut tx, mut rx), area) = (ring(), BellArea::model());
        let (mut bell, mut button) = (Bell::new(area.clone()), Button::new(area, 70));
        rx.ask_for_announcements(true);
        let sender =
            thread::spawn(move || try_send(&mut tx, 0, 8) && tx.must_announce() && button.press());
        let mut heard = false;
        bell.answer(|bit| heard = bit == 70);
        if heard {
            assert_eq!(receive(&mut rx, 0, 8), Step::Delivered);
        }
        let busy = bell.arm();
        assert!(sender.join().unwrap() || heard || busy);
    });
}

#[test]
fn loom_an_answer_loses_no_press_of_another_link() {
    loom::model(|| {
        let area = BellArea::model();
        let (bell, mut bits) = (Bell::new(area.clone()), Vec::new());
        Button::new(area.clone(), 1).press();
        let sender = thread::spawn(move || Button::new(area, 2).press());
        bell.answer(|bit| bits.push(bit));
        sender.join().unwrap();
        bell.answer(|bit| bits.push(bit));
        assert_eq!(bits, [1, 2]);
    });
}
