//! The client's drivers on their own, without the generator's checks and clocks.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_lite::StreamExt;
use tickspool_bench::{Durability, LocalBroker};
use tickspool_client::{
    Client, Config, Error, PendingAck, PollClient, Producer, QueueOptions, Reader, Start, Subscription, Until,
};

use crate::brokers::{Journal, at_least, median_of};
use crate::rig::Rig;

const PAYLOAD: [u8; 128] = [7; 128];
/// The posts that may await their ACKs, among all tasks.
const IN_FLIGHT: usize = 8192;

fn reader_options() -> QueueOptions {
    QueueOptions::reader().subscribe(Subscription::all().max_unconfirmed_messages(4 * IN_FLIGHT as u64))
}

/// Each case posts, receives and confirms `messages` on one thread, with a connection for each direction.
pub(crate) fn tokio_beside_polling(rig: &Rig, rounds: u32, messages: usize) -> Result<()> {
    let (uri, messages) = (&format!("bmq://{}/q", LocalBroker::DOMAIN), messages.next_multiple_of(8));
    for durability in [Durability::Quorum, Durability::InMemory] {
        let rate = |tasks: Option<usize>| {
            let folder = rig.folder()?;
            let broker = rig.start_with(folder.path(), Journal::DEFAULT, |options| options.durability = durability)?;
            let config = broker.client_config();
            rig.generate(|| match tasks {
                None => polling_rate(config, uri, messages),
                Some(tasks) => {
                    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                    runtime.block_on(tokio_rate(config, uri, messages, tasks))
                }
            })
        };
        let mut results = Vec::new();
        for _ in 0..rounds {
            let rates @ [polling, one, eight] = [rate(None)?, rate(Some(1))?, rate(Some(8))?];
            println!(
                "{}: {polling:.0} a second with PollClient, {one:.0} from one task, {eight:.0} from eight",
                durability.name()
            );
            results.push(rates);
        }
        at_least("one task over PollClient", median_of(&results, |rates| rates[1] / rates[0]), 0.7);
        at_least("eight tasks over PollClient", median_of(&results, |rates| rates[2] / rates[0]), 0.7);
    }
    Ok(())
}

fn polling_rate(config: Config, uri: &str, messages: usize) -> Result<f64> {
    let (mut producer, mut consumer) = (PollClient::connect(config.clone())?, PollClient::connect(config)?);
    let queue = producer.open(uri, QueueOptions::writer())?;
    consumer.open(uri, reader_options())?;
    let (began, mut posted, mut received) = (Instant::now(), 0, 0);
    while received < messages || producer.unacked() > 0 {
        while posted < messages && producer.unacked() < IN_FLIGHT {
            producer.post(queue, &PAYLOAD)?;
            posted += 1;
        }
        producer.poll()?;
        std::iter::from_fn(|| producer.next_ack()).try_for_each(|ack| ack.result().map(drop))?;
        consumer.poll()?;
        while let Some(message) = consumer.next_message() {
            consumer.confirm(&message?)?;
            received += 1;
        }
    }
    let rate = messages as f64 / began.elapsed().as_secs_f64();
    Ok(producer.close().and(consumer.close()).map(|()| rate)?)
}

async fn tokio_rate(config: Config, uri: &str, messages: usize, tasks: usize) -> Result<f64> {
    let producer = Producer::connect(config.clone()).await?;
    let queue = producer.open(uri).await?;
    let mut reader = Reader::connect(config, uri, reader_options()).await?;
    let began = Instant::now();
    let posting = Vec::from_iter(vec![producer.clone(); tasks].into_iter().map(|producer| {
        tokio::spawn(async move {
            let mut acks = VecDeque::<PendingAck>::new();
            for _ in 0..messages / tasks {
                if acks.len() == IN_FLIGHT / tasks
                    && let Some(oldest) = acks.pop_front()
                {
                    oldest.await?;
                }
                acks.push_back(producer.post(queue, &PAYLOAD).await?);
            }
            producer.wait_for_acks().await
        })
    }));
    let receiving = tokio::spawn(async move {
        for _ in 0..messages {
            reader.try_next().await?.context("the stream has ended")?.confirm();
        }
        anyhow::Ok(reader)
    });
    for task in posting {
        task.await??;
    }
    let reader = receiving.await??;
    let rate = messages as f64 / began.elapsed().as_secs_f64();
    Ok(producer.close().await.and(reader.close().await).map(|()| rate)?)
}

/// Prints only the rate, for the benchmark of the Python package.
pub(crate) fn replay_rate(broker: &str, uri: &str) -> Result<()> {
    let (began, mut messages) = (Instant::now(), 0u64);
    let mut client = Client::connect(broker)?;
    client.open(uri, QueueOptions::reader().start(Start::Oldest).until(Until::Now))?;
    let end = loop {
        match client.receive() {
            Ok(_) => messages += 1,
            Err(error) => break error,
        }
    };
    ensure!(end == Error::Ended, end);
    println!("{:.0}", messages as f64 / began.elapsed().as_secs_f64());
    Ok(client.close()?)
}
