//! Puts, gets and atomics by a device. Rank 0 works on rank 1's memory.

use crate::side::{Form, Side, Subject};
use crate::sleep::fall_asleep;
use rucx_tests::{GUARD, PATIENCE, Rng, assert_pattern, assert_same, pattern};
use ucs::ViewMut;
use ucs::memory::{Mapping, Rights};
use uct::{Atomic, Link, MemoryKey, Registration, Sent, Target, Token};

/// The most that one zcopy operation is tried with.
const LARGE: usize = 300_000;
const SIZE: usize = 4 << 20;

/// Registered memory, at first full of guard bytes, and where the peer has its own.
struct Window {
    registration: Option<Box<dyn Registration>>,
    mapping: Mapping,
    theirs: Target,
    tokens: u64,
}

impl Window {
    fn open(side: &mut Side<'_>, link: Link, size: usize, rights: Rights) -> Self {
        let mapping = Mapping::private(size, None).unwrap();
        mapping.view().copy_from(vec![GUARD; size][..].into());
        let domain = side.driver.domain().unwrap();
        // SAFETY: the registration is dropped first, and the bytes are reached only through views.
        let registration =
            unsafe { domain.register(mapping.as_ptr(), size, true, rights) }.unwrap();
        side.tell(mapping.as_ptr() as u64);
        side.tell(registration.remote_key().shift);
        for word in registration.remote_key().rails {
            side.tell(word.into());
        }
        let theirs = Target {
            link,
            rail: 0,
            address: side.learn(),
            key: MemoryKey {
                shift: side.learn(),
                rails: std::array::from_fn(|_| side.learn() as u32),
            },
        };
        Self {
            registration: Some(registration),
            mapping,
            theirs,
            tokens: 0,
        }
    }

    fn bytes(&self, offset: usize, len: usize) -> ViewMut<'_> {
        self.mapping.view().skip(offset).take(len)
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        self.bytes(offset, len).view().to_vec()
    }

    fn at(&self, rail: usize, offset: usize) -> Target {
        Target {
            rail,
            address: self.theirs.address + offset as u64,
            ..self.theirs
        }
    }

    fn key(&self) -> MemoryKey {
        self.registration.as_ref().unwrap().local_key()
    }

    /// Starts an operation that takes a token, and returns the token unless it is done already.
    fn start(
        &mut self,
        side: &mut Side<'_>,
        call: impl Fn(&Self, &mut dyn uct::Lane, Token) -> Sent,
    ) -> Option<u64> {
        self.tokens += 1;
        let token = Token(self.tokens, !self.tokens);
        let sent = side.insist(self.theirs.link, |side| call(self, &mut *side.lane, token));
        (sent == Sent::Later).then(|| {
            side.log.outstanding.insert(token.0, self.theirs.link);
            token.0
        })
    }

    /// Puts the pattern of `offset` there.
    fn put(&mut self, side: &mut Side<'_>, piece: Piece, notify: Option<u32>) {
        let (form, rail, offset, len) = piece;
        let (to, data) = (self.at(rail, offset), pattern(offset as u64, len));
        if form == Form::Zcopy {
            self.bytes(offset, len).copy_from(data[..].into());
        }
        let token = self.start(side, |window, lane, token| match form {
            Form::Short => lane.put_short(&to, data[..].into(), notify),
            Form::Bcopy => lane.put_bcopy(&to, data[..].into(), notify),
            // SAFETY: the bytes are the window's, which every case keeps until it has flushed.
            Form::Zcopy => unsafe {
                let data = window.bytes(offset, len).view();
                lane.put_zcopy(&to, data, window.key(), notify, token)
            },
        });
        assert_eq!(token.is_some(), form == Form::Zcopy);
    }

    /// A zcopy get goes to the same offset here.
    fn get(&mut self, side: &mut Side<'_>, (form, rail, offset, len): Piece) -> u64 {
        let from = self.at(rail, offset);
        let token = self.start(side, |window, lane, token| match form {
            // SAFETY: as for a put.
            Form::Zcopy => unsafe {
                lane.get_zcopy(&from, window.bytes(offset, len), window.key(), token)
            },
            _ => lane.get_bcopy(&from, len, token),
        });
        token.expect("a get completes later")
    }

    fn atomic(&mut self, side: &mut Side<'_>, offset: usize, atomic: Atomic) -> u64 {
        let at = self.at(0, offset);
        let token = self.start(side, |_, lane, token| lane.atomic(&at, &atomic, token));
        token.expect("an atomic completes later")
    }

    fn flush(&mut self, side: &mut Side<'_>) {
        let link = self.theirs.link;
        if let Some(token) = self.start(side, |_, lane, token| lane.flush(link, token)) {
            side.until("a flush", |log| {
                (!log.outstanding.contains_key(&token)).then_some(())
            });
            let last = side.log.completions.pop_back();
            assert_eq!(last.unwrap().0, token, "the flush overtook an operation");
        }
        assert!(side.log.outstanding.is_empty());
    }
}

