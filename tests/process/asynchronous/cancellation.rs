//! Cancels each future at each of its awaits, and checks what its documentation promises.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures_lite::StreamExt;
use tickspool_client::modes::{
    AsyncAtLeastOnce, AsyncAtMostOnce, AsyncCheckpointed, AsyncExactlyOnce, BlockingLog, FileLog, Job, MicroBatch,
};
use tickspool_client::{
    AsyncClient, Error, Event, Message, Post, Producer, QueueOptions, Reader, ReceivedUpdate, Subscription,
};
use tickspool_tests::{Broker, Domain, QUEUE};

use super::modes::Table;
use super::{number_of, numbers_left, play, post_numbers};

const MESSAGES: u32 = 300;

/// Lets the first future wait once and drops it, lets the next wait twice, and so on. When one finishes, it starts over.
#[derive(Default)]
struct Canceller {
    waits_allowed: usize,
    cancelled: usize,
}

impl Canceller {
    async fn run<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        let (mut future, mut waits) = (pin!(future), 0..self.waits_allowed);
        let outcome = poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Pending if waits.next().is_some() => Poll::Pending,
            Poll::Pending => Poll::Ready(None),
            Poll::Ready(value) => Poll::Ready(Some(value)),
        });
        let outcome = outcome.await;
        self.waits_allowed = if outcome.is_some() { 0 } else { self.waits_allowed + 1 };
        self.cancelled += usize::from(outcome.is_none());
        outcome
    }
}

impl Drop for Canceller {
    fn drop(&mut self) {
        assert!(self.cancelled > 0 || std::thread::panicking(), "no call ever waited, so none was cancelled");
    }
}

/// Makes the call again and again, cancelling it at one await after another, until it finishes.
macro_rules! persist {
    ($canceller:expr, $call:expr) => {
        loop {
            if let Some(outcome) = $canceller.run($call).await {
                break outcome.unwrap();
            }
        }
    };
}

/// A small window makes a reader wait often.
fn few_at_a_time() -> Subscription {
    Subscription::all().max_unconfirmed_messages(4)
}

fn source() -> tickspool_client::modes::Source {
    tickspool_client::modes::Source::new(QUEUE).subscribe(few_at_a_time())
}

fn filled_broker() -> Broker {
    let broker = Broker::with(Domain::priority());
    post_numbers(&broker, 0..MESSAGES);
    broker
}

#[test]
fn a_producers_calls_post_each_message_once() {
    let broker = Broker::with(Domain::priority());
    let config = broker.config().posts_max(2);
    play(async move {
        let mut canceller = Canceller::default();
        let producer = persist!(canceller, Producer::connect(config.clone()));
        let queue = persist!(canceller, producer.open(QUEUE));
        // The large ones fill the room, so that `post` waits for it.
        for number in 0..MESSAGES {
            let text = "0".repeat(if number < 12 { 1 << 20 } else { 0 }) + &number.to_string();
            if number < 12 || number % 3 == 0 {
                let mut ack = persist!(canceller, producer.post(queue, &text));
                if number > 12 {
                    persist!(canceller, &mut ack);
                }
            } else if number % 3 == 1 {
                persist!(canceller, producer.send(queue, Post::new(&text).key(&text)));
            } else {
                persist!(canceller, producer.post(queue, &text));
                persist!(canceller, producer.wait_for_acks());
            }
        }
        canceller.run(producer.close_queue(queue)).await;
        persist!(canceller, producer.close());
    });
    assert_eq!(numbers_left(&broker), Vec::from_iter(0..MESSAGES));
}

#[test]
fn a_readers_calls_lose_no_message() {
    let broker = filled_broker();
    let config = broker.config();
    play(async move {
        let (mut canceller, mut numbers) = (Canceller::default(), Vec::new());
        let paused = QueueOptions::reader().subscribe(Subscription::all().max_unconfirmed_messages(0));
        let mut reader = persist!(canceller, Reader::connect(config.clone(), "bmq://test/other", paused.clone()));
        assert!(canceller.run(reader.open(QUEUE, QueueOptions::reader().subscribe(few_at_a_time()))).await.is_none());
        for turn in 0..MESSAGES {
            let message = match turn % 2 {
                0 => persist!(canceller, reader.try_next()).unwrap(),
                _ => match persist!(canceller, reader.next_update()).unwrap() {
                    ReceivedUpdate::Message(message) => message,
                    ReceivedUpdate::Event(_, event) => panic!("{event:?}"),
                },
            };
            numbers.push(number_of(&message));
            let queue = message.queue();
            message.confirm();
            if turn == MESSAGES - 1 {
                canceller.run(reader.configure(queue, [])).await;
            }
        }
        persist!(canceller, reader.close());
        assert_eq!(numbers, Vec::from_iter(0..MESSAGES));
    });
    assert_eq!(numbers_left(&broker), [0; 0]);
}

