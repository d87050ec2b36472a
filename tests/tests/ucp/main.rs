//! ucp's safe API on every lane. Each file is a topic, and a lane gets the groups of cases that apply to it.

mod absent;
mod active;
mod allocations;
mod atomics;
mod blocks;
mod callbacks;
mod endpoints;
mod futures;
mod giving_up;
mod in_place;
mod large;
mod listeners;
mod model;
mod owners;
mod parting;
mod peer;
mod queues;
mod rdma;
mod rma;
mod servers;
mod sizes;
mod sleep;
mod stage;
mod streams;
mod tags;
mod threads;
mod unexpected;

use peer::Subject;
use rucx_tests::{Layout, cases};

macro_rules! group {
    ($marks:tt everywhere) => {
        cases!($marks sizes:
            puts_are_exact_at_every_threshold_and_fragment_boundary
            gets_are_exact_at_every_threshold_and_fragment_boundary
            messages_are_exact_at_every_threshold_and_fragment_boundary
            thresholds_follow_their_settings);
        cases!($marks rma:
            any_alignment_and_no_bytes_at_all_work
            a_refused_access_changes_nothing
            puts_posted_before_any_progress_wait_their_turn
            a_fence_orders_accesses_of_every_kind
            a_workers_flush_and_a_close_cover_earlier_puts
            a_notification_comes_in_order_after_its_whole_put
            lists_are_gathered_and_scattered
            a_stale_key_fails_and_touches_nothing);
        cases!($marks atomics:
            every_atomic_matches_the_model
            the_owner_and_a_peer_lose_no_update_of_one_word
            masked_atomics_match_a_bit_by_bit_model);
        cases!($marks blocks:
            blocks_of_any_size_land_exactly_and_then_notify
            the_blocks_of_two_endpoints_may_interleave
            bad_blocks_are_refused_and_change_nothing);
        cases!($marks owners: any_owner_is_reached_in_place_and_comes_back);
        cases!($marks servers: a_worker_counts_the_accesses_that_it_serves);
        cases!($marks giving_up:
            a_receive_that_is_given_up_leaves_its_message_for_the_next
            messages_keep_their_order_however_their_receives_are_dropped
            a_stream_keeps_its_bytes_however_its_receives_are_dropped
            a_blocking_receive_that_times_out_loses_nothing
            a_get_that_is_given_up_frees_its_buffer_and_spares_its_endpoint);
        cases!($marks model: random_accesses_match_a_plain_model);
        cases!($marks tags:
            matching_follows_a_plain_model_under_random_orders
            borrowed_receives_end_once_however_they_are_left
            a_synchronous_send_waits_for_its_receive
            a_claimed_message_is_hidden_from_other_receives
            truncation_is_an_error_that_overruns_nothing
            lists_and_callbacks_carry_messages
            a_failing_callback_fails_only_its_message);
        cases!($marks unexpected:
            past_the_cap_sends_wait_and_the_last_message_can_come_first
            unread_stream_data_is_capped_and_not_lost);
        cases!($marks active:
            a_handler_gets_header_and_data_and_may_keep_and_answer
            a_rendezvous_goes_where_the_receiver_chooses
            messages_wait_for_their_handler);
        cases!($marks streams:
            bytes_keep_their_order_however_they_are_cut
            a_receive_waits_for_all_only_if_asked);
        cases!($marks callbacks:
            a_handler_may_make_every_call
            a_panicking_handler_leaves_the_worker_usable);
        cases!($marks futures:
            every_operation_is_a_future_for_any_executor
            a_future_may_be_dropped_at_any_stage
            cancel_gives_the_true_outcome_and_the_buffer_at_any_stage);
        cases!($marks endpoints:
            a_deadline_ends_a_wait_and_frees_its_buffer
            closed_endpoints_leave_nothing_behind);
        cases!($marks threads: threads_share_one_worker);
    };
    ($marks:tt peers) => {
        cases!($marks absent:
            a_target_that_never_calls_serves_every_operation
            a_target_that_never_calls_needs_no_single_copy
            no_user_code_runs_on_the_helper
            what_waits_for_an_absent_owner_is_bounded_and_not_lost);
        cases!($marks atomics: three_contenders_lose_no_masked_update);
        cases!($marks streams: a_stream_is_read_to_its_end_after_a_close);
        cases!($marks callbacks: a_failure_handler_may_call_its_worker);
        cases!($marks endpoints:
            a_forced_close_needs_no_peer
            completed_sends_arrive_after_their_worker_is_dropped);
        cases!($marks sleep:
            no_wakeup_is_lost_in_sleeping_round_trips
            one_arm_lasts_through_any_progress
            tokio_drives_tasks_that_sleep_between_messages
            a_sender_blocked_on_a_full_lane_is_woken
            a_sleeper_is_woken_whoever_else_has_called
            an_idle_worker_sleeps_until_it_is_signalled);
        cases!($marks parting:
            a_close_leaves_unmatched_sends_with_their_receiver
            a_receive_may_come_at_any_stage_of_that
            past_the_cap_the_close_waits_for_the_receive);
        cases!($marks listeners: clients_are_accepted_and_rejected);
        cases!($marks threads: workers_on_many_threads_serve_one_region);
    };
    ($marks:tt real) => {
        cases!($marks large: twenty_mebibytes_go_there_and_back);
        cases!($marks allocations: a_steady_state_allocates_nothing);
    };
    ($marks:tt death) => {
        cases!($marks endpoints: a_killed_peer_fails_each_request_once);
        cases!($marks servers: a_message_names_its_sender_even_after_that_has_gone);
    };
    ($marks:tt rdma) => {
        cases!($marks rdma:
            a_buffer_inside_a_region_takes_zcopy_unregistered
            a_send_that_was_given_up_is_never_read
            with_little_locked_memory_transfers_are_copied);
    };
    ($marks:tt rails) => {
        cases!($marks rdma: a_large_transfer_is_striped_and_a_fence_covers_both_rails);
    };
    ($marks:tt devices) => {
        cases!($marks rdma:
            peers_on_different_devices_reach_each_other
            queues_of_depth_4_are_enough);
    };
    ($marks:tt dc) => {
        cases!($marks rdma:
            masked_atomics_on_a_device_region_go_to_the_nic
            a_thousand_endpoints_to_200_workers_share_4_initiators);
    };
    ($marks:tt huge) => { cases!($marks large: a_put_and_a_get_reach_beyond_4_gib); };
    ($marks:tt crowd) => { cases!($marks tags: exact_tags_are_found_among_100_000); };
}

/// Makes a module, named for filters, that runs groups of cases on one lane.
macro_rules! lane {
    ($module:ident, $lane:literal, $layout:ident, $marks:tt $($group:ident)+) => {
        mod $module {
            use super::*;

            const SUBJECT: Subject = Subject::new($lane, Layout::$layout);
            $(group!($marks $group);)+
        }
    };
}

lane!(tiny, "tiny", Threads, [] everywhere peers);
lane!(tiny_rdma, "tiny_rdma", Threads, [] everywhere peers rdma rails);
lane!(loopback, "self", Alone, [] everywhere real crowd);
lane!(shm, "shm", Processes, [] everywhere peers real death huge);
lane!(tcp, "tcp", Processes, [] everywhere peers real death);
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
lane!(rc_verbs, "rc_verbs", Devices, [#[ignore = "needs RDMA devices"]]
    everywhere peers real death rdma rails devices);
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
lane!(dc, "dc", Devices, [#[ignore = "needs the mlx5 double"]]
    everywhere peers real death rdma rails devices dc);
