//! Corners that ordinary traffic does not reach: nested waits, last words, and calls that unwind.

use std::time::{Duration, Instant};
use ucp::{Context, ErrorKind, Mode, Worker};

const PATIENCE: Duration = Duration::from_secs(30);

fn soon() -> Instant {
    Instant::now() + PATIENCE
}

fn context(lane: &str) -> Context {
    Context::builder().set("TLS", lane).build().unwrap()
}

/// Receives inside the condition of a wait that has already slept.
fn wait_inside_a_wait<M: Mode>(worker: &Worker<M>) {
    worker.set_timeout(Some(PATIENCE));
    let endpoint = worker.connect(worker.address()).unwrap();
    let (signaller, start) = (worker.signaller(), Instant::now());
    let quiet = Duration::from_millis(100);
    let waker = std::thread::spawn(move || {
        std::thread::sleep(2 * quiet);
        signaller.signal();
    });
    let mut inner = None;
    let outer = worker.progress_until(Some(soon()), || {
        if start.elapsed() > quiet {
            endpoint.send(1, "x").unwrap();
            inner = Some(worker.recv(1, &mut [0; 1]));
        }
        inner.is_some()
    });
    waker.join().unwrap();
    outer.unwrap();
    assert_eq!(inner.unwrap().unwrap().len, 1);
}

#[test]
fn the_condition_of_a_wait_may_wait_itself() {
    wait_inside_a_wait(&context("self").worker().unwrap());
    wait_inside_a_wait(&context("self").shared_worker().unwrap());
}
