//! Peers that write what no honest one would, to a socket or to shared memory.

use super::super::fuzz::{fuzz_ring, fuzz_shm_hello};
use super::super::listener::UnixListener;
use super::super::message::{End, Hello, Label, Message, PINNED};
use super::super::pool::{CHUNK, CHUNKS};
use super::super::ring::*;
use super::super::socket::Next;
use super::*;
use crate::accept::Listener;
use std::sync::atomic::Ordering::Relaxed;

const VERSIONS: &str = "wire version 9, but this library has wire version 5";
const MAX_SILENT: usize = UnixListener::MAX_SILENT;

pub fn hello(to: &Worker) -> Message {
    let (Identity { id, secret, .. }, serial, link) = (to.me(), 1, u32::MAX);
    Message::Hello(Hello {
        from: 1,
        to: id.0,
        secret: secret.0,
        channel: 0,
        end: End { serial, link },
        flags: PINNED,
        ..Hello::default()
    })
}

/// A connection to `worker` that has sent these packets.
pub fn stranger(worker: &Worker, packets: &[&[u8]]) -> Socket {
    let listener = &worker.lane.setup.queue.listener;
    let (fd, address) = listener.address.unconnected().unwrap();
    rustix::net::connect(&fd, &address).unwrap();
    for packet in packets {
        rustix::io::write(&fd, packet).unwrap();
    }
    Socket::new(fd, &worker.lane.setup.home.events)
}

/// A worker, the socket of a peer that has sent it a ring with one good frame, and that ring.
fn with_ring() -> (Worker, Socket, RingArea) {
    let worker = Worker::new();
    let file = SharedFile::create(c"test", RING_SIZE).unwrap();
    let socket = stranger(&worker, &[&hello(&worker).encode()]);
    Sender::new(RingArea::map(&file).unwrap()).write_inline(&Header::new(0, []), View::EMPTY);
    socket.send(&Message::Ring(0), Some(&file)).unwrap();
    (worker, socket, RingArea::map(&file).unwrap())
}

#[track_caller]
fn assert_malformed(worker: &mut Worker, order: &str, words: &str) {
    assert_says(&worker.cause(), ErrorKind::Malformed, words);
    assert_eq!(worker.heard.order, order);
    worker.fall_asleep();
}

#[test]
fn an_impossible_frame_takes_the_link_down_after_the_good_ones() {
    let pool = SharedFile::create(c"test", CHUNKS * CHUNK).unwrap();
    for (form, len, place) in [
        (5, 0, 0),
        (0, 121, 0),
        (4, 89, 0),
        (0x40, 0, 0),
        (SPILLED | POOLED, 8, 0),
        (SPILLED | 5, 8, 0),
        (SPILLED, 8, 1),
        (SPILLED, 65, SPILL - 64),
        (SPILLED, 65, usize::MAX - 63),
        (SPILLED, CHUNK + 1, 0),
        (POOLED, CHUNK + 1, CHUNKS - 1),
        (POOLED, 8, CHUNKS),
        (POOLED, 8, usize::MAX),
    ] {
        let (mut worker, socket, ring) = with_ring();
        socket.send(&Message::Pool(1), Some(&pool)).unwrap();
        let (slot, control) = (slot_at(1), Control::pack(2, len, 0, form));
        ring.word(slot + PLACE_AT).store(place as u64, Relaxed);
        ring.word(slot).store(control, Relaxed);
        assert_malformed(&mut worker, "ufd", "size or place");
    }
}

#[test]
fn a_wrong_sequence_signature_or_missing_pool_takes_the_link_down() {
    let control = |sequence, form| Control::pack(sequence, 0, 0, form);
    for (offset, word, order, words) in [
        (slot_at(1), control(77, 0), "ufd", "out of sequence"),
        (slot_at(1), control(2, POOLED), "ufd", "pool"),
        (SIGNATURE_AT, 0, "ud", "signature"),
    ] {
        let (mut worker, _socket, ring) = with_ring();
        ring.word(offset).store(word, Relaxed);
        assert_malformed(&mut worker, order, words);
    }
}

#[test]
fn an_impossible_count_of_consumed_frames_takes_the_link_down() {
    for word in [u64::from(SLOTS) + 1, 64 << 32, u64::MAX] {
        let (mut a, b) = Worker::two();
        let socket = stranger(&a, &[&hello(&a).encode()]);
        let link = a.turn().ups[0];
        a.fill(link, 8);
        let is_ring = || matches!(socket.peek(), Ok(Next::Message(Message::Ring(_), _)));
        until(|| is_ring() || socket.consume().is_none());
        let Ok(Next::Message(Message::Ring(0), file)) = socket.peek() else {
            panic!("no ring")
        };
        let ring = RingArea::map(&file.open().unwrap()).unwrap();
        ring.word(CONSUMED_AT).store(word, Relaxed);
        assert_eq!(a.try_send(link, 0, 8), Sent::NoRoom);
        assert_malformed(&mut a, "ud", "consumed");
        assert_eq!(a.connect(&b, 0), link);
    }
}

