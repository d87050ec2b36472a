//! Frames of every form, and the pool.

use super::super::outbound::EARLY_FRAMES;
use super::super::pool::{CHUNK, CHUNKS, SHARE};
use super::super::ring::{SLOTS, SPILL};
use super::*;

#[test]
fn what_was_sent_outlives_its_sender_and_comes_before_the_end() {
    for (len, room) in [
        (8, SLOTS as usize),
        (2048, SPILL / 2048),
        (CHUNK, SHARE + SPILL / CHUNK),
    ] {
        let (mut a, mut b, link) = Worker::answered();
        assert_eq!(a.fill(link, len), room as u64);
        drop(a);
        assert_eq!(b.cause().kind(), ErrorKind::PeerFailed);
        assert_eq!(b.heard.order, format!("u{}d", "f".repeat(room)));
        assert!(b.numbers().into_iter().eq(0..room as u64));
    }
}

#[test]
fn a_few_small_frames_to_a_peer_that_has_not_answered_need_no_ring() {
    let (mut a, mut b, link) = Worker::dialled();
    let early = u64::from(EARLY_FRAMES);
    (0..early).for_each(|number| a.send(link, number, 100));
    assert!(a.connection(link).tx.is_none());
    a.send(link, early, 100);
    assert!(a.connection(link).tx.is_some());
    drop(a);
    b.cause();
    assert!(b.numbers().into_iter().eq(0..=early));
}

#[test]
fn a_worker_reaches_itself_on_one_link() {
    let mut a = Worker::new();
    let link = a.lane.connect(&a.me(), &a.lane.address(), 0).unwrap();
    a.send(link, 0, CHUNK);
    a.fall_asleep();
    a.send(link, 1, 8);
    assert!(a.is_readable());
    assert_eq!(a.turn().order, "ff");
    assert!(a.heard.frames.iter().all(|frame| frame.0 == link));
    a.send(link, 2, CHUNK);
    a.lane.disconnect(link);
    assert_eq!((a.connections().count(), available(&a)), (0, CHUNKS));
}

fn available(worker: &Worker) -> usize {
    let pool = worker.lane.traffic.outbound.pool.as_ref();
    pool.unwrap().available()
}

/// A worker whose whole pool is held by a peer that has not looked yet.
fn exhausted() -> (Worker, Worker, Vec<Link>) {
    let (mut a, holder) = Worker::two();
    let channels = 0..(CHUNKS / SHARE) as u32;
    let links: Vec<_> = channels.map(|it| a.connect(&holder, it)).collect();
    for &link in &links {
        a.fill(link, CHUNK);
    }
    assert_eq!(available(&a), 0);
    (a, holder, links)
}

#[test]
fn large_frames_advance_while_others_hold_the_pool() {
    let ((mut a, _holder, _), mut b) = (exhausted(), Worker::new());
    let link = a.connect(&b, 0);
    for number in 0..50 {
        a.send(link, number, CHUNK - 100 * number as usize);
        until(|| b.turn().frames.len() as u64 > number);
    }
    assert!(b.numbers().into_iter().eq(0..50));
}

#[test]
fn stalled_peers_are_left_with_their_pool_and_others_get_a_new_one() {
    let ((mut a, mut holder, links), mut b) = (exhausted(), Worker::new());
    let link = a.connect(&b, 0);
    until(|| {
        a.send(link, 0, CHUNK);
        b.turn();
        available(&a) > 0
    });
    assert!(a.fill(link, CHUNK) > SHARE as u64);
    until(|| holder.turn().frames.len() == CHUNKS + 4 * SPILL / CHUNK);
    until(|| {
        a.send(links[0], 0, CHUNK);
        holder.turn();
        a.connection(links[0]).our_pool == 2
    });
    a.send(links[0], 77, CHUNK);
    until(|| holder.turn().frames.last().unwrap().2 == [77]);
    assert!(holder.numbers().len() > CHUNKS && holder.heard.downs.is_empty());
}

#[test]
fn chunks_come_back_from_links_that_have_gone_quiet() {
    let ((mut a, mut holder, _), mut b) = (exhausted(), Worker::new());
    until(|| holder.turn().frames.len() >= CHUNKS + 4 * SPILL / CHUNK);
    let link = a.connect(&b, 0);
    until(|| {
        a.send(link, 0, CHUNK);
        b.turn();
        available(&a) > CHUNKS / 2
    });
}

#[test]
fn chunks_come_back_from_a_dead_peer() {
    let (mut a, holder, links) = exhausted();
    drop(holder);
    until(|| a.turn().downs.len() == links.len());
    assert_eq!((a.connections().count(), available(&a)), (0, CHUNKS));
}

#[test]
fn chunks_of_a_closed_link_are_not_reused_while_its_peer_may_read_them() {
    let ((mut a, mut holder, links), b) = (exhausted(), Worker::new());
    links.iter().for_each(|&link| a.lane.disconnect(link));
    assert_eq!(a.try_send(links[0], 0, 8), Sent::Invalid);
    let link = a.connect(&b, 0);
    while a.try_send(link, 999, CHUNK) == Sent::Done {}
    until(|| holder.turn().downs.len() == links.len());
    assert_eq!(holder.numbers().len(), CHUNKS + 4 * SPILL / CHUNK);
    assert_eq!(a.connections().count(), 1);
}
