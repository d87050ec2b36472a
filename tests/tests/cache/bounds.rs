//! What the cache keeps, for how long, and what it counts.

use crate::remaps::{LEN, PAGE, map, unmap};
use crate::{Source, status};
use rucx_tests::rdma::{Pair, double, limit_locked_memory};
use rucx_tests::wait_until;
use ucp::{AtomicMode, ErrorKind, Operation, Protocol, RegionOptions, UnmapEvents};

/// Zeroed pages that stay until they are unmapped by hand.
fn pages(len: usize) -> &'static mut [u8] {
    // SAFETY: the mapping is new and has this length.
    unsafe { std::slice::from_raw_parts_mut(map(std::ptr::null_mut(), len, 0), len) }
}

fn send(pair: &Pair, buffer: &[u8]) {
    pair.send(buffer, &mut vec![0; buffer.len()]);
}

pub fn a_buffer_is_registered_once_and_dropped_with_its_memory(&source: &Source) {
    source.run(|| {
        let (pair, buffer) = (source.pair(&[]), pages(LEN));
        for part in [0..LEN, 0..LEN, 100..5000, LEN - 512..LEN, 7..500] {
            send(&pair, &buffer[part]);
        }
        let held = status(&pair);
        assert_eq!(
            (held.misses, held.hits, held.entries, held.bytes),
            (1, 3, 1, LEN),
            "{held}"
        );
        unmap(source, buffer[LEN - PAGE..].as_mut_ptr(), PAGE);
        let held = status(&pair);
        assert_eq!(
            (held.invalidations, held.entries, held.bytes),
            (1, 0, 0),
            "{held}"
        );
    });
}

pub fn entries_and_bytes_are_bounded_and_a_cycle_does_not_thrash(&source: &Source) {
    source.run(|| {
        let buffer = pages(200 * PAGE);
        for bound in [("RCACHE_MAX_REGIONS", "4"), ("RCACHE_MAX_SIZE", "16k")] {
            let pair = source.pair(&[bound]);
            (0..2).for_each(|_| buffer.chunks(PAGE).for_each(|page| send(&pair, page)));
            let held = status(&pair);
            assert_eq!(
                (held.entries, held.misses, held.hits, held.passed),
                (4, 4, 4, 392),
                "{held}"
            );
            // One that comes again soon takes another's place.
            (0..3).for_each(|_| send(&pair, &buffer[9 * PAGE..][..PAGE]));
            let held = status(&pair);
            assert_eq!(
                (held.bytes, held.evictions, held.hits),
                (4 * PAGE, 1, 5),
                "{held}"
            );
        }
    });
}

pub fn it_gives_way_under_the_locked_memory_limit(&source: &Source) {
    const PART: usize = 256 << 10;
    rucx_tests::Ranks::new(1)
        .env_all("MLX5_DOUBLE_MEMLOCK", "4194304")
        .run(|_| {
            limit_locked_memory(4 << 20);
            let (pair, buffer) = (source.pair(&[]), pages(8 * PART));
            buffer.chunks(PART).for_each(|part| send(&pair, part));
            assert_eq!(status(&pair).bytes, 1 << 20);
            let options = RegionOptions::default().atomics(AtomicMode::Device);
            let allocate = || pair.workers[0].context().allocate_with(PART, options).ok();
            let regions = Vec::from_iter(std::iter::from_fn(allocate).take(17));
            assert!((8..16).contains(&regions.len()), "{}", regions.len());
            assert_eq!(status(&pair).bytes, 0);
            pair.check(PART);
        });
}

pub fn a_regions_key_dies_with_it_though_its_memory_is_cached(&source: &Source) {
    source.run(|| {
        double::expect_refusals();
        let (pair, buffer) = (source.pair(&[]), pages(LEN));
        pair.send(pages(LEN), buffer);
        let (owner, options) = (pair.workers[1].context(), RegionOptions::default());
        // SAFETY: the buffer is not used while the region lasts.
        let key = unsafe { owner.register_raw(buffer.as_mut_ptr(), LEN, options) }
            .unwrap()
            .key();
        assert_eq!(owner.registration_cache().unwrap().bytes, LEN);
        let remote = pair.endpoint.unpack(&key).unwrap();
        let refusal = remote.get(0, &mut [0; 8][..]).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::StaleKey);
    });
}

