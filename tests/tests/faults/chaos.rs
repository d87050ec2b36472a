//! Four processes exchange verified traffic while three of them are killed and replaced at random.
//! The first is spared, so that whatever leaks piles up in it.
//!
//! `RUCX_CHAOS_KILLS` sets the number of kills and `RUCX_CHAOS_SEED` the seed, which fixes every
//! choice but not the timing.

use crate::heap::HEAP;
use crate::process::{Child, descriptors, variable};
use crate::side::{Lane, failures, worker};
use rucx_tests::{PATIENCE, Rng, assert_pattern, pattern, wait_until};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use ucp::{
    Address, Am, AtomicOp, Context, Endpoint, ErrorKind, Message, Region, RemoteRegion, Result,
    TagMatch, Worker,
};

const SEATS: usize = 4;
/// Each seat has this much of every other's regions to itself, and a word after all of those.
const SHARE: usize = 1 << 20;
/// `shm` makes its pool on first use, and keeps that descriptor.
const KEPT: usize = 1;
const BY_TAG: u16 = 1;
const BY_STREAM: u16 = 2;

/// Memory that all the processes inherit, with a page for each seat.
struct Board(Region);

/// The words at the start of a page.
#[derive(Clone, Copy)]
enum Word {
    /// Which process has the seat. It changes before that one is killed.
    Life,
    /// The life whose card is on the page, or zero.
    Published,
    /// Counts the verified rounds with seat 0; those for the other seats follow.
    Rounds,
}

impl Board {
    /// A card is an address and two keys, padded to this length each.
    const FIELD: usize = 1024;
    const PAGE: usize = 4 * Self::FIELD;

    fn word(&self, seat: usize, word: Word, skip: usize) -> &AtomicU64 {
        self.0
            .atomic_u64(seat * Self::PAGE + 8 * (word as usize + skip))
            .unwrap()
    }

    fn life(&self, seat: usize) -> u64 {
        self.word(seat, Word::Life, 0).load(SeqCst)
    }

    fn publish(&self, seat: usize, life: u64, card: [&[u8]; 3]) {
        for (index, field) in (1..).zip(card) {
            self.0
                .write(seat * Self::PAGE + index * Self::FIELD, field)
                .unwrap();
        }
        self.word(seat, Word::Published, 0).store(life, SeqCst);
    }

    fn card(&self, seat: usize) -> Option<(u64, Vec<u8>)> {
        let life = self.word(seat, Word::Published, 0).load(SeqCst);
        let mut card = vec![0; 3 * Self::FIELD];
        self.0
            .read(seat * Self::PAGE + Self::FIELD, &mut card)
            .unwrap();
        (life != 0 && life == self.life(seat)).then_some((life, card))
    }

    /// The rounds of each seat with each other one.
    fn rounds(&self) -> Vec<u64> {
        let pairs = (0..SEATS * SEATS).map(|index| (index / SEATS, index % SEATS));
        let count = |(seat, peer)| self.word(seat, Word::Rounds, peer).load(SeqCst);
        pairs
            .filter(|(seat, peer)| seat != peer)
            .map(count)
            .collect()
    }
}

/// One process's way to another.
struct Peer {
    life: u64,
    /// On a channel that only this side opens and closes, so that its replies always find it.
    talk: Endpoint,
    /// Library and user memory, on the channel that both sides dial.
    regions: [RemoteRegion; 2],
}

impl Peer {
    fn connect(worker: &Worker, seat: usize, life: u64, card: &[u8]) -> Result<Self> {
        let address = Address::from_bytes(card)?;
        let shared = worker.connect(&address)?;
        drop(failures(&shared));
        Ok(Self {
            life,
            regions: [
                shared.unpack(&card[Board::FIELD..])?,
                shared.unpack(&card[2 * Board::FIELD..])?,
            ],
            talk: worker.connect_channel(&address, 1 + seat as u16)?,
        })
    }

    /// Has several kinds of transfer under way at once, and checks every byte that comes back.
    fn round(&self, worker: &Worker, seat: usize, random: &mut Rng) -> Result<()> {
        let [tagged, streamed, stored] = [0; 3].map(|_| {
            let scale = random.u32(1..=SHARE.ilog2());
            (random.u64(..), random.usize(1..=1 << scale))
        });
        let ask = |id, (seed, len): (u64, usize)| {
            let header = seed.to_le_bytes();
            self.talk
                .start_send_am(Am::new(id).header(&header).with_reply(), pattern(seed, len))
        };
        let mut echo = worker.start_recv(tagged.0, vec![0; tagged.1]);
        let questions = [ask(BY_TAG, tagged), ask(BY_STREAM, streamed)];
        let stream = self.talk.start_stream_recv_all(vec![0; streamed.1]);

        let (remote, word) = (&self.regions[random.usize(..2)], SEATS * SHARE + 8 * seat);
        let put = remote.start_put(seat * SHARE, pattern(stored.0, stored.1));
        remote.apply(word, AtomicOp::Swap, stored.0)?;
        remote.endpoint().fence()?;
        let get = remote.start_get(seat * SHARE, vec![0; stored.1]);
        assert_eq!(remote.fetch(word, AtomicOp::Add, 1u64)?, stored.0);
        put.wait().0.and(remote.endpoint().flush())?;

        let deadline = Some(Instant::now() + PATIENCE);
        worker.progress_until(deadline, || echo.is_done() || self.talk.check().is_err())?;
        questions
            .into_iter()
            .try_for_each(|question| question.wait().0)?;
        self.talk.check()?;
        let (echo, stream, get) = (echo.wait(), stream.wait(), get.wait());
        assert_eq!((echo.0?.len, stream.0?, get.0?), (tagged.1, streamed.1, ()));
        assert_pattern(tagged.0, &echo.1);
        assert_pattern(streamed.0, &stream.1);
        assert_pattern(stored.0, &get.1);
        Ok(())
    }
}

