//! Running out of descriptors and memory, and recovering.

use crate::heap::HEAP;
use crate::process::{descriptors, limited, size};
use crate::side::{Lane, Side, assert_says, run, worker};
use rucx_tests::{Ranks, assert_pattern, pattern};
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use ucp::{Context, ErrorKind, Memory, Result};

/// Uses a descriptor for each thing that takes one.
fn start_and_talk(side: &Side<'_>, listener: &str) -> Result<()> {
    let context = Context::new()?;
    let worker = worker(&context)?;
    let _kept = (context.allocate(8)?, worker.listen("127.0.0.1:0")?);
    worker
        .connect(&side.addresses[1])?
        .send_sync(1, &[1; 7000])?;
    worker.dial(listener)?.send_sync(1, &[1; 7000])
}

/// Takes what [`start_and_talk`] sends, until told to stop.
fn serve(side: &Side<'_>) {
    let (listener, mut clients) = (side.listen(), Vec::new());
    side.rank.recv_with(0, || {
        let request = listener.try_request();
        clients.extend(request.map(|request| side.worker.accept(request)));
        drop(side.worker.try_claim(1));
        side.worker.progress()
    });
}

pub fn limits_on_file_size_and_threads_are_named_or_do_no_harm(lane: Lane) {
    lane.run(|side| {
        if !side.is_first() {
            return serve(side);
        }
        let listener = side.listener_address();
        for size in [0, 4096, 64 << 10, 1 << 20] {
            match limited(libc::RLIMIT_FSIZE as _, size, || {
                start_and_talk(side, &listener)
            }) {
                Err(error) if size <= 4096 => assert!(error.to_string().contains("ulimit -f")),
                outcome => outcome.unwrap(),
            }
        }
        limited(libc::RLIMIT_NPROC as _, 0, || {
            start_and_talk(side, &listener)
        })
        .unwrap();
        side.rank.send(1, b"done");
    });
}

pub fn any_shortage_of_descriptors_is_named_and_passes(lane: Lane) {
    lane.run(|side| {
        if !side.is_first() {
            return serve(side);
        }
        let (listener, before) = (side.listener_address(), descriptors());
        let attempt = |spare: usize| {
            let outcome = limited(libc::RLIMIT_NOFILE as _, 100, || {
                let mut hoard: Vec<_> =
                    std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
                hoard.truncate(hoard.len() - spare);
                start_and_talk(side, &listener)
            });
            assert_eq!(descriptors(), before, "with {spare} to spare");
            outcome.inspect_err(|error| assert_says(error, ErrorKind::Exhausted, "ulimit -n"))
        };
        let enough = (0..40).find(|&spare| attempt(spare).is_ok());
        assert!(enough.is_some_and(|spare| spare > 0));
        side.rank.send(1, b"done");
    });
}

pub fn a_shortage_of_memory_is_named_and_passes(lane: Lane) {
    lane.run(|side| {
        let endpoint = side.link(side.other());
        if side.is_first() {
            let allocate = || side.context.allocate(256 << 20);
            let refusal = limited(libc::RLIMIT_AS as _, size("VmSize") + (64 << 20), allocate);
            assert_says(&refusal.unwrap_err(), ErrorKind::Exhausted, "ulimit -v");
            allocate().unwrap();

            let mut receives = Vec::with_capacity(100_000);
            HEAP.largest.store(1 << 20, Relaxed);
            let refusal = (0..100_000).find_map(|_| {
                let mut receive = side.worker.start_recv(1, Vec::new());
                if receive.is_done() {
                    return receive.wait().0.err();
                }
                receives.push(receive);
                None
            });
            HEAP.largest.store(usize::MAX, Relaxed);
            assert_says(&refusal.unwrap(), ErrorKind::Exhausted, "ulimit -v");
            drop(receives);

            // A message that cannot be stored costs its sender the link, so that it is not lost unseen.
            side.worker
                .on_message(1, |_| panic!("there was no memory for this"))
                .unwrap();
            HEAP.largest.store(1 << 20, Relaxed);
            side.until("the refusal", || endpoint.check().is_err());
            HEAP.largest.store(usize::MAX, Relaxed);
            assert_says(
                &endpoint.check().unwrap_err(),
                ErrorKind::Exhausted,
                "ulimit -v",
            );
        } else {
            let error = endpoint.send_am(1, &vec![0; 2 << 20]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerFailed);
        }
        side.barrier();
        side.link(side.other());
    });
}

