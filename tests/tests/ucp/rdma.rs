//! What is particular to lanes with devices: registration, rails, small queues and many peers.

use crate::peer::{Peer, Subject, assert_fails, drive};
use crate::rma::check_fences;
use crate::sizes::send_each;
use rucx_tests::{Tiny, assert_pattern, pattern};
use std::sync::Arc;
use ucp::{AtomicMode, ErrorKind, Memory, Operation, Protocol, RegionOptions};

pub fn a_buffer_inside_a_region_takes_zcopy_unregistered(subject: &Subject) {
    subject.with("RCACHE_ENABLE", "n").pair(|peer| {
        let len = peer.plan().caps().zcopy_from;
        let (_region, remote) = peer.window(Memory::User, len);
        let (local, data) = (peer.context.allocate(2 * len).unwrap(), pattern(1, len));
        let (protocol, _) = peer.counted(Operation::Put, || remote.put(0, &data).unwrap());
        assert_eq!(protocol, Protocol::Bcopy);
        peer.endpoint.fence().unwrap();
        for (len, expected) in [(len - 1, Protocol::Bcopy), (len, Protocol::Zcopy)] {
            let part = local.part(1..=len).unwrap();
            assert_eq!(
                peer.counted(Operation::Get, || remote.get(0, &part).unwrap())
                    .0,
                expected
            );
            assert_eq!(
                peer.counted(Operation::Put, || remote.put(0, &part).unwrap())
                    .0,
                expected
            );
        }
        assert_pattern(1, &local.to_vec()[1..=len]);
        peer.endpoint.flush().unwrap();
        peer.barrier();
    });
}

pub fn a_large_transfer_is_striped_and_a_fence_covers_both_rails(subject: &Subject) {
    subject.with("MAX_RMA_RAILS", 2).pair(|peer| {
        let len = subject.large().max(70_001);
        check_fences(peer, len);
        let (_region, remote) = peer.window(Memory::User, len);
        let (_, count) = peer.counted(Operation::Put, || remote.put(0, &pattern(1, len)).unwrap());
        let fragments = len.div_ceil(peer.plan().caps().put.zcopy).max(2);
        assert_eq!(count.fragments, fragments as u64);
        peer.endpoint.flush().unwrap();
        send_each(peer, Operation::Tag, &[len].into());
        peer.barrier();
    });
}

