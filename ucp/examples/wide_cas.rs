//! A masked 16-byte compare-and-swap on another process's memory: `cargo run --example wide_cas`.
//!
//! The value is a pointer and a version. The swap compares only the version, and replaces the
//! pointer and the version's low half. With `UCX_ATOMIC_MODE=device` an mlx5 NIC performs it.

use std::{env, error::Error, process::Command};

const BEFORE: [u64; 2] = [0x1000, 0xffff_0000_0000_0007];
const AFTER: [u64; 2] = [0x2000, 0xffff_0000_0000_0008];

fn main() -> Result<(), Box<dyn Error>> {
    let context = ucp::Context::new()?;
    let worker = context.worker()?;
    if let Some(initiator) = env::args().nth(1) {
        let region = context.allocate(16)?;
        region.write(0, BEFORE.map(u64::to_ne_bytes).as_flattened())?;
        let endpoint = worker.dial(initiator)?;
        endpoint.send(0, &region.key())?;
        worker.progress_until(None, || endpoint.check().is_err())?;
        assert_eq!(region.to_vec(), AFTER.map(u64::to_ne_bytes).as_flattened());
        return Ok(());
    }
    let listener = worker.listen("127.0.0.1:0")?;
    let address = listener.local_addr().to_string();
    let mut owner = Command::new(env::current_exe()?).arg(address).spawn()?;
    let endpoint = listener.accept()?;
    let mut key = [0; 256];
    worker.recv(0, &mut key)?;
    let remote = endpoint.unpack(&key)?;

    let low = u64::from(u32::MAX);
    let old = remote.masked_compare_swap(0, [0, 7], [0, low], [0x2000, 8], [u64::MAX, low])?;
    let new = remote.masked_fetch_add(0, [0; 2], [0; 2])?;
    let route = remote.choice(ucp::Operation::MaskedAtomic, 16)?;
    println!("old {old:016x?}\nnew {new:016x?}");
    println!("by {} on {}", route.protocol, route.lane);
    assert_eq!((old, new), (BEFORE, AFTER));
    endpoint.close()?;
    drop((listener, worker));
    assert!(owner.wait()?.success());
    Ok(())
}