#[test]
fn regions_outnumber_descriptors_and_leave_some_for_peers() {
    Lane("shm").run(|side| {
        limited(libc::RLIMIT_NOFILE as _, 128, || {
            let regions = Vec::from_iter((0..300).map(|_| side.context.allocate(8).unwrap()));
            let endpoint = side.link(side.other());
            for (region, memory) in [
                (&regions[0], Memory::Library),
                (&regions[299], Memory::User),
            ] {
                let remote = side.swap_keys(&endpoint, region);
                remote.put(0, &[7; 8]).and(endpoint.flush()).unwrap();
                side.barrier();
                assert_eq!((region.memory(), region.to_vec()), (memory, vec![7; 8]));
            }
        })
    });
}

#[test]
fn the_keys_of_a_region_share_its_mapping() {
    Lane("shm").run(|side| {
        let (endpoint, region) = (side.link(side.other()), side.context.allocate(8).unwrap());
        side.rank.send(side.other(), &region.key());
        let (key, before) = (side.hear(), size("VmSize"));
        let keys = Vec::from_iter((0..20_000).map(|_| endpoint.unpack(&key).unwrap()));
        assert!(size("VmSize") < before + 20_000 * 4096);
        keys[19_999].put(0, &[7; 8]).unwrap();
        side.barrier();
        assert_eq!(region.to_vec(), [7; 8]);
    });
}

#[test]
fn many_workers_connect_fully_within_few_descriptors() {
    const WORKERS: usize = 8;
    run(Lane("shm").ranks(3), |side| {
        limited(libc::RLIMIT_NOFILE as _, 200, || {
            let workers = [(); WORKERS].map(|()| worker(&side.context).unwrap());
            let gather = |it: &ucp::Worker| side.rank.all_gather(it.address().as_bytes());
            let all = Vec::from_iter(workers.iter().flat_map(gather));
            let mut requests = crate::any_request::Requests::new();
            for (worker, address) in workers
                .iter()
                .flat_map(|it| all.iter().map(move |to| (it, to)))
            {
                let endpoint = worker.connect(&ucp::Address::from_bytes(address).unwrap());
                requests.push(Box::new(
                    endpoint.unwrap().start_send_sync(1, vec![1; 7000]),
                ));
                requests.push(Box::new(worker.start_recv(1, vec![0; 7000])));
            }
            let turn = || workers.iter().map(ucp::Worker::progress).sum();
            for mut request in requests {
                rucx_tests::wait_until("the exchange", || (turn(), request.is_done()).1);
                request.end().unwrap();
            }
            side.rank.barrier_with(turn);
        })
    });
}

#[test]
fn a_limit_on_file_size_is_named_instead_of_signalled() {
    Ranks::new(1).run(|_| {
        let context = Context::new().unwrap();
        let refusal = limited(libc::RLIMIT_FSIZE as _, 1 << 20, || {
            context.allocate(2 << 20)
        });
        assert_says(&refusal.unwrap_err(), ErrorKind::Exhausted, "ulimit -f");
        context.allocate(2 << 20).unwrap();
    });
}

pub fn a_flood_stays_under_the_cap_and_loses_nothing(lane: Lane) {
    const CAP: usize = 256 << 10;
    const LEN: usize = 7000;
    const COUNT: u64 = 100;
    /// A pair's first credit, which may take twice its size, and an envelope for each message.
    const BEYOND: usize = 2 * (128 << 10) + 256 * COUNT as usize;
    run(
        lane.ranks(2).env_all("UCX_MAX_UNEXPECTED", CAP.to_string()),
        |side| {
            let endpoint = side.connect(side.other());
            if side.is_first() {
                let sends: Vec<_> = (0..COUNT)
                    .map(|tag| endpoint.start_send(tag, pattern(tag, LEN)))
                    .collect();
                return sends.into_iter().for_each(|send| send.wait().0.unwrap());
            }
            side.until("the last message", || {
                side.worker.probe(COUNT - 1).is_some()
            });
            let held = side.worker.unexpected_bytes();
            assert!(held <= CAP + BEYOND, "{held} bytes");
            let mut bytes = vec![0; LEN];
            for tag in 0..COUNT {
                assert_eq!(
                    side.worker
                        .recv(ucp::TagMatch::ANY, &mut bytes)
                        .unwrap()
                        .tag,
                    tag
                );
                assert_pattern(tag, &bytes);
            }
            assert_eq!(side.worker.unexpected_bytes(), 0);
        },
    );
}
