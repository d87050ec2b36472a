//! The `tcp` lane and listeners between hosts that the test makes: odd addresses, filters and cuts.

use crate::side::{Form, Side, Subject, builtin};
use rucx_tests::{Layout, Network, Rank, pattern, wait_for};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use ucs::{ErrorKind, Settings};
use uct::listen::{Acceptor, Dialler};
use uct::{Armed, Header, Link, Sent};

pub const TCP: Subject = Subject {
    layout: Layout::Processes,
    driver: |_| builtin("tcp"),
    groups: &[],
};

const TIMEOUT: Duration = Duration::from_secs(3);
/// How late a loaded machine may report what it noticed in time.
const SLACK: Duration = Duration::from_secs(2);
const OPEN: &str = "nft flush ruleset";

/// The commands that apply `rules` to all that a host receives.
fn filter(rules: &str) -> String {
    format!("nft 'table inet t {{ chain c {{ type filter hook input priority 0; {rules}; }}; }}'")
}

fn run(network: &Network, body: impl Fn(&Rank) + Sync) {
    let timeout = format!("{}s", TIMEOUT.as_secs());
    let ranks = network.ranks().env_all("UCX_PEER_TIMEOUT", timeout);
    ranks.env_all("UCX_HANDSHAKE_TIMEOUT", "100ms").run(body);
}

