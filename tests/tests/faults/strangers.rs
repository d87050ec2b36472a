//! Callers who were not given a worker's address, or not accepted by its listener.

use crate::process::descriptors;
use crate::side::{Lane, assert_says, forge, run};
use rucx_tests::{PATIENCE, pattern};
use std::io::{Read, Write};
use std::net::TcpStream;
use ucp::{Address, ErrorKind, TagMatch};
use ucs::codec::WIRE_VERSION;

/// Where an address's payload has the secret, and the port when `tcp` is the only lane.
const SECRET: usize = 8;
const PORT: usize = 55;

pub fn a_wrong_secret_reads_writes_and_sends_nothing(lane: Lane) {
    lane.run(|side| {
        rucx_tests::rdma::double::expect_refusals();
        if !side.is_first() {
            let region = side.context.register(vec![7; 64]).unwrap();
            side.rank.send(0, &region.key());
            side.barrier();
            assert_eq!(
                (region.to_vec(), side.worker.census()),
                (vec![7; 64], [0; 3])
            );
            assert_eq!(side.worker.probe(TagMatch::ANY), None);
        } else {
            let forged = forge(side.addresses[1].as_bytes(), |address| address[SECRET] ^= 1);
            let endpoint = side
                .worker
                .connect(&Address::from_bytes(&forged).unwrap())
                .unwrap();
            let remote = endpoint.unpack(&side.hear()).unwrap();
            drop((
                endpoint.start_send(1, vec![1; 8]),
                remote.start_put(0, vec![1; 8]),
            ));
            let (outcome, bytes) = remote.start_get(0, vec![0; 8]).wait();
            let error = outcome.unwrap_err();
            assert!(
                error.to_string().contains("secret") && bytes == [0; 8],
                "{error:?}"
            );
            side.barrier();
        }
        side.barrier();
        side.link(side.other());
    });
}

pub fn a_rejected_client_sends_nothing(lane: Lane) {
    lane.run(|side| {
        if side.is_first() {
            let endpoint = side.worker.dial(side.listener_address()).unwrap();
            assert_eq!(
                endpoint.send(1, "let me in").unwrap_err().kind(),
                ErrorKind::Rejected
            );
        } else {
            side.listen().request().unwrap().reject();
        }
        side.barrier();
        assert_eq!(
            (side.worker.census(), side.worker.probe(TagMatch::ANY)),
            ([0; 3], None)
        );
    });
}

/// Says `words` at a port of the other rank, and waits to be hung up on.
fn intrude(port: &str, words: &[u8]) {
    let mut stream = TcpStream::connect(port).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let outcome = stream
        .write_all(words)
        .and_then(|()| stream.read_to_end(&mut Vec::new()));
    assert!(!outcome.is_err_and(|cause| cause.kind() == std::io::ErrorKind::WouldBlock));
}

#[test]
fn text_silence_and_oversized_requests_end_only_their_own_connections() {
    run(
        Lane("tcp")
            .ranks(2)
            .env_all("UCX_HANDSHAKE_TIMEOUT", "100ms"),
        |side| {
            let endpoint = side.link(side.other());
            if side.is_first() {
                let listener = side.worker.listen("127.0.0.1:0").unwrap();
                let (address, before) = (listener.local_addr().to_string(), descriptors().len());
                side.rank.send(1, address.as_bytes());
                let mut most = 0;
                side.rank.recv_with(1, || {
                    most = most.max(descriptors().len());
                    side.worker.progress()
                });
                assert!(most <= before + 2 * 128 + 2, "{most} descriptors");
                listener.accept().unwrap().stream_recv(&mut [0; 8]).unwrap();
                side.until("the crowd to be put out", || descriptors().len() == before);
                assert!(listener.try_request().is_none());
                return side.greet(&endpoint);
            }
            let mut lane_port = String::new();
            forge(side.addresses[0].as_bytes(), |address| {
                lane_port = format!(
                    "127.0.0.1:{}",
                    u16::from_le_bytes([address[PORT], address[PORT + 1]])
                );
            });
            let ports = [lane_port, side.listener_address()];
            // An honest client, which then computes for far longer than a handshake may take.
            let client = side.worker.dial(&ports[1]).unwrap();
            let oversized = [
                &b"rucx"[..],
                &[WIRE_VERSION, 1, 0xFF, 0xFF],
                &pattern(1, 70_000),
            ]
            .concat();
            let mut crowd = Vec::new();
            for port in &ports {
                for words in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"", b"ruc", &oversized] {
                    intrude(port, words);
                }
                crowd.extend((0..300).map(|_| TcpStream::connect(port).unwrap()));
            }
            side.rank.send(0, b"crowded");
            client.stream_send("still me").unwrap();
            side.greet(&endpoint);
        },
    );
}

#[test]
fn a_server_of_another_wire_version_is_named_beside_ours() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let worker = crate::side::worker(&ucp::Context::new().unwrap()).unwrap();
    let endpoint = worker.dial(server.local_addr().unwrap()).unwrap();
    let (mut stream, _) = server.accept().unwrap();
    stream.write_all(b"rucx\x63\x02\0\0").unwrap();
    let words = format!("version 99, but this library has wire version {WIRE_VERSION}");
    assert_says(&endpoint.flush().unwrap_err(), ErrorKind::Malformed, &words);
}
