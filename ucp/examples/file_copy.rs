//! A tokio server and client that move a file.
//!
//! ```sh
//! cargo run --features tokio --example file_copy -- receive 127.0.0.1:7000 copy.bin
//! cargo run --features tokio --example file_copy -- send 127.0.0.1:7000 original.bin
//! ```

use std::error::Error;
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use ucp::{IntoResult, Shared, Worker};

const CHUNK: u64 = 1 << 20;

async fn send(worker: &Worker<Shared>, server: &str, path: &str) -> Result<(), Box<dyn Error>> {
    let mut file = File::open(path).await?;
    let mut left = file.metadata().await?.len();
    let endpoint = worker.dial(server)?;
    endpoint
        .start_stream_send(left.to_le_bytes().to_vec())
        .await
        .into_result()?;
    let mut chunk = Vec::new();
    while left > 0 {
        chunk.resize(left.min(CHUNK) as usize, 0);
        left -= file.read_exact(&mut chunk).await? as u64;
        ((), chunk) = endpoint.start_stream_send(chunk).await.into_result()?;
    }
    // One byte comes back when the file is on the server's disk.
    endpoint.start_stream_recv(vec![0]).await.into_result()?;
    Ok(())
}

async fn receive(worker: &Worker<Shared>, address: &str, path: &str) -> Result<(), Box<dyn Error>> {
    let listener = worker.listen(address)?;
    println!("listening on {}", listener.local_addr());
    let endpoint = listener.accept_async().await?;
    let (_, mut chunk) = endpoint
        .start_stream_recv_all(vec![0; 8])
        .await
        .into_result()?;
    let size = u64::from_le_bytes(chunk[..].try_into()?);
    let (mut file, mut left) = (File::create(path).await?, size);
    while left > 0 {
        chunk.resize(left.min(CHUNK) as usize, 0);
        let received;
        (received, chunk) = endpoint.start_stream_recv_all(chunk).await.into_result()?;
        left -= received as u64;
        file.write_all(&chunk).await?;
    }
    file.sync_all().await?;
    println!("received {size} bytes");
    endpoint.start_stream_send(vec![1]).await.into_result()?;
    Ok(endpoint.start_close().await?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let worker = ucp::Context::new()?.shared_worker()?;
    tokio::spawn(worker.drive());
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [role, address, path] if role == "send" => send(&worker, address, path).await,
        [role, address, path] if role == "receive" => receive(&worker, address, path).await,
        _ => Err("usage: file_copy send|receive HOST:PORT FILE".into()),
    }
}
