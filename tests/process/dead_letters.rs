//! Poison messages, which go to a dead-letter queue and never just vanish.

use tickspool_tests::{Broker, Dialect, Domain, Draft, QUEUE, Role, Setup, Want, drain, wait_until};
use tickspool_wire::{AckStatus, Value};

use crate::assert_mentions;

const LETTERS: &str = "bmq://dead/letters";

/// `QUEUE` and `LETTERS` are the first two queues, so they lie on different shards.
fn with_dead_letters(source: Domain, attempts_max: u8, target: Domain) -> Broker {
    let source = source.set("maxDeliveryAttempts", attempts_max).set("deadLetterQueue", LETTERS);
    Setup::with(source).domain("dead", target).start()
}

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
    assert_eq!(letter.property("own"), Value::Int64(7));
    assert_ne!(letter.guid, guid);
    assert_eq!(letter.property("tickspool.origin.guid").as_str(), Some(&*guid.to_string()));
    assert_eq!(letter.property("tickspool.origin").as_str(), Some(QUEUE));
    assert_eq!(letter.property("tickspool.reason").as_str(), Some("consumer-lost"));
    assert_eq!(letter.property("tickspool.attempts").as_i64(), Some(3));
    wait_until("its quota to be freed", || producer.offer("next") == AckStatus::Success);
    broker.consumer(QUEUE).expect(["next"]);
}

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

#[test]
fn a_confirm_timeout_is_given_as_the_reason() {
    let broker = with_dead_letters(Domain::priority().set("confirmTimeoutMs", 50), 1, Domain::priority());
    broker.producer(QUEUE).post("slow");
    let _holder = broker.consumer(QUEUE);
    let letter = broker.consumer(LETTERS).receive();
    assert_eq!(letter.property("tickspool.reason").as_str(), Some("confirm-timeout"));
}

#[test]
fn without_a_dead_letter_queue_they_are_messages_of_the_domains_own_that_outlast_a_restart_and_its_ttl() {
    let domain = Domain::priority().in_memory().set("maxDeliveryAttempts", 1).queue_messages(2);
    let mut broker = Setup::with(domain.clone()).domain("test.~eu", domain.clone()).start();
    let homes = [(QUEUE, "bmq://test.dead-letters/q"), ("bmq://test.~eu/q", "bmq://test.dead-letters.~eu/q")];
    for (queue, home) in homes {
        broker.producer(queue).post_all(["first", "second"]);
        let mut victim = broker.consumer(queue);
        victim.expect(["first", "second"]);
        victim.crash();
        let mut letters = broker.consumer(home);
        letters.expect(["first", "second"]);
        letters.crash();
        // The letters' quota is full, and the queue's own is free again.
        assert_eq!(broker.producer(home).offer("third"), AckStatus::LimitMessages);
        wait_until("its quota to be freed", || broker.producer(queue).offer("third") == AckStatus::Success);
    }
    broker.reconfigure(domain.set("messageTtl", 1));
    broker.crash_and_restart();
    broker.producer(QUEUE).post("expires");
    broker.wait_for_log("MESSAGES_EXPIRED");
    homes.into_iter().for_each(|(_, home)| broker.consumer(home).consume(["first", "second"]));
    assert!(!broker.path("data/dead-letters").exists());
    assert_mentions(&broker.refusal("bmq://absent.dead-letters/q", Role::Reader).message, &["no domain absent"]);
}

#[test]
fn two_letters_of_one_message_are_confirmed_apart_by_their_guids() {
    let broker = with_dead_letters(Domain::fanout(&["a", "b"]), 1, Domain::priority());
    broker.producer(QUEUE).post("poison");
    let mut letters = broker.consumer(LETTERS);
    let held = ["a", "b"].map(|app| {
        let mut victim = broker.consumer(&format!("{QUEUE}?id={app}"));
        victim.expect(["poison"]);
        victim.crash();
        letters.receive()
    });
    letters.confirm(&held[1..]);
    letters.close();
    let left = broker.consumer(LETTERS).expect(["poison"]);
    assert_eq!(left[0].property("tickspool.origin.app").as_str(), Some("a"));
}

#[test]
fn dead_letters_stay_within_the_journals_budget_and_none_is_lost_when_it_fills() {
    let domain = Domain::priority().set("maxDeliveryAttempts", 1);
    let broker = Setup::with(domain).small_journal("32MiB").start();
    let (mut producer, mut consumer) = (broker.producer(QUEUE), broker.native_consumer(QUEUE));
    let poison = |number: u32| format!("{number:04} ").repeat(100_000);
    let mut count = 0;
    while count < 160 && producer.offer(poison(count)) == AckStatus::Success {
        let delivery = consumer.receive();
        consumer.reject(&delivery);
        count += 1;
    }
    assert!((10..64).contains(&count), "{count} messages of 500 kB were taken");
    let mut letters = broker.subscriber("bmq://test.dead-letters/q", &[Want::all().window(1)]);
    for number in 0..count {
        let letter = letters.receive();
        assert!(letter.text() == poison(number));
        letters.confirm(&[letter]);
    }
}

#[test]
fn a_letter_that_would_not_fit_with_its_labels_goes_without_them() {
    let broker = Broker::with(Domain::priority().set("maxDeliveryAttempts", 1).queue_bytes(10));
    broker.producer(QUEUE).post("ten bytes.");
    let mut consumer = broker.native_consumer(QUEUE);
    let held = consumer.receive();
    consumer.reject(&held);
    broker.consumer("bmq://test.dead-letters/q").expect(["ten bytes."]);
}

#[test]
fn dead_letters_have_the_rights_of_their_own_domain_and_no_others() {
    let setup = Setup::with(Domain::priority()).domain("secret", Domain::priority());
    let path = setup.path("config.toml");
    std::fs::write(&path, "[access.anonymous]\nread = ['test', 'secret.*']").unwrap();
    let broker = setup.flag("--config", path.display()).start();
    broker.session(Dialect::Cpp).open("bmq://test.dead-letters/q", Role::Reader);
    assert_mentions(&broker.refusal("bmq://test.dead-letters/q", Role::Writer).message, &["no write right"]);
    assert_mentions(&broker.refusal("bmq://secret.dead-letters/q", Role::Reader).message, &["no read right"]);
}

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
