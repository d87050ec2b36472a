//! Random sequences of accesses, in both directions at once, against an array of bytes.

use crate::atomics::{OPS, apply};
use crate::peer::{MEMORIES, Peer, Subject, guarded};
use rucx_tests::{GUARD, Rng, assert_same, pattern};
use std::ops::Range;
use ucp::{AtomicMode, Memory, RegionOptions, RemoteRegion};

/// One endpoint's part of the peer's region, as it must be once its operations have taken effect.
struct Stream {
    remote: RemoteRegion,
    model: Vec<u8>,
    /// What has been accessed since the last fence, and is therefore in no order.
    unordered: Vec<Range<usize>>,
}

type Check = Box<dyn FnOnce()>;

impl Stream {
    /// Picks a place, behind a fence or a flush if it overlaps what is in no order.
    fn place(&mut self, peer: &Peer<'_>, dice: &mut Rng, len: usize, align: usize) -> Range<usize> {
        let start = dice.usize(..=self.model.len() - len) / align * align;
        // A device performs a 32-bit atomic by rewriting the 64-bit word around it.
        let reach = start & !7..(start + len).next_multiple_of(8);
        if self
            .unordered
            .iter()
            .any(|other| other.start < reach.end && reach.start < other.end)
        {
            match dice.u8(..12) {
                0 => self.remote.endpoint().flush().unwrap(),
                1 => peer.worker.flush().unwrap(),
                2..5 => peer.worker.fence().unwrap(),
                _ => self.remote.endpoint().fence().unwrap(),
            }
            self.unordered.clear();
        }
        self.unordered.push(reach);
        start..start + len
    }

    fn start(&mut self, peer: &Peer<'_>, dice: &mut Rng) -> Check {
        let len = dice
            .usize(..=*dice.clone().choice(&peer.subject.sizes()[1..]).unwrap())
            .min(self.model.len() / 2);
        match dice.u8(..6) {
            0 | 1 => {
                let (place, data) = (self.place(peer, dice, len, 1), pattern(dice.u64(..), len));
                self.model[place.clone()].copy_from_slice(&data);
                let put = self.remote.start_put(place.start, data);
                // Spoiling the buffer shows whether the lane still reads it.
                Box::new(|| {
                    let (result, mut data) = put.wait();
                    data.fill(0);
                    result.unwrap();
                })
            }
            2 | 3 => {
                let place = self.place(peer, dice, len, 1);
                let (get, expected) = (
                    self.remote.start_get(place.start, vec![0; len]),
                    self.model[place].to_vec(),
                );
                Box::new(move || {
                    let (result, found) = get.wait();
                    result.unwrap();
                    assert_same(&found, &expected);
                })
            }
            4 => {
                let (place, op, operand) = (
                    self.place(peer, dice, 8, 8),
                    OPS[dice.usize(..5)],
                    dice.u64(..),
                );
                let old = u64::from_ne_bytes(self.model[place.clone()].try_into().unwrap());
                self.model[place.clone()].copy_from_slice(&apply(op, old, operand).to_ne_bytes());
                let fetch = self.remote.start_fetch(place.start, op, operand);
                Box::new(move || assert_eq!(fetch.wait().unwrap(), old))
            }
            _ => {
                let (place, op, operand) = (
                    self.place(peer, dice, 4, 4),
                    OPS[dice.usize(..5)],
                    dice.u32(..),
                );
                let old = u32::from_ne_bytes(self.model[place.clone()].try_into().unwrap());
                let new = apply(op, old.into(), operand.into()) as u32;
                self.model[place.clone()].copy_from_slice(&new.to_ne_bytes());
                self.remote.apply(place.start, op, operand).unwrap();
                Box::new(|| ())
            }
        }
    }
}

pub fn run(peer: &Peer<'_>, seed: u64, memory: Memory, mode: AtomicMode, steps: usize) {
    let (part, mut dice) = (
        peer.subject.sizes()[3].next_multiple_of(8) * 8,
        Rng::with_seed(2 * seed + peer.id()),
    );
    let region = guarded(
        &peer.context,
        memory,
        3 * part,
        RegionOptions::default().atomics(mode),
    );
    let open = |(index, channel): (usize, u16)| {
        let key = region
            .key_for(index * part..(index + 1) * part, region.rights())
            .unwrap();
        let endpoint = peer.worker.connect_channel(&peer.address, channel).unwrap();
        Stream {
            remote: endpoint.unpack(&peer.swap(&key)).unwrap(),
            model: vec![GUARD; part],
            unordered: Vec::new(),
        }
    };
    let (mut streams, mut checks) = ([(0, 0), (1, 0), (2, 1)].map(open), Vec::new());
    for _ in 0..steps {
        checks.push(streams[dice.usize(..3)].start(peer, &mut dice));
        match dice.u8(..8) {
            0 | 1 => _ = peer.worker.progress(),
            2 | 3 => checks.swap_remove(dice.usize(..checks.len()))(),
            _ => {}
        }
    }
    peer.worker.flush().unwrap();
    let expected = peer.swap(&streams.each_ref().map(|stream| &stream.model[..]).concat());
    assert_same(&region.to_vec(), &expected);
    checks.into_iter().for_each(|check| check());
    peer.barrier();
}

pub fn random_accesses_match_a_plain_model(subject: &Subject) {
    subject.pair(|peer| {
        let (seeds, modes) = (
            if subject.is_tiny() { 12 } else { 4 },
            subject.atomic_modes(),
        );
        for seed in 0..seeds {
            let (memory, mode) = (MEMORIES[seed % 2], modes[seed / 2 % modes.len()]);
            run(peer, seed as u64, memory, mode, subject.layout.scaled(300));
        }
    });
}
