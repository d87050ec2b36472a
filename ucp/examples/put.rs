//! One process puts into the memory of another: `cargo run --example put`.

use std::{env, error::Error, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    let context = ucp::Context::new()?;
    let worker = context.worker()?;
    if let Some(server) = env::args().nth(1) {
        let endpoint = worker.dial(server)?;
        let mut key = [0; 256];
        worker.recv(0, &mut key)?;
        endpoint.unpack(&key)?.put_notify(0, "hello", 5)?;
        return Ok(endpoint.close()?);
    }
    let region = context.allocate(4096)?;
    let listener = worker.listen("127.0.0.1:0")?;
    let server = listener.local_addr().to_string();
    let mut child = Command::new(env::current_exe()?).arg(server).spawn()?;
    let endpoint = listener.accept()?;
    endpoint.send(0, &region.key())?;
    let len = endpoint.notification()?.value as usize;
    println!("{}", String::from_utf8_lossy(&region.to_vec()[..len]));
    // The peer's close ends this endpoint.
    worker.progress_until(None, || endpoint.check().is_err())?;
    assert!(child.wait()?.success());
    Ok(())
}
