//! No allocation for each message, in the broker or the client.
//!
//! The real broker runs in this process, on real sockets and files, so that one allocator sees both. There is one test,
//! since the counts are the whole process's.

mod counting;

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use futures_lite::StreamExt;
use serde_json::json;
use tickspool_client::{AsyncClient, Client, Post, Producer, Queue, QueueOptions, Reader, Start, Subscription, Value};
use tickspool_node::runtime::{Broker, allowed_cores};
use tickspool_node::{Access, BrokerConfig};
use tickspool_tests::Domain;

use self::counting::allocations;

const BATCH: u64 = 500;
const ROUNDS: u64 = 100;
/// Enough that the buffers which the client makes once, at a moment that depends on timing, stay far below the limit.
const SINGLES: u64 = 2000;
const WRITE_ALLOCATIONS_MAX: u64 = 40;

fn config(folder: &Path) -> BrokerConfig {
    let any_port = "127.0.0.1:0".parse().unwrap();
    BrokerConfig {
        listen: Some(any_port),
        tls: None,
        open_metrics: false,
        metrics_queues_max: 1000,
        ipc: None,
        admin_listen: Some(any_port),
        access: Access::open(),
        connections_max: 16,
        shutdown_timeout: Duration::ZERO,
        data_dirs: vec![folder.join("data")],
        cluster: None,
        domains: Some(folder.to_owned()),
        cores: allowed_cores()[..1].to_vec(),
        partitions: None,
        journal_bytes: 256 << 20,
        preallocate: false,
        write_interval_min: Duration::ZERO,
        overlap_writes: false,
        cache_bytes: 128 << 20,
        deduplication_bytes: 32 << 20,
        accept_clock: false,
        poll: false,
        heartbeat_interval: Duration::from_secs(3),
        queue_keepalive: Duration::from_secs(1800),
        repair_rate: 1 << 20,
    }
}

/// Posts messages with a property that a subscription tests, takes their ACKs, and receives and confirms them.
fn circulate(client: &mut Client, queue: Queue, rounds: u64, batch: u64) {
    for _ in 0..rounds {
        for _ in 0..batch {
            client.post(queue, Post::new(&[7; 128]).properties(&[("size", Value::Int64(300))])).unwrap();
        }
        client.wait_for_acks().unwrap();
        for _ in 0..batch {
            let message = client.receive().unwrap();
            client.confirm(&message).unwrap();
        }
    }
}

async fn circulate_through_handles(producer: &Producer, reader: &mut Reader, queue: Queue, rounds: u64) {
    for _ in 0..rounds {
        for _ in 0..BATCH {
            producer.post(queue, Post::new(&[7; 128]).properties(&[("size", Value::Int64(300))])).await.unwrap();
        }
        for _ in 0..BATCH {
            reader.try_next().await.unwrap().unwrap().confirm();
        }
    }
}

#[test]
fn messages_cost_no_allocation_in_the_steady_state() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let domains = [
        ("synced", Domain::priority()),
        ("keyed", Domain::priority().in_memory().set("key", "size").set("orderByKey", true)),
        ("memory", Domain::priority().in_memory()),
        ("broadcast", Domain::broadcast()),
        ("feed", Domain::priority().set("mode", json!({ "broadcast": {} })).set("retention", json!({}))),
    ];
    for (name, domain) in &domains {
        std::fs::write(folder.path().join(format!("{name}.json")), domain.to_string()).unwrap();
    }
    let (config, (started, starting)) = (config(folder.path()), mpsc::channel());
    let host = std::thread::spawn(move || {
        let broker = Broker::start(config, std::sync::Arc::new(drop)).unwrap();
        started.send((broker.address().to_owned(), broker.stopper())).unwrap();
        broker.run().unwrap();
    });
    let (address, stopper) = starting.recv().unwrap();

    for (name, _) in domains {
        let mut client = Client::connect(address.to_string()).unwrap();
        let options = QueueOptions::read_write().subscribe(Subscription::matching("size > 100"));
        let queue = client.open(format!("bmq://{name}/q"), options).unwrap();
        circulate(&mut client, queue, ROUNDS / 4, BATCH);
        let batched = allocations(|| circulate(&mut client, queue, ROUNDS, BATCH));
        let singly = allocations(|| circulate(&mut client, queue, SINGLES, 1));
        let counts =
            format!("{name}: (client, broker) {batched:?} in {ROUNDS} batches, {singly:?} for {SINGLES} alone");
        println!("{counts}");
        // A buffer that fills is replaced, and a log write has a fixed cost, mostly in Raft. A lone message has a write
        // to itself, and its confirm may have another.
        let per_write = if matches!(name, "synced" | "feed") { WRITE_ALLOCATIONS_MAX } else { 0 };
        assert!(batched.0 < ROUNDS * BATCH / 50 && singly.0 < SINGLES / 50, "{counts}");
        assert!(batched.1 < ROUNDS * (BATCH / 50 + 3 * per_write), "{counts}");
        assert!(singly.1 < SINGLES / 10 + SINGLES * 2 * per_write, "{counts}");
        client.close().unwrap();
    }

    let mut client = Client::connect(address.to_string()).unwrap();
    client.open("bmq://feed/q", QueueOptions::reader().start(Start::Oldest)).unwrap();
    let replayed = allocations(|| (0..ROUNDS * BATCH).for_each(|_| drop(client.receive().unwrap())));
    println!("replay: (client, broker) {replayed:?} for {} messages", ROUNDS * BATCH);
    assert!(replayed.0 < ROUNDS * BATCH / 50 && replayed.1 < ROUNDS * BATCH / 10, "{replayed:?}");
    client.close().unwrap();

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut client = runtime.block_on(AsyncClient::connect(address.to_string())).unwrap();
    let queue = runtime.block_on(client.open("bmq://memory/handles", QueueOptions::read_write())).unwrap();
    let (producer, mut reader) = runtime.block_on(async { client.split() });
    let mut circulate = |rounds| runtime.block_on(circulate_through_handles(&producer, &mut reader, queue, rounds));
    circulate(ROUNDS / 4);
    let (through_handles, _) = allocations(|| circulate(ROUNDS));
    println!("Tokio handles: {through_handles} in {ROUNDS} batches");
    assert!(through_handles < ROUNDS * BATCH / 50, "{through_handles}");
    runtime.block_on(producer.close()).unwrap();
    stopper.stop();
    host.join().unwrap();
}