#[test]
fn the_whole_clients_calls_lose_nothing() {
    let broker = Broker::with(Domain::priority());
    let config = broker.config().posts_max(2);
    play(async move {
        let mut canceller = Canceller::default();
        let mut client = persist!(canceller, AsyncClient::connect(config.clone()));
        assert!(canceller.run(client.open(QUEUE, QueueOptions::read_write())).await.is_none());
        persist!(canceller, client.wait());
        let Some(Event::Completed { queue, result: Ok(()) }) = client.next_event() else { panic!("it did not open") };
        for number in 0..100 {
            let text = number.to_string();
            if number % 2 == 0 {
                persist!(canceller, client.post(queue, &text));
                persist!(canceller, client.flush());
            } else {
                while canceller.run(client.send(queue, Post::new(&text).key(&text))).await.is_none() {
                    client.wait_for_acks().await.unwrap();
                }
            }
            persist!(canceller, client.wait_for_acks());
            let message = persist!(canceller, client.receive());
            assert_eq!(number_of(&message), number);
            client.confirm(&message).unwrap();
        }
        client.close().await.unwrap();
    });
}

#[test]
fn at_most_once_hands_over_all_that_it_has_confirmed() {
    let broker = filled_broker();
    let config = broker.config();
    let taken = play(async move {
        let (mut canceller, mut numbers) = (Canceller::default(), Vec::new());
        let mut consumer = persist!(canceller, AsyncAtMostOnce::open(config.clone(), source()));
        for _ in 0..30 {
            numbers.push(number_of(&persist!(canceller, consumer.receive())));
            numbers.extend(persist!(canceller, consumer.receive_batch(3)).iter().map(number_of));
            numbers.extend(canceller.run(consumer.receive()).await.map(|message| number_of(&message.unwrap())));
            persist!(canceller, consumer.wait_for_claims());
        }
        numbers.extend(canceller.run(consumer.receive()).await.map(|message| number_of(&message.unwrap())));
        numbers.extend(consumer.close().await.unwrap().iter().map(number_of));
        numbers
    });
    let mut all = [taken, numbers_left(&broker)].concat();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..MESSAGES));
}

#[test]
fn at_least_once_gives_an_interrupted_handler_its_message_again() {
    let broker = filled_broker();
    let config = broker.config();
    play(async move {
        let (mut canceller, mut begun, mut finished) = (Canceller::default(), 0, Vec::new());
        let mut consumer = persist!(canceller, AsyncAtLeastOnce::open(config.clone(), source()));
        for _ in 0..MESSAGES {
            persist!(
                canceller,
                consumer.handle(async |message: &Message| {
                    begun += 1;
                    tokio::task::yield_now().await;
                    finished.push(number_of(message));
                    Ok::<_, Error>(())
                })
            );
        }
        consumer.close().await.unwrap();
        finished.sort_unstable();
        assert!(begun > MESSAGES && finished == Vec::from_iter(0..MESSAGES), "{begun} {finished:?}");
    });
    assert_eq!(numbers_left(&broker), [0; 0]);
}

#[test]
fn exactly_once_finishes_a_commit_that_was_cancelled() {
    let broker = filled_broker();
    let (config, table) = (broker.config(), Table::default());
    let stored = table.clone();
    play(async move {
        let [mut canceller, mut commits, mut closes] = <[Canceller; 3]>::default();
        let mut consumer = persist!(canceller, AsyncExactlyOnce::open(config.clone(), source(), table.clone()));
        for turn in 1.. {
            if table.0.lock().unwrap().rows.len() + 3 >= MESSAGES as usize - 3 {
                break;
            }
            let Some(batch) = canceller.run(consumer.receive(3)).await else { continue };
            let mut batch = batch.unwrap();
            batch.transaction.extend(batch.messages.iter().map(number_of));
            commits.run(batch.acknowledge()).await.transpose().unwrap();
            if turn % 7 == 0 {
                persist!(canceller, consumer.settle());
            } else if turn % 11 == 0 {
                closes.run(consumer.close()).await.transpose().unwrap();
                consumer = AsyncExactlyOnce::open(config.clone(), source(), table.clone()).await.unwrap();
            }
        }
        persist!(canceller, consumer.settle());
        consumer.close().await.unwrap();
    });
    assert_eq!([stored.0.lock().unwrap().rows.clone(), numbers_left(&broker)].concat(), Vec::from_iter(0..MESSAGES));
}

#[test]
fn a_checkpointed_state_has_each_message_once() {
    fn list(state: &mut Vec<u32>, batch: MicroBatch<'_>) -> Result<(), Error> {
        state.extend(batch.messages.iter().map(number_of));
        Ok(())
    }
    let broker = Broker::with(Domain::priority());
    post_numbers(&broker, 0..40);
    let (config, path) = (broker.config(), broker.path("checkpoint"));
    play(async move {
        let (job, mut canceller) = (Job::new("list/1").batch_messages_max(1), Canceller::default());
        for goal in [20, 40] {
            // The file stays locked while a thread of a cancelled open still reads it, and opening it waits for that.
            let log = || tokio::task::block_in_place(|| BlockingLog::new(FileLog::open(&path).unwrap()));
            let mut stream: AsyncCheckpointed<Vec<u32>> =
                persist!(canceller, AsyncCheckpointed::open(config.clone(), source(), job.clone(), log()));
            while stream.state().len() < goal {
                persist!(canceller, stream.process(list));
            }
            persist!(canceller, stream.checkpoint());
            assert_eq!(*stream.state(), Vec::from_iter(0..goal as u32));
            stream.close().await.unwrap();
        }
    });
    assert_eq!(numbers_left(&broker), [0; 0]);
}
