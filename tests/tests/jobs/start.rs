//! Start-up through rank 0, with threads as the ranks.

use crate::{Ports, assert_fails};
use rucx_tests::{PATIENCE, Ranks, wait_for};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{JoinHandle, spawn};
use std::time::Duration;
use ucp::ErrorKind::*;
use ucp::Result;
use ucp::job::{Job, JobBuilder};

const BRIEF: Duration = Duration::from_millis(300);

fn place(ports: &Ports, rank: usize, size: usize) -> JobBuilder {
    let builder = Job::builder().meet_at("127.0.0.1", ports.first, rank, size);
    builder.timeout(PATIENCE)
}

fn start(builder: JobBuilder) -> JoinHandle<Result<()>> {
    spawn(|| builder.join()?.finish())
}

fn dial(ports: &Ports) -> TcpStream {
    let dial = || TcpStream::connect(("127.0.0.1", ports.first)).ok();
    wait_for("rank 0 to listen", dial)
}

#[test]
fn a_time_out_names_the_missing_ranks_on_every_rank_that_came() {
    let ports = Ports::reserve();
    let root = start(place(&ports, 0, 6));
    drop(dial(&ports));
    let impatient = place(&ports, 2, 6).timeout(BRIEF).join();
    assert_fails(impatient, TimedOut, "without ranks 1, 3-5 of 6");
    assert_fails(root.join().unwrap(), TimedOut, "without ranks 1, 3-5 of 6");

    let alone = |rank| place(&ports, rank, 2).timeout(BRIEF).join();
    assert_fails(alone(0), TimedOut, "without rank 1 of 2");
    assert_fails(alone(1), TimedOut, "without rank 0 of 2");
}

#[test]
fn strangers_and_wrong_ranks_are_turned_away_without_harm() {
    let ports = Ports::reserve();
    let member = |rank, size| place(&ports, rank, size).secret("ours");
    let root = start(member(0, 3));
    let mut strangers: Vec<_> = (0..140).map(|_| dial(&ports)).collect();
    strangers[139].write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    for secret in ["", "theirs"] {
        let stranger = member(1, 3).secret(secret).join();
        assert_fails(stranger, PermissionDenied, "RUCX_JOB_SECRET");
    }
    assert_fails(member(1, 4).join(), InvalidInput, "job of 4 ranks");
    assert_fails(member(3, 3).join(), InvalidInput, "no rank 3");
    assert_fails(member(0, 3).join(), Busy, &format!("port {}", ports.first));

    let mut twins = vec![start(member(1, 3)), start(member(1, 3))];
    let refused = || twins.iter().position(JoinHandle::is_finished);
    let refused = twins.remove(wait_for("one twin to be refused", refused));
    assert_fails(refused.join().unwrap(), InvalidInput, "claim rank 1");
    for rank in [start(member(2, 3)), twins.remove(0), root] {
        rank.join().unwrap().unwrap();
    }
}

#[test]
fn nothing_is_sent_to_another_program_on_the_port() {
    let ports = Ports::reserve();
    let listener = TcpListener::bind(("127.0.0.1", ports.first)).unwrap();
    let other = start(place(&ports, 1, 2));
    let (mut stream, mut heard) = (listener.accept().unwrap().0, Vec::new());
    stream.write_all(b"220 hi\n").unwrap();
    stream.read_to_end(&mut heard).unwrap();
    assert_eq!(heard, b"");

    // Rank 1 was first, and is still trying.
    drop(listener);
    place(&ports, 0, 2).join().unwrap().finish().unwrap();
    other.join().unwrap().unwrap();
}

#[test]
fn the_failure_of_a_local_process_reaches_the_one_that_started_it() {
    // The processes that rank 0 starts are this test again, and come to the same closure.
    Ranks::new(1).run(|_| {
        if std::env::var_os("RUCX_JOB_PARENT").is_some() {
            std::process::exit(3);
        }
        let joined = Job::builder().local(2).join();
        assert_fails(joined, PeerFailed, "rank 1 ended before it had joined");
    });
    Ranks::new(1).run(|_| {
        let job = Job::builder().local(3).join().unwrap();
        match (job.rank(), job.finish()) {
            (0, finished) => assert_fails(finished, PeerFailed, "rank 2 failed"),
            (rank, finished) => std::process::exit((rank == 2 || finished.is_err()).into()),
        }
    });
}

#[test]
fn waiting_ranks_sleep() {
    fn cpu_time() -> Duration {
        let stat = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
        Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())
    }
    let (ports, delay) = (Ports::reserve(), Duration::from_secs(1));
    // Rank 1 waits for rank 0 to listen, then both for rank 2, and for it again in a barrier.
    let ranks = [(1, 0, 0), (0, 1, 0), (2, 2, 1)].map(|(rank, before, after)| {
        let builder = place(&ports, rank, 3);
        spawn(move || {
            std::thread::sleep(before * delay);
            let job = builder.join().unwrap();
            std::thread::sleep(after * delay);
            job.finish().unwrap();
            cpu_time()
        })
    });
    for rank in ranks {
        let used = rank.join().unwrap();
        assert!(used < delay / 4, "a rank used {used:?} of CPU");
    }
}
