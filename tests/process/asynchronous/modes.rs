//! What the async delivery modes add to the blocking ones, whose state machines they share.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tickspool_client::modes::{
    AsyncAtLeastOnce, AsyncExactlyOnce, AsyncLog, BlockingLog, ExactlyOnce, LogError, LogFault, OutputFile,
};
use tickspool_client::{Error, Message};
use tickspool_tests::{Broker, Domain, PATIENCE, QUEUE};

use super::{number_of, numbers_left, play, post_numbers};

/// A database whose driver is async.
#[derive(Clone, Default)]
pub(super) struct Table(pub(super) Arc<Mutex<Stored>>);

#[derive(Default)]
pub(super) struct Stored {
    pub(super) rows: Vec<u32>,
    record: Option<Vec<u8>>,
    loses_next_answer: bool,
}

impl AsyncLog for Table {
    type Transaction = Vec<u32>;

    fn name(&self) -> String {
        "the table".into()
    }

    async fn load(&mut self) -> Result<Option<Vec<u8>>, LogError> {
        tokio::task::yield_now().await;
        Ok(self.0.lock().unwrap().record.clone())
    }

    async fn begin(&mut self) -> Result<Vec<u32>, LogError> {
        tokio::task::yield_now().await;
        Ok(Vec::new())
    }

    async fn commit(&mut self, rows: Vec<u32>, record: Vec<u8>) -> Result<(), LogError> {
        tokio::task::yield_now().await;
        let is_lost = {
            let mut stored = self.0.lock().unwrap();
            stored.rows.extend(rows);
            stored.record = Some(record);
            std::mem::take(&mut stored.loses_next_answer)
        };
        tokio::task::yield_now().await;
        if is_lost { Err("the answer was lost".into()) } else { Ok(()) }
    }
}

#[test]
fn a_commit_in_doubt_stops_the_consumer_and_the_next_goes_on_from_the_log() {
    let mut broker = Broker::with(Domain::priority());
    post_numbers(&broker, 0..10);
    let (config, table) = (broker.config(), Table::default());
    play(async move {
        table.0.lock().unwrap().loses_next_answer = true;
        let mut consumer = AsyncExactlyOnce::open(config.clone(), QUEUE, table.clone()).await.unwrap();
        let mut batch = consumer.receive(3).await.unwrap();
        batch.transaction.extend(batch.messages.iter().map(number_of));
        assert!(batch.acknowledge().await.unwrap_err().to_string().contains("the table: the answer was lost"));
        assert!(matches!(consumer.receive(3).await, Err(Error::Log { fault: LogFault::Interrupted, .. })));
        drop(consumer);

        broker.crash_and_restart();
        let mut consumer = AsyncExactlyOnce::open(config, QUEUE, table.clone()).await.unwrap();
        while consumer.total() < 10 {
            let mut batch = consumer.receive(3).await.unwrap();
            batch.transaction.extend(batch.messages.iter().map(number_of));
            batch.acknowledge().await.unwrap();
        }
        consumer.settle().await.unwrap();
        consumer.close().await.unwrap();
        assert_eq!((&table.0.lock().unwrap().rows, numbers_left(&broker)), (&Vec::from_iter(0..10), vec![]));
    });
}

#[test]
fn a_blocking_consumer_goes_on_from_an_async_ones_file() {
    let broker = Broker::with(Domain::priority());
    post_numbers(&broker, 0..2);
    let (config, log) = (broker.config(), BlockingLog::new(OutputFile::open(broker.path("numbers")).unwrap()));
    play(async move {
        let mut consumer = AsyncExactlyOnce::open(config, QUEUE, log).await.unwrap();
        let mut batch = consumer.receive(1).await.unwrap();
        let message = batch.messages[0].clone();
        batch.transaction.add(move |file| {
            file.append(message.payload());
            Ok(())
        });
        batch.acknowledge().await.unwrap();
        consumer.close().await.unwrap();
    });
    let mut consumer =
        ExactlyOnce::open(broker.config(), QUEUE, OutputFile::open(broker.path("numbers")).unwrap()).unwrap();
    let mut batch = consumer.receive(10, PATIENCE).unwrap().unwrap();
    batch.messages.iter().for_each(|message| batch.transaction.append(message.payload()));
    batch.acknowledge().unwrap();
    assert_eq!(std::fs::read_to_string(broker.path("numbers")).unwrap(), "01");
}

#[test]
fn a_handler_that_fails_gives_its_message_back_and_held_confirms_leave_at_the_close() {
    let broker = Broker::with(Domain::priority().set("redeliveryDelayMs", 0));
    post_numbers(&broker, 0..1);
    let config = broker.config();
    play(async move {
        let mut consumer = AsyncAtLeastOnce::with_duplicates_allowed(config, QUEUE, 100, Duration::MAX).await.unwrap();
        assert_eq!(consumer.handle(async |_| Err(Error::Busy)).await, Err(Error::Busy));
        let check = async |message: &Message| {
            assert_eq!(message.failed_attempts(), Some(1));
            Ok::<_, Error>(())
        };
        consumer.handle(check).await.unwrap();
        consumer.close().await.unwrap();
    });
    assert_eq!(numbers_left(&broker), [0; 0]);
}
