//! Frames: their limits, their order, and what a full lane does.

use crate::log::UNWANTED;
use crate::side::{Form, Side, Subject};
use rucx_tests::{Rng, assert_pattern, pattern};
use ucs::memory::SharedFile;
use uct::{Atomic, Features, Header, Link, MemoryKey, Sent, Target, Token};

fn header(count: usize, seed: u64) -> Header {
    let mut header = Header::new(seed as u8 & !1, [!seed, seed << 32, u64::MAX, seed]);
    header.count = count as u8;
    header
}

fn short_limit(side: &Side<'_>, count: usize) -> Option<usize> {
    let extra = 8 * count.clamp(1, Header::MAX_WORDS) - 8;
    side.lane.caps().send.short.checked_sub(extra)
}

/// Sends a frame for each form, word count and length, and checks that exactly those arrive.
fn carry(side: &mut Side<'_>, link: Link, frames: &[(Form, usize, usize)]) {
    let build = |(seed, &(form, count, len))| (form, header(count, seed), pattern(seed, len));
    if side.is_sender() {
        for (form, header, body) in (0..).zip(frames).map(build) {
            side.send(link, form, &header, &body);
        }
    }
    if side.is_receiver() {
        for (form, header, body) in (0..).zip(frames).map(build) {
            side.expect(link, form, &header, &body);
        }
    }
}

pub fn the_capabilities_are_those_that_are_tested(subject: &Subject) {
    subject.run(1, |side| {
        let caps = side.lane.caps();
        let offered = [
            ("pieces", caps.send.zcopy > 0),
            ("rma", caps.put.bcopy > 0),
            ("rma", caps.get.bcopy > 0),
            ("rma", caps.features.contains(Features::ATOMICS)),
            ("rma", side.driver.domain().is_some()),
            ("files", caps.features.contains(Features::SHARED_MEMORY)),
        ];
        for (group, offered) in offered {
            assert_eq!(subject.groups.contains(&group), offered, "{group}");
        }
        // The direct path brings masked atomics, which the suite of ucp tests on any lane that has them.
        let is_direct = |it: &(&str, String)| it.0 == "path" && it.1 == "direct";
        let direct = side.driver.devices()[0].facts.iter().any(is_direct);
        assert_eq!(
            caps.masked_widths != 0,
            direct || subject.groups.contains(&"masked")
        );
        assert!(caps.send.bcopy >= 64 && caps.send.short >= 8);
        assert!(!side.driver.devices().is_empty());
        assert_eq!(side.lane.address(), side.peers[0].1);
    });
}

pub fn short_frames_arrive_with_every_header_and_length(subject: &Subject) {
    subject.linked(|side, link| {
        let mut frames = Vec::new();
        for count in [0, 1, 2, 3, 4, 5, 255] {
            if let Some(limit) = short_limit(side, count) {
                let small = 0..limit.min(subject.layout.scaled(130));
                let lengths = small.chain(limit.saturating_sub(1)..=limit);
                frames.extend(lengths.map(|len| (Form::Short, count, len)));
            }
        }
        carry(side, link, &frames);
    });
}

pub fn bcopy_frames_arrive_up_to_the_limit(subject: &Subject) {
    subject.linked(|side, link| {
        let limits = side.lane.caps().send;
        let powers = (0..20).map(|shift| 1 << shift);
        let edges = powers.chain([limits.short, limits.bcopy]);
        let lengths = edges.flat_map(|edge| edge - 1..=edge + 1);
        let frames = lengths
            .filter(|&len| len <= limits.bcopy)
            .flat_map(|len| [0, 4, 255].map(|count| (Form::Bcopy, count, len)));
        carry(side, link, &frames.collect::<Vec<_>>());
    });
}

pub fn what_exceeds_the_capabilities_is_invalid_and_sends_nothing(subject: &Subject) {
    subject.linked(|side, link| {
        let caps = side.lane.caps().clone();
        let mut bad = vec![
            (link, Form::Bcopy, 0, caps.send.bcopy + 1),
            (link, Form::Zcopy, 1, 0),
        ];
        if caps.send.zcopy < 1 << 26 {
            bad.push((link, Form::Zcopy, 1, caps.send.zcopy + 1));
        }
        for count in 1..=Header::MAX_WORDS {
            let len = short_limit(side, count).map_or(0, |limit| limit + 1);
            bad.push((link, Form::Short, count, len));
        }
        for absent in [Link(link.0 + 1), Link(1000), Link(u32::MAX)] {
            bad.extend([Form::Short, Form::Bcopy, Form::Zcopy].map(|form| (absent, form, 1, 1)));
        }
        for case @ (link, form, count, len) in bad {
            let sent = side.offer(link, form, &header(count, 0), &vec![0; len]).0;
            assert_eq!(sent, Sent::Invalid, "{case:?}");
        }

        let at = |link, rail, address| Target {
            link,
            rail,
            address,
            key: MemoryKey::default(),
        };
        let (lane, token) = (&mut side.lane, Token::default());
        let data = vec![0; caps.put.short.max(caps.put.bcopy) + 1];
        let (good, rails) = (at(link, 0, 64), lane.rails(link));
        let too_wide = Atomic::MaskedAdd {
            width: 64,
            addend: [0; 4],
            boundaries: [0; 4],
        };
        let mut answers = vec![
            lane.put_short(&good, data[..=caps.put.short].into(), None),
            lane.put_bcopy(&good, data[..=caps.put.bcopy].into(), None),
            lane.get_bcopy(&good, caps.get.bcopy + 1, token),
            lane.atomic(&at(link, 0, 68), &Atomic::Add(1), token),
            lane.atomic(&good, &too_wide, token),
        ];
        for nowhere in [at(Link(1000), 0, 64), at(link, rails, 64)] {
            answers.push(lane.put_short(&nowhere, data[..1].into(), None));
            answers.push(lane.put_bcopy(&nowhere, data[..1].into(), None));
            answers.push(lane.get_bcopy(&nowhere, 1, token));
        }
        let invalid = answers.iter().all(|&sent| sent == Sent::Invalid);
        assert!(invalid, "{answers:?}");
        side.say(link, 7);
        side.hear(link, 7);
    });
}

