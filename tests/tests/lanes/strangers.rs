//! Dials that must lead nowhere. Those that could reach a socket of someone else's run in a
//! network namespace of their own.

use crate::side::{Form, Side, Subject};
use rucx_tests::{Layout, Namespace};
use uct::{Header, Identity, Link, WorkerId};

fn isolated(subject: &Subject, body: impl Fn(Side<'_>) + Sync) {
    let namespace = (subject.layout == Layout::Processes).then(Namespace::create);
    let mut ranks = subject.layout.ranks(2);
    if let Some(namespace) = &namespace {
        ranks = ranks.wrap(0, namespace.wrapper());
        ranks = ranks.wrap(1, namespace.wrapper());
    }
    ranks.run(|rank| body(Side::open(subject, rank)));
}

fn dial(side: &mut Side<'_>, peer: &Identity, address: &[u8], channel: u32) -> Option<Link> {
    let link = side.lane.connect(peer, address, channel).ok()?;
    side.log.learn(link, peer.id, channel);
    Some(link)
}

/// The dial is refused at once, or its link goes down although it is used.
fn assert_fails(side: &mut Side<'_>, peer: &Identity, address: &[u8]) {
    let Some(link) = dial(side, peer, address, 1) else {
        return;
    };
    let mut offers = 0..;
    side.drive("the dial to fail", |side| {
        let down = side.log.downs.pop_front();
        if down.is_none() && offers.next() < Some(100) {
            let _ = side.offer(link, Form::Short, &Header::new(0, []), &[]);
        }
        down
    });
}

/// The sender dials with a false identity; then an honest link still comes up, and is the first.
fn impersonate(subject: &Subject, falsify: fn(&mut Identity)) {
    subject.run(2, |mut side| {
        if side.is_sender() {
            let (mut peer, address) = side.peers[1].clone();
            falsify(&mut peer);
            assert_fails(&mut side, &peer, &address);
        }
        side.barrier();
        assert!(side.log.frames.is_empty() && side.log.downs.is_empty());
        side.rank.barrier();
        let link = side.link_up(0);
        assert_eq!(side.log.links.len(), 1);
        assert_eq!(side.log.links[&link].1, 0);
        side.barrier();
    });
}

pub fn a_wrong_secret_brings_no_link_up(subject: &Subject) {
    impersonate(subject, |peer| {
        rucx_tests::rdma::double::expect_refusals();
        peer.secret.0[15] ^= 1;
    });
}

pub fn another_workers_id_brings_no_link_up(subject: &Subject) {
    impersonate(subject, |peer| peer.id = WorkerId(peer.id.0 ^ 1));
}

pub fn a_truncated_address_is_refused(subject: &Subject) {
    isolated(subject, |mut side| {
        let (peer, address) = side.peers[side.other()].clone();
        for len in 0..address.len() {
            let refused = side.lane.connect(&peer, &address[..len], 1).is_err();
            assert!(refused, "{len} of {} bytes", address.len());
        }
        side.link_up(0);
    });
}

pub fn a_damaged_address_harms_neither_side(subject: &Subject) {
    isolated(subject, |mut side| {
        if side.is_sender() {
            let (peer, address) = side.peers[1].clone();
            let mut damaged = vec![vec![0xFF; 4096], vec![0; 4096], address.repeat(2)];
            for (index, flip) in (0..address.len()).flat_map(|i| [(i, 1), (i, 0x80), (i, 0xFF)]) {
                let mut copy = address.clone();
                copy[index] ^= flip;
                damaged.push(copy);
            }
            // Damage to a part that is not used still leads to the peer, so any outcome will do.
            for (channel, address) in (1..).zip(damaged) {
                if let Some(link) = dial(&mut side, &peer, &address, channel) {
                    let _ = side.offer(link, Form::Short, &Header::new(0, []), &[]);
                    (0..16).for_each(|_| _ = side.turn());
                    if side.log.links.contains_key(&link) {
                        side.disconnect(link);
                    }
                }
            }
        }
        side.barrier();
        let link = side.connect(side.other(), 0);
        side.say(link, 77);
        side.drive("an honest frame", |side| {
            let frame = side.log.frames.pop_front()?;
            (frame.link == link && frame.header.used() == [77]).then_some(())
        });
        side.barrier();
    });
}

pub fn a_worker_that_has_left_is_unreachable(subject: &Subject) {
    isolated(subject, |mut side| {
        let rank = side.rank;
        if side.is_receiver() {
            drop(side);
            return rank.barrier();
        }
        rank.barrier();
        let (peer, address) = side.peers[1].clone();
        assert_fails(&mut side, &peer, &address);
    });
}
