//! Batch files.

use crate::tool::{Scratch, perftest};
use serde_json::{Value, json};

const PLAIN: &str = "# sizes\nsmall -t tag_bw -s 8\n\nlarge -t ucp_get -s 1k # big\n";

fn tests_in(files: &[&Scratch]) -> Value {
    let tool = files
        .iter()
        .fold(perftest("-l -n 3"), |tool, file| tool.file("-b", file));
    let summary = |r: &Value| json!([r["batch"], r["test"], r["size"], r["iterations"]]);
    tool.results().iter().map(summary).collect()
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let wanted = json!([[["small"], "tag_bw", 8, 3], [["large"], "ucp_get", 1024, 3]]);
    let windows = format!("\u{feff}{}", PLAIN.replace('\n', "\r\n"));
    for bytes in [
        PLAIN.into(),
        PLAIN.trim_end().replace(' ', "\t ").into(),
        PLAIN.replace('\n', "\r").replace(' ', "\u{a0}").into(),
        [b"# Gr\xf6\xdfe\n", PLAIN.as_bytes()].concat(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
    ] {
        assert_eq!(tests_in(&[&Scratch::new(bytes)]), wanted);
    }
}

#[test]
fn another_encoding_is_refused_with_the_remedy() {
    let unmarked = PLAIN.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [b"# sizes\ngro\xdf -t tag_bw\n".to_vec(), unmarked] {
        perftest("-l -n 3")
            .file("-b", &Scratch::new(bytes))
            .fails(&["line 2", "save the file as UTF-8"]);
    }
}

#[test]
fn files_multiply_and_later_options_win() {
    let sizes = Scratch::new("a -s 16 -n 5\nb\n");
    let wanted = json!([
        [["small", "a"], "tag_bw", 16, 5],
        [["small", "b"], "tag_bw", 8, 3],
        [["large", "a"], "ucp_get", 16, 5],
        [["large", "b"], "ucp_get", 1024, 3],
    ]);
    assert_eq!(tests_in(&[&Scratch::new(PLAIN), &sizes]), wanted);
}

#[test]
fn a_bad_line_is_named_by_its_number_before_anything_runs() {
    for (line, cause) in [
        ("x -t tag_latency", "tag_lat"),
        ("x -t tag_lat -s", "-s"),
        ("x -t tag_lat -p 9", "-p"),
        ("x y -t tag_lat", "\"y\""),
        ("-t tag_lat", "a name"),
        ("x -s 8", "-t"),
        ("x -t ucp_add -s 16", "-s 4 or -s 8"),
    ] {
        let file = Scratch::new(format!("ok -t tag_lat\r\n\r\n{line}\r\n"));
        assert_eq!(
            perftest("-l -n 3")
                .file("-b", &file)
                .fails(&["line 3", cause]),
            ""
        );
    }
    perftest("-l")
        .file("-b", &Scratch::new("# empty\n"))
        .fails(&["no tests"]);
    perftest("-l -b /nonexistent/tests").fails(&["/nonexistent/tests"]);
}

#[test]
fn a_line_that_needs_a_gpu_is_skipped_and_said_to_be() {
    let file = Scratch::new("gpu -t tag_lat -m cuda,host\nhost -t tag_lat -m host\n");
    let (output, errors) = perftest("-l -n 3 -v").file("-b", &file).succeeds();
    assert!(
        errors.contains("skipped") && errors.contains("line 1: -m cuda,host"),
        "{errors}"
    );
    let names: Vec<_> = output
        .lines()
        .skip(1)
        .map(|row| row.split(',').next())
        .collect();
    assert_eq!(names, [Some("host")]);
}