pub fn frames_of_all_forms_keep_their_order_in_both_directions(subject: &Subject) {
    subject.linked(|side, link| {
        let limits = side.lane.caps().send;
        let frames = |sender: usize| {
            let mut dice = Rng::with_seed(sender as u64);
            (0..subject.layout.scaled(5000) as u64).map(move |seed| {
                let (form, count, len) = match dice.u8(..20) {
                    0 if limits.zcopy > 0 => {
                        (Form::Zcopy, 3, dice.usize(1..=limits.zcopy.min(100_000)))
                    }
                    1 => (Form::Bcopy, 4, dice.usize(..=limits.bcopy)),
                    2..8 => (Form::Bcopy, 2, dice.usize(..=limits.bcopy.min(300))),
                    _ => (Form::Short, 1, dice.usize(..=limits.short)),
                };
                (form, header(count, seed), pattern(seed, len))
            })
        };
        for (form, header, body) in frames(side.rank.id()) {
            side.send(link, form, &header, &body);
        }
        for (form, header, body) in frames(side.other()) {
            side.expect(link, form, &header, &body);
        }
    });
}

pub fn a_full_lane_has_no_room_then_recovers_and_loses_nothing(subject: &Subject) {
    subject.linked(|side, link| {
        for round in 0..3 {
            if side.is_sender() {
                let count = side.fill(link);
                side.tell(count);
                side.say(link, round);
            }
            if side.is_receiver() {
                let count = side.learn();
                side.expect_fillers(link, count);
                side.hear(link, round);
            }
            side.barrier();
        }
    });
}

pub fn done_and_written_frames_arrive_with_no_further_call(subject: &Subject) {
    subject.linked(|side, link| {
        for burst in [1, 2, 5, 40] {
            if side.is_sender() {
                (0..burst).for_each(|number| side.say(link, number));
                side.await_written();
            }
            if side.is_receiver() {
                (0..burst).for_each(|number| side.hear(link, number));
            }
            side.rank.barrier();
        }
    });
}

pub fn zcopy_frames_arrive_in_pieces_however_they_are_read(subject: &Subject) {
    subject.linked(|side, link| {
        let limit = side.lane.caps().send.zcopy.min(16 << 20);
        let lengths = [1, 2, 63, 64, 4095, 65_537, 1 << 20, limit - 1, limit];
        let frames = lengths.map(|len| [(Form::Zcopy, 4, len.min(limit)), (Form::Short, 1, 3)]);
        carry(side, link, frames.as_flattened());
    });
}

pub fn a_discarded_body_does_not_disturb_the_next_frame(subject: &Subject) {
    subject.linked(|side, link| {
        let limit = side.lane.caps().send.zcopy;
        for (number, len) in (0..40).zip([1, 150, 70_000, 1 << 20].into_iter().cycle()) {
            if side.is_sender() {
                let body = pattern(number, limit.min(len));
                side.send(link, Form::Zcopy, &Header::new(UNWANTED, [number]), &body);
                side.say(link, number);
            }
            if side.is_receiver() {
                assert_pattern(number, &side.next_frame().body);
                side.until("the next frame", |log| {
                    while log.frames.front()?.header.kind == UNWANTED {
                        log.frames.pop_front();
                    }
                    Some(())
                });
                side.hear(link, number);
            }
        }
    });
}

pub fn a_file_arrives_under_its_name_and_is_shared(subject: &Subject) {
    const FILES: u64 = 30;
    subject.linked(|side, link| {
        let mut mappings = Vec::new();
        for name in 0..if side.is_sender() { FILES } else { 0 } {
            let file = SharedFile::create(c"test", 4096).unwrap();
            mappings.push(file.map(0, 4096, None).unwrap());
            let _ = side.insist(link, |side| side.lane.send_file(link, !name, &file));
        }
        if side.is_receiver() {
            side.until("files", |log| {
                (log.files.len() as u64 >= FILES).then_some(())
            });
            for (name, file) in &side.log.files {
                let mapping = file.map(0, file.size(), None).unwrap();
                mapping.view().copy_from(pattern(!name, 4096)[..].into());
            }
        }
        side.barrier();
        for (name, mapping) in (0..).zip(mappings) {
            assert_pattern(name, &mapping.view().view().to_vec());
        }
    });
}