pub fn it_can_be_turned_off_and_says_why(&source: &Source) {
    for (source, name) in [
        (source, "RCACHE_ENABLE"),
        (Source::Userfaultfd, "MEM_EVENTS"),
    ] {
        source.run(|| {
            let pair = Pair::new("rc_verbs", &[(name, "no")]);
            let why = pair.workers[0].context().registration_cache().unwrap_err();
            assert!(why.to_string().contains(name), "{why}");
            pair.check(32 << 10);
            let copied = pair.workers[0]
                .counters()
                .get(Operation::Tag, Protocol::Bcopy);
            assert_eq!(copied.operations, 1);
        });
    }
}

pub fn the_programs_promise_ends_with_its_context(&source: &Source) {
    source.run(|| {
        let first = Pair::worker("rc_verbs", &[]);
        let pair = source.pair(&[("MEM_EVENTS", "n")]);
        pair.check(LEN);
        assert_eq!(status(&pair).events, UnmapEvents::Program);
        drop(first);
        assert!(pair.workers[0].context().registration_cache().is_err());
        pair.check(LEN);
    });
}

pub fn a_flood_of_announcements_loses_none(&source: &Source) {
    source.run(|| {
        let (pair, buffer) = (source.pair(&[]), pages(LEN));
        for (others, ours, entries) in [
            (1000, false, 1),
            (1000, true, 0),
            (1024, true, 0),
            (5000, true, 0),
        ] {
            send(&pair, buffer);
            source.announce(buffer.as_mut_ptr(), usize::from(ours));
            (0..others).for_each(|_| source.announce(PAGE as _, PAGE));
            assert_eq!(status(&pair).entries, entries, "{others}");
        }
    });
}

pub fn a_blocking_call_copies_what_fits_a_frame(&source: &Source) {
    source.run(|| {
        let (pair, buffer) = (source.pair(&[]), pages(PAGE));
        let region = pair.workers[1].context().allocate(PAGE).unwrap();
        let remote = pair.endpoint.unpack(&region.key()).unwrap();
        pair.check(8);
        pair.endpoint.send(2, &*buffer).unwrap();
        pair.endpoint.send_am(2, &*buffer).unwrap();
        remote.put(0, &*buffer).unwrap();
        assert_eq!(status(&pair).misses, 0);
        // A flush covers a message that the device reads in place.
        let mut send = pair.endpoint.start_send(2, buffer.to_vec());
        pair.endpoint.flush().unwrap();
        assert!(send.is_done() && status(&pair).misses == 1);
    });
}

pub fn a_forked_child_has_a_cache_of_its_own(&source: &Source) {
    source.run(|| {
        let (pair, buffer, mut code) = (source.pair(&[]), pages(LEN), -1);
        send(&pair, buffer);
        // SAFETY: the child uses nothing that it has inherited, and `code` is a valid place.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let own = source.pair(&[]);
                send(&own, buffer);
                unmap(source, buffer.as_mut_ptr(), LEN);
                libc::_exit(status(&own).invalidations as i32 - 1);
            }
            libc::waitpid(child, &mut code, 0);
        }
        assert_eq!((code, status(&pair).entries), (0, 1));
    });
}

pub fn a_send_that_was_given_up_is_not_read_though_its_receiver_has_not_heard(&source: &Source) {
    source.run(|| {
        double::expect_refusals();
        let (pair, buffer) = (source.pair(&[]), pages(LEN));
        let [sender, receiver] = &pair.workers;
        send(&pair, buffer);
        let mut behind = Vec::new();
        let left = sender.scope(|scope| {
            scope.send(&pair.endpoint, 1, &*buffer)?;
            pair.until("the envelope", || receiver.probe(1).is_some());
            // These leave no credit for the revocation.
            behind.extend((0..200).map(|_| pair.endpoint.start_send(2, vec![0])));
            Err::<(), _>(ucp::Error::new(ErrorKind::Io, "left early"))
        });
        assert_eq!(left.unwrap_err().kind(), ErrorKind::Io);
        buffer.fill(1);
        let mut receive = receiver.start_recv(1, vec![0; LEN]);
        wait_until("the receive", || (receiver.progress(), receive.is_done()).1);
        assert!(receive.wait().0.is_err());
    });
}

pub fn a_process_with_many_mappings_has_no_more_watched(&source: &Source) {
    source.run(|| {
        let pair = source.pair(&[]);
        for two in pages(34_000 * PAGE).chunks_mut(2 * PAGE) {
            // SAFETY: nothing uses the page.
            let code = unsafe { libc::mprotect(two.as_mut_ptr().cast(), PAGE, libc::PROT_NONE) };
            assert_eq!(code, 0);
        }
        pair.check(LEN);
        let held = status(&pair);
        assert_eq!((held.entries, held.passed), (0, 1), "{held}");
    });
}
