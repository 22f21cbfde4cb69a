//! How queues are named, made, closed and collected.

use tickspool_tests::{Broker, Dialect, Domain, Handle, QUEUE, Role, Setup, Want, run, tickspool, wait_for};
use tickspool_wire::AckStatus;

use crate::assert_mentions;

#[test]
fn case_and_tier_tell_queues_apart() {
    let broker = Setup::with(Domain::priority()).domain("test.~dev-1", Domain::priority()).start();
    let longest = format!("bmq://test/{}", "aZ0-._xy".repeat(8));
    let uris = [QUEUE, "bmq://test/Q", "bmq://test.~dev-1/q", "bmq://test/..", &longest];
    for uri in uris {
        broker.producer(uri).post(uri);
    }
    for uri in uris {
        broker.consumer(uri).consume([uri]);
    }
    broker.refusal("bmq://Test/q", Role::Writer);
    broker.refusal("bmq://test.~prod/q", Role::Writer);
}

#[test]
fn any_first_open_makes_the_queue_and_messages_wait_for_a_consumer() {
    let broker = Broker::with(Domain::priority());
    let mut early = broker.consumer("bmq://test/read-first");
    broker.producer("bmq://test/read-first").post("hello");
    early.expect(["hello"]);

    let mut producer = broker.producer("bmq://test/written-first");
    producer.post("waited");
    producer.close().disconnect();
    broker.consumer("bmq://test/written-first").expect(["waited"]);
}

#[test]
fn a_close_is_answered_after_the_acks_of_the_puts_before_it() {
    let broker = Broker::with(Domain::priority());
    let mut session = broker.session(Dialect::Cpp);
    // The connection stays on the first queue's shard, so the second is a remote one.
    for uri in ["bmq://test/local", "bmq://test/remote"] {
        let handle = session.open(uri, Role::Writer);
        for number in 0..2000 {
            session.post(&handle, number);
        }
        session.close(&handle, true);
        assert_eq!(Vec::from_iter(session.take_acks().iter().map(|ack| ack.status)), [AckStatus::Success; 2000]);
    }
    session.disconnect();
}

#[test]
fn closing_one_role_leaves_the_other_and_a_closed_queue_opens_again() {
    let broker = Broker::with(Domain::priority());
    let mut session = broker.session(Dialect::Cpp);
    let (writer, reader) = (session.open(QUEUE, Role::Writer), session.open(QUEUE, Role::Reader));
    session.configure(&reader, &[Want::all()]);
    session.close(&reader, false);
    session.post(&writer, "hello");
    assert_eq!(session.ack().status, AckStatus::Success);
    session.close(&writer, true);
    session.into_consumer(QUEUE, &[Want::all()]).expect(["hello"]);
}

#[test]
fn only_an_empty_unattached_queue_is_collected_which_frees_its_slot() {
    let domain = Domain::priority().set("maxQueues", 3).set("deduplicationTimeMs", 1);
    let mut broker = Setup::with(domain).flag("--queue-keepalive", "200ms").start();
    let mut attached = broker.producer("bmq://test/attached");
    let mut holding = broker.producer("bmq://test/holding");
    holding.post("kept");
    holding.close();
    let mut consumer = broker.native_consumer(QUEUE);
    broker.producer(QUEUE).post("old");
    let old = consumer.expect(["old"]);
    consumer.confirm(&old);
    broker.refusal("bmq://test/fourth", Role::Writer);
    consumer.close();

    assert_mentions(&broker.wait_for_log("QUEUE_COLLECTED"), &[QUEUE]);
    let mut session = broker.session(Dialect::Cpp);
    let fourth = wait_for("a free slot", || session.try_open("bmq://test/fourth", Role::Writer).ok());
    broker.refusal(QUEUE, Role::Writer);
    session.close(&fourth, true);
    let fresh = wait_for("a free slot", || session.try_open(QUEUE, Role::Writer).ok());
    session.post(&fresh, "new");
    assert_eq!(session.ack().status, AckStatus::Success);
    attached.post("still open");

    broker.crash_and_restart();
    let (old, new) = (old[0].stamp.unwrap(), broker.native_consumer(QUEUE).expect(["new"])[0].stamp.unwrap());
    assert_eq!(new.sequence, old.sequence);
    assert_ne!(new.epoch, old.epoch);
    broker.consumer("bmq://test/holding").expect(["kept"]);
}

#[test]
fn a_queue_whose_reader_keeps_its_place_by_sequence_is_never_collected() {
    let brief = || Domain::priority().set("deduplicationTimeMs", 0);
    let setup = Setup::with(brief()).domain("exposed", brief().set("exposeSequence", true));
    let mut broker = setup.flag("--queue-keepalive", "0s").flag("--partitions", 1).cores(1).start();
    let mut session = broker.session(Dialect::Native);
    let reader = session.handle(QUEUE, Role::Reader);
    let id = session.start_open(&Handle { flags: reader.flags | Handle::KEEP, ..reader });
    session.outcome(id).unwrap();
    session.disconnect();
    let mut epochs = Vec::new();
    for end in [Broker::kill, Broker::stop, Broker::kill] {
        for uri in [QUEUE, "bmq://exposed/q"] {
            broker.producer(uri).post("tick");
            let mut consumer = broker.native_consumer(uri);
            let deliveries = consumer.expect(["tick"]);
            consumer.confirm(&deliveries);
            epochs.push(deliveries[0].stamp.unwrap().epoch);
        }
        end(&mut broker);
        broker.start();
        broker.producer("bmq://test/witness").close();
        broker.wait_for_log("QUEUE_COLLECTED");
    }
    assert_eq!(epochs, epochs[..2].repeat(3));
}

#[test]
fn a_consumer_that_has_never_confirmed_is_described_as_such() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(0..3);
    let mut consumer = broker.subscriber(QUEUE, &[Want::all().window(1)]);
    let held = consumer.expect([0]);
    let describe = || {
        let output =
            run(tickspool().args(["queue", "describe", QUEUE, "--broker", &broker.address().to_string()]), b"");
        String::from_utf8(output.stdout).unwrap()
    };
    assert_mentions(&describe(), &["has confirmed none"]);
    consumer.confirm(&held);
    consumer.expect([1]);
    assert_mentions(&describe(), &["last confirmed one"]);
}