/// Checks a question, and sends its bytes back.
fn answer(id: u16, message: &mut Message<'_>) {
    let seed = u64::from_le_bytes(message.header().try_into().unwrap());
    let (asker, data) = (message.reply_endpoint().unwrap(), message.take_data());
    assert_pattern(seed, &data);
    drop(if id == BY_TAG {
        asker.start_send(seed, data)
    } else {
        asker.start_stream_send(data)
    });
}

/// One life in a seat. Only the first seat's comes to an end by itself, when its life is over.
fn live(board: &Board, seat: usize, life: u64, mut random: Rng) {
    let context = Context::new().unwrap();
    let (worker, len) = (worker(&context).unwrap(), SEATS * (SHARE + 8));
    let regions = [
        context.allocate(len).unwrap(),
        context.register(vec![0; len]).unwrap(),
    ];
    for id in [BY_TAG, BY_STREAM] {
        worker
            .on_message(id, move |message| answer(id, message))
            .unwrap();
    }
    let (open, heap) = (descriptors().len(), HEAP.in_use.load(SeqCst));
    board.publish(
        seat,
        life,
        [
            worker.address().as_bytes(),
            &regions[0].key(),
            &regions[1].key(),
        ],
    );
    let mut peers: [Option<Peer>; SEATS] = Default::default();
    while seat != 0 || board.life(0) == life {
        let other = (seat + random.usize(1..SEATS)) % SEATS;
        let Some((life, card)) = board.card(other) else {
            worker.progress();
            worker.wait(Some(Instant::now() + Duration::from_millis(1)));
            continue;
        };
        let known = peers[other].take().filter(|peer| peer.life == life);
        let peer = known.map_or_else(|| Peer::connect(&worker, seat, life, &card), Ok);
        match peer.and_then(|peer| peer.round(&worker, seat, &mut random).map(|()| peer)) {
            Ok(peer) => {
                board.word(seat, Word::Rounds, other).fetch_add(1, SeqCst);
                match random.u8(..16) {
                    0 => peer.talk.close().unwrap(),
                    1 => peer.talk.force_close(),
                    _ => peers[other] = Some(peer),
                }
            }
            Err(error) => {
                let fatal = matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::Unreachable);
                assert!(
                    fatal && board.life(other) != life,
                    "seat {seat} with {other}: {error:?}"
                );
            }
        }
    }
    drop(peers);
    let is_bare = || worker.census() == [0; 3] && descriptors().len() <= open + KEPT;
    let outcome = worker.progress_until(Some(Instant::now() + PATIENCE), is_bare);
    assert!(
        outcome.is_ok(),
        "{:?} and {:?} are left",
        worker.census(),
        descriptors()
    );
    // An echo may arrive after another link to its dead sender has ended the round.
    while let Some(echo) = worker.try_claim(TagMatch::ANY) {
        let mut bytes = vec![0; echo.info().len];
        if let Ok(info) = echo.recv(&mut bytes) {
            assert_pattern(info.tag, &bytes);
        }
    }
    assert_eq!(worker.unexpected_bytes(), 0);
    let growth = HEAP.in_use.load(SeqCst).saturating_sub(heap);
    eprintln!("the first seat's heap grew by {} KiB", growth >> 10);
    assert!(growth < 8 << 20, "that is more than its pools keep");
}

pub fn random_kills_bring_no_hang_leak_or_wrong_byte(lane: Lane) {
    let (kills, seed) = (
        variable("RUCX_CHAOS_KILLS", 40),
        variable("RUCX_CHAOS_SEED", 1),
    );
    lane.ranks(1)
        .deadline(2 * PATIENCE + Duration::from_secs(kills))
        .run(|_| {
            let board = Board(
                Context::new()
                    .unwrap()
                    .allocate(SEATS * Board::PAGE)
                    .unwrap(),
            );
            let mut random = Rng::with_seed(seed);
            let end_life = |seat| board.word(seat, Word::Life, 0).fetch_add(1, SeqCst);
            let start = |seat, random: Rng| {
                let life = end_life(seat) + 1;
                Child::fork(|| live(&board, seat, life, random))
            };
            let kill = |seat, child: &mut Child| {
                end_life(seat);
                assert_eq!(child.kill(), Some(libc::SIGKILL), "seat {seat} had failed");
            };
            let mut children: Vec<_> = (0..SEATS).map(|seat| start(seat, random.fork())).collect();
            for done in 0..=kills {
                // Most kills come at once, so that some hit a process that is starting or connecting.
                if done % 4 == 0 || done == kills {
                    let before = board.rounds();
                    wait_until("every process to reach every other", || {
                        assert!(
                            children.iter_mut().all(|child| child.try_wait().is_none()),
                            "a process has failed"
                        );
                        board
                            .rounds()
                            .iter()
                            .zip(&before)
                            .all(|(now, before)| now > before)
                    });
                }
                std::thread::sleep(Duration::from_micros(random.u64(..10_000)));
                if done < kills {
                    let seat = random.usize(1..SEATS);
                    kill(seat, &mut children[seat]);
                    children[seat] = start(seat, random.fork());
                }
            }
            (1..SEATS).for_each(|seat| kill(seat, &mut children[seat]));
            end_life(0);
            assert_eq!(children.remove(0).wait(), 0);
            eprintln!(
                "{kills} kills, {} verified rounds",
                board.rounds().iter().sum::<u64>()
            );
        });
}
