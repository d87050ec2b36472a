//! Bad input ends the tools with a message that names it.

use crate::tool::perftest;

#[test]
fn bad_options_are_named() {
    for (words, cause) in [
        ("-l", "no test is named"),
        ("-l -t nope", "ucp_put_bw"),
        ("-l -t tag_lat -n 0", "-n \"0\""),
        ("-l -t tag_lat -s lots", "-s \"lots\""),
        ("-l -t tag_lat -s 900G", "lower -s"),
        ("-l -t tag_lat -R 101", "0 to 100"),
        ("-l -t tag_lat -D packed", "contig or iov"),
        ("-l -t tag_lat -s 9,9 -i 8 -D iov", "-i 8"),
        ("-l -t tag_lat -m cuda", "no GPU"),
        ("-l -t tag_lat -m host,cuda", "no GPU"),
        ("-l -t ucp_put_lat -s 0", "-s 1 or more"),
        ("-l -t ucp_fadd --sweep", "no sizes to sweep"),
        ("-l -t tag_lat --local", "either --local or -l"),
        ("-l -t tag_lat -v --json", "either -v or --json"),
        ("--local --sweep 8:64", "reads as the server's host"),
        ("--local --sweep -s 8", "--sweep=FROM:TO"),
        (
            "--local --plot /nonexistent/plot.svg",
            "/nonexistent/plot.svg",
        ),
        ("--local -t tag_lat -c 1000", "no CPU 1000"),
        ("--frobnicate", "--frobnicate"),
    ] {
        perftest(words).fails(&[cause]);
    }
}

#[test]
fn sizes_read_as_lists_repeats_units_and_sweeps() {
    let sizes = |words: &str| {
        let results = perftest(&format!("-l -t tag_bw -n 1 -w 0 {words}")).results();
        Vec::from_iter(results.iter().map(|it| it["size"].as_u64().unwrap()))
    };
    let (_, log) = perftest("-l -t tag_bw -n 1 -s 16,1k:2,0").succeeds();
    assert!(log.contains("16 + 2 x 1024 + 0 = 2064 bytes"), "{log}");
    assert_eq!(sizes("--sweep=3:20"), [3, 6, 12, 20]);
    assert_eq!(sizes("--sweep").len(), 24);
    for bad in [" ", "8,", "1,024", "inf", "-1", "8:0", "1:4096,1"] {
        perftest(&format!("-l -t tag_bw -s={bad}")).fails(&["-s"]);
    }
    for bad in ["0:8", "9:8", "8", "8:inf"] {
        perftest(&format!("-l -t tag_bw --sweep={bad}")).fails(&["--sweep"]);
    }
}

#[test]
fn a_later_option_undoes_what_was_lacking() {
    let results = perftest("-l -t tag_lat -n 1 -m host,cuda -m host").results();
    assert_eq!(results[0]["size"], 8);
}

#[test]
fn a_size_with_a_comma_says_how_it_was_read() {
    let log = |size: &str| {
        perftest(&format!("-l -t tag_bw -n 1 -w 0 -s {size}"))
            .succeeds()
            .1
    };
    assert!(log("1,5k").contains("-s 1,5k is read as a list of pieces, 1 + 5120 = 5121 bytes"));
    assert!(log("2:3,7").contains("3 x 2 + 7 = 13 bytes"));
    assert_eq!([log("1536"), log("1,5k -D iov")], ["", ""]);
}

#[test]
fn what_a_lane_lacks_is_said() {
    for (words, cause) in [
        ("-t am_lat", "name it with -x"),
        ("-t am_lat -x cuda_ipc", "no such lane"),
        ("-t am_lat -x self", "-l"),
        ("-t am_lat -x posix -d eth0", "memory"),
        ("-t am_lat -x posix -H 12", "-H 12"),
        ("-t am_lat -x posix -D short -s 9000", "short up to"),
        ("-t put_bw -x tcp", "only active messages"),
        ("-t fadd -x tcp", "no atomics"),
    ] {
        perftest(&format!("--local {words}")).fails(&[cause]);
    }
}

#[test]
fn a_bad_setting_is_named() {
    perftest("--local")
        .env("UCX_ZCOPY_THRESH", "big")
        .fails(&["UCX_ZCOPY_THRESH"]);
    perftest("--local")
        .env("UCX_TLS", "cuda")
        .fails(&["UCX_TLS=cuda"]);
    perftest("--local -t tag_lat")
        .env("UCX_TLS", "self")
        .fails(&["self"]);
}

#[test]
fn help_lists_the_tests() {
    let (help, _) = perftest("-h").succeeds();
    assert!(
        ["tag_sync_bw", "add_mr", "--verify"]
            .iter()
            .all(|word| help.contains(word))
    );
}
