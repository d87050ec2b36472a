//! Rings that are not polled, and workers that sleep.

use super::super::blocked::WATCHED;
use super::super::inbound::ALWAYS_POLLED;
use super::*;

impl Worker {
    fn announces(&mut self, link: Link) -> bool {
        self.connection(link).tx.as_ref().unwrap().must_announce()
    }
}

#[test]
fn quiet_rings_leave_the_polled_set_and_return_without_service() {
    let (mut a, mut b) = Worker::two();
    let links: Vec<_> = (0..70).map(|channel| a.connect(&b, channel)).collect();
    b.turn();
    links.iter().for_each(|&link| a.send(link, 0, 8));
    until(|| b.turn().frames.len() == 70 && b.lane.traffic.inbound.polled.len() <= ALWAYS_POLLED);
    // The sender has not had a turn, and so has not read the answers that carry the bell.
    for link in links {
        a.send(link, 1, 8);
        assert_eq!(b.lane.poll(&mut b.heard), 1);
        assert!(!b.is_readable() && !a.announces(link));
    }
}

#[test]
fn a_sender_without_the_bell_announces_by_socket() {
    let (mut a, mut b, link) = Worker::answered();
    a.send(link, 0, 8);
    b.fall_asleep();
    a.turn();
    a.connection(link).button = None;
    a.send(link, 1, 8);
    assert!(b.is_readable());
    assert_eq!(b.turn().order, "uff");
}

#[test]
fn only_the_first_sleep_has_a_grace_period_and_each_takes_one_wakeup() {
    let (mut a, mut b, link) = Worker::answered();
    a.send(link, 0, 8);
    assert_eq!(b.turn().order, "uf");
    assert!(matches!(b.lane.arm(), Armed::For(_)));
    b.fall_asleep();
    for number in 1..20 {
        a.send(link, number, 8);
        assert_eq!(b.socket(Link(0)).consume(), Some(true));
        a.send(link, number, 8);
        assert!(!b.is_readable());
        assert_eq!(b.lane.arm(), Armed::Busy);
        b.turn();
        assert_eq!(b.lane.arm(), Armed::Idle);
    }
}

#[test]
fn a_busy_ring_is_polled_again_once_its_worker_stops_sleeping() {
    let (mut a, mut b, link) = Worker::answered();
    a.send(link, 0, 8);
    b.fall_asleep();
    assert!(a.announces(link));
    until(|| {
        a.send(link, 0, 8);
        b.turn();
        !a.announces(link)
    });
}

#[test]
fn full_rings_leave_the_poll_and_report_room_without_service() {
    let (mut a, mut b) = Worker::two();
    let links: Vec<_> = (0..70).map(|channel| a.connect(&b, channel)).collect();
    b.turn();
    for &link in &links {
        assert!(a.fill(link, 8) > 0 && a.lane.await_room(link));
        assert!(a.lane.traffic.outbound.blocked.watched.len() <= WATCHED);
    }
    until(|| a.turn().rooms.is_empty() && !a.lane.traffic.outbound.blocked.needs_poll());
    until(|| b.turn().frames.iter().any(|it| it.0 == links[69]) && !b.is_readable());
    assert_eq!(a.lane.poll(&mut a.heard), links.len());
    assert!(links.iter().all(|link| a.heard.rooms.contains(link)));
}

#[test]
fn a_sender_of_files_is_woken_when_its_socket_has_room() {
    let (mut a, mut b, link) = Worker::answered();
    let file = SharedFile::create(c"test", 1).unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(a.socket(link), 1).unwrap();
    let is_refused = |&name: &u64| a.lane.send_file(link, name, &file) == Sent::NoRoom;
    let sent = (0..100).find(is_refused).unwrap();
    a.fall_asleep();
    assert!(a.lane.await_room(link) && a.turn().rooms.is_empty());
    assert!(b.turn().files.iter().map(|file| file.0).eq(0..sent));
    assert!(a.is_readable());
    a.fall_asleep();
    assert_eq!(a.heard.rooms, [link]);
    assert_eq!(a.lane.send_file(link, 0, &file), Sent::Done);
}
