//! A producer that tasks share, and a reader that is a stream.

use std::time::Duration;

use futures_lite::StreamExt;
use serde_json::json;
use tickspool_client::{
    AckStatus, AsyncClient, Decimal, Error, Event, FeedEvent, Post, Producer, QueueOptions, Reader, ReceivedUpdate,
    Start, Subscription, Until, Value,
};
use tickspool_tests::{Broker, Domain, Proxy, QUEUE};

use super::{number_of, numbers_left, play, post_numbers};

#[test]
fn eight_tasks_post_in_their_own_order_while_another_receives_on_the_same_connection() {
    let broker = Broker::with(Domain::priority());
    // So little room makes every task wait for it.
    let config = broker.config().posts_max(64);
    play(async move {
        let mut client = AsyncClient::connect(config).await.unwrap();
        let opened = client.open(QUEUE, QueueOptions::read_write()).await.unwrap();
        let (producer, mut reader) = client.split();
        let tasks = Vec::from_iter((0..8).zip(vec![producer; 8]).map(|(task, producer)| {
            tokio::spawn(async move {
                assert_eq!(producer.open(QUEUE).await, Ok(opened));
                let mut acks = Vec::new();
                for number in 0..500 {
                    let (text, properties) = (format!("{number:5000}"), [("task", Value::Int32(task))]);
                    acks.push(producer.post(opened, Post::new(&text).properties(&properties)).await.unwrap());
                }
                for ack in acks {
                    assert!(ack.await.unwrap().is_success());
                }
            })
        }));
        let mut next = [0; 8];
        for _ in 0..4000 {
            let message = reader.try_next().await.unwrap().unwrap();
            let task = message.properties().get("task").unwrap().as_i64().unwrap() as usize;
            assert_eq!(str::from_utf8(message.payload()).unwrap().trim(), next[task].to_string());
            next[task] += 1;
            message.confirm();
        }
        for task in tasks {
            task.await.unwrap();
        }
        reader.close().await.unwrap();
        assert!(reader.next().await.is_none());
    });
    assert_eq!(numbers_left(&broker), [0; 0]);
}

#[test]
fn each_failure_reaches_its_future_or_else_the_next_wait_or_the_close() {
    let broker = Broker::with(Domain::priority().queue_messages(1));
    let config = broker.config();
    play(async move {
        let producer = Producer::connect(config).await.unwrap();
        let queue = producer.open(QUEUE).await.unwrap();
        let is_quota = |error| matches!(error, Error::PostFailed(ack) if ack.status == AckStatus::LimitMessages);
        let properties = [("px", Decimal::new(10125, 2).into())];
        let post = Post::new("1").key("trade-1").properties(&properties);
        assert!(!producer.post(queue, post).await.unwrap().await.unwrap().is_duplicate());
        assert!(producer.post(queue, post).await.unwrap().await.unwrap().is_duplicate());
        assert!(is_quota(producer.send(queue, "2").await.unwrap_err()));
        assert!(matches!(producer.send(queue, "").await, Err(Error::BadPost(_))));
        let twice = [("a", 1.into()), ("a", 2.into())];
        assert!(matches!(producer.post(queue, Post::new("3").properties(&twice)).await, Err(Error::BadPost(_))));
        producer.wait_for_acks().await.unwrap();

        for text in ["4", "5"] {
            drop(producer.post(queue, text).await.unwrap());
        }
        assert!(is_quota(producer.wait_for_acks().await.unwrap_err()));
        assert!(is_quota(producer.close().await.unwrap_err()));
        assert_eq!(producer.send(queue, "6").await, Err(Error::Stopped));
        assert_eq!(producer.open(QUEUE).await, Err(Error::Stopped));
    });
}

#[test]
fn posts_outlive_their_producer_and_a_message_outlives_its_reader() {
    let broker = Broker::with(Domain::priority());
    let config = broker.config();
    play(async move {
        let producer = Producer::connect(config.clone()).await.unwrap();
        let queue = producer.open(QUEUE).await.unwrap();
        let acks = [producer.post(queue, "0").await.unwrap(), producer.post(queue, "1").await.unwrap()];
        drop(producer);
        for ack in acks {
            ack.await.unwrap();
        }
        let first = Reader::connect(config.clone(), QUEUE, QueueOptions::reader()).await.unwrap().next().await;
        first.unwrap().unwrap().confirm();
        // The first reader's connection closes by itself, and gives back what it had fetched.
        let mut reader = Reader::connect(config, QUEUE, QueueOptions::reader()).await.unwrap();
        let second = reader.try_next().await.unwrap().unwrap();
        assert_eq!((number_of(&second), second.failed_attempts()), (1, Some(0)));
    });
}

