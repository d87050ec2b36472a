//! Two processes bounce a tagged message: `cargo run --release --example ping_pong`.

use std::time::{Duration, Instant};
use std::{env, error::Error, process::Command};

const BALL: u64 = 1;
const ROUNDS: u64 = 10_000;

fn main() -> Result<(), Box<dyn Error>> {
    let worker = ucp::Context::new()?.worker()?;
    // A tagged receive names no peer, so only a time-out ends it if the peer dies.
    worker.set_timeout(Some(Duration::from_secs(30)));
    let mut ball = [0; 8];
    if let Some(server) = env::args().nth(1) {
        let endpoint = worker.dial(server)?;
        for _ in 0..ROUNDS {
            worker.recv(BALL, &mut ball)?;
            endpoint.send(BALL, &(u64::from_le_bytes(ball) + 1).to_le_bytes())?;
        }
        return Ok(endpoint.close()?);
    }
    let listener = worker.listen("127.0.0.1:0")?;
    let server = listener.local_addr().to_string();
    let mut child = Command::new(env::current_exe()?).arg(server).spawn()?;
    let endpoint = listener.accept()?;
    let (lane, start) = (endpoint.lane().unwrap_or("?"), Instant::now());
    for _ in 0..ROUNDS {
        endpoint.send(BALL, &ball)?;
        worker.recv(BALL, &mut ball)?;
    }
    let each = start.elapsed() / ROUNDS as u32;
    assert_eq!(u64::from_le_bytes(ball), ROUNDS);
    println!("{ROUNDS} round trips on {lane}, {each:?} each");
    assert!(child.wait()?.success());
    Ok(())
}
