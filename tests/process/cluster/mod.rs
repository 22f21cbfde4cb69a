//! Replicas, as nodes of a cluster and as the drives of one process.

mod admin;
mod catalog;
mod copies;
mod damage;
mod drives;
mod encryption;
mod forwarding;
mod handshake;
mod links;
mod membership;
mod nodes;
mod offline;
mod settings;
mod space;

use tickspool_tests::{Broker, Cluster, Domain, QUEUE, Report, run, tickspool};

use crate::damage::text;

/// Three nodes and one partition, whose queue holds 100 messages in batches of 10. Node 1 leads.
fn three_with_messages() -> Cluster {
    let cluster = Cluster::start(3, 1, Domain::priority());
    post_hundred(&cluster[1]);
    cluster
}

fn post_hundred(broker: &Broker) {
    let mut producer = broker.producer(QUEUE);
    (0..10).for_each(|batch| producer.post_all((batch * 10..batch * 10 + 10).map(text)));
}

#[track_caller]
fn expect_hundred(broker: &Broker) {
    broker.consumer(QUEUE).expect((0..100).map(text));
}

/// Runs `tickspool cluster`.
fn command(broker: &Broker, words: &[&str]) -> Report {
    Report::of(run(tickspool().arg("cluster").args(words).args(["--broker", &broker.address().to_string()]), b""))
}
