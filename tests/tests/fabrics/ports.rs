//! Which ports a link takes, and how they are set up.

use crate::warnings;
use rucx_tests::rdma::{Pair, double, driver, fact, refusal};
use rucx_tests::{Namespace, Ranks, pattern};
use ucp::{AtomicMode, AtomicOp, ErrorKind, RegionOptions, Worker};

const LARGE: usize = 1 << 20;

/// A worker on another host of the double, whose ports are in these subnets.
fn host(number: u32, subnets: &str, lanes: &str, changes: &[(&str, &str)]) -> Worker {
    double::set("HOST", number);
    double::set("SUBNETS", subnets);
    let first = [("NODE_LOCAL_ID", "0")];
    Pair::worker(lanes, &[&first, changes].concat())
}

/// How many whole halves of [`LARGE`] each of the first two ports issues during `work`.
fn halves(work: impl FnOnce()) -> [u64; 2] {
    let read = || ["bytes_0", "bytes_1"].map(double::count);
    let before = read();
    work();
    std::array::from_fn(|port| (read()[port] - before[port]) / (LARGE as u64 / 2))
}

pub fn a_peer_whose_first_port_is_unreachable_is_served_by_the_second(lane: &str) {
    // Two devices, and then one device with two ports.
    for (devices, ports) in [(2, 1), (1, 2)] {
        double::alone(|| {
            double::set("DEVICES", devices);
            double::set("PORTS", ports);
            let lanes = format!("{lane},tcp");
            let pair = Pair::of([host(0, "1,2", &lanes, &[]), host(1, "3,2", &lanes, &[])]);
            assert_eq!(pair.endpoint.lane(), Some(lane));
            pair.check(8);
            assert_eq!(halves(|| pair.check(LARGE)), [0, 2]);
        });
    }
}

pub fn with_no_port_reachable_tcp_serves_after_one_warning(lane: &str) {
    double::alone(|| {
        let (lanes, mut pairs) = (format!("{lane},tcp"), Vec::new());
        let workers = [(); 3].map(|()| [host(0, "1,2", &lanes, &[]), host(1, "3,4", &lanes, &[])]);
        let text = warnings(|| pairs.extend(workers.map(Pair::of)));
        assert_eq!(
            text.matches("RDMA does not reach a peer, so tcp is used")
                .count(),
            1,
            "{text}"
        );
        assert!(text.contains("subnets"), "{text}");
        for pair in pairs {
            assert_eq!(pair.endpoint.lane(), Some("tcp"));
            pair.check(LARGE);
        }
    });
}

pub fn a_roce_port_reaches_other_subnets_only_through_a_route(lane: &str) {
    const ROUTES: &str = "ip route add default via 198.18.1.254 dev one table 101
        ip route add 198.18.0.0/16 via 198.18.2.254 dev two";
    for (routes, mode, reached) in [
        ("", "route", false),
        ("", "all", true),
        (ROUTES, "route", true),
        (ROUTES, "local_subnet", false),
    ] {
        let namespace = Namespace::create();
        namespace.shell(&format!(
            "ip link add one type veth peer name two && ip link set one up && ip link set two up
            ip address add 198.18.1.1/24 dev one && ip address add 198.18.2.9/24 dev two
            {routes}"
        ));
        Ranks::new(1).wrap(0, namespace.wrapper()).run(|_| {
            double::set("ROCE", 1);
            double::set("DEVICES", 1);
            let (lanes, mode) = (format!("{lane},tcp"), [("IB_ROCE_REACHABILITY_MODE", mode)]);
            let pair = Pair::of([host(0, "1", &lanes, &mode), host(1, "2", &lanes, &mode)]);
            assert_eq!(
                pair.endpoint.lane(),
                Some(if reached { lane } else { "tcp" })
            );
        });
    }
}

pub fn a_hosts_processes_spread_over_equal_ports(lane: &str) {
    let ranks = (0..4).fold(Ranks::new(4), |ranks, rank| {
        ranks.env(rank, "OMPI_COMM_WORLD_LOCAL_RANK", rank.to_string())
    });
    ranks.run(|rank| {
        double::set("DEVICES", 4);
        double::set("SPEEDS", "25,200,200,200");
        let first = |changes| driver(lane, changes).unwrap().devices().remove(0).name;
        assert_eq!(first(&[]), format!("mlx5_{}:1", 1 + rank.id() % 3));
        assert_eq!(first(&[("NET_DEVICES", "mlx5_3,mlx5_2")]), "mlx5_3:1");
        double::set("NUMA_NODES", "63,63,-1,63");
        assert_eq!(first(&[]), "mlx5_2:1");
    });
}

