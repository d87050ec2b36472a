//! Verified transfers from and into memory whose pages change under it.

use crate::remaps::{LEN, PAGE, REMAPS, map, unmap};
use crate::{Source, status};
use rucx_tests::rdma::Pair;
use rucx_tests::{fill, pattern, wait_until};
use std::sync::mpsc;
use ucp::{Region, RemoteRegion};

/// A pair whose first worker moves a buffer to and from a region of the second, and to and from a
/// twin pair's.
struct Bench {
    forth: Pair,
    back: Pair,
    region: Region,
    remote: RemoteRegion,
}

impl Bench {
    fn new(source: Source) -> Self {
        let forth = source.pair(&[]);
        let back = Pair::of([1, 0].map(|side| forth.workers[side].context().worker().unwrap()));
        let region = forth.workers[1].context().allocate(LEN).unwrap();
        let remote = forth.endpoint.unpack(&region.key()).unwrap();
        Self {
            forth,
            back,
            region,
            remote,
        }
    }

    /// Moves new bytes in every way that uses a registration, and names the ways that went wrong.
    fn wrong_ways(&self, at: *mut u8, seed: u64) -> Vec<&'static str> {
        // SAFETY: the caller's buffer has this length, and nothing else uses it now.
        let buffer = unsafe { std::slice::from_raw_parts_mut(at, LEN) };
        let (mut wrong, mut seeds, mut copy) = (Vec::new(), 8 * seed.., vec![0; LEN]);
        let mut judge = |way, right: bool| wrong.extend((!right).then_some(way));
        for (way, len) in [("rendezvous", LEN), ("frames", 3 * PAGE)] {
            fill(seeds.next().unwrap(), buffer);
            self.forth.send(&buffer[..len], &mut copy[..len]);
            judge(way, copy[..len] == buffer[..len]);
        }
        fill(seeds.next().unwrap(), buffer);
        self.remote.put(0, &*buffer).unwrap();
        self.forth.flush().unwrap();
        judge("put", self.region.to_vec() == buffer);
        self.region
            .write(0, &pattern(seeds.next().unwrap(), LEN))
            .unwrap();
        self.remote.get(0, &mut *buffer).unwrap();
        judge("get", self.region.to_vec() == buffer);
        fill(seeds.next().unwrap(), &mut copy);
        self.back.send(&copy, buffer);
        judge("receive", copy == buffer);
        wrong
    }

    /// The ways that go wrong after each remapping of a buffer that has been cached.
    fn sweep(
        &self,
        source: Source,
    ) -> impl Iterator<Item = (&'static str, bool, Vec<&'static str>)> {
        REMAPS.iter().map(move |remap| {
            // SAFETY: `replace` gets what `make` has returned.
            unsafe {
                let at = (remap.make)();
                // With no invalidation, an address may be stale from an earlier use.
                ucp::raw::announce_unmap(0, usize::MAX);
                assert_eq!(self.wrong_ways(at, 1), [""; 0], "before {}", remap.name);
                if source != Source::Nobody {
                    let (status, cached) = (status(&self.forth), !remap.name.contains("shared"));
                    assert_eq!(status.bytes >= LEN, cached, "{}: {status}", remap.name);
                }
                (remap.replace)(source, at);
                (remap.name, remap.needs_events, self.wrong_ways(at, 2))
            }
        })
    }
}

pub fn transfers_follow_every_remapping(&source: &Source) {
    source.run(|| {
        for (name, _, wrong) in Bench::new(source).sweep(source) {
            assert_eq!(wrong, [""; 0], "after {name}");
        }
    });
}

/// Without this, the other cases would pass on a device that does not pin pages.
pub fn without_invalidation_every_remapping_gives_stale_bytes(&source: &Source) {
    source.run(|| {
        let bench = Bench::new(source);
        for (name, needs_events, wrong) in bench.sweep(source) {
            eprintln!("after {name}, stale: {wrong:?}");
            assert_eq!(
                wrong.len(),
                if needs_events { 5 } else { 0 },
                "after {name}"
            );
        }
        assert!(!race(&bench, source).is_empty());
    });
}

/// Another thread unmaps the buffer, and this one uses the address the moment that it is free.
/// Returns the ways that went wrong.
fn race(bench: &Bench, source: Source) -> Vec<&'static str> {
    let (at, mut wrong) = (map(std::ptr::null_mut(), LEN, 0), Vec::new());
    let (address, (go, told)) = (at.addr(), mpsc::channel());
    let unmapper =
        std::thread::spawn(move || told.iter().for_each(|()| unmap(source, address as _, LEN)));
    ucp::raw::announce_unmap(0, usize::MAX);
    starve_the_reader();
    for round in 0..12 {
        let misses = |pair| (source != Source::Nobody).then(|| status(pair).misses);
        let before = misses(&bench.forth);
        if round > 0 {
            go.send(()).unwrap();
            wait_until("the address", || {
                map(at, LEN, libc::MAP_FIXED_NOREPLACE) == at
            });
        }
        wrong.extend(bench.wrong_ways(at, round));
        // A device that does not pin would not show it otherwise.
        wrong.extend((before.is_some() && misses(&bench.forth) == before).then_some("a hit"));
    }
    drop(go);
    unmapper.join().unwrap();
    wrong
}

/// Lets the thread that reads the kernel's events run only when this one leaves its CPU idle.
fn starve_the_reader() {
    let threads = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .map(|it| it.unwrap());
    let name = |thread: &std::fs::DirEntry| std::fs::read_to_string(thread.path().join("comm"));
    for reader in threads.filter(|it| name(it).is_ok_and(|name| name == "rucx-unmaps\n")) {
        let reader = reader.file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: zeroes are valid for both structures, and each call gets the right size.
        unsafe {
            let mut here: libc::cpu_set_t = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut here);
            assert_eq!(
                [0, reader].map(|it| libc::sched_setaffinity(it, size_of_val(&here), &here)),
                [0, 0]
            );
            assert_eq!(
                libc::sched_setscheduler(reader, libc::SCHED_IDLE, &std::mem::zeroed()),
                0
            );
        }
    }
}

pub fn transfers_follow_another_threads_remapping(&source: &Source) {
    source.run(|| assert_eq!(race(&Bench::new(source), source), [""; 0]));
}
