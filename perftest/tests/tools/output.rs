//! The table, the CSV, the sweep and the plot.

use crate::tool::{Scratch, perftest, server};

const CSV_HEADER: &str =
    "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";

#[test]
fn a_client_prints_the_table_and_its_server_the_test() {
    let (server, port) = server();
    let (table, _) =
        perftest(&format!("127.0.0.1 -p {port} -t tag_lat -n 1000 -N -R 99")).succeeds();
    let lines: Vec<_> = table
        .lines()
        .filter(|line| !line.starts_with("[thread"))
        .collect();
    let heads: Vec<_> = lines[3].split('|').map(str::trim).collect();
    assert_eq!(
        heads[1..5],
        ["Stage", "# iterations", "99.0%ile", "average"]
    );
    assert!(lines[..5].iter().all(|line| line.len() == 108), "{table}");
    let row: Vec<_> = lines[5].split_whitespace().collect();
    assert_eq!((row[0], row[1], row.len()), ("Final:", "1,000", 9));
    assert!(
        lines[6].starts_with("# lane shm; short: 1000 operations"),
        "{table}"
    );
    assert!(server.succeeds().0.contains("| Message size: 8 "));
}

#[test]
fn csv_holds_only_its_columns_and_they_agree() {
    let (csv, errors) = perftest("--local -t tag_bw -s 4k -n 50 -v -f").succeeds();
    let (header, row) = csv.trim_end().split_once('\n').unwrap();
    assert_eq!(header, CSV_HEADER);
    let row: Vec<f64> = row.split(',').map(|cell| cell.parse().unwrap()).collect();
    let [50.0, _, _, microseconds, _, bandwidth, _, rate] = row[..] else {
        panic!("{csv}");
    };
    assert!(
        (1e6 / microseconds - rate).abs() < 1.0 + rate / 100.0,
        "{csv}"
    );
    assert!((rate / 256.0 - bandwidth).abs() < 0.02, "{csv}");
    assert!(errors.contains("lane shm"), "{errors}");
}

#[test]
fn csv_quotes_the_names_that_need_it() {
    let file = Scratch::new("a\na,\"b\n");
    let tool = perftest("-l -t tag_lat -n 1 -v -f").file("-b", &file);
    let (csv, _) = tool.succeeds();
    assert!(
        csv.contains("\na,1,") && csv.contains("\n\"a,\"\"b\",1,"),
        "{csv}"
    );
}

#[test]
fn with_no_test_named_put_and_get_are_swept_and_plotted() {
    let picture = Scratch::new("");
    let results = perftest("--local --sweep=8:64k -n 5")
        .file("--plot", &picture)
        .results();
    let sizes = || (3..=16).map(|power| 1u64 << power);
    let wanted = ["ucp_put_bw", "ucp_get"].map(|test| sizes().map(move |size| (test, size)));
    let found = results
        .iter()
        .map(|r| (r["test"].as_str().unwrap(), r["size"].as_u64().unwrap()));
    assert!(found.eq(wanted.into_iter().flatten()));
    let svg = picture.text();
    assert_eq!(svg.matches("<circle").count(), 2 * results.len());
    assert!(
        [">short<", ">bcopy<", ">zcopy<", "</svg>"]
            .iter()
            .all(|word| svg.contains(word))
    );
}

#[test]
fn a_sweep_chooses_its_own_counts_and_names_lane_and_protocol() {
    let (table, _) = perftest("--local --sweep=8:16")
        .env("UCX_TLS", "tcp")
        .succeeds();
    let rows: Vec<Vec<_>> = table
        .lines()
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!(
        (rows[0][0], rows[2][0], rows[3][0]),
        ("ucp_put_bw:", "8", "16")
    );
    assert!(rows[2][1].parse::<u64>().unwrap() > 0);
    assert_eq!(rows[2][6..], ["tcp", "short"]);
}
