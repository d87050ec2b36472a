//! Jobs as real processes: start-up, collectives, symmetric memory, flows and the examples.

mod departures;
mod examples;
mod file;
mod numbers;
mod operations;
mod start;

use rucx_tests::{PATIENCE, Rank, Ranks};
use socket2::{Domain, Socket, Type};
use std::net::{Ipv4Addr, SocketAddr};
use ucp::job::Job;
use ucp::{ErrorKind, Result};

/// A port of loopback and the one after it. Nothing else is given them, but a job can listen there.
struct Ports {
    first: u16,
    _held: [Socket; 2],
}

impl Ports {
    fn reserve() -> Self {
        // Reuse is allowed only once it is bound, or another test could reserve it too.
        let hold = |port| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).ok()?;
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
            socket.bind(&address.into()).ok()?;
            socket.set_reuse_address(true).ok()?;
            Some((socket.local_addr().ok()?.as_socket()?.port(), socket))
        };
        let pair = |_| {
            let (first, socket) = hold(0)?;
            let _held = [socket, hold(first.checked_add(1)?)?.1];
            Some(Self { first, _held })
        };
        (0..1000).find_map(pair).expect("two free ports")
    }
}

/// Runs `body` as each of `size` ranks of a job on `lane`.
#[track_caller]
fn in_job(lane: &str, size: usize, body: impl Fn(Job, &Rank) + Sync) {
    Ranks::new(size)
        .env_all("UCX_TLS", rucx_tests::transports(lane))
        .run(|rank| {
            let ports = (rank.id() == 0).then(Ports::reserve);
            let port = ports.as_ref().map_or(0, |ports| ports.first);
            let port = rank.all_gather(&port.to_le_bytes()).remove(0);
            let port = u16::from_le_bytes(port.try_into().unwrap());
            let builder = Job::builder().meet_at("localhost", port, rank.id(), size);
            let job = builder.join().unwrap();
            job.set_timeout(Some(PATIENCE));
            body(job, rank);
        });
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(cause) = result else {
        panic!("it worked, instead of failing with {words:?}");
    };
    let fits = cause.kind() == kind && cause.to_string().contains(words);
    assert!(fits, "{cause:?} is not {kind:?} with {words:?}");
}

/// Makes the cases that depend on the lane tests of one.
macro_rules! lane {
    ($name:ident, $lane:literal $(, #[$attribute:meta])?) => {
        lane!(@ $name, $lane, [$(#[$attribute])?],
            operations::collectives_give_every_member_the_same_values,
            operations::messages_go_by_rank_singly_and_in_batches,
            operations::symmetric_memory_is_reached_by_rank_and_index,
            operations::flows_arrive_in_numbered_chunks_on_independent_channels,
            operations::an_abandoned_flow_fails_its_other_side_and_spares_other_channels,
            numbers::reductions_match_a_plain_fold_at_every_size_of_team,
            numbers::members_that_disagree_on_a_reduction_all_fail,
            numbers::a_death_ends_reductions_and_the_waits_for_a_word_or_a_message,
            numbers::a_signal_follows_its_data_and_receives_run_in_the_background,
            departures::a_death_fails_the_barrier_everywhere_and_the_rest_can_go_on,
            departures::a_death_ends_every_wait_for_that_rank,
            departures::a_receive_from_anyone_hears_of_a_stranger_s_death_but_not_of_a_departure,
            departures::what_a_rank_sent_before_it_left_still_counts
        );
    };
    (@ $name:ident, $lane:literal, $attributes:tt, $($file:ident::$case:ident),+) => {
        mod $name {
            $(lane!(@ $lane, $attributes, $file::$case);)+
        }
    };
    (@ $lane:literal, [$(#[$attribute:meta])?], $file:ident::$case:ident) => {
        #[test]
        $(#[$attribute])?
        fn $case() {
            crate::$file::$case($lane);
        }
    };
}

lane!(shm, "shm,self");
lane!(tcp, "tcp");

/// The emulated machine of Soft-RoCE is too slow for these, and runs the examples instead.
#[cfg(feature = "verbs-dlopen")]
mod on_the_double {
    lane!(reliable, "rc_verbs", #[ignore = "needs the mlx5 double"]);
    lane!(dynamic, "dc", #[ignore = "needs the mlx5 double"]);
}
