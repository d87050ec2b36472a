//! Runs the examples that are no jobs, which are built beside this test, on `shm` and `tcp`.

use std::process::Command;

const LANES: [&str; 2] = ["shm", "tcp"];

fn program(name: &str) -> std::path::PathBuf {
    let test = std::env::current_exe().unwrap();
    let program = test.ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(
        program.exists(),
        "run `cargo build --workspace --examples` for {program:?}"
    );
    program
}

fn example(name: &str, lane: &str) -> Command {
    let mut command = Command::new("timeout");
    command
        .args(["-s", "KILL", "120"])
        .arg(program(name))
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

#[test]
fn lane_sends_a_frame_with_uct_alone() {
    for lane in LANES {
        let text = output_of(example("lane", lane).arg(lane));
        assert_eq!(text, format!("42 and \"hello\" came over {lane}\n"));
    }
}

#[cfg(feature = "tokio")]
#[test]
fn block_store_s_clients_outlive_a_stop_and_a_restart_of_their_server() {
    use std::collections::HashMap;
    use std::io::{BufRead, BufReader};
    use std::process::{Child, Stdio};

    struct Server(Child);
    impl Drop for Server {
        fn drop(&mut self) {
            self.0.kill().and_then(|()| self.0.wait()).unwrap();
        }
    }

    let path = format!(
        "{}/blocks.{}",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    for lane in LANES {
        let serve = |address: &str| {
            let mut command = Command::new(program("block_store"));
            command.args(["serve", address, &path]).env("UCX_TLS", lane);
            let (mut server, mut line) = (
                Server(command.stdout(Stdio::piped()).spawn().unwrap()),
                String::new(),
            );
            BufReader::new(server.0.stdout.as_mut().unwrap())
                .read_line(&mut line)
                .unwrap();
            (
                server,
                line.trim()
                    .strip_prefix("listening on ")
                    .unwrap()
                    .to_owned(),
            )
        };
        let (server, address) = serve("127.0.0.1:0");
        let mut clients = example("block_store", lane);
        clients
            .args(["use", &address])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut clients = clients.spawn().unwrap();
        let mut lines = BufReader::new(clients.stdout.take().unwrap()).lines();
        let mut latest = HashMap::new();
        let mut until_each = |event: &str| {
            while latest
                .values()
                .filter(|it: &&String| it.starts_with(event))
                .count()
                < 8
            {
                let line = lines.next().expect(event).unwrap();
                let (client, news) = line.split_at("client 0 ".len());
                latest.insert(client.to_owned(), news.to_owned());
            }
        };
        // SAFETY: it is our own child, and has not been waited for.
        let signal = |signal| assert_eq!(unsafe { libc::kill(server.0.id() as i32, signal) }, 0);
        until_each("reads its blocks");
        signal(libc::SIGSTOP);
        until_each("has timed out");
        signal(libc::SIGCONT);
        until_each("reads its blocks");
        drop(server);
        until_each("dials again");
        let _server = serve(&address);
        until_each("reads its blocks");
        drop(clients.stdin.take());
        assert!(clients.wait().unwrap().success());
        std::fs::remove_file(&path).unwrap();
    }
}
