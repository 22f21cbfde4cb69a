//! What survives `kill -9` and a clean stop, at each durability level.

use std::collections::HashSet;
use std::thread;

use tickspool_client::QueueOptions;
use tickspool_tests::{Broker, Domain, Ledger, Load, PATIENCE, QUEUE, Setup, drain};

const QUEUES: [&str; 2] = ["bmq://test/first", "bmq://test/second"];

/// Kills the broker while two producers post to each queue. `round` keeps their numbers apart from earlier ones'.
fn kill_under_load(broker: &mut Broker, round: u8) -> Vec<(&'static str, Ledger)> {
    let start = |(uri, producer)| (uri, Load::start(broker.config().reconnect(false), uri, producer));
    let loads: Vec<_> = QUEUES.into_iter().cycle().zip(round * 4..round * 4 + 4).map(start).collect();
    loads.iter().for_each(|(_, load)| load.advance(1000));
    broker.kill();
    loads.into_iter().map(|(uri, load)| (uri, load.finish())).collect()
}

fn audit(broker: &Broker, ledgers: &[(&str, Ledger)], app: &str) {
    for queue in QUEUES {
        let payloads = drain(broker, &format!("{queue}{app}"));
        ledgers.iter().filter(|(uri, _)| *uri == queue).for_each(|(_, ledger)| ledger.audit(&payloads));
    }
}

/// Kills the broker under load once for each of `core_counts`, and starts it again on that many.
fn survives_kills(mut broker: Broker, core_counts: &[usize], apps: &[&str]) {
    let mut ledgers = Vec::new();
    for (round, &cores) in (0..).zip(core_counts) {
        ledgers.extend(kill_under_load(&mut broker, round));
        broker.set_cores(cores);
        broker.start();
    }
    apps.iter().for_each(|app| audit(&broker, &ledgers, app));
}

#[test]
fn kills_under_load_lose_no_acked_message_at_quorum() {
    survives_kills(Broker::with(Domain::priority()), &[2, 2, 2], &[""]);
}

#[test]
fn kills_under_load_lose_no_acked_message_at_disk() {
    survives_kills(Broker::with(Domain::priority().eventual()), &[2, 2], &[""]);
}

#[test]
fn a_kill_under_load_loses_nothing_for_any_app() {
    survives_kills(Broker::with(Domain::fanout(&["a", "b"])), &[2], &["?id=a", "?id=b"]);
}

#[test]
fn acked_messages_survive_a_restart_on_fewer_cores_and_on_more_again() {
    survives_kills(Setup::with(Domain::priority()).without("--partitions").start(), &[1, 2], &[""]);
}

#[test]
fn acked_messages_survive_a_restart_on_more_cores_than_partitions() {
    survives_kills(Setup::with(Domain::priority()).without("--partitions").cores(1).start(), &[2, 2], &[""]);
}

#[test]
fn at_the_memory_level_a_kill_can_lose_only_the_newest_messages() {
    let setup = Setup::with(Domain::priority().set("durability", "memory")).domain("synced", Domain::priority());
    let mut broker = setup.flag("--partitions", 1).cores(1).start();
    let load = Load::start(broker.config().reconnect(false), QUEUE, 0);
    load.advance(2000);
    // One journal holds both queues, so this ACK vouches for all that was ACKed before it.
    broker.producer("bmq://synced/q").post("synced");
    load.advance(2000);
    broker.kill();
    let ledger = load.finish();
    broker.start();
    assert!(ledger.count_in_order(&drain(&broker, QUEUE)) >= 2000);
}

#[test]
fn a_clean_stop_under_load_loses_nothing_even_at_the_memory_level() {
    let mut broker = Broker::with(Domain::priority().set("durability", "memory"));
    let load = Load::start(broker.config().reconnect(false), QUEUE, 0);
    load.advance(5000);
    broker.stop();
    let ledger = load.finish();
    broker.start();
    ledger.audit(&drain(&broker, QUEUE));
}

#[test]
fn a_kill_while_consuming_leaves_every_acked_message_confirmed_or_waiting() {
    let mut broker = Broker::with(Domain::priority());
    let mut client = broker.client();
    client.open(QUEUE, QueueOptions::reader()).unwrap();
    let consumer = thread::spawn(move || {
        let mut payloads = Vec::new();
        while let Ok(Some(message)) = client.receive_timeout(PATIENCE) {
            payloads.push(message.payload().to_vec());
            if client.confirm(&message).is_err() {
                break;
            }
        }
        payloads
    });
    let load = Load::start(broker.config().reconnect(false), QUEUE, 0);
    load.advance(20_000);
    broker.kill();
    let (ledger, mut payloads) = (load.finish(), consumer.join().unwrap());

    broker.start();
    let seen: HashSet<_> = payloads.iter().cloned().collect();
    payloads.extend(drain(&broker, QUEUE).into_iter().filter(|payload| !seen.contains(payload)));
    ledger.audit(&payloads);
}

#[test]
fn a_restart_keeps_guids_sequence_numbers_arrival_times_and_confirms() {
    let mut broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(0..6);
    let mut consumer = broker.native_consumer(QUEUE);
    let before = consumer.expect(0..6);
    consumer.confirm(&[0, 2, 5].map(|index| before[index].clone()));

    broker.crash_and_restart();
    broker.producer(QUEUE).post(6);
    let after = broker.native_consumer(QUEUE).expect([1, 3, 4, 6]);
    for (before, after) in [1, 3, 4].map(|index| &before[index]).into_iter().zip(&after) {
        assert_eq!((after.guid, after.stamp), (before.guid, before.stamp));
    }
    let (last, next) = (before[5].stamp.unwrap(), after[3].stamp.unwrap());
    assert_eq!((next.epoch, next.sequence), (last.epoch, last.sequence + 1));
}

#[test]
fn a_restart_empties_an_in_memory_queue_and_changes_its_epoch() {
    for (domain, uri) in [(Domain::priority(), QUEUE), (Domain::fanout(&["a"]), "bmq://test/q?id=a")] {
        let mut broker = Broker::with(domain.in_memory());
        broker.producer(QUEUE).post_all(0..3);
        let before = broker.native_consumer(uri).expect(0..3);
        broker.stop();
        broker.start();
        broker.producer(QUEUE).post("fresh");
        let after = broker.native_consumer(uri).expect(["fresh"]);
        assert_ne!(after[0].stamp.unwrap().epoch, before[0].stamp.unwrap().epoch);
    }
}
