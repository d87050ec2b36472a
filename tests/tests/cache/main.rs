//! The registration cache. `soft_roce` needs the machine of `tests/rdma-vm`, whose device pins real
//! pages. `devices` needs any RDMA device, and `userfaultfd` a kernel that offers that too.
#![cfg(any(feature = "verbs", feature = "verbs-dlopen"))]

mod bounds;
mod remaps;
mod staleness;

use rucx_tests::rdma::Pair;
use rucx_tests::{Ranks, cases, forbid};
use ucp::{CacheStatus, UnmapEvents};

/// Who tells the cache of unmapped memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Source {
    Program,
    Userfaultfd,
    /// The program promises to and does not, and the kernel makes up for it.
    Both,
    /// The kernel refuses, as it does in Docker.
    Nobody,
    /// The program promises to and does not, which switches invalidation off.
    Withheld,
}

impl Source {
    /// Runs `body` in a process of its own.
    fn run(self, body: impl Fn() + Sync) {
        Ranks::new(1).run(|_| {
            if self == Self::Nobody {
                forbid(&[libc::SYS_userfaultfd], libc::EPERM);
            }
            self.promise();
            body();
        });
    }

    fn promise(self) {
        if matches!(self, Self::Program | Self::Both | Self::Withheld) {
            ucp::raw::promise_unmaps(true);
        }
    }

    /// Two workers whose caches have this source. Without one, they register for each operation.
    fn pair(self, changes: &[(&str, &str)]) -> Pair {
        let each_time = (self == Self::Nobody).then_some(("REGISTER_THRESH", "1k"));
        let alone = matches!(self, Self::Program | Self::Withheld).then_some(("MEM_EVENTS", "n"));
        let changes = Vec::from_iter(changes.iter().copied().chain(each_time).chain(alone));
        self.promise();
        let pair = Pair::new("rc_verbs", &changes);
        let status = pair.workers[0].context().registration_cache();
        match self {
            Self::Nobody => assert!(status.unwrap_err().to_string().contains("userfaultfd")),
            Self::Userfaultfd => assert_eq!(status.unwrap().events, UnmapEvents::Userfaultfd),
            _ => assert_eq!(status.unwrap().events, UnmapEvents::Program),
        }
        pair
    }

    /// What Open MPI does before memory loses its pages.
    fn announce(self, start: *mut u8, len: usize) {
        if self == Self::Program {
            ucp::raw::announce_unmap(start.addr(), len);
        }
    }
}

/// That of the first worker's cache.
fn status(pair: &Pair) -> CacheStatus {
    pair.workers[0].context().registration_cache().unwrap()
}

macro_rules! modules {
    ($($module:ident = $source:ident $marks:tt $($file:ident: [$($case:ident)+])+;)+) => {
        $(mod $module {
            use crate::*;

            const SUBJECT: Source = Source::$source;
            $(cases!($marks $file: $($case)+);)+
        })+
    };
}

mod soft_roce {
    modules! {
        program = Program [#[ignore = "needs the Soft-RoCE machine"]]
            staleness: [transfers_follow_every_remapping transfers_follow_another_threads_remapping];
        kernel = Userfaultfd [#[ignore = "needs the Soft-RoCE machine"]]
            staleness: [transfers_follow_every_remapping transfers_follow_another_threads_remapping];
        both = Both [#[ignore = "needs the Soft-RoCE machine"]]
            staleness: [transfers_follow_every_remapping];
        nobody = Nobody [#[ignore = "needs the Soft-RoCE machine"]]
            staleness: [transfers_follow_every_remapping transfers_follow_another_threads_remapping];
        withheld = Withheld [#[ignore = "needs the Soft-RoCE machine"]]
            staleness: [without_invalidation_every_remapping_gives_stale_bytes];
    }
}

modules! {
    devices = Program [#[ignore = "needs RDMA devices"]]
        bounds: [
            a_buffer_is_registered_once_and_dropped_with_its_memory
            entries_and_bytes_are_bounded_and_a_cycle_does_not_thrash
            it_gives_way_under_the_locked_memory_limit
            a_regions_key_dies_with_it_though_its_memory_is_cached
            it_can_be_turned_off_and_says_why
            the_programs_promise_ends_with_its_context
            a_flood_of_announcements_loses_none
            a_blocking_call_copies_what_fits_a_frame
            a_send_that_was_given_up_is_not_read_though_its_receiver_has_not_heard
        ];
    userfaultfd = Userfaultfd [#[ignore = "needs RDMA devices and userfaultfd"]]
        bounds: [
            a_buffer_is_registered_once_and_dropped_with_its_memory
            a_forked_child_has_a_cache_of_its_own
            a_process_with_many_mappings_has_no_more_watched
        ]
        staleness: [transfers_follow_every_remapping transfers_follow_another_threads_remapping];
}
