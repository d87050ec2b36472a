//! Runs the two-process examples, which are built beside this test, on `shm` and `tcp`.

use std::process::Command;

const LANES: [&str; 2] = ["shm", "tcp"];

fn example(name: &str, lane: &str) -> Command {
    let test = std::env::current_exe().unwrap();
    let program = test.ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(
        program.exists(),
        "run `cargo build --examples` for {program:?}"
    );
    let mut command = Command::new("timeout");
    command
        .args(["-s", "KILL", "120"])
        .arg(program)
        .env("UCX_TLS", lane);
    command
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn put_shows_what_the_other_process_wrote() {
    for lane in LANES {
        assert_eq!(output_of(&mut example("put", lane)), "hello\n");
    }
}

#[test]
fn ping_pong_makes_every_round_trip() {
    for lane in LANES {
        let text = output_of(&mut example("ping_pong", lane));
        assert!(
            text.starts_with(&format!("10000 round trips on {lane}")),
            "{text}"
        );
    }
}

#[test]
fn wide_cas_prints_the_old_and_new_values() {
    for lane in LANES {
        let values =
            "old [0000000000001000, ffff000000000007]\nnew [0000000000002000, ffff000000000008]";
        assert_eq!(
            output_of(&mut example("wide_cas", lane)),
            format!("{values}\nby message on {lane}\n")
        );
    }
}

#[cfg(feature = "tokio")]
#[test]
fn file_copy_moves_a_file_between_tokio_programs() {
    use std::io::{BufRead, BufReader};
    let path = |name: &str| {
        format!(
            "{}/{name}.{}",
            env!("CARGO_TARGET_TMPDIR"),
            std::process::id()
        )
    };
    let (original, copy) = (path("original"), path("copy"));
    let bytes: Vec<u8> = (0..3_000_001u32).map(|i| (i % 251) as u8).collect();
    std::fs::write(&original, &bytes).unwrap();
    for lane in LANES {
        let mut server = example("file_copy", lane);
        server
            .args(["receive", "127.0.0.1:0", &copy])
            .stdout(std::process::Stdio::piped());
        let mut server = server.spawn().unwrap();
        let mut lines = BufReader::new(server.stdout.take().unwrap())
            .lines()
            .map(Result::unwrap);
        let address = lines.next().unwrap().replace("listening on ", "");
        output_of(example("file_copy", lane).args(["send", &address, &original]));
        assert_eq!(lines.next().unwrap(), "received 3000001 bytes");
        assert!(server.wait().unwrap().success());
        assert!(std::fs::read(&copy).unwrap() == bytes);
        std::fs::remove_file(&copy).unwrap();
    }
    std::fs::remove_file(&original).unwrap();
}
