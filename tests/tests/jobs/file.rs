//! The network file. Users keep these, so the files in `networks/` must read the same for ever.

use crate::assert_fails;
use ucp::ErrorKind::{InvalidInput, Io};
use ucp::job::{Job, NetworkFile};

const PLAIN: &str = include_str!("networks/plain.json");
const UNTIDY: &str = include_str!("networks/untidy.json");

fn utf16(text: &str) -> [Vec<u8>; 2] {
    [u16::to_le_bytes, u16::to_be_bytes].map(|order| text.encode_utf16().flat_map(order).collect())
}

#[test]
fn a_plain_file_gives_its_hosts_by_rank() {
    let file = NetworkFile::parse(PLAIN.as_bytes()).unwrap();
    let hosts = file.hosts().iter();
    let hosts = hosts.map(|it| (&*it.hostname, it.port, it.ibdev.as_deref()));
    let expected = [
        ("node-a", 7000, Some("mlx5_0")),
        ("192.0.2.7", 7000, Some("mlx5_1")),
        ("node-a", 7001, None),
        ("2001:db8::1", 65535, None),
    ];
    assert_eq!(hosts.collect::<Vec<_>>(), expected);
    assert_eq!(file.hosts()[0].comment.as_deref(), Some("Zürich"));
}

#[test]
fn however_it_was_typed_and_saved_it_reads_the_same() {
    let expected = NetworkFile::parse(PLAIN.as_bytes()).unwrap();
    for text in [PLAIN, UNTIDY] {
        for (mark, end) in [("", "\n"), ("\u{feff}", "\r\n"), ("", "\r\u{a0}")] {
            let text = format!("{mark}{}", text.replace('\n', end));
            let [little, big] = utf16(&format!("\u{feff}{}", &text[mark.len()..]));
            for bytes in [little, big, text.into_bytes()] {
                assert_eq!(NetworkFile::parse(&bytes).unwrap(), expected);
            }
        }
    }
}

#[test]
fn utf16_without_its_mark_is_refused_with_the_remedy() {
    for bytes in utf16(PLAIN) {
        assert_fails(NetworkFile::parse(&bytes), InvalidInput, "byte-order mark");
    }
}

#[test]
fn a_legacy_code_page_is_harmless_in_a_comment_and_refused_in_a_name() {
    let latin1 = |text: &str| text.chars().map(|c| c as u8).collect::<Vec<_>>();
    let file = NetworkFile::parse(&latin1(PLAIN)).unwrap();
    assert_eq!(file.hosts()[0].hostname, "node-a");
    let named = NetworkFile::parse(&latin1(&PLAIN.replace("192.0.2.7", "zürich")));
    assert_fails(named, InvalidInput, r#"line 4 column 19: "hostname""#);
}

#[test]
fn a_fault_is_named_with_its_place() {
    let twice = r#""port": 7001, "port": 7002"#;
    for (right, wrong, expected) in [
        (
            r#"id": 2"#,
            r#"id": 4"#,
            "line 6 column 5: there is a rank 3 but no rank 2",
        ),
        (
            r#"id": 0"#,
            r#"id": 4"#,
            "line 4 column 5: there is a rank 1 but no rank 0",
        ),
        (
            r#"id": 2"#,
            r#"id": 1"#,
            "line 5 column 5: rank 1 is already at line 4",
        ),
        (
            r#"id": 2"#,
            r#"id": -2"#,
            r#"line 5 column 53: "rankid" is -2"#,
        ),
        (
            r#"a", "port": 7001"#,
            r#"A.", "port": 7000"#,
            "with port 7000 is already at line 3",
        ),
        ("65535", "65536", r#"line 6 column 42: "port" is 65536"#),
        ("7001", "0", "from 1 to 65535"),
        ("7001", "7.000", "from 1 to 65535"),
        ("7001,", "7001", "line 5 column 42"),
        (
            r#""port": 7001"#,
            twice,
            r#"line 5 column 51: "port" is given twice"#,
        ),
        (
            r#""port": 7001,"#,
            "",
            r#"line 5 column 5: this host has no "port""#,
        ),
        ("192.0.2.7", " ", r#"line 4 column 19: "hostname""#),
        ("192.0.2.7", "b:7000", r#"line 4 column 19: "hostname""#),
        (r#""mlx5_1""#, "[]", r#""ibdev" is []"#),
        ("hosts", "nodes", r#"no list of "hosts""#),
        (
            PLAIN,
            r#"{"hosts": []}"#,
            "line 1 column 11: there are no hosts",
        ),
        (
            PLAIN,
            r#"{"hosts": [7]}"#,
            "line 1 column 12: a host must be an object",
        ),
        (PLAIN, "[]", "expected an object"),
        (PLAIN, "", "line 1"),
        (PLAIN, "", "the file is empty"),
        ("[", "[ // racks", "no comments: expected value at line 2"),
    ] {
        let text = PLAIN.replace(right, wrong);
        assert_fails(NetworkFile::parse(text.as_bytes()), InvalidInput, expected);
    }
}

#[test]
fn joining_names_the_file_that_is_absent_or_lacks_the_rank() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs/networks");
    let join = |name| {
        Job::builder()
            .network_file(format!("{folder}/{name}"), 4)
            .join()
    };
    assert_fails(join("absent.json"), Io, "absent.json");
    assert_fails(
        join("plain.json"),
        InvalidInput,
        "plain.json: there is no rank 4",
    );
}
