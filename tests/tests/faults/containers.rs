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
fn a_region_in_another_pid_namespace_is_mapped_before_its_first_use() {
    let ranks = each_in(&["unshare", "--pid", "--fork", "--mount-proc"]);
    ranks.run(|rank| {
        let context = Context::new().unwrap();
        // SAFETY: only this thread uses it.
        let worker = unsafe { ucp::raw::Worker::new(&context, false) }.unwrap();
        let region = context.allocate(8).unwrap();
        region.write(0, &[rank.id() as u8 + 1]).unwrap();
        let other = |ours: &[u8]| rank.all_gather(ours).swap_remove(1 - rank.id());
        let address = ucp::Address::from_bytes(&other(worker.address().as_bytes())).unwrap();
        let endpoint = worker.lock().connect(&address, 0).unwrap();
        let key = worker
            .lock()
            .unpack(endpoint, &other(&region.key()))
            .unwrap();
        let start = rucx_tests::wait_for("the file", || {
            worker.lock().progress();
            key.local_pointer(key.base())
        });
        // SAFETY: the key keeps the byte mapped, and nobody writes it any more.
        assert_eq!(unsafe { *start }, 2 - rank.id() as u8);
        rank.barrier_with(|| worker.lock().progress());
    });
}

#[test]
#[ignore = "needs root"]
fn separate_user_namespaces_share_memory() {
    run(each_in(&["unshare", "--map-root-user"]), |side| {
        work_together(side, "shm", &[NO_PROC])
    });
}

#[test]
#[ignore = "needs root"]
fn containers_that_share_only_dev_shm_share_memory_by_a_name_there() {
    let ranks = each_in(&["unshare", "--net", "--pid", "--fork", "--mount-proc"]);
    // With the host's IPC namespace this is the default.
    run(ranks.env_all("UCX_POSIX_USE_PROC_LINK", "n"), |side| {
        work_together(side, "shm", &[NO_PROC]);
        let worker = side.context.worker().unwrap();
        let ours = |it: &String| std::fs::exists(it).unwrap();
        let sockets = std::fs::read_to_string("/proc/self/net/unix").unwrap();
        let names = sockets
            .split_whitespace()
            .filter(|it| it.starts_with("/dev/shm/"));
        let names = std::collections::BTreeSet::from_iter(names.map(String::from));
        let before = names.iter().filter(|it| ours(it)).count();
        drop(worker);
        assert_eq!(names.iter().filter(|it| ours(it)).count(), before - 1);
    });
}

/// Nothing keeps a name, so nothing can be left behind by a kill.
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
fn separate_network_namespaces_share_memory() {
    run(each_in(&["unshare", "--net"]), |side| {
        work_together(side, "shm", &[])
    });
}

/// Ranks that share nothing but their network, and see their own interfaces in `/sys`.
fn apart(network: &Network) -> Ranks {
    let script = r#"mount -t sysfs sysfs /sys && exec "$@""#;
    let words = [
        "unshare",
        "--ipc",
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-c",
        script,
        "sh",
    ];
    (0..2).fold(logging(Ranks::new(2)), |ranks, rank| {
        let host = network.hosts[rank].wrapper();
        ranks.wrap(rank, host.iter().map(String::as_str).chain(words))
    })
}

#[test]
#[ignore = "needs root"]
fn hosts_with_one_bridge_address_and_many_bridges_fall_back_to_tcp() {
    let network = Network::create(2);
    for (id, host) in network.hosts.iter().enumerate() {
        host.shell("ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0");
        host.shell(&format!(
            "for n in $(seq 20); do ip link add pod$n up type bridge; ip address add 10.{id}.$n.1/24 dev pod$n; done"
        ));
        // The real interface is listed last.
        host.shell(&format!(
            "ip address flush dev eth0; ip link add real link eth0 up type macvlan mode bridge; ip address add {}/24 dev real",
            Network::address(id)
        ));
    }
    run(apart(&network), |side| {
        work_together(side, "tcp", &[NO_SHM])
    });
}

#[test]
#[ignore = "needs root"]
fn a_firewall_may_open_one_range_of_ports_in_one_direction() {
    let network = Network::create(2);
    for (host, open) in network.hosts.iter().zip(["20000-20002", "1"]) {
        let rule =
            format!("iifname eth0 tcp flags == syn tcp dport != {open} reject with tcp reset");
        host.shell(&format!(
            "nft 'table inet t {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}'"
        ));
    }
    let ranks = apart(&network).env_all("UCX_TCP_PORT_RANGE", "20000-20002");
    run(ranks, |side| {
        let endpoint = side.connect(side.other());
        if !side.is_first() {
            side.linger(Duration::from_millis(100));
        }
        side.greet(&endpoint);
        let workers = [(); 3].map(|()| side.context.worker());
        let [Ok(_), Ok(_), Err(error)] = &workers else {
            panic!("the range has three ports");
        };
        assert!(error.to_string().contains("UCX_TCP_PORT_RANGE"), "{error}");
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
