//! Whenever the other side dies, or is not what it should be, this one ends and says so.

use crate::tool::{Running, perftest, server, wait_for};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

const ENDLESS: &str = "-n 1000000000000 -w 0";
const GREETING: &[u8] = b"rucx_perftest\0\x02\0";

fn await_first_interval(client: &Running) {
    wait_for("a test to run", || {
        client.output.text().contains("[thread 0]").then_some(())
    });
}

#[test]
fn each_side_survives_to_report_the_death_of_the_other() {
    // A direct put never notices its peer, and a receive belongs to no endpoint.
    for (test, lane, kill_server) in [("ucp_put_bw", "shm", true), ("tag_lat", "tcp", false)] {
        let (mut server, port) = server();
        let client = perftest(&format!("127.0.0.1 -p {port} -t {test} {ENDLESS}"));
        let mut client = client.env("UCX_TLS", lane).start();
        await_first_interval(&client);
        if kill_server {
            server.child.kill().unwrap();
            client.fails(&["the server went away"]);
        } else {
            client.child.kill().unwrap();
            server.fails(&["the client went away"]);
        }
    }
}

#[test]
fn the_signal_that_killed_a_local_server_is_named() {
    let client = perftest(&format!("--local -t ucp_put_lat {ENDLESS}")).start();
    await_first_interval(&client);
    let children = format!("/proc/{0}/task/{0}/children", client.child.id());
    let server = std::fs::read_to_string(children)
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    // SAFETY: `kill` takes no pointer, and the process is our child's.
    assert_eq!(unsafe { libc::kill(server, libc::SIGKILL) }, 0);
    client.fails(&["the server went away", "SIGKILL"]);
}

#[test]
fn a_server_that_is_none_or_stops_early_is_reported() {
    let oversized = [GREETING, &[0xff; 8]].concat();
    let message = |body: &[u8]| [GREETING, &(body.len() as u32).to_le_bytes(), body].concat();
    let unknown = message(b"\x92\0\xa4Nope");
    let escape = message(b"\x92\0\x81\xa6Failed\xa5a\x1b[2J");
    for (answer, cause) in [
        (&b""[..], "hung up before its greeting"),
        (b"HTTP/1.1 400 Bad Request\r\n", "not rucx_perftest"),
        (b"rucx_perftest\0\x09\0", "version 9"),
        (GREETING, "the server went away"),
        (&escape[..GREETING.len() + 2], "the server went away"),
        (&escape[..escape.len() - 1], "the server went away"),
        (&oversized, "too long"),
        (b"rucx_perftest\0\x01\0", "version 1 of"),
        (&unknown, "malformed: unknown variant `Nope`"),
        (&escape, "the server failed: a [2J"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let client = perftest(&format!("127.0.0.1 -p {port} -t tag_lat")).start();
        listener.set_nonblocking(true).unwrap();
        let (mut stream, _) = wait_for("the client", || listener.accept().ok());
        stream.read_exact(&mut [0; GREETING.len()]).unwrap();
        stream.write_all(answer).unwrap();
        // A client that has read enough may have reset the connection already.
        _ = stream.shutdown(std::net::Shutdown::Write);
        client.fails(&[cause]);
    }
}

#[test]
fn a_server_ignores_a_stray_caller_and_hears_why_its_client_failed() {
    let (server, port) = server();
    let mut stray = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    stray.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let client = perftest(&format!("127.0.0.1 -p {port} -t tag_lat -c 1000 --json"));
    let document: serde_json::Value =
        serde_json::from_str(&client.fails(&["no CPU 1000"])).unwrap();
    assert!(document["error"].as_str().unwrap().contains("no CPU 1000"));
    server.fails(&["ignoring the caller", "the client failed", "no CPU 1000"]);
}
