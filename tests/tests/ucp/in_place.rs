//! What works on a `shm` lane's own buffers: the callbacks of C's datatypes, and the copy past the cache.

use crate::active::Inbox;
use crate::peer::Subject;
use rucx_tests::{Layout, assert_pattern, pattern};
use ucp::{Am, Delivery, Destination, Pack, Result, Source, Unpack};
use ucs::{View, ViewMut};

/// Bytes that count how many of them passed in place.
#[derive(Default)]
struct Counted {
    bytes: Vec<u8>,
    in_place: usize,
    calls: usize,
}

/// Enough chunks for a link to time some of them, which it must copy itself.
const LEN: usize = (20 << 20) + 5;

impl Pack for Counted {
    fn packed_len(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize> {
        out.copy_from_slice(&self.bytes[offset..][..out.len()]);
        Ok(out.len())
    }

    /// It fills the buffer, or a part or none of it, or claims more than there is.
    fn pack_in_place(&mut self, offset: usize, out: ViewMut<'_>) -> usize {
        self.calls += 1;
        let len = [out.len(), 7, out.len() - 1, 0, out.len() + 1][self.calls % 5];
        self.in_place += out.take(len).copy_from(self.bytes[offset..].into());
        len
    }
}

impl Unpack for Counted {
    fn capacity(&self) -> usize {
        LEN
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert_eq!(offset, self.bytes.len());
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn unpack_in_place(&mut self, offset: usize, bytes: View<'_>) -> Option<Result<()>> {
        self.calls += 1;
        self.calls.is_multiple_of(2).then(|| {
            self.in_place += bytes.len();
            self.unpack(offset, &bytes.to_vec())
        })
    }
}

#[test]
fn callbacks_work_in_place_or_decline_piece_by_piece() {
    let subject = Subject::new("shm", Layout::Processes).with("HELPER_THREAD", "n");
    subject.pair(|peer| {
        let mut in_place = 0;
        // The first makes the pool, the next two travel at once, and the last by rendezvous.
        for len in [20_000, 5000, 60_001, LEN] {
            let mut counted = Counted::default();
            if peer.is_initiator() {
                counted.bytes = pattern(1, len);
                peer.endpoint.send(1, Source::packed(&mut counted)).unwrap();
            } else {
                let into = Destination::unpacked(&mut counted);
                assert_eq!(peer.worker.recv(1, into).unwrap().len, len);
                assert_eq!(counted.bytes.len(), len);
                assert_pattern(1, &counted.bytes);
            }
            in_place = counted.in_place;
            peer.barrier();
        }
        assert!(in_place > LEN / 8, "{in_place} bytes passed in place");
    });
}

#[test]
fn an_active_message_that_is_packed_in_place_keeps_its_header_and_envelope() {
    Subject::new("shm", Layout::Processes).pair(|peer| {
        let (inbox, handler) = Inbox::of(|it| (it.header().to_vec(), it.data().to_vec()));
        peer.worker.on_message(0, handler).unwrap();
        let deliveries = [Delivery::Eager, Delivery::Rendezvous];
        let sizes = [(20_000, 0), (5000, 3), (70_001, 9000), (3000, 9000)];
        for ((len, header), delivery) in sizes
            .into_iter()
            .flat_map(|it| deliveries.map(|way| (it, way)))
        {
            let (bytes, header) = (pattern(1, len), pattern(2, header));
            peer.barrier();
            if peer.is_target() {
                assert!(inbox.next(&peer.worker) == (header, bytes));
                continue;
            }
            // Its first call fills the buffer.
            let mut counted = Counted {
                bytes,
                in_place: 0,
                calls: 4,
            };
            let am = Am::new(0).header(&header).delivery(delivery);
            peer.endpoint
                .send_am(am, Source::packed(&mut counted))
                .unwrap();
        }
    });
}

#[test]
fn a_message_that_outgrows_the_cache_arrives_exactly() {
    let subject = Subject::new("shm", Layout::Processes).with("TUNING", "stream=16K");
    subject.with("SINGLE_COPY", "n").pair(|peer| {
        for len in [(16 << 10) - 1, 16 << 10, 40_003, (1 << 20) + 77] {
            if peer.is_initiator() {
                peer.endpoint.send(1, &pattern(1, len)).unwrap();
                continue;
            }
            let mut bytes = vec![0xee; len + 4];
            assert_eq!(peer.worker.recv(1, &mut bytes[3..]).unwrap().len, len);
            assert_pattern(1, &bytes[3..len + 3]);
            assert_eq!([bytes[2], bytes[len + 3]], [0xee; 2]);
        }
    });
}
