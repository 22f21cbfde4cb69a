//! Decimal properties and long watch lists, on every path through the broker.

use tickspool_client::{Client, Post, QueueOptions};
use tickspool_tests::{Broker, Dialect, Domain, Draft, QUEUE, Want};
use tickspool_wire::{AckStatus, Compression, Decimal, PropertyStyle, Value};

use crate::assert_mentions;

fn priced(price: &str) -> Draft {
    Draft::new(price, &[("px", Value::Decimal(price.parse().unwrap()))])
}

#[test]
fn decimals_compare_by_value_in_every_mode() {
    for domain in [Domain::priority(), Domain::broadcast()] {
        let broker = Broker::with(domain.subscriptions(&[("all", "px >= 99.50")]));
        let mut consumer = broker.subscriber(QUEUE, &[Want::matching("px < 101.25")]);
        let mut producer = broker.session(Dialect::Native).into_producer(QUEUE);
        producer.post_all(["99.49", "99.5", "101.250", "100", "1000.5", "101.2499999999999999999"].map(priced));
        consumer.expect(["99.5", "100", "101.2499999999999999999"]);
    }
}

#[test]
fn a_decimal_is_refused_from_a_client_that_did_not_list_the_extension() {
    let broker = Broker::with(Domain::priority());
    let price = [("px", Decimal::new(15, 1).into())];
    let hidden = Draft::encoded([b'x'; 2000], &price, PropertyStyle::Old, Compression::Zlib);
    let statuses =
        broker.producer(QUEUE).offer_all([priced("1.5"), hidden, Draft::new("text", &[("px", "1.5".into())])]);
    assert_eq!(statuses, [AckStatus::Unknown, AckStatus::Unknown, AckStatus::Success]);
    broker.wait_for_log("TICKSPOOL:DECIMAL");
    broker.consumer(QUEUE).expect(["text"]);
}

#[test]
fn a_rust_client_without_extensions_posts_a_decimal_as_a_string() {
    let broker = Broker::with(Domain::priority());
    let mut client = Client::connect(broker.config().extensions(false)).unwrap();
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    client.send(queue, Post::new("x").properties(&[("px", Decimal::new(9950, 2).into())])).unwrap();
    assert_eq!(broker.native_consumer(QUEUE).receive().property("px"), "99.50".into());
}

#[test]
fn a_decimal_keeps_every_digit_through_a_crash_a_dead_letter_a_peek_and_a_dump() {
    const PRICE: &str = "12345678901234567890.123456780";
    const LETTERS: &str = "bmq://test.dead-letters/q";
    let mut broker = Broker::with(Domain::priority().set("maxDeliveryAttempts", 1));
    broker.session(Dialect::Native).into_producer(QUEUE).post(priced(PRICE));
    broker.crash_and_restart();
    let mut victim = broker.consumer(QUEUE);
    victim.expect([PRICE]);
    victim.crash();
    let letter = broker.subscriber(LETTERS, &[Want::matching("px > 1.5")]).receive();
    assert_eq!(letter.property("px").as_decimal().unwrap().to_string(), PRICE);

    let member = format!("\"px\":{PRICE},");
    assert_mentions(&broker.command(&format!("queue peek {LETTERS} --json")).success(), &[&member]);
    broker.stop();
    assert_mentions(&broker.data().inspect(&["--dump", "--json"]).success(), &[&member]);
    assert_mentions(&broker.data().inspect(&["--dump"]).success(), &[&format!("px = {PRICE}\n")]);
}

#[test]
fn a_list_of_five_thousand_option_symbols_fits_a_domain_and_a_consumer() {
    let symbol = |number: u32| format!("SPX   261218C{number:08}");
    let list = |step: u32| {
        let symbols = Vec::from_iter((0..5000).map(|number| format!("\"{}\"", symbol(number * step))));
        format!("sym in ({})", symbols.join(", "))
    };
    let mut broker = Broker::with(Domain::priority());
    broker.apply("watched", Domain::priority().subscriptions(&[("all", &list(2))])).success();
    broker.crash_and_restart();
    let mut consumer = broker.subscriber("bmq://watched/q", &[Want::matching(list(3))]);
    let draft = |number: u32| Draft::new(number.to_string(), &[("sym", symbol(number).as_str().into())]);
    broker.producer("bmq://watched/q").post_all([2, 3, 6, 9996, 10_002, 0].map(draft));
    consumer.expect([6, 9996, 0]);
    let description = broker.command("queue describe bmq://watched/q --json").success();
    assert!(description.contains("sym in (") && description.len() < 20_000, "{}", description.len());
}

#[test]
fn each_of_many_subscriptions_with_a_symbol_gets_its_own_messages_in_order_through_a_small_window() {
    let broker = Broker::with(Domain::priority());
    let wants = Vec::from_iter((0..200).map(|n| Want::matching(format!("n == {n}")).window(1)));
    let mut consumer = broker.subscriber(QUEUE, &wants);
    broker.producer(QUEUE).post_all((0..600).map(|place| Draft::with(place.to_string(), "n", place % 200)));
    for round in 0..3 {
        let deliveries = consumer.expect(round * 200..round * 200 + 200);
        assert!((0..).zip(&deliveries).all(|(id, delivery)| delivery.subscription == id));
        consumer.confirm(&deliveries);
    }
}
