//! The harness itself: a suite is worth nothing if a failing or hanging rank can pass.

use rucx_tests::{Network, Rank, Ranks, assert_pattern, pattern};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

fn pids(rank: &Rank) -> Vec<String> {
    let all = rank.all_gather(std::process::id().to_string().as_bytes());
    all.into_iter().flat_map(String::from_utf8).collect()
}

fn state(pid: &str) -> char {
    let status = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    status.rsplit(") ").next().unwrap().chars().next().unwrap()
}

#[test]
fn ranks_are_processes_or_threads_that_exchange_bytes() {
    for (ranks, shared) in [
        (Ranks::new(2), false),
        (Ranks::new(2).in_one_process(), true),
    ] {
        ranks.run(|rank| {
            let (pids, peer) = (pids(rank), 1 - rank.id());
            assert_eq!(pids[0] == pids[1], shared);
            rank.send(peer, &pattern(peer as u64, 1 << 20));
            rank.barrier_with(|| 0);
            assert_pattern(rank.id() as u64, &rank.try_recv(peer).unwrap());
        });
    }
}

#[test]
fn a_rank_gets_its_own_variables_and_wrapper() {
    let ranks = Ranks::new(2).env(0, "WAY", "0").wrap(1, ["env", "WAY=1"]);
    ranks.run(|rank| assert_eq!(std::env::var("WAY").unwrap(), rank.id().to_string()));
}

#[test]
fn a_rank_can_be_stopped_resumed_and_killed() {
    Ranks::new(2).run(|rank| {
        let pids = pids(rank);
        if rank.id() == 1 {
            rank.send(0, &rank.recv(0));
            rank.await_death();
        }
        rank.stop(1);
        assert_eq!(state(&pids[1]), 'T');
        rank.send(1, b"echo");
        rank.resume(1);
        assert_eq!(rank.recv(1), b"echo");
        rank.kill(1);
        assert_eq!(state(&pids[1]), 'Z');
        rank.barrier();
    });
}

#[test]
#[should_panic(expected = "rank 1 exited with status 101")]
fn a_panic_in_one_rank_fails_the_test() {
    Ranks::new(2).run(|rank| {
        assert_eq!(rank.id(), 0);
        rank.await_death();
    });
}

#[test]
#[should_panic(expected = "rank 0 did not finish")]
fn a_rank_that_exits_early_fails_the_test() {
    Ranks::new(1).run(|_| std::process::exit(0));
}

#[test]
#[should_panic(expected = "after 200ms")]
fn a_hang_fails_the_test() {
    let ranks = Ranks::new(1).deadline(Duration::from_millis(200));
    ranks.run(|rank| rank.await_death());
}

#[test]
#[ignore = "needs root"]
fn hosts_reach_each_other_over_the_bridge() {
    let network = Network::create(2);
    network.ranks().run(|rank| {
        let _listener = TcpListener::bind((Network::address(rank.id()), 7000)).unwrap();
        rank.barrier();
        TcpStream::connect((Network::address(1 - rank.id()), 7000)).unwrap();
        network.switch.shell("ip link show port1");
        rank.barrier();
    });
}