#[track_caller]
fn fetched(side: &mut Side<'_>, token: u64) -> Vec<u8> {
    side.until("a completion", |log| {
        let index = log.completions.iter().position(|done| done.0 == token)?;
        Some(log.completions.remove(index)?.1)
    })
}

/// A form, a rail, an offset and a length.
type Piece = (Form, usize, usize, usize);

/// The edges of each form on each rail, at odd offsets with gaps between.
fn edges(side: &Side<'_>, link: Link, limits: uct::Limits) -> Vec<Piece> {
    let (mut pieces, mut offset) = (Vec::new(), 1);
    let forms = [
        (Form::Short, limits.short),
        (Form::Bcopy, limits.bcopy),
        (Form::Zcopy, limits.zcopy.min(LARGE)),
    ];
    for rail in 0..side.lane.rails(link) {
        for (form, limit) in forms.into_iter().filter(|form| form.1 > 0) {
            for len in [1, 2, 7, limit - 1, limit] {
                pieces.push((form, rail, offset, len));
                offset += len + 3;
            }
        }
    }
    pieces
}

/// A window after these pieces have been written.
fn model(pieces: &[Piece]) -> Vec<u8> {
    let mut bytes = vec![GUARD; SIZE];
    for &(_, _, offset, len) in pieces {
        rucx_tests::fill(offset as u64, &mut bytes[offset..][..len]);
    }
    bytes
}

pub fn puts_land_exactly_on_every_rail_with_no_call_by_the_target(subject: &Subject) {
    subject.linked(|side, link| {
        let mut window = Window::open(side, link, SIZE, Rights::WRITE);
        let pieces = edges(side, link, side.lane.caps().put);
        if side.is_sender() {
            window.put(side, (Form::Short, 0, 0, 0), None);
            window.put(side, (Form::Bcopy, 0, 0, 0), None);
            for &piece in &pieces {
                window.put(side, piece, None);
            }
            window.flush(side);
        }
        side.rank.barrier();
        if side.is_receiver() {
            assert_same(&window.read(0, SIZE), &model(&pieces));
        }
    });
}

pub fn gets_read_exactly_on_every_rail_with_no_call_by_the_target(subject: &Subject) {
    subject.linked(|side, link| {
        let mut window = Window::open(side, link, SIZE, Rights::READ);
        let mut pieces = edges(side, link, side.lane.caps().get);
        if side.is_receiver() {
            window.bytes(0, SIZE).copy_from(model(&pieces)[..].into());
        }
        side.rank.barrier();
        if side.is_sender() {
            let tokens: Vec<_> = pieces
                .iter()
                .map(|&piece| window.get(side, piece))
                .collect();
            for (token, &(form, _, offset, len)) in tokens.into_iter().zip(&pieces) {
                let data = fetched(side, token);
                if form == Form::Bcopy {
                    assert_same(&data, &pattern(offset as u64, len));
                }
            }
            pieces.retain(|piece| piece.0 == Form::Zcopy);
            assert_same(&window.read(0, SIZE), &model(&pieces));
        }
        side.rank.barrier();
    });
}

