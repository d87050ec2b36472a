//! A key of either kind of memory, changed by the input and sealed again, then used at its edges.
//! The process and the descriptor that it names stay the region's own.
#![no_main]

use std::ops::Range;
use ucp::{AtomicOp, Context, Endpoint, Region, Worker};
use ucs::codec::{Seal, seal, unseal};

const SEAL: Seal = Seal {
    tag: b'K',
    name: "key",
};
/// Where the payload has the process and the descriptor.
const FILE: Range<usize> = 26..34;

struct Rig {
    endpoint: Endpoint,
    regions: [Region; 2],
    _worker: Worker,
}

fn rig() -> ucp::Result<Rig> {
    let context = Context::builder().set("TLS", "self").build()?;
    let worker = context.worker()?;
    Ok(Rig {
        endpoint: worker.connect(worker.address())?,
        regions: [
            context.allocate(10_000)?,
            context.register(vec![0; 10_000])?,
        ],
        _worker: worker,
    })
}

fn payload(region: &Region) -> Vec<u8> {
    unseal(SEAL, &region.key()).unwrap().rest().into()
}

fn try_key(rig: &Rig, which: u8, changes: &[u8]) {
    let mut bytes = payload(&rig.regions[usize::from(which % 2)]);
    bytes.resize(FILE.end.max(bytes.len()).max(changes.len()), 0);
    bytes
        .iter_mut()
        .zip(changes)
        .for_each(|(byte, change)| *byte ^= change);
    bytes[FILE].copy_from_slice(&payload(&rig.regions[0])[FILE]);
    bytes.truncate(bytes.len().saturating_sub((which / 2).into()));
    let Ok(remote) = seal(SEAL, &bytes).and_then(|key| rig.endpoint.unpack(&key)) else {
        return;
    };
    let len = remote.len();
    for offset in [0, len / 2, len.wrapping_sub(8), len.wrapping_sub(7), len] {
        let outcomes = [
            remote.put(offset, &[7; 8]),
            remote.get(offset, &mut [0; 8]),
            remote.fetch(offset, AtomicOp::Add, 1u64).map(drop),
        ];
        let inside = offset.checked_add(8).is_some_and(|end| end <= len);
        assert!(inside || outcomes.iter().all(Result::is_err));
    }
    let _refusal = rig.endpoint.flush();
    rig.endpoint.check().unwrap();
}

thread_local!(static RIG: Rig = rig().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _unsealed = unseal(SEAL, bytes);
    if let Some((&which, changes)) = bytes.split_first() {
        RIG.with(|rig| try_key(rig, which, changes));
    }
});
