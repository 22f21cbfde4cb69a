//! A stock SDK's listener takes no marks, so each key that it must drop is told to it by a message.

use std::collections::BTreeMap;

use serde_json::json;
use tickspool_client::{Post, Value};
use tickspool_tests::{Broker, Cluster, Delivery, Dialect, Domain, Endpoint, QUEUE, Want};
use tickspool_wire::{DELETE_PROPERTY, LEFT_PROPERTY, SNAPSHOT_PROPERTY};

use super::{Writer, keyed, padded, roomy, stream};

/// What an application shows: the price of each symbol.
struct Screen {
    listener: Endpoint,
    prices: BTreeMap<String, i64>,
    /// How many times it was told to drop a symbol that it did not have.
    needless_drops: usize,
}

fn is_marked(delivery: &Delivery, name: &str) -> bool {
    delivery.properties().get(name) == Some(Value::Bool(true))
}

impl Screen {
    fn new(broker: &Broker, want: Want) -> Self {
        Self { listener: broker.subscriber(QUEUE, &[want]), prices: BTreeMap::new(), needless_drops: 0 }
    }

    /// Reads until `last` shows, and then all else that has been sent.
    #[track_caller]
    fn expect(&mut self, last: (&str, i64), others: &[(&str, i64)]) {
        while self.prices.get(last.0) != Some(&last.1) {
            let delivery = self.listener.receive();
            self.apply(&delivery);
        }
        self.listener.arrived().iter().for_each(|delivery| self.apply(delivery));
        let expected = others.iter().chain([&last]).map(|&(symbol, price)| (symbol.to_owned(), price));
        assert_eq!(self.prices, expected.collect());
    }

    /// Reads to the end of its connection.
    fn expect_eviction(self) {
        self.listener.session.into_connection().wait_for_close();
    }

    fn apply(&mut self, delivery: &Delivery) {
        let symbol = delivery.property("sym").as_str().unwrap().to_owned();
        if is_marked(delivery, DELETE_PROPERTY) || is_marked(delivery, LEFT_PROPERTY) {
            self.needless_drops += usize::from(self.prices.remove(&symbol).is_none());
        } else if let Value::Int64(price) = delivery.property("px") {
            self.prices.insert(symbol, price);
        }
    }
}

fn quote_all(writer: &mut Writer, quotes: &[(&str, i64)]) {
    quotes.iter().for_each(|&(symbol, price)| writer.quote(symbol, price));
}

/// Posts `count` large values of the symbol `BULK`.
fn flood(writer: &mut Writer, count: usize) {
    let (payload, properties) = (padded("bulk", 256 << 10), [("px", 500i64.into()), ("sym", "BULK".into())]);
    for _ in 0..count {
        writer.client.send(writer.queue, Post::new(&payload).properties(&properties)).unwrap();
    }
}

fn purge(broker: &Broker) {
    broker.command(&format!("queue purge {QUEUE} --yes")).success();
}