fn run_linked(network: &Network, body: impl Fn(&mut Side<'_>, Link) + Sync) {
    run(network, |rank| {
        let mut side = Side::open(&TCP, rank);
        let link = side.link_up(0);
        rank.barrier();
        body(&mut side, link);
        rank.barrier();
    });
}

fn exchange_bulk(side: &mut Side<'_>, link: Link) {
    let (header, body) = (Header::new(3, []), pattern(1, 3 << 20));
    side.send(link, Form::Zcopy, &header, &body);
    side.expect(link, Form::Zcopy, &header, &body);
    side.await_delivered(link);
}

fn first_send(side: &mut Side<'_>) -> Link {
    let link = side.connect(side.other(), 0);
    let (sent, _) = side.offer(link, Form::Short, &Header::new(0, []), &[]);
    assert_eq!(sent, Sent::NoRoom);
    link
}

fn stay_up(side: &mut Side<'_>, span: Duration) {
    let start = Instant::now();
    side.until("time to pass", |_| (start.elapsed() > span).then_some(()));
}

/// The sender does `before`, has the network cut, does `after`, and sleeps until it hears of it.
fn cut(before: fn(&mut Side<'_>, Link), after: fn(&mut Side<'_>, Link)) {
    let network = Network::create(2);
    run_linked(&network, |side, link| {
        if side.is_sender() {
            before(side, link);
            network.switch.shell("ip link set port1 nomaster");
            let start = Instant::now();
            after(side, link);
            let (_, cause) = side.sleep_until(|side| side.log.downs.pop_front());
            let took = start.elapsed();
            assert!(took < TIMEOUT + SLACK, "after {took:?}");
            assert_eq!(cause.kind(), ErrorKind::TimedOut, "{cause}");
            assert!(cause.to_string().contains("UCX_PEER_TIMEOUT"), "{cause}");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_cut_is_noticed_on_an_idle_link_that_sets_no_timer() {
    let settle = |side: &mut Side<'_>, _| {
        side.drive("rest", |side| {
            (side.lane.arm() == Armed::Idle).then_some(())
        });
    };
    cut(settle, |_, _| ());
}

#[test]
#[ignore = "needs root"]
fn a_cut_is_noticed_on_a_busy_link() {
    cut(|_, _| (), |side, link| _ = side.fill(link));
}

#[test]
#[ignore = "needs root"]
fn a_cut_is_noticed_behind_a_full_window() {
    cut(|side, link| _ = side.fill(link), |_, _| ());
}

#[test]
#[ignore = "needs root"]
fn a_short_outage_loses_nothing() {
    let network = Network::create(2);
    let ranks = network.ranks();
    ranks.run(|rank| {
        let mut side = Side::open(&TCP, rank);
        let link = side.link_up(0);
        if side.is_sender() {
            network.hosts[1].shell(&filter("drop"));
            side.say(link, 5);
            stay_up(&mut side, Duration::from_secs(1));
            assert!(!side.lane.is_delivered(link));
            network.hosts[1].shell(OPEN);
            side.await_delivered(link);
        } else {
            side.hear(link, 5);
        }
        rank.barrier();
    });
}

#[test]
#[ignore = "needs root"]
fn a_stopped_peer_with_a_full_window_outlasts_the_timeout() {
    run_linked(&Network::create(2), |side, link| {
        if side.is_receiver() {
            let count = side.learn();
            return side.expect_fillers(link, count);
        }
        side.rank.stop(1);
        let count = side.fill(link);
        stay_up(side, TIMEOUT + SLACK);
        side.rank.resume(1);
        side.tell(count);
        side.await_delivered(link);
    });
}

#[test]
#[ignore = "needs root"]
fn peers_with_only_ipv6_exchange_data() {
    let network = Network::create(2);
    for (number, host) in (1..).zip(&network.hosts) {
        host.shell(&format!(
            "ip -4 address flush eth0; ip address add 2001:db8::{number}/64 dev eth0 nodad"
        ));
    }
    run_linked(&network, exchange_bulk);
}

fn with_one_bridge_address() -> Network {
    let network = Network::create(2);
    for host in &network.hosts {
        host.shell("ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0");
    }
    network
}

#[test]
#[ignore = "needs root"]
fn the_same_bridge_address_on_both_hosts_does_no_harm() {
    run_linked(&with_one_bridge_address(), exchange_bulk);
}

#[test]
#[ignore = "needs root"]
fn a_dial_that_only_leads_back_to_ourselves_says_so() {
    let network = with_one_bridge_address();
    let ranks = network
        .ranks()
        .env_all("UCX_NET_DEVICES", "docker0,mlx5_0:1");
    ranks.run(|rank| {
        let mut side = Side::open(&TCP, rank);
        // As if both had been given the same port.
        let other = side.other();
        side.peers[other].1 = side.lane.address();
        let link = first_send(&mut side);
        let text = side.await_down(link).to_string();
        assert!(
            text.contains("172.17.0.1") && text.contains("another worker"),
            "{text}"
        );
        assert!(
            !text.contains("192.0.2.") && !text.contains("127.0.0.1"),
            "{text}"
        );
    });
}

#[test]
#[ignore = "needs root"]
fn a_dial_moves_past_silent_and_refusing_addresses() {
    let network = Network::create(2);
    let far = &network.hosts[1];
    far.shell("ip address add 192.0.2.20/24 dev eth0; ip address add 192.0.2.30/24 dev eth0");
    far.shell(&filter(
        "ip daddr 192.0.2.2 drop; ip daddr 192.0.2.20 reject",
    ));
    run_linked(&network, exchange_bulk);
}

#[test]
#[ignore = "needs root"]
fn a_link_names_the_interface_that_it_uses() {
    run_linked(&Network::create(2), |side, link| {
        assert_eq!(side.lane.devices(link), ["eth0"]);
    });
}

#[test]
#[ignore = "needs root"]
fn a_dial_into_silence_fails_in_time() {
    let network = Network::create(2);
    network.hosts[1].shell(&filter("drop"));
    run(&network, |rank| {
        let mut side = Side::open(&TCP, rank);
        if side.is_sender() {
            let (start, _) = (Instant::now(), first_send(&mut side));
            let (_, cause) = side.sleep_until(|side| side.log.downs.pop_front());
            let text = cause.to_string();
            assert!(start.elapsed() < TIMEOUT + SLACK && cause.kind() == ErrorKind::Unreachable);
            assert!(
                text.contains("192.0.2.2") && text.contains("silent"),
                "{text}"
            );
        }
        rank.barrier();
    });
}

#[test]
#[ignore = "needs root"]
fn peers_that_both_dial_meet_although_one_cannot_be_reached() {
    let network = Network::create(2);
    network.hosts[1].shell(&filter("tcp flags == syn drop"));
    run(&network, |rank| {
        // Ids are random, and either may be the lower.
        for round in 0..16 {
            let mut side = Side::open(&TCP, rank);
            let link = first_send(&mut side);
            rank.barrier();
            side.say(link, round);
            side.hear(link, round);
            rank.barrier();
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_dialled_and_then_computed_loses_nothing() {
    let network = Network::create(2);
    network.hosts[1].shell(&filter("drop"));
    run(&network, |rank| {
        let mut side = Side::open(&TCP, rank);
        // The first packet is lost, so the kernel connects while the dialler makes no call.
        let dialled = side.is_sender().then(|| first_send(&mut side));
        rank.barrier();
        if side.is_receiver() {
            network.hosts[1].shell(OPEN);
            for waiting in [true, false] {
                side.drive("the visitor to come and be put out", |side| {
                    (matches!(side.lane.arm(), Armed::For(_)) == waiting).then_some(())
                });
            }
        }
        rank.barrier();
        let link = dialled.unwrap_or_else(|| side.connect(0, 0));
        match side.is_sender() {
            true => side.say(link, 9),
            false => side.hear(link, 9),
        }
        rank.barrier();
    });
}

#[test]
#[ignore = "needs root"]
fn a_client_passes_a_silent_target_and_notices_a_cut_while_it_waits() {
    let network = Network::create(2);
    network.hosts[1].shell(&filter("tcp dport 7000 drop"));
    run(&network, |rank| {
        let settings = Settings::from_env().unwrap();
        let targets = [7000, 7001].map(|port| SocketAddr::from((Network::address(1), port)));
        if rank.id() == 1 {
            let mut acceptor = Acceptor::bind(targets[1], &settings).unwrap();
            rank.barrier();
            let caller = wait_for("a caller", || acceptor.poll());
            assert_eq!(caller.peer_addr().ip(), Network::address(0));
            network.hosts[1].shell(&filter("drop"));
            return rank.barrier();
        }
        rank.barrier();
        let mut dialler = Dialler::start(targets.into(), None, vec![1], &settings).unwrap();
        let cause = wait_for("the outcome", || dialler.poll()).unwrap_err();
        assert_eq!(cause.kind(), ErrorKind::TimedOut, "{cause}");
        rank.barrier();
    });
}
