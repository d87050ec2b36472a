//! Acceptors and diallers in one process, facing each other or a bare socket.

use crate::bare::{Kind, Mock, closed_port, last_words, visit};
use rucx_tests::{PATIENCE, wait_for, wait_until};
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;
use ucs::event::wait_readable;
use ucs::{ErrorKind, Result, Settings};
use uct::listen::{Acceptor, Answer, Caller, Dialler};

/// The longest greeting or reply.
const MAX_PAYLOAD: usize = 8 << 10;

fn bind(address: impl Into<SocketAddr>) -> Result<Acceptor> {
    let mut settings = Settings::default();
    settings.handshake_timeout = Duration::from_millis(30);
    Acceptor::bind(address.into(), &settings)
}

fn server() -> Acceptor {
    bind((Ipv4Addr::LOCALHOST, 0)).unwrap()
}

fn dial(targets: &[SocketAddr], greeting: &[u8]) -> Dialler {
    Dialler::start(targets.into(), None, greeting.into(), &Settings::default()).unwrap()
}

fn meet(acceptor: &mut Acceptor, dialler: &mut Dialler) -> Caller {
    wait_for("the other side", || {
        assert!(dialler.poll().is_none());
        acceptor.poll()
    })
}

/// The outcome, sleeping as a worker would.
fn outcome(dialler: &mut Dialler) -> Result<Answer> {
    wait_for("the other side", || {
        wait_readable(dialler.descriptor(), dialler.wake_in().or(Some(PATIENCE)));
        dialler.poll()
    })
}

fn failure(mut dialler: Dialler) -> ErrorKind {
    outcome(&mut dialler).unwrap_err().kind()
}

#[test]
fn the_largest_greeting_and_reply_arrive_with_both_addresses() {
    let mut acceptor = server();
    let source = Some(([127, 0, 0, 2], 0).into());
    let (targets, greeting) = (vec![acceptor.local_addr()], vec![1; MAX_PAYLOAD]);
    let mut dialler = Dialler::start(targets, source, greeting, &Settings::default()).unwrap();
    assert!(wait_readable(acceptor.descriptor(), Some(PATIENCE)));
    let caller = meet(&mut acceptor, &mut dialler);
    let ends = (caller.peer_addr(), caller.local_addr());
    assert_eq!(caller.greeting(), [1; MAX_PAYLOAD]);
    assert_eq!((dialler.addresses(), dialler.wake_in()), (Some(ends), None));
    caller.accept(&[2; MAX_PAYLOAD]).unwrap();
    let answer = outcome(&mut dialler).unwrap();
    assert_eq!((answer.local, answer.peer), ends);
    assert!(answer.reply == [2; MAX_PAYLOAD] && answer.local.ip() == Ipv4Addr::new(127, 0, 0, 2));
    assert!(dialler.poll().is_none() && acceptor.poll().is_none());
}

#[test]
fn the_ipv6_wildcard_takes_both_families_and_is_free_again_at_once() {
    let mut acceptor = bind((Ipv6Addr::UNSPECIFIED, 0)).unwrap();
    let bound = acceptor.local_addr();
    for ip in ["127.0.0.1", "::1"] {
        let target = SocketAddr::new(ip.parse().unwrap(), bound.port());
        let mut dialler = dial(&[target], b"");
        let caller = meet(&mut acceptor, &mut dialler);
        assert_eq!(caller.local_addr(), target);
        caller.accept(b"").unwrap();
        outcome(&mut dialler).unwrap();
    }
    assert_eq!(bind(bound).unwrap_err().kind(), ErrorKind::Busy);
    drop(acceptor);
    bind(bound).unwrap();
}

#[test]
fn rejection_absence_and_death_differ_and_only_absence_moves_on() {
    let (mut acceptor, spare, (closed, _held)) = (server(), Mock::new(), closed_port());
    assert_eq!(failure(dial(&[closed], b"")), ErrorKind::Unreachable);

    let targets = [closed, acceptor.local_addr(), spare.address()];
    let mut dialler = dial(&targets, b"");
    drop(meet(&mut acceptor, &mut dialler));
    assert_eq!(failure(dialler), ErrorKind::Rejected);

    let dialler = dial(&targets, b"");
    drop(acceptor);
    assert_eq!(failure(dialler), ErrorKind::PeerFailed);
    assert!(spare.try_accept().is_none());
}

#[test]
fn a_greeting_is_repeated_only_when_the_server_says_that_it_was_not_heard() {
    let mock = Mock::new();
    let mut dialler = dial(&[mock.address()], b"hi");
    for last_word in [Kind::Again.with(&[]), vec![]] {
        let (mut stream, greeting) = mock.answer(|| assert!(dialler.poll().is_none()));
        assert_eq!(greeting, b"hi");
        stream.write_all(&last_word).unwrap();
    }
    assert_eq!(failure(dialler), ErrorKind::PeerFailed);
    assert!(mock.try_accept().is_none());
}

#[test]
fn strangers_are_dropped_while_a_caller_may_wait_for_its_answer() {
    let mut acceptor = server();
    let mut dialler = dial(&[acceptor.local_addr()], b"");
    let caller = meet(&mut acceptor, &mut dialler);
    let hello = Kind::Hello.with(b"x");
    for said in [&b"GET / HTTP/1.0\r\n\r\n"[..], b"", b"rucx\x09", &hello] {
        let stranger = visit(acceptor.local_addr(), said);
        last_words(&stranger, || assert!(acceptor.poll().is_none()));
    }
    assert!(dialler.poll().is_none() && acceptor.wake_in().is_none());
    caller.accept(b"late").unwrap();
    assert_eq!(outcome(&mut dialler).unwrap().reply, b"late");
}

#[test]
fn a_silent_connection_sets_the_acceptors_timer() {
    let mut acceptor = server();
    let _silent = visit(acceptor.local_addr(), b"");
    wait_until("the other side", || {
        acceptor.poll().is_none() && acceptor.wake_in().is_some()
    });
}

#[test]
fn too_much_to_say_and_a_client_that_left_are_errors() {
    let (mut acceptor, settings) = (server(), Settings::default());
    let (targets, long) = (vec![acceptor.local_addr()], vec![0; MAX_PAYLOAD + 1]);
    let mut dialler = dial(&targets, b"");
    for cause in [
        Dialler::start(targets.clone(), None, long.clone(), &settings).unwrap_err(),
        Dialler::start(vec![], None, vec![], &settings).unwrap_err(),
        meet(&mut acceptor, &mut dialler).accept(&long).unwrap_err(),
    ] {
        assert_eq!(cause.kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(failure(dialler), ErrorKind::Rejected);
    wait_until("the other side", || {
        let caller = meet(&mut acceptor, &mut dial(&targets, b""));
        (caller.accept(b"")).is_err_and(|cause| cause.kind() == ErrorKind::PeerFailed)
    });
}