pub fn with_little_locked_memory_transfers_are_copied(subject: &Subject) {
    const LIMIT: usize = 64 << 10;
    subject
        .layout
        .ranks(2)
        .env_all("MLX5_DOUBLE_MEMLOCK", LIMIT.to_string())
        .run(|rank| {
            let context = if subject.is_tiny() {
                subject
                    .builder()
                    .driver(Arc::new(Tiny::rdma_locking(1, LIMIT)))
                    .build()
                    .unwrap()
            } else {
                rucx_tests::rdma::limit_locked_memory(LIMIT as u64);
                subject.context(0)
            };
            let (peer, len) = (
                Peer::join(subject, rank, context),
                subject.large().max(LIMIT + 1),
            );
            let (_region, remote) = peer.window(Memory::User, len);
            let (protocol, _) =
                peer.counted(Operation::Put, || remote.put(0, &pattern(1, len)).unwrap());
            assert_eq!(protocol, Protocol::Bcopy);
            peer.endpoint.fence().unwrap();
            assert_pattern(1, &remote.start_get(0, vec![0; len]).wait().1);
            send_each(&peer, Operation::Tag, &[len].into());
            let refused = peer
                .context
                .allocate_with(len, RegionOptions::default().atomics(AtomicMode::Device));
            assert!(
                refused
                    .as_ref()
                    .is_err_and(|error| error.to_string().contains("ulimit -l")),
                "{refused:?}"
            );
            assert_fails(refused, ErrorKind::Exhausted);
            peer.barrier();
        });
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub use devices::*;

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod devices {
    use super::*;
    use crate::peer::{drive, worker};
    use rucx_tests::rdma::{double, driver};

    fn exercise(peer: &Peer<'_>) {
        for (seed, &mode) in (0..).zip(peer.subject.atomic_modes()) {
            crate::model::run(peer, seed, Memory::User, mode, 40);
        }
        crate::tags::check_matching(peer, 2);
        peer.barrier();
    }

    pub fn peers_on_different_devices_reach_each_other(subject: &Subject) {
        subject.layout.ranks(2).run(|rank| {
            let both = driver("rc_verbs", &[("MAX_RMA_RAILS", "2")]).unwrap();
            let subject = subject.with("NET_DEVICES", &both.devices()[rank.id()].name);
            exercise(&Peer::join(&subject, rank, subject.context(0)));
        });
    }

    pub fn queues_of_depth_4_are_enough(subject: &Subject) {
        let queues = ["RC_TX_QUEUE_LEN", "RC_RX_QUEUE_LEN", "RC_TX_CQ_LEN"].into_iter();
        queues
            .fold(subject.clone(), |subject, name| subject.with(name, 4))
            .pair(exercise);
    }

    pub fn masked_atomics_on_a_device_region_go_to_the_nic(subject: &Subject) {
        subject.pair(|peer| {
            for (mode, by_nic) in [(AtomicMode::Device, 48), (AtomicMode::Cpu, 0)] {
                let before = double::count("raw_masked");
                assert_eq!(
                    crate::atomics::check_masked(peer, Memory::Library, mode),
                    48
                );
                assert_eq!(double::count("raw_masked") - before, by_nic);
            }
        });
    }

    pub fn a_thousand_endpoints_to_200_workers_share_4_initiators(subject: &Subject) {
        const MESSAGES: u64 = 5;
        let subject = subject
            .with("DC_MLX5_NUM_DCI", 4)
            .with("NET_DEVICES", "mlx5_0")
            // On a slow machine its peers would seem stalled, and get more.
            .with("RC_TIMEOUT", "1h")
            .with("RC_RX_QUEUE_LEN", 32)
            .with("RC_TX_CQ_LEN", 256);
        subject
            .layout
            .ranks(2)
            .wrap(1, ["prlimit", "--nofile=4096"])
            .run(|rank| {
                let context = subject.context(0);
                let workers: Vec<_> = (0..[1, 200][rank.id()]).map(|_| worker(&context)).collect();
                let all: Vec<_> = workers.iter().collect();
                if rank.id() == 1 {
                    workers
                        .iter()
                        .for_each(|worker| rank.send(0, worker.address().as_bytes()));
                    let post = |worker: &ucp::Worker| {
                        (0..5 * MESSAGES)
                            .map(|index| worker.start_recv(index % 5, vec![0; 8]))
                            .collect::<Vec<_>>()
                    };
                    for (index, mut receive) in
                        workers.iter().flat_map(|worker| (0..).zip(post(worker)))
                    {
                        drive(&all, "a message", || receive.is_done());
                        assert_eq!(
                            receive.wait().1,
                            u64::to_ne_bytes(index / 5),
                            "out of order"
                        );
                    }
                } else {
                    let addresses =
                        (0..200).map(|_| ucp::Address::from_bytes(&rank.recv(1)).unwrap());
                    let connect =
                        |address: ucp::Address| (0..5).map(move |tag| (tag, address.clone()));
                    let endpoints: Vec<_> = addresses
                        .flat_map(connect)
                        .map(|(tag, to)| (tag, workers[0].connect(&to).unwrap()))
                        .collect();
                    let round = |number: u64| {
                        endpoints.iter().map(move |(tag, to)| {
                            to.start_send(*tag, number.to_ne_bytes().to_vec())
                        })
                    };
                    let sends: Vec<_> = (0..MESSAGES).flat_map(round).collect();
                    sends.into_iter().for_each(|send| send.wait().0.unwrap());
                    assert_eq!(workers[0].census()[..2], [200, 1000]);
                    assert_eq!(["dcts", "dcis", "rc_qps"].map(double::count), [1, 4, 0]);
                }
                rank.barrier_with(|| workers.iter().map(ucp::Worker::progress).sum());
            });
    }
}

pub fn a_send_that_was_given_up_is_never_read(subject: &Subject) {
    subject.in_step(|sender, receiver| {
        let (len, both) = (subject.large(), [sender, receiver]);
        let endpoint = sender.connect(receiver.address()).unwrap();
        let region = sender.context().allocate(len).unwrap();
        // The key of a region outlives the send, and that of a plain buffer dies as it is given up.
        let (part, plain) = (region.part(..).unwrap(), vec![0; len]);
        for source in [ucp::Source::from(&part), ucp::Source::from(&plain)] {
            let claimed = std::cell::OnceCell::new();
            let left = sender.scope(|scope| {
                scope.send(&endpoint, 1, source)?;
                drive(&both, "the envelope", || receiver.probe(1).is_some());
                claimed.set(receiver.try_claim(1).unwrap()).unwrap();
                Err::<(), _>(ucp::Error::new(ErrorKind::Io, "left early"))
            });
            assert_fails(left, ErrorKind::Io);
            let (mut behind, mut seen) = (
                endpoint.start_send(2, vec![0]),
                receiver.start_recv(2, vec![0]),
            );
            drive(&both, "the message behind it", || {
                behind.is_done() && seen.is_done()
            });
            let mut receive = claimed.into_inner().unwrap().start_recv(vec![0; len]);
            drive(&both, "the receive", || receive.is_done());
            assert_fails(receive.wait().0, ErrorKind::Canceled);
            endpoint.check().unwrap();
        }
    });
}
