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

pub fn any_shortage_of_descriptors_is_named_and_passes(lane: Lane) {
    lane.run(|side| {
        if !side.is_first() {
            let (listener, mut clients) = (side.listen(), Vec::new());
            side.rank.recv_with(0, || {
                clients.extend(
                    listener
                        .try_request()
                        .map(|request| side.worker.accept(request)),
                );
                drop(side.worker.try_claim(1));
                side.worker.progress()
            });
            return;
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
