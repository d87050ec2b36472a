//! Peers that are walled off from each other in some way, with every lane to choose from.

use crate::process::output;
use crate::side::{Side, run};
use rucx_tests::{Network, Ranks, assert_pattern, pattern};
use std::time::Duration;
use ucp::{Context, Operation, Protocol, RemoteRegion};

const LEN: usize = 3 << 20;
const NO_SHM: &str = "is not reached through shm";
const NO_PROC: &str = "reached by messages until its owner sends its file";

fn logging(ranks: Ranks) -> Ranks {
    ranks
        .env_all("UCX_TLS", "shm,tcp")
        .env_all("UCX_LOG_LEVEL", "info")
}

/// Both ranks start through these words.
fn each_in(words: &[&str]) -> Ranks {
    logging(Ranks::new(2)).wrap(0, words).wrap(1, words)
}

fn is_mapped(remote: &RemoteRegion) -> bool {
    remote.choice(Operation::Atomic, 8).unwrap().protocol == Protocol::Direct
}

/// Moves data both ways on `lane`, twice. Each of `notices` must be logged once, and no other.
fn work_together(side: &Side<'_>, lane: &str, notices: &[&str]) {
    for seed in 0..2 {
        let (endpoint, region) = (side.link(side.other()), side.context.allocate(LEN).unwrap());
        assert_eq!(endpoint.lane(), Some(lane));
        let remote = side.swap_keys(&endpoint, &region);
        let receive = side.worker.start_recv(1, vec![0; LEN]);
        endpoint.send(1, &pattern(seed, LEN)).unwrap();
        remote
            .put(0, &pattern(seed, LEN))
            .and(endpoint.flush())
            .unwrap();
        assert_pattern(seed, &receive.wait().1);
        side.until("a mapping", || {
            remote.get(0, &mut [0; 8]).unwrap();
            is_mapped(&remote) == (lane == "shm")
        });
        side.barrier();
        assert_pattern(seed, &region.to_vec());
    }
    for notice in [NO_SHM, NO_PROC] {
        let times = output().matches(notice).count();
        assert_eq!(times, usize::from(notices.contains(&notice)), "{notice}");
    }
}

fn become_user(id: u32) {
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::setresuid(id, id, id) }, 0);
}

#[test]
#[ignore = "needs root"]
fn separate_pid_namespaces_share_memory_and_notice_death() {
    run(
        each_in(&["unshare", "--pid", "--fork", "--mount-proc"]),
        |side| {
            work_together(side, "shm", &[NO_PROC]);
            let endpoint = side.link(side.other());
            side.barrier();
            if side.is_first() {
                side.rank.kill(1);
                return side.until("the death to be noticed", || endpoint.check().is_err());
            }
            side.rank.await_death();
        },
    );
}

#[test]
#[ignore = "needs root"]
fn separate_user_namespaces_share_memory() {
    run(each_in(&["unshare", "--map-root-user"]), |side| {
        work_together(side, "shm", &[NO_PROC])
    });
}

/// Nothing that has a name is made, so nothing can be left behind by a kill.
#[test]
#[ignore = "needs root"]
fn separate_ipc_namespaces_and_a_tiny_dev_shm_are_not_even_used() {
    let script = r#"mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@""#;
    run(
        each_in(&["unshare", "--ipc", "--mount", "sh", "-c", script, "sh"]),
        |side| {
            work_together(side, "shm", &[]);
            assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 0);
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            let mut shared = maps
                .lines()
                .filter(|line| line.contains(" rw-s "))
                .peekable();
            assert!(
                shared.peek().is_some() && shared.all(|line| line.contains("/memfd:")),
                "{maps}"
            );
        },
    );
}

#[test]
#[ignore = "needs root"]
fn separate_network_namespaces_with_one_bridge_address_fall_back_to_tcp() {
    let network = Network::create(2);
    for host in &network.hosts {
        host.shell("ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0");
    }
    run(logging(network.ranks()), |side| {
        work_together(side, "tcp", &[NO_SHM])
    });
}

#[test]
#[ignore = "needs root"]
fn another_user_gets_tcp_and_no_shared_memory() {
    logging(Ranks::new(2)).run(|rank| {
        become_user(60_000 + rank.id() as u32);
        let side = Side::open(rank);
        let shm_only = Context::builder().set("TLS", "shm").build().unwrap();
        let refusal = shm_only
            .worker()
            .unwrap()
            .connect(&side.addresses[side.other()])
            .unwrap_err();
        assert!(refusal.to_string().contains("user"), "{refusal}");
        work_together(&side, "tcp", &[NO_SHM]);
        side.barrier();
    });
}

#[test]
fn a_closed_proc_delays_the_mapping_and_the_switch_keeps_order() {
    // It follows the switch call by call.
    logging(Ranks::new(2))
        .env_all("UCX_HELPER_THREAD", "n")
        .run(|rank| {
            // SAFETY: neither call takes a pointer.
            unsafe {
                // Root may look into any process.
                if libc::geteuid() == 0 {
                    become_user(60_000);
                }
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
            }
            let side = Side::open(rank);
            let (endpoint, region) = (side.link(side.other()), side.context.allocate(8).unwrap());
            let remote = side.swap_keys(&endpoint, &region);
            if side.is_first() {
                // This asks for the file, which the owner sends before it stops calling.
                remote
                    .put(0, &[1; 8])
                    .and(endpoint.send(1, "asked"))
                    .unwrap();
                rank.barrier();
                remote.put(0, &[2; 8]).unwrap();
                assert!(!is_mapped(&remote));
                side.linger(Duration::from_millis(20));
                let mut last = remote.start_put(0, vec![3; 8]);
                assert!(is_mapped(&remote) && !last.is_done());
                rank.barrier();
                last.wait().0.and(endpoint.flush()).unwrap();
            } else {
                side.worker.recv(1, &mut [0; 8]).unwrap();
                side.linger(Duration::from_millis(20));
                rank.barrier();
                rank.barrier();
            }
            side.barrier();
            assert!(side.is_first() || region.to_vec() == [3; 8]);
            work_together(&side, "shm", &[NO_PROC]);
            side.barrier();
        });
}
