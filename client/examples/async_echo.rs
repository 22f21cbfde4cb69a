//! Two Tokio clients: one asks on a queue, and the other replies on a second.
//!
//! `cargo run -p tickspool-client --features tokio --example async_echo -- 127.0.0.1:30114`

use tickspool_client::{AsyncClient, Config, Error, QueueOptions};

const REQUESTS: &str = "bmq://local.priority/echo-requests";
const REPLIES: &str = "bmq://local.priority/echo-replies";

async fn answer_one(config: Config) -> Result<(), Error> {
    let mut client = AsyncClient::connect(config).await?;
    client.open(REQUESTS, QueueOptions::reader()).await?;
    let replies = client.open(REPLIES, QueueOptions::writer()).await?;

    let request = client.receive().await?;
    // The reply is stored before the request is confirmed, so a crash in between loses nothing.
    client.send(replies, request.payload()).await?;
    client.confirm(&request)?;
    client.close().await
}

async fn ask(config: Config) -> Result<(), Error> {
    let mut client = AsyncClient::connect(config).await?;
    let requests = client.open(REQUESTS, QueueOptions::writer()).await?;
    client.open(REPLIES, QueueOptions::reader()).await?;

    client.send(requests, "ping").await?;
    let reply = client.receive().await?;
    println!("received {}", String::from_utf8_lossy(reply.payload()));
    client.confirm(&reply)?;
    client.close().await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let config = std::env::args().nth(1).map_or_else(Config::from_env, Config::new);
    tokio::try_join!(answer_one(config.clone()), ask(config)).map(drop)
}
