//! Entry points for fuzzing what a peer can write. They panic only on a fault of ours.

use super::listener::check_hello;
use super::message::Message;
use super::pool::{CHUNK, CHUNKS, PoolArea};
use super::ring::{RING_SIZE, Receiver, RingArea, SLOTS, Sender};
use crate::{Header, Host, Identity, Secret, WorkerId};
use ucs::memory::SharedFile;
use ucs::{Result, View};

/// Uses both ends of a ring whose memory starts with `bytes`.
pub fn fuzz_ring(bytes: &[u8]) {
    use_ring(bytes).expect("shared memory is available");
}

fn use_ring(bytes: &[u8]) -> Result<()> {
    let file = SharedFile::create(c"fuzz", CHUNKS * CHUNK)?;
    let (ring, pool) = (|| RingArea::map(&file), PoolArea::map(&file)?);
    ring()?.write(0, RING_SIZE).copy_from(bytes.into());
    let _ = Receiver::new(ring()?);
    // This repairs the signature, so that any input gets further.
    let mut sender = Sender::new(ring()?);
    let mut receiver = Receiver::new(ring()?)?;
    let _ = sender.refresh();
    for _ in 0..SLOTS {
        let deliver = |header: &Header, body: View<'_>| {
            assert!(usize::from(header.count) <= Header::MAX_WORDS && body.to_vec().len() <= CHUNK);
            true
        };
        if receiver.check().is_err() || !receiver.step(|_| Some(&pool), deliver).has_delivered() {
            break;
        }
    }
    let _ = sender.refresh();
    while sender.has_slot()
        && sender.write_spilled(&Header::new(0, []), View::from(bytes).take(CHUNK))
    {}
    Ok(())
}

/// Takes `bytes` as the first packet of a connection.
pub fn fuzz_shm_hello(bytes: &[u8]) {
    let Ok(message) = Message::parse(bytes) else {
        return;
    };
    let again = Message::parse(&message.encode()).ok();
    assert_eq!(again.as_ref(), Some(&message));
    let owner = Identity {
        id: WorkerId(1),
        secret: Secret([0; 16]),
        host: Host {
            boot: 0,
            network: 0,
        },
    };
    if let Message::Hello(hello) = message
        && check_hello(&hello, &owner).is_ok()
    {
        assert!(hello.to == owner.id.0 && (hello.secret == owner.secret.0 || hello.meant_for != 0));
    }
}