#[test]
fn a_bad_control_message_takes_the_link_down() {
    let small = SharedFile::create(c"test", 4096).unwrap();
    let frame = |turn, len| Message::Frame(Label::new(turn, &Header::new(0, [])), vec![0; len]);
    for (message, file, words) in [
        (Message::Ring(0), Some(&small), "out of turn"),
        (Message::Pool(1), Some(&small), "too small"),
        (Message::Pool(1), None, "no descriptor"),
        (Message::File(1), None, "no descriptor"),
        (frame(0, 8), None, "out of turn"),
        (frame(0, CHUNK + 1), None, "too long"),
    ] {
        let (mut worker, socket, _ring) = with_ring();
        socket.send(&message, file).unwrap();
        assert_malformed(&mut worker, "ufd", words);
    }
    let mut worker = Worker::new();
    let _socket = stranger(&worker, &[&hello(&worker).encode(), &frame(1, 8).encode()]);
    assert_malformed(&mut worker, "ud", "out of turn");
}

#[test]
fn a_bad_hello_is_told_why_and_ends_only_its_connection() {
    let (mut a, mut b, link) = Worker::dialled();
    let good = hello(&b).encode().to_vec();
    let flipped = |at: usize| {
        let mut packet = good.clone();
        packet[at] ^= 9 ^ ucs::codec::WIRE_VERSION;
        packet
    };
    for (packet, words) in [
        (b"GET / HTTP/1.1\r\n".to_vec(), "does not speak rucx"),
        (flipped(4), VERSIONS),
        (flipped(14), "another worker"),
        (flipped(22), "wrong secret"),
        (good[..30].to_vec(), "cut short"),
        ([&good[..], &[0; 9000]].concat(), "too long"),
        (Message::Wake.encode().to_vec(), "no hello"),
    ] {
        let socket = stranger(&b, &[&packet]);
        assert_eq!(b.turn().order, "u");
        let Ok(Next::Message(Message::Refusal(_, why), _)) = socket.peek() else {
            panic!("no refusal: {words}")
        };
        assert!(why.contains(words), "{why}");
        assert_eq!((socket.consume(), socket.consume()), (Some(true), None));
    }
    a.send(link, 0, 8);
    until(|| b.turn().order == "uf");
}

#[test]
fn a_dialler_names_both_versions_when_the_answer_has_another() {
    let (mut a, b, _) = Worker::dialled();
    let accepted = rustix::net::accept(&*b.lane.setup.queue.listener).unwrap();
    rustix::io::write(&accepted, b"rucx\x09 and whatever that version says").unwrap();
    assert_malformed(&mut a, "d", VERSIONS);
}

#[test]
fn silent_connections_are_capped_and_keep_no_honest_peer_out() {
    let (mut a, mut b, link) = Worker::dialled();
    let silent: Vec<_> = (0..MAX_SILENT + 40).map(|_| stranger(&b, &[])).collect();
    let late = a.connect(&b, 1);
    a.send(link, 0, 8);
    a.send(late, 1, 8);
    until(|| b.turn().order == "ufuf");
    let kept = silent.iter().filter(|socket| !socket.is_readable());
    assert_eq!(kept.count(), MAX_SILENT);
}

#[test]
fn a_silent_connection_times_out_and_a_silent_link_does_not() {
    let (mut a, mut b) = (Worker::new(), Worker::with_timeout(Duration::ZERO));
    let (link, silent) = (a.connect(&b, 0), stranger(&b, &[]));
    b.fall_asleep();
    assert_eq!(silent.consume(), None);
    a.send(link, 0, 8);
    until(|| b.turn().order == "uf");
}

#[test]
fn random_damage_never_panics() {
    let (mut roll, good) = (dice(1), hello(&Worker::new()).encode());
    for _ in 0..300 {
        let mut ring = vec![0; slot_at(8)];
        for count in 0..8 {
            let form = [0, SPILLED, POOLED][roll(3)] | roll(5) as u8;
            let control = Control::pack(count + 1, roll(1 << 16) >> roll(16), 0, form);
            ring[slot_at(count)..][..8].copy_from_slice(&control.to_ne_bytes());
            ring[slot_at(count) + PLACE_AT..][..8]
                .copy_from_slice(&(roll(256) << roll(12)).to_ne_bytes());
        }
        let mut packet = good.to_vec();
        for bytes in [&mut ring, &mut packet] {
            let at = roll(bytes.len());
            bytes[at] = roll(256) as u8;
        }
        fuzz_ring(&ring);
        fuzz_shm_hello(&packet);
        fuzz_shm_hello(&packet[..roll(packet.len())]);
    }
}