#[test]
fn one_that_is_overtaken_is_sent_the_deletes_that_it_missed_and_no_others() {
    for domain in [Domain::broadcast(), Domain::priority().set("mode", json!({ "broadcast": {} }))] {
        let broker = roomy(keyed(domain)).start();
        let mut writer = Writer::new(broker.config());
        quote_all(&mut writer, &[("BP", 150), ("VOD", 200), ("LLOY", 50)]);
        let mut all = Screen::new(&broker, Want::all());
        let mut dear = Screen::new(&broker, Want::matching("px > 100"));
        let mut listed = Screen::new(&broker, Want::matching(r#"sym in ("BP", "BULK", "END")"#));
        writer.quote("AZN", 300);

        // The first flood fills the sockets, and the second is more than is kept for a listener that lags.
        flood(&mut writer, 64);
        ["BP", "AZN", "LLOY"].into_iter().for_each(|symbol| writer.delete(symbol));
        quote_all(&mut writer, &[("VOD", 90), ("BRIEF", 400)]);
        writer.delete("BRIEF");
        flood(&mut writer, 80);
        writer.quote("END", 999);

        all.expect(("END", 999), &[("BULK", 500), ("VOD", 90)]);
        dear.expect(("END", 999), &[("BULK", 500)]);
        listed.expect(("END", 999), &[("BULK", 500)]);
        assert_eq!([all, dear, listed].map(|screen| screen.needless_drops), [0; 3]);
    }
}

#[test]
fn a_purge_deletes_each_key_in_the_type_that_it_was_posted_in() {
    let broker = Broker::with(keyed(stream()));
    let mut writer = Writer::new(broker.config());
    let mut listeners =
        [Dialect::Cpp, Dialect::OldJava].map(|it| broker.session(it).into_consumer(QUEUE, &[Want::all()]));
    let keys = [Value::from("BP"), Value::Int32(7), Value::Int64(1 << 40), Value::Binary(&[0, 255]), Value::Bool(true)];
    for key in keys {
        writer.client.send(writer.queue, Post::new("value").properties(&[("sym", key)])).unwrap();
    }
    listeners.iter_mut().for_each(|listener| drop(listener.expect(["value"; 5])));
    purge(&broker);
    for listener in &mut listeners {
        let deletes = listener.expect(["deleted"; 5]);
        assert!(deletes.iter().all(|it| is_marked(it, DELETE_PROPERTY) && is_marked(it, SNAPSHOT_PROPERTY)));
        assert!(keys.iter().all(|&key| deletes.iter().any(|it| it.property("sym") == key)));
    }
    purge(&broker);
    listeners.iter_mut().for_each(Endpoint::expect_nothing);
}

#[test]
fn listeners_that_share_the_bytes_of_large_batches_each_lose_all_their_keys_in_a_purge() {
    let broker = Broker::with(keyed(stream()));
    let mut screens = [(); 3].map(|()| Screen::new(&broker, Want::all()));
    let mut writer = Writer::new(broker.config());
    for number in 0..30_000 {
        let symbol = (number % 20_000).to_string();
        let properties = [("px", 1i64.into()), ("sym", symbol.as_str().into())];
        let post = Post::new("quote").properties(&properties);
        writer.client.post(writer.queue, if number < 20_000 { post } else { post.delete() }).unwrap();
    }
    writer.client.wait_for_acks().unwrap();
    for screen in &mut screens {
        for _ in 0..30_000 {
            let delivery = screen.listener.receive();
            screen.apply(&delivery);
        }
    }
    purge(&broker);
    writer.quote("END", 1);
    screens.iter_mut().for_each(|screen| screen.expect(("END", 1), &[]));
    assert_eq!(screens.map(|screen| screen.needless_drops), [0; 3]);
}

#[test]
fn a_new_filter_deletes_the_keys_that_it_does_not_match() {
    let broker = Broker::with(keyed(stream()));
    let mut writer = Writer::new(broker.config());
    quote_all(&mut writer, &[("BP", 150), ("VOD", 50), ("AZN", 90)]);
    let mut screen = Screen::new(&broker, Want::matching("px > 60"));
    screen.expect(("BP", 150), &[("AZN", 90)]);
    screen.listener.configure(&[Want::matching("px < 100")]);
    screen.expect(("VOD", 50), &[("AZN", 90)]);
}

#[test]
fn a_new_leader_tells_it_of_the_keys_that_went_meanwhile_and_of_a_later_purge() {
    let mut cluster = Cluster::start(3, 1, keyed(stream()));
    let leader = cluster.leader(0);
    let follower = leader % 3 + 1;
    let mut writer = Writer::new(cluster.config(follower));
    quote_all(&mut writer, &[("BP", 150), ("VOD", 200), ("AZN", 300)]);
    let mut screens = [Want::all(), Want::matching("px > 100")].map(|want| Screen::new(&cluster[follower], want));
    screens.iter_mut().for_each(|screen| screen.expect(("AZN", 300), &[("BP", 150), ("VOD", 200)]));

    // The flood fills the sockets, so the old leader sends nothing that follows it.
    flood(&mut writer, 64);
    writer.delete("BP");
    writer.quote("VOD", 90);
    cluster[leader].kill();
    writer.quote("END", 998);
    screens[0].expect(("END", 998), &[("AZN", 300), ("BULK", 500), ("VOD", 90)]);
    screens[1].expect(("END", 998), &[("AZN", 300), ("BULK", 500)]);

    purge(&cluster[follower]);
    writer.quote("END", 999);
    screens.iter_mut().for_each(|screen| screen.expect(("END", 999), &[]));
}

#[test]
fn a_new_leader_that_lacks_its_keys_ends_its_connection_unless_it_has_none() {
    let mut cluster = Cluster::start(3, 1, keyed(Domain::broadcast()));
    let leader = cluster.leader(0);
    let follower = leader % 3 + 1;
    let mut writer = Writer::new(cluster.config(follower));
    let [mut all, mut dear] = [Want::all(), Want::matching("px > 500")].map(|it| Screen::new(&cluster[follower], it));
    writer.quote("BP", 150);
    all.expect(("BP", 150), &[]);

    cluster[leader].kill();
    all.expect_eviction();
    cluster[follower].wait_for_log("may have keys that have been deleted");
    writer.quote("END", 999);
    dear.expect(("END", 999), &[]);
}

#[test]
fn one_that_is_behind_without_retention_loses_its_connection_to_a_new_leader_only_if_it_has_missed_a_delete() {
    let mut cluster = Cluster::start(3, 1, keyed(Domain::priority().set("mode", json!({ "broadcast": {} }))));
    let leader = cluster.leader(0);
    let follower = leader % 3 + 1;
    let mut writer = Writer::new(cluster.config(follower));
    quote_all(&mut writer, &[("BP", 150), ("VOD", 200)]);
    let [mut behind, mut ahead] = [(); 2].map(|()| Screen::new(&cluster[follower], Want::all()));
    behind.expect(("VOD", 200), &[("BP", 150)]);

    // Each flood fills the sockets of a listener that is not being read.
    flood(&mut writer, 40);
    writer.delete("BP");
    writer.quote("VOD", 201);
    ahead.expect(("VOD", 201), &[("BULK", 500)]);
    flood(&mut writer, 20);
    writer.quote("VOD", 202);
    cluster[leader].kill();
    writer.quote("END", 999);
    ahead.expect(("END", 999), &[("BULK", 500), ("VOD", 202)]);
    behind.expect_eviction();
}

#[test]
fn once_last_values_are_turned_off_no_key_leaves_a_filter_and_turning_them_on_again_ends_the_connection() {
    let broker = Broker::with(keyed(stream()));
    let mut writer = Writer::new(broker.config());
    let mut screen = Screen::new(&broker, Want::matching("px > 100"));
    writer.quote("BP", 150);
    screen.expect(("BP", 150), &[]);
    broker.reconfigure(stream().set("key", "sym"));
    quote_all(&mut writer, &[("BP", 50), ("END", 999)]);
    screen.expect(("END", 999), &[("BP", 150)]);
    broker.reconfigure(keyed(stream()));
    screen.expect_eviction();
}
