//! A store of blocks in a mapped file, and clients that keep theirs there, on tokio.
//!
//! ```sh
//! cargo run --features tokio --example block_store -- serve 127.0.0.1:7000 blocks.bin
//! cargo run --features tokio --example block_store -- use 127.0.0.1:7000
//! ```
//!
//! Each client stores its blocks once, and then reads them in batches until standard input ends. Stop the
//! server, or kill it and start it again: they time out, dial anew, and find their blocks in the file.
#![forbid(unsafe_code)]

use std::error::Error;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use ucp::{Blocks, Context, IntoResult, Operation, RemoteRegion, Rights, Shared, Worker};

const CLIENTS: usize = 8;
const BLOCK: usize = 16 << 10;
/// Each client has so many blocks, and reads so many at once.
const SHARE: usize = 64;
const BATCH: usize = 16;
const PATIENCE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(20);

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

fn driven_worker(context: &Context) -> ucp::Result<Worker<Shared>> {
    let worker = context.shared_worker()?;
    tokio::spawn(worker.drive());
    Ok(worker)
}

async fn serve(address: &str, path: &str) -> Outcome {
    let mut options = std::fs::File::options();
    let file = options.read(true).write(true).create(true).open(path)?;
    file.set_len((CLIENTS * SHARE * BLOCK) as u64)?;
    let worker = driven_worker(&Context::new()?)?;
    let store = worker.context().map_file(&file, Default::default())?;
    let listener = worker.listen(address)?;
    println!("listening on {}", listener.local_addr());
    loop {
        let request = listener.request_async().await?;
        let client = request.client_id() as usize;
        if client >= CLIENTS {
            continue;
        }
        let share = client * SHARE * BLOCK..(client + 1) * SHARE * BLOCK;
        let (key, worker) = (store.key_for(share, Rights::all())?, worker.clone());
        // A client that has run out of patience is gone already.
        let Ok(endpoint) = worker.accept(request) else {
            continue;
        };
        tokio::spawn(async move {
            let greeting = [&(key.len() as u64).to_le_bytes()[..], &key].concat();
            let cause = match endpoint.start_stream_send(greeting).await.into_result() {
                Ok(_) => endpoint.failure().await,
                Err(cause) => cause,
            };
            let gets = worker.counters().served(Operation::Get).operations;
            println!("client {client} is gone ({cause}); {gets} gets served in all");
        });
    }
}

async fn connect(
    worker: &Worker<Shared>,
    client: usize,
    server: &str,
) -> Outcome<RemoteRegion<Shared>> {
    let endpoint = worker.dial_as(client as u64, server)?;
    let receive = async |len| {
        endpoint
            .start_stream_recv_all(vec![0; len])
            .await
            .into_result()
    };
    let len = u64::from_le_bytes(receive(8).await?.1[..].try_into()?);
    Ok(endpoint.unpack(&receive(len as usize).await?.1)?)
}

/// The bytes of one block.
fn contents(client: usize, block: usize) -> Vec<u8> {
    [client as u8 + 1, block as u8].repeat(BLOCK / 2)
}

/// Pairs a buffer's blocks, in order, with these of the store.
fn scattered(places: &[usize]) -> ucp::Result<Blocks> {
    let range = |block: usize| block * BLOCK..(block + 1) * BLOCK;
    Blocks::new((0..).map(range).zip(places.iter().copied().map(range)))
}

/// Uses one connection, until that fails.
async fn session(
    worker: &Worker<Shared>,
    client: usize,
    server: &str,
    stored: &mut bool,
) -> Outcome {
    let store = timeout(4 * PATIENCE, connect(worker, client, server)).await??;
    if !*stored {
        let places: Vec<_> = (0..SHARE).rev().collect();
        let blocks: Vec<_> = places.iter().map(|&it| contents(client, it)).collect();
        store
            .start_put_blocks(&scattered(&places)?, blocks.concat())
            .await
            .into_result()?;
        store.endpoint().start_flush().await?;
        *stored = true;
    }
    let (mut buffer, mut well): (Box<[u8]>, _) = (vec![0; BATCH * BLOCK].into(), false);
    for round in 0.. {
        let places: Vec<_> = (0..BATCH)
            .map(|index| (round + 5 * index) % SHARE)
            .collect();
        let mut get = store.start_get_blocks(&scattered(&places)?, buffer);
        let Ok(outcome) = timeout(PATIENCE, &mut get).await else {
            // The connection stays, and the buffer comes back.
            get.give_up();
            (buffer, well) = (get.await.1, false);
            println!("client {client} has timed out");
            continue;
        };
        ((), buffer) = outcome.into_result()?;
        for (block, &place) in buffer.chunks(BLOCK).zip(&places) {
            assert!(block == contents(client, place), "block {place} is wrong");
        }
        if !std::mem::replace(&mut well, true) {
            println!("client {client} reads its blocks");
        }
        sleep(PAUSE).await;
    }
    Ok(())
}

async fn use_store(server: &str) -> Outcome {
    let (context, mut clients) = (Context::new()?, JoinSet::new());
    for client in 0..CLIENTS {
        let (worker, server, mut stored) = (driven_worker(&context)?, server.to_owned(), false);
        clients.spawn(async move {
            while let Err(cause) = session(&worker, client, &server, &mut stored).await {
                println!("client {client} dials again: {cause}");
                sleep(10 * PAUSE).await;
            }
        });
    }
    let (ended, end) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| ended.send(std::io::read_to_string(std::io::stdin())));
    tokio::select! {
        _ = end => Ok(()),
        Some(panicked) = clients.join_next() => Ok(panicked?),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [role, address, path] if role == "serve" => serve(address, path).await,
        [role, address] if role == "use" => use_store(address).await,
        _ => Err("usage: block_store serve HOST:PORT FILE, or block_store use HOST:PORT".into()),
    }
}
