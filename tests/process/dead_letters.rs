//! Poison messages, which go to a dead-letter queue or a file and never just vanish.

use tickspool_tests::{Broker, Domain, Draft, QUEUE, Setup, drain, wait_until};
use tickspool_wire::{AckStatus, Value};

use crate::assert_mentions;

const LETTERS: &str = "bmq://dead/letters";

/// `QUEUE` and `LETTERS` are the first two queues, so they lie on different shards.
fn with_dead_letters(source: Domain, attempts_max: u8, target: Domain) -> Broker {
    let source = source.set("maxDeliveryAttempts", attempts_max).set("deadLetterQueue", LETTERS);
    Setup::with(source).domain("dead", target).start()
}

// RED-6, RED-7, F11
#[test]
fn after_its_last_crash_a_message_goes_to_the_dead_letter_queue_with_its_origin_and_reason() {
    let broker = with_dead_letters(Domain::priority().queue_messages(1), 3, Domain::priority());
    let mut producer = broker.producer(QUEUE);
    let guid = producer.post(Draft::with("poison", "own", 7));
    for _ in 0..3 {
        let mut victim = broker.consumer(QUEUE);
        victim.expect(["poison"]);
        victim.crash();
    }
    assert_mentions(&broker.wait_for_log("POISON_PILL"), &[QUEUE, LETTERS]);

    let letter = broker.consumer(LETTERS).expect(["poison"]).remove(0);
    assert_eq!((letter.guid, letter.property("own")), (guid, Value::Int64(7)));
    assert_eq!(letter.property("tickspool.origin").as_str(), Some(QUEUE));
    assert_eq!(letter.property("tickspool.reason").as_str(), Some("consumer-lost"));
    assert_eq!(letter.property("tickspool.attempts").as_i64(), Some(3));
    wait_until("its quota to be freed", || producer.offer("next") == AckStatus::Success);
    broker.consumer(QUEUE).expect(["next"]);
}

// RED-6
#[test]
fn with_one_attempt_all_that_was_held_goes_together_for_that_app_only() {
    let broker = with_dead_letters(Domain::fanout(&["a", "b"]), 1, Domain::priority());
    broker.producer(QUEUE).post_all(0..3);
    let mut letters = broker.consumer(LETTERS);
    // The second app gives up on the same GUIDs, which must not pass for duplicates.
    for app in ["a", "b"] {
        let uri = format!("{QUEUE}?id={app}");
        let mut victim = broker.consumer(&uri);
        victim.expect(0..3);
        victim.crash();
        assert!(letters.expect(0..3).iter().all(|it| it.property("tickspool.origin.app").as_str() == Some(app)));
        broker.consumer(&uri).expect_nothing();
    }
}

// RED-2, RED-6
#[test]
fn a_confirm_timeout_is_given_as_the_reason() {
    let broker = with_dead_letters(Domain::priority().set("confirmTimeoutMs", 50), 1, Domain::priority());
    broker.producer(QUEUE).post("slow");
    let _holder = broker.consumer(QUEUE);
    let letter = broker.consumer(LETTERS).receive();
    assert_eq!(letter.property("tickspool.reason").as_str(), Some("confirm-timeout"));
}

// RED-7
#[test]
fn without_a_dead_letter_queue_each_poison_message_is_written_to_a_file() {
    let broker = Broker::with(Domain::priority().set("maxDeliveryAttempts", 1));
    let payloads = ["the first poison", "the second poison"];
    broker.producer(QUEUE).post_all(payloads);
    let mut victim = broker.consumer(QUEUE);
    victim.expect(payloads);
    victim.crash();
    wait_until("both files", || {
        let files = std::fs::read_dir(broker.path("data/dead-letters")).into_iter().flatten().flatten();
        let contents: Vec<_> = files.filter_map(|file| std::fs::read(file.path()).ok()).flatten().collect();
        let text = String::from_utf8_lossy(&contents);
        payloads.iter().chain([&QUEUE]).all(|part| text.contains(part))
    });
    broker.consumer(QUEUE).expect_nothing();
}

// RED-7
#[test]
fn a_letter_waits_through_a_kill_for_room_in_the_dead_letter_queue() {
    let mut broker = with_dead_letters(Domain::priority(), 1, Domain::priority().queue_messages(1));
    broker.producer(QUEUE).post("poison");
    broker.producer(LETTERS).post("fills it");
    let mut consumer = broker.native_consumer(QUEUE);
    let held = consumer.receive();
    consumer.reject(&held);
    broker.wait_for_log("DEAD_LETTER_REFUSED");

    broker.crash_and_restart();
    let mut letters = broker.consumer(LETTERS);
    letters.consume(["fills it"]);
    assert_eq!(letters.expect(["poison"])[0].property("tickspool.reason").as_str(), Some("rejected"));
}

// RED-7
#[test]
fn kills_while_letters_cross_shards_neither_lose_nor_double_one() {
    const ROUNDS: u32 = 4;
    const BATCH: u32 = 40;
    let mut broker = with_dead_letters(Domain::priority(), 1, Domain::priority());
    for round in 0..=ROUNDS {
        let last = (round + 1) * BATCH - 1;
        broker.producer(QUEUE).post_all(round * BATCH..=last);
        let (mut watcher, mut consumer) = (broker.consumer(LETTERS), broker.native_consumer(QUEUE));
        // This includes the messages whose rejects the last kill undid.
        loop {
            let delivery = consumer.receive();
            consumer.reject(&delivery);
            if delivery.text() == last.to_string() {
                break;
            }
        }
        let awaited = if round < ROUNDS { round * (BATCH + 3) } else { last };
        while watcher.receive().text() != awaited.to_string() {}
        broker.crash_and_restart();
    }

    // Letters leave in order, so any repeat of an earlier one would come before this one.
    broker.producer(QUEUE).post((ROUNDS + 1) * BATCH);
    let mut consumer = broker.native_consumer(QUEUE);
    let marker = consumer.expect([(ROUNDS + 1) * BATCH]);
    consumer.reject(&marker[0]);
    broker.consumer(LETTERS).expect(0..=(ROUNDS + 1) * BATCH);
    consumer.close();
    assert!(drain(&broker, QUEUE).is_empty());
}
