//! Cuts between hosts that the test makes. Rank 1 is cut off, and rank 2 must not be affected.

use crate::side::{assert_says, failures, run};
use rucx_tests::Network;
use std::time::{Duration, Instant};
use ucp::ErrorKind;

const TIMEOUT: Duration = Duration::from_secs(2);
/// How late a loaded machine may report what it noticed in time.
const SLACK: Duration = Duration::from_secs(4);

/// Drops all packets at these hooks of rank 1's host, while rank 0 has requests outstanding.
fn cut(hooks: &[&str]) {
    let network = Network::create(3);
    let ranks = network.ranks().env_all("UCX_TLS", "tcp");
    run(
        ranks.env_all("UCX_PEER_TIMEOUT", TIMEOUT.as_secs().to_string()),
        |side| {
            let endpoint = side.link(side.other());
            match side.rank.id() {
                0 => {}
                1 => return side.until("the cut to be noticed", || endpoint.check().is_err()),
                _ => return side.greet(&endpoint),
            }
            let (bystander, heard) = (side.link(2), failures(&endpoint));
            let chain =
                |hook| format!("chain {hook} {{ type filter hook {hook} priority 0; drop; }};");
            let chains: String = hooks.iter().map(chain).collect();
            network.hosts[1].shell(&format!("nft 'table inet cut {{ {chains} }}'"));
            let start = Instant::now();
            let requests = requests![
                endpoint.start_send(1, vec![0; 1 << 20]),
                endpoint.start_stream_send(vec![0; 1 << 20]),
                endpoint.start_stream_recv(vec![0; 8]),
            ];
            side.until("the cut to be noticed", || !heard.borrow().is_empty());
            eprintln!("noticed after {} ms", start.elapsed().as_millis());
            assert!(start.elapsed() < TIMEOUT + SLACK);
            let cause = heard.borrow()[0].clone();
            // If packets still leave the other host, its own time-out may come first and reset us.
            if hooks.contains(&"output") {
                assert_says(&cause, ErrorKind::TimedOut, "UCX_PEER_TIMEOUT");
            }
            for request in requests {
                assert_eq!(request.end().unwrap_err().kind(), cause.kind());
            }
            side.greet(&bystander);
            assert_eq!((heard.borrow().len(), side.worker.census()), (1, [1, 2, 0]));
        },
    );
}

#[test]
#[ignore = "needs root"]
fn a_first_send_outlasts_an_outage_but_not_the_time_out() {
    let network = Network::create(2);
    let ranks = network.ranks().env_all("UCX_TLS", "tcp");
    run(ranks.env_all("UCX_PEER_TIMEOUT", "4s"), |side| {
        if !side.is_first() {
            return side.worker.recv(1, &mut [0; 8]).map(drop).unwrap();
        }
        let route = |verb| {
            let target = Network::address(1);
            network.hosts[0].shell(&format!("ip route {verb} unreachable {target}"));
        };
        route("add");
        let cause = side.connect(1).send_sync(1, "lost").unwrap_err();
        assert_says(&cause, ErrorKind::Unreachable, "No route");
        let mut send = side.connect(1).start_send_sync(1, vec![1; 8]);
        side.linger(Duration::from_millis(2200));
        assert!(!send.is_done());
        route("del");
        send.wait().0.unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn a_cut_ends_every_request_in_time() {
    cut(&["input", "output"]);
}

#[test]
#[ignore = "needs root"]
fn a_cut_in_one_direction_ends_every_request_in_time() {
    cut(&["input"]);
}
