//! What both RDMA lanes meet on a cluster, on the mlx5 double.
#![cfg(any(feature = "verbs", feature = "verbs-dlopen"))]

mod paths;
mod ports;
mod stalls;
mod trouble;

use rucx_tests::cases;

/// The warnings that `work` logs on this thread, as one text.
fn warnings(work: impl FnOnce()) -> String {
    ucs::log::start(&Default::default());
    let mut held = ucs::log::Held::default();
    held.during(work);
    format!("{held:?}")
}

macro_rules! lanes {
    ($($lane:ident)+) => {$(
        mod $lane {
            use super::*;

            const SUBJECT: &str = stringify!($lane);
            cases!([#[ignore = "needs the mlx5 double"]] paths:
                the_path_is_the_one_asked_for_and_the_listing_says_why
                the_two_paths_talk_to_each_other
                a_direct_path_that_fails_its_self_check_gives_way_to_verbs
                workers_beyond_the_devices_doorbells_take_verbs
                a_word_atomic_is_one_request_if_both_devices_have_masked_ones);
            cases!([#[ignore = "needs the mlx5 double"]] ports:
                a_peer_whose_first_port_is_unreachable_is_served_by_the_second
                with_no_port_reachable_tcp_serves_after_one_warning
                a_roce_port_reaches_other_subnets_only_through_a_route
                a_hosts_processes_spread_over_equal_ports
                a_large_message_takes_two_rails_and_a_put_one
                atomics_all_reach_the_owners_first_port
                the_partition_key_and_the_traffic_class_are_the_fabrics
                only_memory_that_peers_cannot_write_has_relaxed_ordering
                a_fence_on_one_queue_reads_nothing);
            cases!([#[ignore = "needs the mlx5 double"]] stalls:
                peers_that_compute_have_receives_for_every_sender
                a_crowd_of_stalled_peers_does_not_hold_up_a_healthy_one
                a_put_keeps_its_notification_when_a_port_has_few_requests_left
                a_forced_close_ends_though_a_stalled_peer_has_its_buffer);
            cases!([#[ignore = "needs the mlx5 double"]] trouble:
                a_port_flap_loses_nothing_and_a_long_one_is_named
                a_failed_queue_ends_only_its_own_workers_links
                a_lost_address_resolution_is_tried_again
                a_queue_pair_that_does_not_fit_is_made_smaller
                the_root_of_a_user_namespace_keeps_to_its_limit);
        }
    )+};
}
lanes!(rc_verbs dc);
