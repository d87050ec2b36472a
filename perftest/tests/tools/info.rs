//! `rucx_info`.

use crate::tool::info;

#[test]
fn with_no_option_everything_is_listed() {
    let (all, _) = info("").succeeds();
    let version = concat!("rucx ", env!("CARGO_PKG_VERSION"));
    for word in [
        version,
        "UCX API 1.22",
        "lane shm",
        "device memory",
        "rendezvous from",
    ] {
        assert!(all.contains(word), "{word}: {all}");
    }
    for entry in ucs::Settings::default().entries() {
        assert!(
            all.contains(&format!("\n{}={}\n", entry.name, entry.value)),
            "{}",
            entry.name
        );
    }
}

#[test]
fn an_unavailable_lane_comes_with_its_reason_even_when_none_is_left() {
    for lanes in ["posix", "cuda"] {
        let (devices, _) = info("-d").env("UCX_TLS", lanes).succeeds();
        let reason = format!("lane tcp: unavailable: left out by UCX_TLS={lanes}");
        assert!(devices.contains(&reason), "{devices}");
    }
}

#[test]
fn ranges_and_values_follow_the_settings() {
    let (text, _) = info("-p -c -t tcp -F rndv")
        .env("UCX_RNDV_THRESH", "12 KB")
        .succeeds();
    assert!(
        text.contains("rendezvous from 12288") && text.contains("UCX_RNDV_THRESH=12K"),
        "{text}"
    );
    assert!(
        !text.contains("lane shm") && !text.contains("UCX_TLS="),
        "{text}"
    );
}

#[test]
fn the_tuning_in_force_is_spelled_out() {
    for (set, shown) in [
        ("none", "tuning none\n"),
        ("Stream=4m, Loop_Shared", "tuning loop_shared,stream=4M\n"),
        ("skylake", "tuning loop_shared,prefetch_slots,"),
        ("claim_slots", "tuning prefetch_slots\n"),
    ] {
        let (text, _) = info("-d").env("UCX_TUNING", set).succeeds();
        assert!(text.starts_with(shown), "{text}");
    }
    info("")
        .env("UCX_TUNING", "fast")
        .fails(&["UCX_TUNING", "zen4"]);
}

#[test]
fn the_helper_and_single_copy_are_shown_with_why_they_are_off() {
    let (text, _) = info("-d").env("UCX_SINGLE_COPY", "off").succeeds();
    let shown = "helper thread: on\nsingle-copy reads: unavailable: UCX_SINGLE_COPY=n";
    assert!(text.contains(shown), "{text}");
    let (text, _) = info("-d").env("UCX_HELPER_THREAD", "0").succeeds();
    let shown = "helper thread: unavailable: UCX_HELPER_THREAD=n";
    assert!(text.contains(shown), "{text}");
    info("-d")
        .env("UCX_HELPER_THREAD", "sometimes")
        .fails(&["UCX_HELPER_THREAD", "sometimes"]);
}

#[test]
fn bad_input_is_named() {
    info("-Z").fails(&["-Z"]);
    info("-t gpu").fails(&["gpu"]);
    info("-c -F nothing").fails(&["nothing"]);
    info("")
        .env("UCX_RNDV_THRESH", "soon")
        .fails(&["UCX_RNDV_THRESH"]);
}
