//! Limits, users and death. These belong to a whole process, so each test runs in a new one.

use super::super::pool::CHUNK;
use super::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use ucs::ErrorKind::PermissionDenied;
use ucs::codec::Reader;

const ARGUMENT: &str = "RUCX_TEST_SHM";

/// Runs the calling test again. It finds `argument` in [`ARGUMENT`].
fn again(argument: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let test = std::thread::current();
    command.env(ARGUMENT, argument);
    command.args([test.name().unwrap(), "--exact", "--include-ignored"]);
    command
}

fn alone(test: fn()) {
    if std::env::var_os(ARGUMENT).is_some() {
        return test();
    }
    let output = again("alone").output().unwrap();
    let output = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.contains(" 1 passed"), "{output}");
}

fn become_user(uid: u32) {
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::seteuid(uid) }, 0);
}

fn set_limit(resource: Resource, current: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current, maximum }).unwrap();
}

#[test]
fn a_link_whose_ring_cannot_be_made_sends_by_socket_until_it_can() {
    alone(|| {
        let (mut a, mut b, link) = Worker::answered();
        set_limit(Resource::Fsize, Some(4096));
        for number in 0..40 {
            a.send(link, number, CHUNK >> (number % 16));
            b.turn();
        }
        set_limit(Resource::Fsize, None);
        a.send(link, 40, 8);
        assert!(a.connection(link).tx.is_some());
        until(|| b.turn().frames.len() == 41);
        assert!(b.numbers().into_iter().eq(0..41));
    });
}

#[test]
fn links_beyond_half_of_the_descriptors_hold_none() {
    alone(|| {
        set_limit(Resource::Nofile, Some(128));
        let (mut a, mut b) = Worker::two();
        let links: Vec<_> = (0..500).map(|channel| a.connect(&b, channel)).collect();
        for (round, len) in [(1, 8), (2, 8), (3, CHUNK)] {
            for &link in &links {
                until(|| {
                    assert!(a.turn().downs.is_empty() && b.turn().downs.is_empty());
                    a.try_send(link, round, len) == Sent::Done
                });
            }
            b.fall_asleep();
            assert_eq!(b.numbers().len(), 500 * round as usize);
        }
        assert!(a.sockets() + b.sockets() <= 64);
        drop(a);
        until(|| b.turn().downs.len() == 500);
    });
}

#[test]
#[ignore = "needs root"]
fn another_user_is_refused_in_both_directions() {
    alone(|| {
        let (mut root, mut other) = Worker::two();
        become_user(4321);
        let cause = other.lane.connect(&root.me(), &root.lane.address(), 0);
        assert_says(&cause.unwrap_err(), PermissionDenied, "4321 and 0");
        // A dialler that skips its own check.
        let socket = super::hostile::stranger(&root, &[&super::hostile::hello(&root).encode()]);
        become_user(0);
        assert_eq!(root.turn().order, "");
        assert_eq!((socket.consume(), socket.consume()), (Some(true), None));
    });
}

#[test]
#[ignore = "needs root"]
fn no_link_waits_for_the_descriptors_that_a_third_party_leaves_unread() {
    alone(|| {
        // The count is the user's, and root has no limit.
        become_user(4322);
        set_limit(Resource::Nofile, Some(128));
        let ((mut a, _stopped, first), mut b) = (Worker::dialled(), Worker::new());
        let file = SharedFile::create(c"test", 1).unwrap();
        while a.lane.send_file(first, 0, &file) == Sent::Done {}
        let link = a.connect(&b, 0);
        for number in 0..100 {
            until(|| b.turn().downs.is_empty() && a.try_send(link, number, CHUNK) == Sent::Done);
        }
        assert!(a.connection(link).tx.is_none());
        drop(a);
        b.cause();
        assert!(b.numbers().into_iter().eq(0..100));
    });
}

#[test]
fn a_peer_is_dead_even_if_its_child_holds_its_socket() {
    if let Ok(argument) = std::env::var(ARGUMENT) {
        let bytes: Vec<u8> = argument.split(',').map(|it| it.parse().unwrap()).collect();
        let (mut from, mut a) = (Reader::new("argument", &bytes), Worker::new());
        let peer = Identity::read(&mut from).unwrap();
        let link = a.lane.connect(&peer, from.rest(), 0).unwrap();
        a.send(link, 0, 8);
        let socket = a.socket(link).as_fd().try_clone_to_owned().unwrap();
        // It lives until the test closes the standard input that it inherits.
        std::mem::forget(Command::new("cat").stdout(socket).spawn());
        std::thread::park_timeout(Duration::from_secs(120));
        return;
    }
    let (mut b, mut bytes) = (Worker::new(), Vec::new());
    b.me().write(&mut bytes);
    bytes.extend(b.lane.address());
    let argument: Vec<_> = bytes.iter().map(u8::to_string).collect();
    let mut command = again(&argument.join(","));
    command.stdin(Stdio::piped()).stdout(Stdio::null());
    let mut peer = command.spawn().unwrap();
    let mut input = peer.stdin.take().unwrap();
    // Once this has been read, `cat` runs. It is a message that the socket may carry.
    std::io::Write::write_all(&mut input, &super::super::message::Message::Wake.encode()).unwrap();
    until(|| b.turn().order == "uf" && rustix::io::ioctl_fionread(&input) == Ok(0));
    b.fall_asleep();
    peer.kill().unwrap();
    peer.wait().unwrap();
    assert!(b.is_readable());
    assert_eq!(b.cause().kind(), ErrorKind::PeerFailed);
    b.fall_asleep();
}