pub fn a_flush_completes_after_all_earlier_work(subject: &Subject) {
    subject.linked(|side, link| {
        let mut window = Window::open(side, link, SIZE, Rights::all());
        let (rails, mut dice) = (side.lane.rails(link), Rng::with_seed(1));
        let mut offset = 64;
        // The last is more than any send queue holds.
        for count in [0, 1, 2, 15, 16, 17, 1500] {
            let mut next = |_| {
                offset += 8;
                let form = [Form::Short, Form::Bcopy, Form::Zcopy][dice.usize(..3)];
                (form, dice.usize(..rails), offset, 8)
            };
            let pieces: Vec<_> = (0..count).map(&mut next).collect();
            if side.is_sender() {
                for (index, &piece) in pieces.iter().enumerate() {
                    match index % 16 {
                        1 => _ = window.get(side, (Form::Bcopy, rails - 1, 8, 8)),
                        5 => _ = window.atomic(side, 0, Atomic::Add(1)),
                        _ => {}
                    }
                    window.put(side, piece, None);
                }
                window.flush(side);
                assert_eq!(side.lane.flush(link, Token::default()), Sent::Done);
            }
            side.rank.barrier();
            for (_, _, offset, len) in pieces.into_iter().filter(|_| side.is_receiver()) {
                assert_pattern(offset as u64, &window.read(offset, len));
            }
        }
    });
}

pub fn a_frame_or_notification_follows_the_puts_of_its_rail(subject: &Subject) {
    subject.linked(|side, link| {
        let mut window = Window::open(side, link, SIZE, Rights::WRITE);
        let limits = side.lane.caps().put;
        let (large, mut offset) = (limits.zcopy.min(20_000), 0);
        let lasts = [
            (Form::Short, 0),
            (Form::Short, 8),
            (Form::Bcopy, 40),
            (Form::Zcopy, large),
        ];
        for rail in 0..side.lane.rails(link) {
            for (value, (form, len)) in [0, 1, 0x1234_5678, u32::MAX].into_iter().zip(lasts) {
                let pieces = [
                    (Form::Zcopy, rail, offset, large),
                    (form, rail, offset + large, len),
                    (Form::Zcopy, 0, offset + 2 * large, large),
                ];
                offset += 3 * large;
                let check = |window: &Window, (_, _, offset, len): Piece| {
                    assert_pattern(offset as u64, &window.read(offset, len));
                };
                if side.is_sender() {
                    window.put(side, pieces[0], None);
                    window.put(side, pieces[1], Some(value));
                    window.put(side, pieces[2], None);
                    side.say(link, 9);
                    window.flush(side);
                } else {
                    let heard = side.until("a notification", |log| log.notifications.pop_front());
                    assert_eq!(heard, value);
                    check(&window, pieces[0]);
                    check(&window, pieces[1]);
                    side.hear(link, 9);
                    check(&window, pieces[2]);
                }
                side.barrier();
            }
        }
        // More than any receive queue holds: each takes a credit, as a frame does.
        for value in 0..3000 {
            if side.is_sender() {
                window.put(side, (Form::Short, 0, 0, 0), Some(value));
            } else {
                let heard = side.until("a notification", |log| log.notifications.pop_front());
                assert_eq!(heard, value);
            }
        }
        side.barrier();
    });
}

/// Applies the atomics in a burst, and checks each old value and the last new one against `apply`.
fn check_atomics(subject: &Subject, atomics: impl Fn(&uct::Caps) -> Vec<Atomic> + Sync) {
    subject.linked(|side, link| {
        let mut window = Window::open(side, link, 4096, Rights::ATOMIC);
        let atomics = atomics(side.lane.caps());
        let mut value = [u64::from_ne_bytes([GUARD; 8]); 4];
        let mut olds = Vec::new();
        for atomic in &atomics {
            olds.push(value.map(u64::to_ne_bytes).as_flattened()[..atomic.width()].to_vec());
            value = atomic.apply(value);
        }
        if side.is_sender() {
            let start = |&atomic: &Atomic| window.atomic(side, 64, atomic);
            let tokens: Vec<_> = atomics.iter().map(start).collect();
            for (token, old) in tokens.into_iter().zip(olds) {
                assert_eq!(
                    fetched(side, token),
                    old,
                    "{:x?}",
                    atomics[token as usize - 1]
                );
            }
        }
        side.rank.barrier();
        if side.is_receiver() {
            let mut expected = vec![GUARD; 4096];
            expected[64..96].copy_from_slice(value.map(u64::to_ne_bytes).as_flattened());
            assert_same(&window.read(0, 4096), &expected);
        }
    });
}