#[test]
fn a_message_whose_task_panics_comes_again_and_one_that_is_held_counts_no_attempt() {
    let broker = Broker::with(Domain::priority().set("redeliveryDelayMs", 0));
    post_numbers(&broker, 0..1);
    let config = broker.config();
    play(async move {
        for attempts in [[0, 1], [1, 2]] {
            let mut reader = Reader::connect(config.clone(), QUEUE, QueueOptions::reader()).await.unwrap();
            let message = reader.try_next().await.unwrap().unwrap();
            assert_eq!(message.failed_attempts(), Some(attempts[0]));
            let handler = tokio::spawn(async move { assert_eq!(number_of(&message), 7, "a poison message") });
            assert!(handler.await.unwrap_err().is_panic());
            let (again, confirmer) = reader.try_next().await.unwrap().unwrap().split();
            assert_eq!(again.failed_attempts(), Some(attempts[1]));
            confirmer.hold();
            reader.close().await.unwrap();
        }
    });
}

#[test]
fn what_was_fetched_before_a_lost_connection_or_a_close_is_not_handed_out() {
    let broker = Broker::with(Domain::priority());
    post_numbers(&broker, 0..100);
    let proxy = Proxy::to(broker.address());
    play(async move {
        let mut reader = Reader::connect(proxy.address(), QUEUE, QueueOptions::reader()).await.unwrap();
        let mut events = reader.events();
        reader.try_next().await.unwrap().unwrap().split().1.hold();
        proxy.reset();
        while events.recv().await.unwrap() != Event::StateRestored {}
        let (first, confirmer) = reader.try_next().await.unwrap().unwrap().split();
        assert_eq!(number_of(&first), 0);
        confirmer.confirm();
        reader.close_queue(first.queue()).await.unwrap();
        assert!(reader.next().await.is_none());
    });
    assert_eq!(numbers_left(&broker), Vec::from_iter(1..100));
}

#[test]
fn a_connection_that_ends_for_good_says_why_to_every_handle() {
    let mut broker = Broker::with(Domain::priority());
    let config = broker.config().reconnect(false);
    play(async move {
        let mut client = AsyncClient::connect(config).await.unwrap();
        let queue = client.open(QUEUE, QueueOptions::read_write()).await.unwrap();
        let (producer, mut reader) = client.split();
        broker.freeze();
        let ack = producer.post(queue, "0").await.unwrap();
        broker.kill();
        assert!(ack.await.is_err());
        assert!(matches!(reader.next().await, Some(Err(Error::ConnectionLost(_)))));
        assert!(reader.next().await.is_none());
        assert!(matches!(producer.send(queue, "1").await, Err(Error::ConnectionLost(_))));
    });
}

#[test]
fn a_full_buffer_is_back_pressure_and_does_not_hold_up_a_close_without_a_broker() {
    let mut broker = Broker::with(Domain::priority());
    let config = broker.config().post_bytes_max(1).post_timeout(Duration::from_millis(50));
    play(async move {
        let producer = Producer::connect(config).await.unwrap();
        let (queue, payload, mut acks) = (producer.open(QUEUE).await.unwrap(), vec![b'0'; 1 << 20], Vec::new());
        broker.kill();
        let error = loop {
            match producer.post(queue, &payload).await {
                Ok(ack) => acks.push(ack),
                Err(error) => break error,
            }
        };
        assert_eq!((error, acks.len()), (Error::Full, 5));
        assert!(producer.close().await.is_err());
        assert!(acks.iter().all(|ack| matches!(ack.result(), Some(Err(_)))));
    });
}

#[test]
fn a_replay_ends_its_stream_and_the_extent_says_where() {
    let broker = Broker::with(Domain::priority().set("retention", json!({})));
    post_numbers(&broker, 0..3000);
    let config = broker.config();
    play(async move {
        let mut client = AsyncClient::connect(config.clone()).await.unwrap();
        let paused = QueueOptions::reader().subscribe(Subscription::all().max_unconfirmed_messages(0)).keep();
        for was_kept in [false, true] {
            let queue = client.open(QUEUE, paused.clone()).await.unwrap();
            let it = client.extent(queue).unwrap();
            assert_eq!((it.end, it.pending, it.newest_pending, it.was_kept), (3000, 3000, 3000, was_kept));
            client.close_queue(queue).await.unwrap();
        }
        let options = QueueOptions::reader().start(Start::Sequence(11)).until(Until::Now);
        let queue = client.open(QUEUE, options.clone()).await.unwrap();
        let extent = client.extent(queue).unwrap();
        assert_eq!((extent.after.unwrap().sequence, extent.end), (10, 3000));
        let numbers: Vec<_> = client.split().1.map(|message| number_of(&message.unwrap())).collect().await;
        assert_eq!(numbers, Vec::from_iter(10..3000));

        let (mut reader, mut last) = (Reader::connect(config, QUEUE, options).await.unwrap(), None);
        while let Some(update) = reader.next_update().await {
            last = Some(update.unwrap());
        }
        assert!(matches!(last, Some(ReceivedUpdate::Event(_, FeedEvent::End))));
    });
}
