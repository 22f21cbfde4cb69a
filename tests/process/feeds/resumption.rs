//! Readers of a stored queue miss nothing and repeat nothing, whatever happens to them or to the broker.

use tickspool_client::{Config, FeedEvent, Post, QueueOptions, Start, Subscription, Until};
use tickspool_tests::{Broker, Cluster, Domain, QUEUE};

use super::{Reader, Writer, from, keyed, numbers, replay, retained, roomy, stream, text};

/// A plain listener, a replaying reader and a reader of last values, all of them at the start of an empty queue.
fn each_kind_of_reader(config: &Config) -> [Reader; 3] {
    let kinds = [QueueOptions::reader(), from(Start::Oldest), from(Start::LastValues)];
    let mut readers = kinds.map(|options| Reader::new(config.clone(), options));
    assert_eq!(readers[2].snapshot(), (vec![], 0));
    readers
}

#[test]
fn readers_and_a_writer_carry_on_through_a_kill_and_a_stop() {
    let mut broker = Broker::with(keyed(stream()));
    let mut readers = each_kind_of_reader(&broker.config());
    let mut writer = Writer::new(broker.config());
    for (first, end_broker) in [(1, Broker::kill as fn(&mut Broker)), (101, Broker::stop)] {
        writer.post(first..=first + 49);
        readers.iter_mut().for_each(|reader| reader.expect(first..=first + 9));
        end_broker(&mut broker);
        broker.start();
        writer.post(first + 50..=first + 99);
        readers.iter_mut().for_each(|reader| reader.expect(first + 10..=first + 99));
    }
}

#[test]
fn a_replay_that_is_cut_off_still_ends_where_the_queue_did_when_it_opened() {
    let mut broker = roomy(retained(Domain::fanout(&["a"]))).start();
    let mut writer = Writer::new(broker.config());
    writer.post_padded(1..=3000, 10, 10_000);
    let options = from(Start::Oldest).until(Until::Now).subscribe(Subscription::matching("sym != 5"));
    let mut reader = Reader::new(broker.config(), options);
    reader.expect(1..=4);
    broker.crash_and_restart();
    writer.post(3001..=3010);
    let expected = (6..=3000).filter(|number| number % 10 != 5).map(|number| number.to_string());
    assert!(reader.until(FeedEvent::End).iter().map(text).eq(expected));
}

#[test]
fn our_readers_and_a_stock_listener_carry_on_through_a_failover() {
    let mut cluster = Cluster::start(3, 1, keyed(stream()));
    let leader = cluster.leader(0);
    let follower = leader % 3 + 1;
    let mut readers =
        Vec::from_iter([leader, follower].iter().flat_map(|&node| each_kind_of_reader(&cluster.config(node))));
    let mut stock = cluster[follower].consumer(QUEUE);
    let mut writer = Writer::new(cluster.config(leader));
    writer.post(1..=100);
    readers.iter_mut().for_each(|reader| reader.expect(1..=50));

    // These are in flight as the leader dies, so some of them are sent twice.
    for number in 101..=2000 {
        let properties = [("sym", "BP.L".into())];
        writer.client.post(writer.queue, Post::new(&number.to_string()).properties(&properties)).unwrap();
    }
    writer.client.flush().unwrap();
    cluster[leader].kill();
    writer.post(2001..=2100);

    readers.iter_mut().for_each(|reader| reader.expect(51..=2100));
    stock.expect(1..=2100);
    assert_eq!(replay(&cluster[follower], Start::Oldest, Until::Now), numbers(1..=2100));
}

#[test]
fn a_slow_listener_reads_on_from_the_log_and_loses_nothing() {
    // That is 64 MiB, which neither the cache nor a listener's backlog holds.
    const COUNT: u64 = 4096;
    let broker = roomy(stream()).flag("--cache-bytes", "16MiB").start();
    let mut stalled = Reader::new(broker.config(), QueueOptions::reader());
    // This one keeps reading its socket and takes no message, so its client has to pause it.
    let mut paused = Reader::new(broker.config().broadcast_bytes_max(1 << 20), QueueOptions::reader());
    let (mut stock, mut writer) = (broker.consumer(QUEUE), Writer::new(broker.config()));
    for first in (1..COUNT).step_by(16) {
        writer.post_padded(first..=first + 15, 1, 16 << 10);
        paused.client.flush().unwrap();
    }
    assert!(paused.client.stats(paused.queue).unwrap().total.messages_in < COUNT / 2);
    stalled.expect(1..=COUNT);
    paused.expect(1..=COUNT);
    for number in 1..=COUNT {
        assert!(stock.receive().payload().starts_with(format!("{number}.").as_bytes()));
    }
}

#[test]
fn a_stored_broadcast_queue_stores_a_keyed_post_once_even_across_a_kill() {
    let mut broker = Broker::with(stream());
    let mut writer = Writer::new(broker.config());
    for _ in 0..2 {
        writer.client.send(writer.queue, Post::new("once").key("trade 1")).unwrap();
        broker.crash_and_restart();
    }
    assert_eq!(replay(&broker, Start::Oldest, Until::Now), ["once"]);
}