pub fn atomics_fetch_the_old_value(subject: &Subject) {
    let swap = |compare, swap| Atomic::CompareSwap { compare, swap };
    check_atomics(subject, |_| {
        let start = [swap(0, 1), swap(u64::from_ne_bytes([GUARD; 8]), 0xFF)];
        let carries = [Atomic::Add(1), swap(0x100, u64::MAX), Atomic::Add(2)];
        let burst = (0..100).map(|shift| Atomic::Add(0x0102_0304 << (shift % 32)));
        start.into_iter().chain(carries).chain(burst).collect()
    });
}

pub fn masked_atomics_match_the_model(subject: &Subject) {
    check_atomics(subject, |caps| {
        let mut dice = Rng::with_seed(1);
        let mut wide = |bits: u32| {
            std::array::from_fn(|_| (0..bits).fold(0, |word, _| word | 1 << dice.u32(..64)))
        };
        let widths = [8, 16, 32]
            .into_iter()
            .filter(|width| caps.masked_widths & width != 0);
        let pair = |(width, sparse)| {
            let add = Atomic::MaskedAdd {
                width,
                addend: wide(64),
                boundaries: wide(sparse),
            };
            let swap = Atomic::MaskedCompareSwap {
                width,
                compare: wide(40),
                compare_mask: wide(sparse / 2),
                swap: wide(40),
                swap_mask: wide(40),
            };
            [add, swap]
        };
        let cases = widths.flat_map(|width| (0..40).map(move |round| (width, round % 4)));
        cases.flat_map(pair).collect()
    });
}

pub fn completions_and_notifications_wake_a_sleeper(subject: &Subject) {
    subject.linked(|side, link| {
        let mut window = Window::open(side, link, 4096, Rights::all());
        for rail in (0..side.lane.rails(link)).cycle().take(20) {
            fall_asleep(side);
            side.rank.barrier();
            if side.is_sender() {
                window.get(side, (Form::Bcopy, rail, 0, 8));
                side.sleep_until(|side| side.log.completions.pop_front());
                window.put(side, (Form::Short, rail, 0, 8), Some(3));
            } else {
                assert!(side.is_readable(PATIENCE));
                side.service();
                side.sleep_until(|side| side.log.notifications.pop_front());
            }
            side.rank.barrier();
        }
    });
}

pub fn an_access_that_the_key_does_not_allow_fails_the_link_and_changes_nothing(subject: &Subject) {
    subject.run(2, |mut side| {
        rucx_tests::rdma::double::expect_refusals();
        let side = &mut side;
        let all = Rights::all();
        let cases = [
            ("put", all - Rights::WRITE, 0),
            ("get", all - Rights::READ, 0),
            ("atomic", all - Rights::ATOMIC, 0),
            ("put", all, 4090),
            ("stale", all, 0),
        ];
        let bystander = side.link_up(100);
        for (channel, (access, rights, offset)) in (0..).zip(cases) {
            let link = side.link_up(channel);
            let mut window = Window::open(side, link, 4096, rights);
            window.registration.take_if(|_| access == "stale");
            side.rank.barrier();
            if side.is_sender() {
                match access {
                    "get" => _ = window.get(side, (Form::Bcopy, 0, offset, 8)),
                    "atomic" => _ = window.atomic(side, offset, Atomic::Add(1)),
                    _ => window.put(side, (Form::Short, 0, offset, 8), None),
                }
            }
            side.await_down(link);
            assert!(side.log.completions.is_empty());
            assert_same(&window.read(0, 4096), &[GUARD; 4096]);
            side.say(bystander, 0);
            side.hear(bystander, 0);
            side.barrier();
        }
    });
}

pub fn a_disconnect_releases_the_callers_memory(subject: &Subject) {
    subject.run(2, |mut side| {
        let side = &mut side;
        let link = side.link_up(0);
        let mut window = Window::open(side, link, SIZE, Rights::READ);
        if side.is_sender() {
            let len = side.lane.caps().get.zcopy.min(LARGE);
            for index in 0..8 {
                window.get(side, (Form::Zcopy, 0, index * len, len));
            }
            side.disconnect(link);
            window.bytes(0, SIZE).copy_from(pattern(1, SIZE)[..].into());
        } else {
            side.await_down(link);
        }
        side.barrier();
        side.link_up(0);
        if side.is_sender() {
            assert_pattern(1, &window.read(0, SIZE));
        }
    });
}
