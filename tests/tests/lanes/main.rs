//! The contract of `uct::Lane`, checked on every lane. A lane gets only the cases that its
//! capabilities allow, and [`frames::the_capabilities_are_those_that_are_tested`] holds it to them.

mod death;
mod frames;
mod links;
mod log;
mod network;
mod rma;
mod room;
mod side;
mod sleep;
mod strangers;
mod tcp_limits;

use rucx_tests::{Layout, Tiny, cases};
use side::{Subject, builtin, tuned};
use std::sync::Arc;

/// Makes a `#[test]` of each case in a group.
macro_rules! group {
    ($marks:tt frames) => { cases!($marks frames:
        the_capabilities_are_those_that_are_tested
        short_frames_arrive_with_every_header_and_length
        bcopy_frames_arrive_up_to_the_limit
        what_exceeds_the_capabilities_is_invalid_and_sends_nothing
        frames_of_all_forms_keep_their_order_in_both_directions
        a_full_lane_has_no_room_then_recovers_and_loses_nothing
        done_and_written_frames_arrive_with_no_further_call);
        cases!($marks links: a_worker_connects_to_itself_on_any_channel);
        cases!($marks room:
            a_stream_that_retries_only_when_told_gets_through
            room_is_not_reported_for_a_link_that_has_ended);
    };
    ($marks:tt pieces) => { cases!($marks frames:
        zcopy_frames_arrive_in_pieces_however_they_are_read
        a_discarded_body_does_not_disturb_the_next_frame);
    };
    ($marks:tt files) => { cases!($marks frames: a_file_arrives_under_its_name_and_is_shared); };
    ($marks:tt peers) => {
        cases!($marks links:
            a_link_comes_up_once_and_both_sides_find_it
            channels_are_separate_links
            simultaneous_connects_make_one_link
            a_disconnect_is_silent_here_and_reported_there
            a_new_dial_takes_the_old_link_down_first
            what_was_sent_before_leaving_arrives_before_the_link_goes_down
            several_peers_are_told_apart);
        cases!($marks strangers:
            a_wrong_secret_brings_no_link_up
            another_workers_id_brings_no_link_up);
        cases!($marks room:
            a_sleeper_is_woken_for_each_report_from_the_first_dial_on
            each_of_many_stalled_links_is_reported_when_its_peer_reads
            a_link_that_awaits_room_goes_down_when_its_peer_leaves);
        cases!($marks sleep:
            a_frame_makes_an_armed_lane_readable
            room_makes_a_blocked_sender_readable
            a_sleeper_sees_a_link_come_and_go
            no_wakeup_is_lost_in_sleeping_round_trips);
    };
    ($marks:tt truncation) => { cases!($marks strangers: a_truncated_address_is_refused); };
    ($marks:tt damage) => { cases!($marks strangers:
        a_damaged_address_harms_neither_side
        a_worker_that_has_left_is_unreachable);
    };
    ($marks:tt death) => { cases!($marks death:
        a_killed_peer_wakes_a_sleeper_and_its_frames_come_first
        a_peer_killed_while_the_lane_is_full_fails_only_its_link
        a_peer_killed_before_it_answers_fails_the_link
        a_stopped_peer_has_not_failed);
    };
    ($marks:tt rma) => { cases!($marks rma:
        puts_land_exactly_on_every_rail_with_no_call_by_the_target
        gets_read_exactly_on_every_rail_with_no_call_by_the_target
        a_flush_completes_after_all_earlier_work
        a_frame_or_notification_follows_the_puts_of_its_rail
        atomics_fetch_the_old_value
        completions_and_notifications_wake_a_sleeper
        an_access_that_the_key_does_not_allow_fails_the_link_and_changes_nothing
        a_disconnect_releases_the_callers_memory);
    };
    ($marks:tt masked) => { cases!($marks rma: masked_atomics_match_the_model); };
}

/// Makes a module that runs groups of cases on one lane, each list with its attributes.
macro_rules! lane {
    ($name:ident, $layout:ident, $driver:expr, $($marks:tt [$($group:ident),+]),+) => {
        mod $name {
            use super::*;

            const SUBJECT: Subject = Subject {
                layout: Layout::$layout,
                driver: $driver,
                groups: &[$($(stringify!($group)),+),+],
            };
            $($(group!($marks $group);)+)+
        }
    };
}

lane!(tiny, Threads, |seed| Arc::new(Tiny::frames(seed).forgiving()),
    [] [frames, pieces, peers, truncation, damage]);
lane!(tiny_rdma, Threads, |seed| Arc::new(Tiny::rdma(seed).forgiving()),
    [] [frames, peers, rma, masked]);
lane!(loopback, Alone, |_| builtin("self"), [][frames, files]);
lane!(shm, Processes, |_| builtin("shm"),
    [] [frames, files, peers, death],
    [#[ignore = "needs root"]] [truncation, damage]);
lane!(tcp, Processes, |_| builtin("tcp"),
    [] [frames, pieces, peers, death],
    [#[ignore = "needs root"]] [truncation, damage]);
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
lane!(rc_verbs, Devices, |_| builtin("rc_verbs"),
    [#[ignore = "needs RDMA devices"]] [frames, peers, truncation, death, rma]);
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
lane!(dc, Devices, |_| builtin("dc"),
    [#[ignore = "needs an mlx5 device or its double"]] [frames, peers, truncation, death, rma, masked]);

/// Makes a module for each tuning, which runs the lanes that copy with the CPU.
macro_rules! tunings {
    ($($tuning:ident)+) => {
        $(mod $tuning {
            use super::*;

            const TUNING: &str = stringify!($tuning);
            lane!(loopback, Alone, |_| tuned("self", TUNING), [] [frames, files]);
            lane!(shm, Processes, |_| tuned("shm", TUNING), [] [frames, files, peers, death]);
            lane!(tcp, Processes, |_| tuned("tcp", TUNING), [] [frames, pieces]);
        })+

        #[test]
        fn the_suite_runs_under_every_tuning() {
            let presets = ucs::settings::Tuning::PRESETS.map(|preset| preset.0);
            assert_eq!(presets, [$(stringify!($tuning)),+]);
        }
    };
}
tunings!(none skylake intel zen3 zen4 zen5);
