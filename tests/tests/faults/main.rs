//! What rucx guarantees when things go wrong, checked through the safe API between real processes.

/// Makes a list of requests of any types.
macro_rules! requests {
    ($($request:expr),* $(,)?) => {
        vec![$(Box::new($request) as Box<dyn crate::any_request::AnyRequest>),*]
    };
}

mod any_request;
mod chaos;
mod closing;
mod containers;
mod death;
mod floods;
mod guest;
mod heap;
mod helper;
mod hostile;
mod keys;
mod leaks;
mod limits;
mod midway;
mod network;
mod process;
mod release;
mod side;
mod strangers;

/// Makes a `#[test]` of each case in a group.
macro_rules! cases {
    ($marks:tt every_lane) => {
        cases!($marks death:
            a_peer_dies_before_it_answers
            a_peer_dies_that_was_only_listened_to
            a_peer_that_is_dead_already_is_an_error
            a_first_flush_finds_that_the_worker_has_ended
            a_listener_dies_before_it_accepts
            a_client_dies_before_it_is_accepted
            a_receiver_dies_between_fragments
            a_receiver_dies_before_it_takes_a_rendezvous
            a_receiver_dies_in_a_rendezvous
            a_sender_dies_after_its_envelope
            a_sender_dies_while_its_close_hands_a_message_over
            a_sender_dies_with_a_rendezvous_half_received
            a_sender_dies_with_an_eager_message_half_received
            a_target_dies_before_a_flush_is_answered
            a_target_dies_just_before_puts_and_gets
            a_peer_dies_during_a_close
            a_peer_dies_and_its_forked_child_lives_on
            a_stopped_peer_has_not_failed);
        cases!($marks closing:
            what_precedes_a_close_outlives_its_sender
            completed_sends_outlive_an_immediate_exit
            a_close_gives_up_at_its_deadline_and_a_forced_one_is_local
            a_reader_hears_of_a_close_by_a_peer_that_never_wrote);
        cases!($marks keys:
            a_stale_key_never_touches_the_next_owner_of_its_address
            a_forged_length_reaches_nothing_beyond_user_memory
            unmapping_from_another_thread_ends_a_transfer);
        cases!($marks strangers:
            a_wrong_secret_reads_writes_and_sends_nothing
            a_rejected_client_sends_nothing);
        cases!($marks guest:
            signals_output_and_descriptors_are_left_as_found);
        cases!($marks leaks:
            plain_endpoints_leak_nothing
            endpoints_with_replies_leak_nothing
            endpoints_with_streams_leak_nothing
            endpoints_through_a_listener_leak_nothing);
        cases!($marks limits: a_flood_stays_under_the_cap_and_loses_nothing);
        cases!($marks release:
            an_unused_link_is_freed_and_endpoints_pair_as_before
            endpoints_made_during_an_offer_get_a_new_link);
    };
    ($marks:tt not_emulated) => {
        cases!($marks floods:
            active_messages_behind_a_waiting_handler_are_bounded
            notifications_are_bounded);
    };
    ($marks:tt no_device) => {
        cases!($marks death: a_target_dies_during_a_get_and_a_put);
        cases!($marks floods:
            envelopes_are_bounded
            questions_are_bounded
            handlers_that_flood_each_other_and_wait_to_send_go_on
            active_messages_without_a_handler_are_bounded
            large_active_messages_are_fetched_a_few_at_a_time);
        cases!($marks release:
            a_stream_that_crosses_an_offer_is_kept_for_its_reader
            a_link_stays_while_either_side_has_an_endpoint
            endpoints_made_during_an_offer_that_is_declined_use_the_old_link);
        cases!($marks guest: a_forked_child_drops_what_it_inherited_and_starts_afresh);
        cases!($marks helper:
            an_idle_process_has_no_wakeups
            one_progress_call_after_a_pause_delivers_what_has_arrived);
        cases!($marks midway:
            a_cancel_gives_the_true_outcome
            a_forced_close_takes_the_buffer_back
            a_deadline_takes_the_buffer_back
            a_kill_ends_the_transfer
            an_unmap_fails_the_get
            a_fork_disturbs_neither_parent_nor_child);
        cases!($marks leaks: peers_that_come_and_go_leak_nothing);
        cases!($marks limits:
            any_shortage_of_descriptors_is_named_and_passes
            a_shortage_of_memory_is_named_and_passes
            limits_on_file_size_and_threads_are_named_or_do_no_harm);
        cases!($marks chaos: random_kills_bring_no_hang_leak_or_wrong_byte);
    };
    ($marks:tt $file:ident: $($case:ident)+) => { $(cases!(@one $marks $file $case);)+ };
    (@one [$(#[$mark:meta])*] $file:ident $case:ident) => {
        #[test]
        $(#[$mark])*
        fn $case() {
            crate::$file::$case(LANE)
        }
    };
}

/// Makes a module that runs groups of cases on the lane of its name.
macro_rules! lane {
    ($name:ident, $marks:tt $($group:ident),+) => {
        mod $name {
            const LANE: crate::side::Lane = crate::side::Lane(stringify!($name));
            $(cases!($marks $group);)+
        }
    };
}

lane!(shm, [] every_lane, not_emulated, no_device);
lane!(tcp, [] every_lane, not_emulated, no_device);
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
lane!(rc_verbs, [#[ignore = "needs RDMA devices"]] every_lane);
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
lane!(dc, [#[ignore = "needs an mlx5 device or its double"]] every_lane, not_emulated);
