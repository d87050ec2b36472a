//! Every test and option moves the right bytes, on every lane that needs no device.

use crate::tool::{Scratch, Tool, perftest};
use serde_json::Value;

const SIZED: &str = "ucp_put_lat ucp_put_bw ucp_get tag_lat tag_bw tag_sync_lat tag_sync_bw \
                     ucp_am_lat ucp_am_bw stream_lat stream_bw";
const ATOMICS: &str = "ucp_add ucp_fadd ucp_swap ucp_cswap";
/// Each lane, and how the two ends of a test on it are started.
const LANES: [(&str, &str); 3] = [("shm", "--local"), ("tcp", "--local"), ("self", "-l")];

/// Runs each of `tests` with each of `variants`, and checks that all ran, verified, on `lane`.
#[track_caller]
fn verify(tool: Tool, lane: &str, tests: &str, variants: &[&str]) -> Vec<Value> {
    let line = |test| {
        variants
            .iter()
            .map(move |options| format!("{test} -t {test} {options}\n"))
    };
    let lines: Vec<_> = tests.split_whitespace().flat_map(line).collect();
    let batch = Scratch::new(lines.concat());
    let results = tool.env("UCX_TLS", lane).file("-b", &batch).results();
    assert_eq!(results.len(), lines.len());
    for result in &results {
        assert!(
            result["verified"] == true && result["lane"] == lane,
            "{result}"
        );
        assert_eq!(
            result["iterations"],
            12 * result["threads"].as_u64().unwrap()
        );
        assert!(result["mean_ns"].as_f64().unwrap() > 0.0, "{result}");
    }
    results
}

fn tool(mode: &str) -> Tool {
    perftest(&format!("{mode} -c off -n 12 -w 2 --verify"))
}

fn on_every_lane(tests: &str, variants: &[&str]) {
    for (lane, mode) in LANES {
        for result in verify(tool(mode), lane, tests, variants) {
            let counters = result["counters"].as_array().unwrap();
            let counted = counters.iter().map(|c| c["operations"].as_u64().unwrap());
            assert!(counted.sum::<u64>() >= 12, "{result}");
        }
    }
}

#[test]
fn ucp_tests_deliver_every_byte() {
    on_every_lane(SIZED, &["-s 8", "-s 3001", "-s 150001"]);
}

#[test]
fn scattered_blocks_deliver_every_byte() {
    on_every_lane(
        "ucp_put_blocks ucp_get_blocks",
        &["-s 8", "-s 16k:9,3:300 -O 2", "-s 1k:8 -o -z"],
    );
    perftest("--local -t ucp_get_blocks -D iov").fails(&["ucp_get_blocks", "-D iov"]);
}

#[test]
fn empty_messages_are_measured_too() {
    on_every_lane("ucp_put_bw ucp_get tag_lat tag_bw ucp_am_bw", &["-s 0"]);
}

#[test]
fn ucp_atomics_fetch_and_leave_the_right_values() {
    on_every_lane(ATOMICS, &["-s 4", "-s 8", "-O 5"]);
}

#[test]
fn lists_windows_threads_and_sleeping_deliver_every_byte() {
    let variants = [
        "-s 5,0,900,70001 -D iov,iov",
        "-s 100:3 -i 128 -D iov,contig -O 3",
        "-s 100,7 -D contig,iov -z",
        "-T 2 -M multi -e",
        "-I -E sleep -s 70001",
    ];
    on_every_lane(SIZED, &variants);
}

#[test]
fn a_target_that_never_calls_its_worker_is_reached() {
    on_every_lane("ucp_put_bw ucp_get", &["-o", "-o -s 150001"]);
    on_every_lane(ATOMICS, &["-o"]);
    perftest("--local -t tag_lat -o").fails(&["-o", "tag_lat"]);
}

#[test]
fn each_way_of_receiving_delivers_every_byte() {
    on_every_lane(
        "tag_lat tag_bw tag_sync_bw",
        &["-C", "-U", "-U -C -s 70001"],
    );
    on_every_lane(
        "stream_lat stream_bw",
        &["-r recv_data", "-r recv_data -s 70001"],
    );
    on_every_lane("ucp_am_lat ucp_am_bw", &["-H 24 -y", "-H 5 -s 70001"]);
}

#[test]
fn lane_tests_deliver_every_byte() {
    for (lane, mode) in LANES {
        let run =
            |tests, variants| verify(tool(&format!("{mode} -x {lane}")), lane, tests, variants);
        run(
            "am_lat am_bw",
            &["-D short", "-D short -H 0 -s 0", "-D bcopy -s 999 -H 32"],
        );
        if lane == "tcp" {
            run("am_lat am_bw", &["-D zcopy -s 150001"]);
        } else {
            run(
                "put_lat put_bw get get_bw",
                &["-D short", "-D bcopy -s 999", "-D zcopy -s 70001"],
            );
            run("add_lat add_mr fadd swap cswap", &["-s 4", "-s 8"]);
        }
    }
}

#[test]
fn more_messages_than_fit_the_buffer_are_verified_in_rounds() {
    verify(tool("--local"), "shm", "ucp_put_bw tag_bw", &["-s 400001"]);
}

#[test]
fn the_counters_show_the_protocol_that_the_thresholds_choose() {
    for lane in ["shm", "tcp"] {
        let forced = tool("--local").env("UCX_ZCOPY_THRESH", "4k");
        let results = verify(forced, lane, "ucp_put_bw", &["-s 8", "-s 4095", "-s 4096"]);
        for (result, protocol) in results.iter().zip(["short", "bcopy", "zcopy"]) {
            assert_eq!(result["protocol"], protocol);
            assert_eq!(result["counters"][0]["operations"], 12);
        }
    }
}