pub fn a_large_message_takes_two_rails_and_a_put_one(lane: &str) {
    let cases: [(&[_], _, _); 3] = [
        (&[], [1, 1], [2, 0]),
        (&[("MAX_RNDV_RAILS", "1")], [2, 0], [2, 0]),
        (&[("MAX_RMA_RAILS", "2")], [1, 1], [1, 1]),
    ];
    for (changes, message, put) in cases {
        double::alone(|| {
            let pair = Pair::of([0, 1].map(|number| host(number, "1,2", lane, changes)));
            assert_eq!(halves(|| pair.check(LARGE)), message, "{changes:?}");
            let region = pair.workers[1].context().allocate(LARGE).unwrap();
            let (remote, data) = (
                pair.endpoint.unpack(&region.key()).unwrap(),
                pattern(1, LARGE),
            );
            assert_eq!(halves(|| remote.put(0, &data).unwrap()), put, "{changes:?}");
            pair.flush().unwrap();
            assert!(region.to_vec() == data);
        });
    }
}

pub fn atomics_all_reach_the_owners_first_port(lane: &str) {
    double::alone(|| {
        // The owner's first port is the slow one of this peer, and out of the reach of the next.
        for (subnets, reached) in [("1,2", true), ("1,3", false)] {
            double::set("SPEEDS", "100,100");
            let owner = host(1, "1,2", lane, &[("NODE_LOCAL_ID", "1")]);
            double::set("SPEEDS", "100,25");
            let pair = Pair::of([host(0, subnets, lane, &[]), owner]);
            let options = RegionOptions::default().atomics(AtomicMode::Device);
            let region = pair.workers[1].context().allocate_with(8, options).unwrap();
            let remote = pair.endpoint.unpack(&region.key()).unwrap();
            pair.check(8);
            let (before, old) = (
                double::count("bytes_1"),
                remote.fetch(0, AtomicOp::Add, 5u64),
            );
            match reached {
                true => assert_eq!((old.unwrap(), double::count("bytes_1") - before), (0, 8)),
                false => assert_eq!(old.unwrap_err().kind(), ErrorKind::Unreachable),
            }
            pair.check(8);
        }
    });
}

pub fn the_partition_key_and_the_traffic_class_are_the_fabrics(lane: &str) {
    double::alone(|| {
        let used = |changes: &[_], count| {
            Pair::new(lane, changes).check(8);
            double::count(count)
        };
        double::set("PKEYS", "0x7fff,0x8001,0x8002");
        assert_eq!(used(&[], "last_pkey"), 0x8001);
        assert_eq!(used(&[("IB_PKEY", "0x2")], "last_pkey"), 0x8002);
        assert!(refusal(lane, &[("IB_PKEY", "0x8003")]).contains("UCX_IB_PKEY"));
        double::set("PKEYS", "0xffff");
        double::set("ROCE", 1);
        assert_eq!(used(&[], "last_traffic_class"), 106);
        double::set("GLOBAL_TCLASS", 160);
        assert_eq!(used(&[], "last_traffic_class"), 160);
        assert_eq!(
            used(&[("IB_TRAFFIC_CLASS", "41")], "last_traffic_class"),
            41
        );
        assert_eq!(fact(&*driver(lane, &[]).unwrap(), "traffic class"), "160");
    });
}

pub fn only_memory_that_peers_cannot_write_has_relaxed_ordering(lane: &str) {
    double::alone(|| {
        double::set("DEVICES", 1);
        let _strict = Pair::worker(lane, &[("IB_PCI_RELAXED_ORDERING", "off")]);
        assert_eq!(double::count("relaxed_mrs"), 0);
        let worker = Pair::worker(lane, &[]);
        let _region = worker.context().allocate(4096).unwrap();
        // The receive buffers and the bounce buffers.
        assert_eq!(double::count("relaxed_mrs"), 2);
    });
}

pub fn a_fence_on_one_queue_reads_nothing(lane: &str) {
    for (mode, reads) in [("auto", 0), ("strong", 300)] {
        double::alone(|| {
            let pair = Pair::new(lane, &[("FENCE_MODE", mode), ("RC_TX_QUEUE_LEN", "16")]);
            let region = pair.workers[1].context().allocate(8).unwrap();
            let remote = pair.endpoint.unpack(&region.key()).unwrap();
            pair.check(8);
            let before = double::count("reads");
            // Most of them wait in the endpoint's queue.
            let put = |number: u64| {
                let put = remote.start_put(0, number.to_ne_bytes().to_vec());
                pair.endpoint.fence().unwrap();
                put
            };
            let _puts = Vec::from_iter((0..300).map(put));
            remote.put(0, &[7; 8]).unwrap();
            pair.until("the last put", || region.to_vec() == [7; 8]);
            assert_eq!(double::count("reads") - before, reads);
        });
    }
}
